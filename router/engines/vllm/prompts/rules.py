"""vLLM's prompt rules."""

from kvrouter.router.engines.facts import release_of
from kvrouter.router.engines.prompts import embeddings_api
from kvrouter.router.engines.prompts.chat import Json
from kvrouter.router.engines.prompts.rules import PromptRules
from kvrouter.router.engines.vllm.prompts import chat, messages_api, options, responses_api
from kvrouter.router.protocol.apis import CHAT, COMPLETIONS, EMBEDDINGS, MESSAGES, RESPONSES, Api
from kvrouter.router.protocol.body import Body
from kvrouter.router.protocol.other_apis import (
    CLASSIFY,
    POOLING,
    RERANK,
    SCORE,
    V1_RERANK,
    V1_SCORE,
    V2_RERANK,
)

# The oldest releases that we have checked. 0.15 leaves the salt out of its events, and 0.24 drops that of
# a Messages request.
_FIRST_WITH_SALT = {
    **dict.fromkeys((CHAT, COMPLETIONS, RESPONSES, EMBEDDINGS), (0, 17, 0)),
    **dict.fromkeys((CLASSIFY, POOLING, RERANK, V1_RERANK, V2_RERANK, SCORE, V1_SCORE), (0, 24, 0)),
    MESSAGES: (0, 28, 0),
}
_FIRST_WITHOUT_TENSORS = (0, 32, 0)


class VllmPromptRules(PromptRules):
    tokenizes_locally = True
    obeys_add_special_tokens = True
    conversions = {  # noqa: RUF012
        MESSAGES: messages_api.to_chat,
        RESPONSES: responses_api.to_chat,
        **dict.fromkeys((EMBEDDINGS, CLASSIFY, POOLING), embeddings_api.to_chat),
    }
    first_with_salt = _FIRST_WITH_SALT
    conversion_options = staticmethod(options.options_for)
    render = staticmethod(chat.render)
    tokenize_body = staticmethod(chat.tokenize_body)
    as_tokenize_reads = staticmethod(chat.as_tokenize_reads)

    def render_path(self, api: Api, request: Json) -> str | None:
        """These routes need --enable-scale-out. /tokenize is as good for a completion without a `suffix`."""
        return None if api is COMPLETIONS and "suffix" not in request else f"{api.path}/render"

    def required_fields(self, api: Api, body: Body) -> Json:
        return {"max_tokens": body.count("max_tokens") or 1} if api is MESSAGES else {}

    def media_render_fields(self, body: Body, version: str | None) -> Json | None:
        """Earlier releases would send back every image's tensors."""
        if (release_of(version) or ()) < _FIRST_WITHOUT_TENSORS:
            return None
        return {"mm_payload": "none", **body.only(("media_io_kwargs", "mm_processor_kwargs"))}
