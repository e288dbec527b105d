"""Turns an interrupted stream into the requests that could finish it."""

import sys
from dataclasses import replace

import msgspec

from kvrouter.events.time_slicer import TimeSlicer
from kvrouter.events.types import TOKEN_BYTES, pack_tokens
from kvrouter.router.handoff.exchange import Request
from kvrouter.router.pipeline.resume.cuts import CONTEXT_TOKENS, Alignment, Cut, as_generated, runs_of
from kvrouter.router.pipeline.resume.holdback import MALFORMED
from kvrouter.router.pipeline.resume.obstacles import is_greedy, why_only_from_start
from kvrouter.router.pipeline.resume.resumption import Resumption
from kvrouter.router.pipeline.resume.splice import Continuation
from kvrouter.router.protocol.apis import CHAT, PromptForm
from kvrouter.router.protocol.body import Body
from kvrouter.router.protocol.resume.events import PROSE, Json
from kvrouter.router.protocol.resume.outcomes import NotResumableError, ResumeOutcome
from kvrouter.router.tokenize.errors import NoTokensError
from kvrouter.router.tokenize.local import LocalTokenizer, unpack_tokens
from kvrouter.router.tokenize.memoized_keys import MemoizedPrompt
from kvrouter.router.tokenize.reader import PromptReader

# A sampled reply has a fair chance of repeating this many characters in this many tries.
_SAMPLED_OVERLAP = 32
_SAMPLED_TRIES = 3
_MAX_STOP_CHARACTERS = 2048
"""Each possible cut is compared with all of them, on the event loop."""


class ContinuationPlanner:
    """For one break of one stream."""

    _tokenizer: LocalTokenizer
    _prompt: bytes
    """Its tokens, packed."""
    _defaults: Json
    """The fields that the engine takes from the model's configuration, where the request lacks them."""
    _max_tokens: int | None

    def __init__(self, resumption: Resumption, prompts: PromptReader, slicer: TimeSlicer) -> None:
        self._resumption = resumption
        self._prompts = prompts
        self._slicer = slicer
        self._worker = resumption.worker
        self._rules = resumption.worker.engine.resume_rules
        self._api = resumption.request.api
        self._body = resumption.request.body.amended({})  # It must outlast an eviction.
        self._pieces = list(resumption.stream.pieces)
        self._streamed_ids = list(resumption.tap.token_ids or ()) if resumption.tap else []
        self._from_start = Cut((), runs_of(self._pieces))

    async def plan(self) -> list[Cut]:
        """The cuts to try, in turn. Raises NotResumableError if there is none."""
        can_repeat = not self._pieces or is_greedy(self._body) or self._body.get("seed") is not None
        try:
            cuts = await self._cuts() if self._pieces else []
        except (NotResumableError, NoTokensError, *MALFORMED) as error:
            if not can_repeat:
                raise _as_refusal(error) from None
            cuts = []
        finally:
            self._body.drop_decoded()
        return cuts if not can_repeat or any(not cut.token_ids for cut in cuts) else [*cuts, self._from_start]

    async def continuation_from(self, cut: Cut) -> Continuation:
        """Raises NotResumableError if the engine cannot be asked for that."""
        request = replace(self._resumption.request, body=self._body.amended({}))
        if not cut.token_ids:
            return Continuation(request, self._resumption.shape, cut)
        try:
            is_converted = self._api.prompt_form is PromptForm.CONVERTED
            return self._continuation(await self._as_chat(request) if is_converted else request, cut)
        except (NoTokensError, *MALFORMED) as error:
            raise _as_refusal(error) from None

    async def _cuts(self) -> list[Cut]:
        body, stops = self._body, _stop_strings(self._body.get(self._api.stop_field))
        alignment = await self._align(stops)
        may_end_in_token = not self._streamed_ids and stops and self._rules.holds_back_characters
        nearest = alignment.before_last_word() if may_end_in_token else alignment.at_end()
        if not is_greedy(body):
            if any(piece.kind not in PROSE for piece in nearest.overlap):
                raise NotResumableError(ResumeOutcome.TOOL_CALL)
            if sum(len(piece.text) for piece in nearest.overlap) > _SAMPLED_OVERLAP:
                raise NotResumableError(ResumeOutcome.TOKENS_UNKNOWN)
            return [nearest] * _SAMPLED_TRIES
        if self._streamed_ids and self._api.prompt_form is PromptForm.TEXT:
            return [nearest]
        # A greedy reply repeats itself, so a word of overlap tests the new parser, and our tokens.
        tested = alignment.before_last_word()
        is_certain = self._streamed_ids or (not body.get("ignore_eos") and alignment.explains(self._pieces))
        return [tested] if is_certain or not tested.token_ids else [self._from_start, tested]

    async def _align(self, stops: list[str]) -> Alignment:
        body, runs = self._body, self._from_start.overlap
        model = self._prompts.tokenizer_for(self._worker.facts)
        tokenizer = model.trusted_local
        self._defaults = self._rules.defaults_of(
            self._api, tokenizer.generation_config if tokenizer else None
        )
        if obstacle := why_only_from_start(body, self._defaults, self._rules):
            raise NotResumableError(obstacle)
        if tokenizer is None:
            raise NotResumableError(ResumeOutcome.TOKENS_UNKNOWN)
        self._tokenizer, self._prompt = tokenizer, self._prompt_tokens()
        if self._api.prompt_form is not PromptForm.TEXT and await model.wraps_answers(tokenizer):
            raise NotResumableError(ResumeOutcome.PARSER_STATE)
        prompt_end = self._prompt[-CONTEXT_TOKENS * TOKEN_BYTES :]
        token_ids = self._streamed_ids or unpack_tokens(
            await model.encode_output(tokenizer, as_generated(runs, tokenizer.decode(prompt_end)))
        )
        asked = self._resumption.shape.max_tokens or self._api.default_max_tokens
        self._max_tokens = asked or self._defaults.get("max_tokens")
        # An engine must be left at least one token to generate.
        alignment = Alignment(runs, token_ids, stops, (self._max_tokens or sys.maxsize) - 1)
        hides_special = body.get("skip_special_tokens") is not False
        await self._slicer.run(alignment.align(tokenizer, unpack_tokens(prompt_end), hides_special))
        return alignment

    def _prompt_tokens(self) -> bytes:
        resumption = self._resumption
        if resumption.recorder and resumption.recorder.prompt_ids:
            return pack_tokens(msgspec.json.decode(resumption.recorder.prompt_ids, type=list[int]))
        ours = resumption.shape.prompts.get(self._worker.facts.kind)
        if not (ours and ours.is_exact and len(ours.tokens) == ours.length * TOKEN_BYTES):
            raise NotResumableError(ResumeOutcome.TOKENS_UNKNOWN)
        if resumption.stream.prompt_tokens not in (None, ours.length):
            raise NotResumableError(ResumeOutcome.PROMPT_MISMATCH)
        return ours.tokens

    async def _as_chat(self, request: Request) -> Request:
        """No engine takes a partial reply on the APIs that it converts to chats, so we convert them too."""
        if self._api not in self._rules.chat_fields:
            raise NotResumableError(ResumeOutcome.UNSUPPORTED)
        chat = await self._prompts.as_chat(request.body, self._api, self._worker)
        chat |= (
            self._defaults | self._rules.sampling_of(self._api, request.body) | request.body.only(["model"])
        )
        chat |= {"stream": True, "stream_options": {"include_usage": True}}
        raw = msgspec.json.encode({name: value for name, value in chat.items() if value is not None})
        return replace(request, api=CHAT, body=await Body.read(raw, sys.maxsize, self._slicer, None))

    def _continuation(self, request: Request, cut: Cut) -> Continuation:
        api, body, count, kept = request.api, request.body, len(cut.token_ids), pack_tokens(cut.token_ids)
        tokens = self._prompt + kept
        changes = self._rules.continuing(api, body, unpack_tokens(tokens), self._tokenizer.decode(kept))
        if changes is None:
            raise NotResumableError(ResumeOutcome.UNSUPPORTED)
        max_tokens = self._max_tokens and self._max_tokens - count
        if max_tokens:
            names = [name for name in api.max_tokens_fields if body.count(name)] or api.max_tokens_fields[:1]
            changes |= dict.fromkeys(names, max_tokens)
        if least := body.count("min_tokens"):
            changes["min_tokens"] = max(0, least - count)

        shape, kind = self._resumption.shape, self._worker.facts.kind
        original = shape.prompts.get(kind) or MemoizedPrompt(b"")
        prompt = MemoizedPrompt(tokens, original.adapter, original.salt)
        prompt.is_exact = True
        return Continuation(
            replace(request, body=body.amended(changes)),
            replace(shape, prompts=shape.prompts | {kind: prompt}, max_tokens=max_tokens),
            cut,
            prompt.length,
            self._tokenizer,
            wants_running_usage=bool((body.get("stream_options") or {}).get("continuous_usage_stats")),
        )


def _as_refusal(error: Exception) -> NotResumableError:
    """Any other error means that the old engine accepted a request that we cannot read."""
    if isinstance(error, NotResumableError):
        return NotResumableError(error.outcome)
    is_busy = isinstance(error, NoTokensError)
    return NotResumableError(ResumeOutcome.TOKENS_UNKNOWN if is_busy else ResumeOutcome.UNSUPPORTED)


def _stop_strings(stop: object) -> list[str]:
    stops = [each for each in (stop if isinstance(stop, list) else [stop]) if isinstance(each, str) and each]
    if sum(map(len, stops)) > _MAX_STOP_CHARACTERS:
        raise NotResumableError(ResumeOutcome.UNSUPPORTED)
    return stops
