"""What describes an inference API, and the five that every engine has. The rest are in `other_apis.py`."""

from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any

from kvrouter.router.protocol.error_formats import AnthropicErrorFormat, ErrorFormat, ResponsesErrorFormat
from kvrouter.router.protocol.resume.choices import ChoicesStream
from kvrouter.router.protocol.resume.client_stream import ClientStream
from kvrouter.router.protocol.resume.messages import MessagesStream
from kvrouter.router.protocol.resume.responses import ResponsesStream


class PromptForm(Enum):
    """What an API's prompt looks like, which decides how the router tokenizes it."""

    TEXT = auto()
    """Text or token ids, or a batch of either."""
    CHAT = auto()
    TEXT_OR_CHAT = auto()
    CONVERTED = auto()
    """A conversation in the API's own format, which the engine first converts to a chat."""
    TEXT_OR_IDS = auto()
    """SGLang's own form: text in one field or token ids in another, or a batch of either."""
    UNREAD = auto()
    """The router only estimates its length, so the request is routed by load."""


@dataclass(frozen=True, slots=True, eq=False, kw_only=True)
class Api:
    """One inference route. The defaults are those of OpenAI's chat API."""

    name: str
    path: str
    summary: str
    """One line for /docs."""
    example: dict[str, Any]
    """A small request body for /docs. It names no model, since that depends on the fleet."""
    prompt_field: str
    prompt_form: PromptForm = PromptForm.CHAT
    takes_form: bool = False
    """The body is multipart/form-data, and not JSON."""
    count_path: str | None = None
    """The API's route that counts a request's prompt tokens without running it."""
    max_tokens_fields: tuple[str, ...] = ("max_tokens", "max_completion_tokens")
    """The fields that limit the output. Every engine knows the first, and a later one takes precedence.

    An API with none generates no text.
    """
    sampling_field: str | None = None
    """The field that holds the sampling settings, such as the limit and `n`, if they are not at the top."""
    seed_field: str = "seed"
    has_choices: bool = False
    """A request may ask for `n` outputs."""
    runs_model: bool = True
    """Otherwise the engine's front end answers, with no use of its scheduler or its cache."""
    can_split: bool = True
    """Whether prefill and decode may run on different workers."""
    stateful_fields: tuple[str, ...] = ()
    """Fields that we refuse, because they use or create state that only one worker would have."""
    errors: ErrorFormat = field(default_factory=ErrorFormat)
    client_stream: type[ClientStream] | None = None
    """Reads and writes the events of its streams. Without one, a stream is never resumed."""
    stop_field: str = "stop"
    default_max_tokens: int | None = None
    """The limit on the output of a request that has none of the `max_tokens_fields`."""

    @property
    def generates_text(self) -> bool:
        return bool(self.max_tokens_fields)


_HELLO = [{"role": "user", "content": "Hello"}]

CHAT = Api(
    name="chat",
    path="/v1/chat/completions",
    summary="Continue a conversation (OpenAI Chat Completions)",
    example={"messages": _HELLO, "max_tokens": 16},
    prompt_field="messages",
    has_choices=True,
    client_stream=ChoicesStream,
)
COMPLETIONS = Api(
    name="completions",
    path="/v1/completions",
    summary="Continue a text (OpenAI Completions)",
    example={"prompt": "Once upon a time", "max_tokens": 16},
    prompt_field="prompt",
    prompt_form=PromptForm.TEXT,
    has_choices=True,
    client_stream=ChoicesStream,
    default_max_tokens=16,
)
RESPONSES = Api(
    name="responses",
    path="/v1/responses",
    summary="Create a response (OpenAI Responses)",
    example={"input": "Hello", "max_output_tokens": 16},
    prompt_field="input",
    prompt_form=PromptForm.CONVERTED,
    max_tokens_fields=("max_output_tokens",),
    stateful_fields=("conversation", "background"),
    errors=ResponsesErrorFormat(),
    client_stream=ResponsesStream,
)
MESSAGES = Api(
    name="messages",
    path="/v1/messages",
    summary="Continue a conversation (Anthropic Messages)",
    example={"messages": _HELLO, "max_tokens": 16},
    prompt_field="messages",
    prompt_form=PromptForm.CONVERTED,
    count_path="/v1/messages/count_tokens",
    max_tokens_fields=("max_tokens",),
    errors=AnthropicErrorFormat(),
    client_stream=MessagesStream,
    stop_field="stop_sequences",
)
EMBEDDINGS = Api(
    name="embeddings",
    path="/v1/embeddings",
    summary="Embed a text (OpenAI Embeddings)",
    example={"input": "Hello"},
    prompt_field="input",
    prompt_form=PromptForm.TEXT_OR_CHAT,
    max_tokens_fields=(),
    can_split=False,
)

APIS = {api.path: api for api in (CHAT, COMPLETIONS, RESPONSES, MESSAGES, EMBEDDINGS)}


def error_api_for(path: str) -> Api:
    """The API whose error format a client expects on this path, which need not be a route."""
    return MESSAGES if path.startswith(MESSAGES.path) else CHAT
