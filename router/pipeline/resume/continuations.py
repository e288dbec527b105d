"""Turns an interrupted stream into the requests that could finish it, best first."""

import sys
from collections.abc import Sequence
from dataclasses import replace

import msgspec

from kvrouter.events.time_slicer import TimeSlicer
from kvrouter.events.types import TOKEN_BYTES, pack_tokens
from kvrouter.router.handoff.exchange import Request
from kvrouter.router.pipeline.resume.cuts import CONTEXT_TOKENS, Alignment, Cut, as_generated, runs_of
from kvrouter.router.pipeline.resume.obstacles import is_greedy, why_only_from_start
from kvrouter.router.pipeline.resume.resumption import Resumption
from kvrouter.router.pipeline.resume.splice import Continuation
from kvrouter.router.protocol.apis import CHAT, PromptForm
from kvrouter.router.protocol.body import Body
from kvrouter.router.protocol.resume.events import PROSE, Piece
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
    _prompt: list[int]

    def __init__(self, resumption: Resumption, prompts: PromptReader, slicer: TimeSlicer) -> None:
        self._resumption = resumption
        self._prompts = prompts
        self._slicer = slicer
        self._worker = resumption.worker
        self._rules = resumption.worker.engine.resume_rules
        self._api = api = resumption.request.api
        self._body = body = resumption.request.body.amended({})  # It must outlast an eviction.
        self._request = replace(resumption.request, body=body)
        self._pieces = list(resumption.stream.pieces)
        has_limit = body.has_any(api.max_tokens_fields)
        self._max_tokens = resumption.shape.max_tokens if has_limit else api.default_max_tokens

    async def plan(self) -> list[Continuation]:
        """Raises NotResumableError if there is none."""
        runs = runs_of(self._pieces)
        again = Continuation(self._request, self._resumption.shape, Cut((), runs))
        if not runs:
            return [again]
        can_repeat = is_greedy(self._body) or self._body.get("seed") is not None
        try:
            cuts = await self._cuts(runs, again.cut)
            request = await self._continuable_request()
            planned = [self._continuation(request, cut) if cut.token_ids else again for cut in cuts]
        except (NotResumableError, NoTokensError) as error:
            if can_repeat:
                return [again]
            outcome = error.outcome if isinstance(error, NotResumableError) else ResumeOutcome.TOKENS_UNKNOWN
            raise NotResumableError(outcome) from None
        if is_greedy(self._body):
            return planned
        return planned * _SAMPLED_TRIES + ([again] if can_repeat else [])

    async def _cuts(self, runs: list[Piece], from_start: Cut) -> list[Cut]:
        body, tap = self._body, self._resumption.tap
        if obstacle := why_only_from_start(body, self._rules):
            raise NotResumableError(obstacle)
        has_parser = self._api.prompt_form is not PromptForm.TEXT
        streamed_ids = list(tap.token_ids or ()) if tap else []
        token_ids = await self._load_tokens(runs, streamed_ids, has_parser)
        stops = _stop_strings(body.get(self._api.stop_field))
        # An engine must be left at least one token to generate.
        alignment = Alignment(runs, token_ids, stops, (self._max_tokens or sys.maxsize) - 1)
        hides_special = body.get("skip_special_tokens") is not False
        await self._slicer.run(alignment.align(self._tokenizer, self._prompt, hides_special))

        may_end_in_token = not streamed_ids and stops and self._rules.holds_back_characters
        nearest = alignment.before_last_word() if may_end_in_token else alignment.at_end()
        if not is_greedy(body):
            if any(piece.kind not in PROSE for piece in nearest.overlap):
                raise NotResumableError(ResumeOutcome.TOOL_CALL)
            if sum(len(piece.text) for piece in nearest.overlap) > _SAMPLED_OVERLAP:
                raise NotResumableError(ResumeOutcome.TOKENS_UNKNOWN)
            return [nearest]
        if streamed_ids and not has_parser:
            return [nearest, from_start]
        # A greedy reply repeats itself, so a word of overlap tests the new parser, and our tokens.
        is_certain = streamed_ids or (not body.get("ignore_eos") and alignment.explains(self._pieces))
        tested = alignment.before_last_word() if is_certain else from_start
        # If it comes out differently even from the start, the engine's numerics allow no one right reply.
        cuts = {len(cut.token_ids): cut for cut in (tested, from_start, nearest)}
        return list(cuts.values())

    async def _load_tokens(self, runs: list[Piece], streamed: list[int], has_parser: bool) -> list[int]:
        """Finds the tokenizer and the prompt's tokens, and returns the generated ones."""
        model = self._prompts.tokenizer_for(self._worker.facts)
        if (tokenizer := model.trusted_local) is None:
            raise NotResumableError(ResumeOutcome.TOKENS_UNKNOWN)
        self._tokenizer, self._prompt = tokenizer, self._prompt_ids()
        if has_parser and await model.wraps_answers(tokenizer):
            raise NotResumableError(ResumeOutcome.PARSER_STATE)
        prompt_end = tokenizer.decode(pack_tokens(self._prompt[-CONTEXT_TOKENS:]))
        return streamed or list(
            unpack_tokens(await model.encode_output(tokenizer, as_generated(runs, prompt_end)))
        )

    def _prompt_ids(self) -> list[int]:
        resumption = self._resumption
        if resumption.recorder and resumption.recorder.prompt_ids:
            return msgspec.json.decode(resumption.recorder.prompt_ids, type=list[int])
        ours = resumption.shape.prompts.get(self._worker.facts.kind)
        if not (ours and ours.is_exact and len(ours.tokens) == ours.length * TOKEN_BYTES):
            raise NotResumableError(ResumeOutcome.TOKENS_UNKNOWN)
        if resumption.stream.prompt_tokens not in (None, ours.length):
            raise NotResumableError(ResumeOutcome.PROMPT_MISMATCH)
        return list(unpack_tokens(ours.tokens))

    async def _continuable_request(self) -> Request:
        """No engine takes a partial reply on the APIs that it converts to chats, so we convert them too."""
        if self._api.prompt_form is not PromptForm.CONVERTED:
            return self._request
        if self._api not in self._rules.chat_fields:
            raise NotResumableError(ResumeOutcome.UNSUPPORTED)
        chat = await self._prompts.as_chat(self._body, self._api, self._worker)
        chat |= self._rules.sampling_of(self._api, self._body) | self._body.only(["model"])
        chat |= {"stream": True, "stream_options": {"include_usage": True}}
        raw = msgspec.json.encode({name: value for name, value in chat.items() if value is not None})
        return replace(self._request, api=CHAT, body=await Body.read(raw, sys.maxsize, self._slicer, None))

    def _continuation(self, request: Request, cut: Cut) -> Continuation:
        api, body, count = request.api, request.body, len(cut.token_ids)
        token_ids = [*self._prompt, *cut.token_ids]
        changes = self._rules.continuing(api, body, token_ids, self._text_of(cut.token_ids))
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
        prompt = MemoizedPrompt(pack_tokens(token_ids), original.adapter, original.salt)
        prompt.is_exact = True
        return Continuation(
            replace(request, body=body.amended(changes)),
            replace(shape, prompts=shape.prompts | {kind: prompt}, max_tokens=max_tokens),
            cut,
            len(token_ids),
            self._tokenizer,
            hides_running_usage=not (body.get("stream_options") or {}).get("continuous_usage_stats"),
        )

    def _text_of(self, token_ids: Sequence[int]) -> str:
        return self._tokenizer.decode(pack_tokens(token_ids))


def _stop_strings(stop: object) -> list[str]:
    stops = [each for each in (stop if isinstance(stop, list) else [stop]) if isinstance(each, str) and each]
    if sum(map(len, stops)) > _MAX_STOP_CHARACTERS:
        raise NotResumableError(ResumeOutcome.UNSUPPORTED)
    return stops
