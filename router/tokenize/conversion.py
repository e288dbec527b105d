"""Makes a chat of another API's request, and checks that against the engine's own rendering or count."""

from collections.abc import Awaitable, Callable, Iterator
from functools import partial
from typing import Any

from kvrouter.events.types import TOKEN_BYTES
from kvrouter.router.engines.facts import release_of
from kvrouter.router.tokenize import embeddings_api, messages_api, responses_api
from kvrouter.router.tokenize.chat import Json
from kvrouter.router.tokenize.model import ModelTokenizer
from kvrouter.router.tokenize.remote import Original, RemoteTokenizer
from kvrouter.router.tokenize.sampling import Shape, SpotChecks
from kvrouter.router.tokenize.template_features import TemplateFeatures
from kvrouter.router.tokenize.threads import Threads
from kvrouter.router.workers.worker import Worker

_CONVERTERS = {"responses": responses_api, "messages": messages_api, "embeddings": embeddings_api}
_OPTIONS = ("tools", "tool_choice", "thinking", "reasoning", "output_config", "text", "chat_template_kwargs")
_KINDS = (
    *("system", "developer", "thinking", "reasoning", "tool_result", "tool_reference", "search_result"),
    *("tool_addition", "tool_removal", "function_call", "custom_tool_call", "tool_search_output"),
)
# A message holds blocks, and a tool's result among them holds blocks of its own.
_BLOCK_DEPTH = 3


def as_chat(request: Json, api: str, kind: str, features: TemplateFeatures) -> Json:
    converted = _CONVERTERS[api].to_chat(request, kind, features)
    return {key: value for key, value in converted.items() if value is not None}


def features_for(features: TemplateFeatures, version: str | None) -> TemplateFeatures:
    """A template's traits, with those that depend on vLLM's release."""
    release = release_of(version) or (1,)
    return features._replace(joins_references=release >= (0, 34), describes_free_form=release >= (0, 36))


class Converter:
    """For one model on one kind of engine."""

    def __init__(self, tokenizer: ModelTokenizer, remote: RemoteTokenizer, threads: Threads) -> None:
        self.tokenizer = tokenizer
        self._remote = remote
        self._threads = threads
        self._checks = SpotChecks()
        self._corrections: dict[str, Any] = {}
        """Traits that the engine has shown to be otherwise, because of a flag or a template of its own."""

    @property
    def warning(self) -> str | None:
        if not self._checks.disagreeing:
            return None
        return (
            f"the engine makes another prompt of {self._checks.summary} requests than the router does, so "
            "they ask a worker to render them, or else may miss their cache; on vLLM, --enable-scale-out "
            "offers that"
        )

    def close(self) -> None:
        self._checks.close()
        self.tokenizer.close()

    async def to_chat(self, request: Json, api: str, workers: list[Worker], is_large: bool) -> Json:
        return await self._convert(request, api, workers[0].facts.kind, self._features(workers), is_large)

    def is_trusted(self, original: Original, workers: list[Worker], is_large: bool) -> bool:
        """Whether requests like it were converted rightly so far. It may be checked in the background."""
        shape = _shape_of(original)
        self._checks.sample(shape, partial(self._agrees, original, workers, is_large))
        return shape not in self._checks.disagreeing

    def _features(self, workers: list[Worker]) -> TemplateFeatures:
        return features_for(self.tokenizer.features, workers[0].facts.version)._replace(**self._corrections)

    def _convert(
        self, request: Json, api: str, kind: str, features: TemplateFeatures, is_large: bool
    ) -> Awaitable[Json]:
        return self._threads.run(partial(as_chat, request, api, kind, features), is_large)

    async def _agrees(self, original: Original, workers: list[Worker], is_large: bool) -> bool | None:
        is_right = await self._judge_of(original, workers)
        if is_right is None:
            return None
        features, kind, first = self._features(workers), workers[0].facts.kind, None
        for correction in ({}, *_other_readings(features)):
            other = features._replace(**correction)
            chat = await self._convert(original.fields, original.api, kind, other, is_large)
            if chat != first and await self.tokenizer.gives(chat, is_right, workers, is_large):
                self._corrections |= correction
                return True
            first = first or chat
        return False

    async def _judge_of(self, original: Original, workers: list[Worker]) -> Callable[[bytes], bool] | None:
        if (theirs := await self._remote.render(original, workers)) is not None:
            return lambda ours: ours == theirs
        if (count := await self._remote.count(original, workers)) is not None:
            return lambda ours: len(ours) // TOKEN_BYTES == count
        return None


def _other_readings(features: TemplateFeatures) -> Iterator[dict[str, Any]]:
    for name, value in features._asdict().items():
        if isinstance(value, bool):
            yield {name: not value}
    yield {"least_effort": "low" if features.least_effort == "none" else "none"}
    for switch in ("enable_thinking", "thinking", None):
        yield {"thinking_switch": switch}


def _shape_of(original: Original) -> Shape:
    fields = original.fields
    features = {original.api, *(name for name in _OPTIONS if fields.get(name))}
    if messages_api.is_thinking_off(fields):
        features.add("thinking_off")
    blocks = [fields.get("messages") or fields.get("input")]
    for _ in range(_BLOCK_DEPTH):
        found = [each for some in blocks if isinstance(some, list) for each in some if isinstance(each, dict)]
        features.update(kind for each in found if (kind := each.get("role") or each.get("type")) in _KINDS)
        blocks = [each.get("content") for each in found]
    return frozenset(features)
