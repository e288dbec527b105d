"""How a reply is continued on SGLang: a completion from token ids, and a chat from its text."""

import re
from collections.abc import Sequence

from kvrouter.router.engines.facts import release_of
from kvrouter.router.engines.resume_rules import ASK_FOR_IDS, ResumeRules
from kvrouter.router.protocol.apis import COMPLETIONS, MESSAGES, RESPONSES, Api
from kvrouter.router.protocol.body import Body
from kvrouter.router.protocol.resume.events import Json

_FIRST_WITH_IDS = (1, 0, 1)
_TOKEN_IDS = re.compile(rb',"token_ids":\[[^\]]*\]')
_RESPONSES_TEMPERATURE = 0.7
_COMMON_FIELDS = ("temperature", "top_p", "top_k", "cache_salt")


class SglangResumeRules(ResumeRules):
    counts_markers_as_reasoning = True
    penalties = ("repetition_penalty", "custom_logit_processor")
    chat_fields = {  # noqa: RUF012
        MESSAGES: _COMMON_FIELDS,
        RESPONSES: (*_COMMON_FIELDS, "min_p", "priority", "extra_key", "session_id"),
    }

    prompt_ids_start = re.compile(rb',"prompt_token_ids":(?=\[)')
    no_prompt_ids = b""

    def streams_ids(self, api: Api, version: str | None) -> bool:
        """A streamed chat that asks for ids is refused."""
        return api is COMPLETIONS and (release_of(version) or ()) >= _FIRST_WITH_IDS

    def without_token_ids(self, events: bytes) -> bytes:
        return _TOKEN_IDS.sub(b"", events)

    def defaults_of(self, api: Api, generation_config: Json | None) -> Json:
        if api is COMPLETIONS or generation_config is None:
            return {}
        defaults = {"repetition_penalty": generation_config.get("repetition_penalty")}
        if api is RESPONSES and "temperature" not in generation_config:  # A chat would get 1.
            defaults["temperature"] = _RESPONSES_TEMPERATURE
        return defaults

    def continuing(self, api: Api, body: Body, token_ids: Sequence[int], text: str) -> Json | None:
        """A chat could take `input_ids`, but its reasoning parser learns its state only from the text."""
        counting = {"stream_options": (body.get("stream_options") or {}) | {"continuous_usage_stats": True}}
        if api is COMPLETIONS:
            return {"prompt": token_ids, **ASK_FOR_IDS, **counting}
        messages = body.get("messages")
        if not messages or messages[-1]["role"] == "assistant" or body.get("input_ids"):
            return None
        partial = {"role": "assistant", "content": text}
        return {"messages": [*messages, partial], "continue_final_message": True, **counting}
