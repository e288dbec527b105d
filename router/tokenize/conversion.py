"""Converts other APIs' requests to chats by the engine's rules, and spot-checks that against a worker."""

from collections.abc import Awaitable, Callable
from functools import partial

from msgspec import structs

from kvrouter.events.types import TOKEN_BYTES
from kvrouter.router.engines.prompts.chat import Json
from kvrouter.router.engines.prompts.rules import ConversionOptions, PromptRules
from kvrouter.router.protocol.apis import Api
from kvrouter.router.tokenize.counters import TokenizeReason
from kvrouter.router.tokenize.errors import NoTokensError
from kvrouter.router.tokenize.features import conversion_features_of
from kvrouter.router.tokenize.model import ModelTokenizer
from kvrouter.router.tokenize.remote import RemoteTokenizer, Unconverted
from kvrouter.router.tokenize.spot_checks import SpotChecks
from kvrouter.router.tokenize.threads import TokenizeThreads
from kvrouter.router.workers.worker import Worker


def as_chat(request: Json, api: Api, rules: PromptRules, options: ConversionOptions) -> Json:
    if api not in rules.conversions:
        raise NoTokensError(TokenizeReason.NOT_OFFERED)
    converted = rules.conversions[api](request, options)
    return {key: value for key, value in converted.items() if value is not None}


class ChatConverter:
    """Converts for one model on one kind of engine."""

    def __init__(self, tokenizer: ModelTokenizer, remote: RemoteTokenizer, threads: TokenizeThreads) -> None:
        self.tokenizer = tokenizer
        self._remote = remote
        self._threads = threads
        self._checks = SpotChecks()
        self._inferred = ConversionOptions()
        self._inferred_from: object = None
        self._corrections: Json = {}
        """The options that a worker proved to be wrong, because of a flag or a template of its own."""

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

    async def to_chat(self, request: Json, api: Api, workers: list[Worker], is_large: bool) -> Json:
        return await self._convert(request, api, self._options(workers), is_large)

    def is_trusted(self, original: Unconverted, workers: list[Worker], is_large: bool) -> bool:
        """Whether requests with its features passed their last spot check. This may start another."""
        features = conversion_features_of(original.api, original.fields)
        if self._checks.is_due(features):
            self._checks.start(features, partial(self._compare, original, workers, is_large))
        return features not in self._checks.disagreeing

    def _options(self, workers: list[Worker]) -> ConversionOptions:
        inputs = self.tokenizer.templates, workers[0].facts.version
        if inputs != self._inferred_from:  # Inferring them may render the template several times.
            self._inferred, self._inferred_from = self.tokenizer.rules.conversion_options(*inputs), inputs
        return structs.replace(self._inferred, **self._corrections)

    def _convert(
        self, request: Json, api: Api, options: ConversionOptions, is_large: bool
    ) -> Awaitable[Json]:
        return self._threads.run(partial(as_chat, request, api, self.tokenizer.rules, options), is_large)

    async def _compare(self, original: Unconverted, workers: list[Worker], is_large: bool) -> bool | None:
        """If our tokens differ from the worker's, this looks for a change of option that makes them equal."""
        is_right = await self._test_from_worker(original, workers)
        if is_right is None:
            return None
        options, uncorrected = self._options(workers), None
        for correction in ({}, *options.alternatives()):
            corrected = structs.replace(options, **correction)
            chat = await self._convert(original.fields, original.api, corrected, is_large)
            if chat != uncorrected and await self.tokenizer.tokens_pass(chat, is_right, workers, is_large):
                self._corrections |= correction
                return True
            uncorrected = uncorrected or chat
        return False

    async def _test_from_worker(
        self, original: Unconverted, workers: list[Worker]
    ) -> Callable[[bytes], bool] | None:
        """A test of our tokens against the worker's, or failing that, against its count of them."""
        if (theirs := await self._remote.render(original, workers)) is not None:
            return lambda ours: ours == theirs
        if (count := await self._remote.count(original, workers)) is not None:
            return lambda ours: len(ours) // TOKEN_BYTES == count
        return None
