"""The chat request that vLLM makes of an embeddings request that holds a conversation."""

from kvrouter.router.tokenize.chat import Json
from kvrouter.router.tokenize.template_features import TemplateFeatures

_OPTIONS = (
    "add_generation_prompt",
    "continue_final_message",
    "add_special_tokens",
    "chat_template",
    "chat_template_kwargs",
)


def is_conversation(value: object) -> bool:
    """Whether `input` holds messages, or a batch of them, and not text or ids."""
    for _ in range(2):
        if isinstance(value, list) and value:
            value = value[0]
    return isinstance(value, dict) and "role" in value


def to_chat(request: Json, kind: str, features: TemplateFeatures) -> Json:
    messages = request.get("messages") or request["input"]
    return {
        "add_generation_prompt": False,
        **{key: request[key] for key in _OPTIONS if key in request},
        "messages": messages[0] if isinstance(messages[0], list) else messages,
    }
