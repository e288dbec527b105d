"""SGLang's prompt rules."""

from kvrouter.router.engines.facts import release_of
from kvrouter.router.engines.prompts import embeddings_api
from kvrouter.router.engines.prompts.rules import PromptRules
from kvrouter.router.engines.sglang.prompts import chat, messages_api, options, responses_api
from kvrouter.router.protocol.apis import CHAT, COMPLETIONS, EMBEDDINGS, MESSAGES, RESPONSES, Api, PromptForm
from kvrouter.router.protocol.body import Body
from kvrouter.router.protocol.other_apis import GENERATE

# 0.5.10 accepts a salt and drops it before its scheduler. 0.5.17 leaves it out of its events.
_FIRST_WITH_SALT = dict.fromkeys((CHAT, COMPLETIONS, RESPONSES, GENERATE), (0, 5, 18)) | {MESSAGES: (1, 0, 1)}


class SglangPromptRules(PromptRules):
    tokenizes_locally = True
    token_ids_field = "input_ids"
    conversions = {  # noqa: RUF012
        MESSAGES: messages_api.to_chat,
        RESPONSES: responses_api.to_chat,
        EMBEDDINGS: embeddings_api.to_chat,
    }
    first_with_salt = _FIRST_WITH_SALT
    conversion_options = staticmethod(options.options_for)
    render = staticmethod(chat.render)
    tokenize_body = staticmethod(chat.tokenize_body)
    as_tokenize_reads = staticmethod(chat.as_tokenize_reads)

    def adapter_of(self, api: Api, body: Body, selected: str | None) -> str | None:
        """Its own routes ignore the model's name, and Messages and Responses ignore `lora_path`."""
        if api.prompt_form is PromptForm.TEXT_OR_IDS:
            selected = None
        return selected or (None if api in (MESSAGES, RESPONSES) else body.text("lora_path"))

    def shares_text_before_media(self, version: str | None) -> bool:
        """From 1.0, SGLang keeps all of such a request's blocks apart from those of plain text."""
        return (release_of(version) or (1,)) < (1,)
