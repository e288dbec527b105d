"""Converts an embeddings request that holds a conversation to a chat."""

from kvrouter.router.engines.prompts.chat import Json

_CHAT_FIELDS = (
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


def to_chat(request: Json, options: object) -> Json:
    messages = request.get("messages") or request["input"]
    return {
        "add_generation_prompt": False,
        **{key: request[key] for key in _CHAT_FIELDS if key in request},
        "messages": messages[0] if isinstance(messages[0], list) else messages,
    }
