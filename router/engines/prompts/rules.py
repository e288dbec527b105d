"""What the router must know of an engine to give a request the same tokens as the engine does."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from msgspec import Struct, structs

from kvrouter.router.engines.facts import release_of
from kvrouter.router.engines.prompts.chat import Json, RenderedChat
from kvrouter.router.engines.prompts.template import ChatTemplate
from kvrouter.router.protocol.apis import Api
from kvrouter.router.protocol.body import Body


class ConversionOptions(Struct, frozen=True):
    """What an engine's conversions depend on, apart from the request. A subclass adds the fields."""

    def alternatives(self) -> Iterator[Json]:
        """Changes to try if a worker's tokens differ from ours, as when it was given another template."""
        return ({name: not value} for name, value in structs.asdict(self).items() if isinstance(value, bool))


class PromptRules:
    """With the defaults, the router asks a worker's /tokenize route for the tokens of every text and chat."""

    # Tokenizing in the router

    tokenizes_locally = False
    """`render` gives the same text as the engine, so the router may load the model's tokenizer."""
    obeys_add_special_tokens = False
    token_ids_field: str | None = None
    """A field of a chat request that holds token ids, and takes the place of its messages."""

    def render(self, request: Json, template: ChatTemplate) -> RenderedChat:
        """The prompt text of a chat. It must not change `request`."""
        variables = {
            "messages": request["messages"],
            "tools": request.get("tools"),
            "add_generation_prompt": True,
        }
        return RenderedChat(template.render(variables))

    # Converting other APIs' requests to chats

    conversions: Mapping[Api, Callable[[Json, Any], Json]] = {}
    """Each takes a request and the `conversion_options`. A request without one is routed by load alone."""

    def conversion_options(
        self, templates: Mapping[str, ChatTemplate], version: str | None
    ) -> ConversionOptions:
        """`templates` are the model's, by name. There are none while its tokenizer is not loaded."""
        return ConversionOptions()

    # Asking a worker

    def render_path(self, api: Api, request: Json) -> str | None:
        """A route that tokenizes this request exactly as inference does. It is preferred to /tokenize."""
        return None

    def required_fields(self, api: Api, body: Body) -> Json:
        """Fields that do not affect the prompt, but without which `render_path` refuses a request."""
        return {}

    def media_render_fields(self, body: Body, version: str | None) -> Json | None:
        """The fields with which `render_path` also names a prompt's media. None if that is not cheap."""
        return None

    def tokenize_body(self, request: Json, has_template: bool) -> Json:
        """What to send to /tokenize for a completion or chat."""
        return request

    def as_tokenize_reads(self, request: Json) -> Json:
        """The request as /tokenize understands it, so that its tokens can be compared with ours."""
        return request

    # The prefix cache

    def adapter_of(self, api: Api, body: Body, selected: str | None) -> str | None:
        """The LoRA adapter under which a prompt is cached. `selected` is that of the model's name."""
        return selected

    first_with_salt: Mapping[Api, tuple[int, ...]] | None = None
    """The routes that take a salt, each with the first release that does. None if they all do."""

    def takes_salt(self, api: Api, version: str | None) -> bool:
        """Whether `cache_salt` divides the cache on this route, and shows in the KV events."""
        first = () if self.first_with_salt is None else self.first_with_salt.get(api)
        return first is not None and (release_of(version) or first) >= first

    def shares_text_before_media(self, version: str | None) -> bool:
        """Whether the text before a prompt's first image can hit blocks that other requests cached."""
        return True
