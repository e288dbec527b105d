"""How a reply is continued on vLLM: from token ids, which both of its OpenAI routes take and stream."""

import re
from collections.abc import Sequence

from kvrouter.router.engines.facts import release_of
from kvrouter.router.engines.resume_rules import ASK_FOR_IDS, ResumeRules
from kvrouter.router.protocol.apis import CHAT, COMPLETIONS, MESSAGES, RESPONSES, Api
from kvrouter.router.protocol.body import Body
from kvrouter.router.protocol.resume.events import Habits, Json

# The oldest releases that we have checked. Older ones may stream a chat's ids, but do not take them back.
_FIRST_WITH_IDS = {COMPLETIONS: (0, 11, 0), CHAT: (0, 32, 0)}
_TOKEN_IDS = re.compile(rb'"token_ids": ?\[[^\]]*\]')
# Marks an event that is sent only for its id, since a parser has taken the token's text.
_ID_ALONE = b'"delta":{},"logprobs":null,"finish_reason":null,'
_SHORTEST_EVENT_BYTES = 64
_DEFAULTS = {
    "frequency_penalty": "frequency_penalty",
    "presence_penalty": "presence_penalty",
    "max_new_tokens": "max_tokens",
}
_COMMON_FIELDS = ("temperature", "top_p", "top_k", "cache_salt", "vllm_xargs", "watermarking")


class VllmResumeRules(ResumeRules):
    habits = Habits(signs_thinking=True, always_says_completed=True)
    holds_back_characters = True
    penalties = ("bad_words", "logits_processors", "repetition_detection")
    chat_fields = {  # noqa: RUF012
        MESSAGES: _COMMON_FIELDS,
        RESPONSES: (
            *_COMMON_FIELDS,
            *("min_p", "repetition_penalty", "seed", "logit_bias", "stop_token_ids", "ignore_eos"),
            *("skip_special_tokens", "include_stop_str_in_output", "priority", "session_id"),
        ),
    }

    def streams_ids(self, api: Api, version: str | None) -> bool:
        return api in _FIRST_WITH_IDS and (release_of(version) or ()) >= _FIRST_WITH_IDS[api]

    def without_token_ids(self, events: bytes) -> bytes:
        head, found, rest = events.partition(b'"token_ids":[')
        tail = rest.partition(b"]")[2]
        if found and len(tail) < _SHORTEST_EVENT_BYTES and not head.endswith(_ID_ALONE):
            return head + b'"token_ids":null' + tail  # The hot path: one event, and no regular expression.
        if events.find(_ID_ALONE) >= 0:
            events = b"\n\n".join(each for each in events.split(b"\n\n") if _ID_ALONE not in each)
        return _TOKEN_IDS.sub(b'"token_ids":null', events)

    def defaults_of(self, api: Api, generation_config: Json | None) -> Json:
        return {
            _DEFAULTS[name]: value for name, value in (generation_config or {}).items() if name in _DEFAULTS
        }

    def sampling_of(self, api: Api, body: Body) -> Json:
        """Adds the thinking budget. It stays whole, since the engine counts the reasoning in its prompt."""
        thinking = body.get("thinking") if api is MESSAGES else None
        budget = thinking.get("budget_tokens") if thinking and thinking.get("type") == "enabled" else None
        return super().sampling_of(api, body) | {"thinking_token_budget": budget}

    def continuing(self, api: Api, body: Body, token_ids: Sequence[int], text: str) -> Json:
        """A chat's ids are ignored without a word if it has an image, and by old releases."""
        if api is COMPLETIONS:
            return {"prompt": token_ids, **ASK_FOR_IDS}
        return {"kv_transfer_params": {"prompt_token_ids": token_ids}, **ASK_FOR_IDS}
