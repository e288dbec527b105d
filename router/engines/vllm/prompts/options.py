"""What vLLM's conversions of Messages and Responses requests depend on."""

from collections.abc import Iterator, Mapping

from kvrouter.router.engines.facts import release_of
from kvrouter.router.engines.prompts.chat import Json
from kvrouter.router.engines.prompts.rules import ConversionOptions
from kvrouter.router.engines.prompts.template import ChatTemplate
from kvrouter.router.engines.vllm.prompts.chat import render

_THINKING_EFFORTS = ("low", "medium", "high", "xhigh", "max")


class VllmOptions(ConversionOptions, frozen=True):
    accepts_late_system: bool
    """Otherwise vLLM merges all system messages into the first."""
    lowest_effort: str
    """The `reasoning_effort` of a request that turns thinking off."""
    joins_tool_references: bool
    """A tool result's text and its references to tools make one message."""
    describes_custom_tools: bool
    """A custom tool's description includes its grammar, and the tool may be in a namespace."""

    def alternatives(self) -> Iterator[Json]:
        yield from super().alternatives()
        yield {"lowest_effort": "low" if self.lowest_effort == "none" else "none"}


def options_for(templates: Mapping[str, ChatTemplate], version: str | None) -> VllmOptions:
    """Without a template, this assumes one like Qwen3's. An unknown release is taken as the newest."""
    release, default = release_of(version) or (1,), templates.get("default")
    used = (default, templates.get("tool_use", default)) if default else ()
    return VllmOptions(
        accepts_late_system=all(template.accepts_late_system for template in used),
        lowest_effort="none" if default is None or _supports_effort_none(default) else "low",
        joins_tool_references=release >= (0, 34),
        describes_custom_tools=release >= (0, 36),
    )


def _supports_effort_none(template: ChatTemplate) -> bool:
    def prompt(effort: str) -> str | None:
        request = {"messages": [{"role": "user", "content": "a"}], "reasoning_effort": effort}
        try:
            return render(request, template).text
        except Exception:  # noqa: BLE001 - a template can raise anything
            return None

    return prompt("none") not in (None, *map(prompt, _THINKING_EFFORTS))
