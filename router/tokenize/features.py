"""Names the features that a request uses, such as tools. Spot checks judge each set of features separately.

The names come from fixed lists, never from the client, because they appear in warnings.
"""

from kvrouter.router.engines.prompts.chat import FROM_RESPONSES, Json
from kvrouter.router.engines.prompts.messages_api import is_thinking_off
from kvrouter.router.protocol.apis import Api
from kvrouter.router.tokenize.fields import CHAT_OPTIONS

Features = frozenset[str]

_PROMPT_FIELDS = ("messages", "prompt", FROM_RESPONSES)
_KNOWN_OPTIONS = frozenset({"suffix", *CHAT_OPTIONS})
_DEFAULTS = {"add_generation_prompt": True, "parallel_tool_calls": True, "tool_choice": "auto"}

_CONVERTED_OPTIONS = (
    "tools",
    "tool_choice",
    "thinking",
    "reasoning",
    "output_config",
    "text",
    "chat_template_kwargs",
)
_ROLES_AND_TYPES = (
    *("system", "developer", "thinking", "reasoning", "tool_result", "tool_reference", "search_result"),
    *("tool_addition", "tool_removal", "function_call", "custom_tool_call", "tool_search_output"),
)
# A message holds blocks, and a tool result among them holds blocks of its own.
_BLOCK_DEPTH = 3


def features_of(request: Json) -> Features:
    """For a completion or a chat. A field with its default value is no feature."""
    features = ["chat" if "messages" in request else "text"]
    for name, value in request.items():
        if name in _PROMPT_FIELDS:
            continue
        if name not in _KNOWN_OPTIONS:
            features.append("other_fields")
        elif value != _DEFAULTS.get(name):
            features.append("tool_choice_none" if (name, value) == ("tool_choice", "none") else name)
    if "messages" not in request:
        return frozenset(features)
    for message in request["messages"]:
        if isinstance(message.get("content"), list):
            features.append("parts")
        if len(message) > 2 or message["role"] == "developer":
            features.append("rich_messages")
    if request["messages"][-1]["role"] == "assistant":
        features.append("assistant_last")
    return frozenset(features)


def conversion_features_of(api: Api, request: Json) -> Features:
    """For a Messages or Responses request."""
    features = {api.name, *(name for name in _CONVERTED_OPTIONS if request.get(name))}
    if is_thinking_off(request):
        features.add("thinking_off")
    blocks = [request.get(api.prompt_field)]
    for _ in range(_BLOCK_DEPTH):
        found = [each for some in blocks if isinstance(some, list) for each in some if isinstance(each, dict)]
        labels = (each.get("role") or each.get("type") for each in found)
        features.update(label for label in labels if label in _ROLES_AND_TYPES)
        blocks = [each.get("content") for each in found]
    return frozenset(features)
