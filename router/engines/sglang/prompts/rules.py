"""SGLang's prompt rules."""

from kvrouter.router.engines.facts import release_of
from kvrouter.router.engines.prompts import embeddings_api
from kvrouter.router.engines.prompts.rules import PromptRules
from kvrouter.router.engines.sglang.prompts import chat, messages_api, options, responses_api
from kvrouter.router.protocol.apis import EMBEDDINGS, MESSAGES, RESPONSES, Api
from kvrouter.router.protocol.body import Body


class SglangPromptRules(PromptRules):
    tokenizes_locally = True
    token_ids_field = "input_ids"
    conversions = {  # noqa: RUF012
        MESSAGES: messages_api.to_chat,
        RESPONSES: responses_api.to_chat,
        EMBEDDINGS: embeddings_api.to_chat,
    }
    conversion_options = staticmethod(options.options_for)
    render = staticmethod(chat.render)
    tokenize_body = staticmethod(chat.tokenize_body)
    as_tokenize_reads = staticmethod(chat.as_tokenize_reads)

    def cache_namespace(self, api: Api, body: Body, adapter: str | None) -> tuple[str | None, str | None]:
        """Messages and Responses ignore `lora_path`, and embeddings ignore `cache_salt`."""
        if not adapter and api not in (MESSAGES, RESPONSES):
            adapter = body.text("lora_path")
        return adapter, None if api is EMBEDDINGS else body.text("cache_salt")

    def shares_text_before_media(self, version: str | None) -> bool:
        """From 1.0, SGLang salts all of a request's blocks with its images."""
        return (release_of(version) or (1,)) < (1,)
