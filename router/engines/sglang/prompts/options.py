"""What SGLang's conversions of Messages and Responses requests depend on."""

from collections.abc import Iterator, Mapping

from kvrouter.router.engines.prompts.chat import Json
from kvrouter.router.engines.prompts.rules import ConversionOptions
from kvrouter.router.engines.prompts.template import ChatTemplate

_THINKING_VARIABLES = ("enable_thinking", "thinking")


class SglangOptions(ConversionOptions, frozen=True):
    """SGLang infers these from the chat template. The defaults are those of Qwen3's."""

    prints_late_system: bool = True
    reads_reasoning_content: bool = True
    reads_response_format: bool = False
    thinking_variable: str | None = "enable_thinking"
    """The template variable that turns thinking on and off."""

    def alternatives(self) -> Iterator[Json]:
        yield from super().alternatives()
        yield from ({"thinking_variable": name} for name in (*_THINKING_VARIABLES, None))


def options_for(templates: Mapping[str, ChatTemplate], version: str | None) -> SglangOptions:
    template = templates.get("default")
    if template is None:
        return SglangOptions()
    return SglangOptions(
        prints_late_system=template.prints_late_system,
        reads_reasoning_content="reasoning_content" in template.keys_read,
        reads_response_format="response_format" in template.variables,
        thinking_variable=next((name for name in _THINKING_VARIABLES if name in template.variables), None),
    )
