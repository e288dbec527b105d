"""What the engines find out about a chat template at start, and then convert other APIs' requests by."""

from typing import NamedTuple

from jinja2.ext import loopcontrols
from jinja2.sandbox import ImmutableSandboxedEnvironment

from kvrouter.router.tokenize import vllm_chat
from kvrouter.router.tokenize.template import ChatTemplate

_LATE_TEXT = "a late instruction"
_THINKING_EFFORTS = ("low", "medium", "high", "xhigh", "max")


class TemplateFeatures(NamedTuple):
    """The defaults are Qwen3's. They stand in while there is no local template."""

    accepts_late_system: bool = True
    prints_late_system: bool = True
    reads_reasoning_content: bool = True
    thinking_switch: str | None = "enable_thinking"
    """The variable that turns thinking on and off."""
    least_effort: str = "none"
    reads_response_format: bool = False
    joins_references: bool = True
    """A tool result's text and its references to tools make one message, as from vLLM 0.34."""
    describes_free_form: bool = True
    """A free-form tool shows its grammar, and may stand in a namespace, as from vLLM 0.36."""


def features_of(templates: dict[str, ChatTemplate]) -> TemplateFeatures:
    template = templates.get("default")
    if template is None:
        return TemplateFeatures()
    late = _with_late_system(template)
    late_with_tools = _with_late_system(templates["tool_use"]) if "tool_use" in templates else late
    return TemplateFeatures(
        accepts_late_system=None not in (late, late_with_tools),
        prints_late_system=_LATE_TEXT in (late or ""),
        reads_reasoning_content="reasoning_content" in template.keys_read,
        thinking_switch=next(
            (name for name in ("enable_thinking", "thinking") if name in template.variables), None
        ),
        least_effort="none" if _knows_no_effort(template) else "low",
        reads_response_format="response_format" in template.variables,
    )


def _with_late_system(template: ChatTemplate) -> str | None:
    """The engines try this in bare Jinja, so a template also fails for want of `bos_token` and the like."""
    turns = [("system", "a"), ("user", "b"), ("system", _LATE_TEXT), ("user", "c")]
    bare = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols])
    try:
        return bare.from_string(template.source).render(
            messages=[{"role": role, "content": text} for role, text in turns], add_generation_prompt=False
        )
    except Exception:  # noqa: BLE001 - a template can raise anything
        return None


def _knows_no_effort(template: ChatTemplate) -> bool:
    def prompt(effort: str) -> str | None:
        request = {"messages": [{"role": "user", "content": "a"}], "reasoning_effort": effort}
        try:
            return vllm_chat.render(request, template).text
        except Exception:  # noqa: BLE001 - a template can raise anything
            return None

    return prompt("none") not in (None, *map(prompt, _THINKING_EFFORTS))
