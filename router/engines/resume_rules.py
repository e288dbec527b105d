"""What the router must know of an engine to continue a reply on it."""

import re
from collections.abc import Mapping, Sequence

from kvrouter.router.protocol.apis import Api
from kvrouter.router.protocol.body import Body
from kvrouter.router.protocol.resume.events import Habits, Json

ASK_FOR_IDS = {"return_token_ids": True}


class ResumeRules:
    """With the defaults, a reply is only ever generated again from its start."""

    habits = Habits()
    holds_back_characters = False
    """With stop strings, its text lags by a fixed number of characters, so a delta can end inside a token."""
    counts_markers_as_reasoning = False
    """`reasoning_tokens` in its usage includes <think> and </think>."""
    penalties: tuple[str, ...] = ()
    """Its own fields for sampling rules that count generated tokens and not the prompt's."""

    # Token ids, which we ask for and the client must not see

    prompt_ids_start = re.compile(rb'"prompt_token_ids": ?(?=\[)')
    no_prompt_ids = b'"prompt_token_ids":null'

    def streams_ids(self, api: Api, version: str | None) -> bool:
        """Whether `ASK_FOR_IDS` is known to add token ids to this API's stream."""
        return False

    def without_token_ids(self, events: bytes) -> bytes:
        """The events as the engine would have sent them, had we not asked for ids."""
        return events

    # Continuations

    chat_fields: Mapping[Api, tuple[str, ...]] = {}
    """The sampling fields that it reads on another API, and that have the same name and meaning in a chat."""

    def defaults_of(self, api: Api, generation_config: Json | None) -> Json:
        """The fields that it takes from the model's generation_config.json, where they matter to us."""
        return {}

    def sampling_of(self, api: Api, body: Body) -> Json:
        """How a request to another API is sampled, as fields of a chat."""
        return body.only(self.chat_fields[api]) | {"stop": body.get(api.stop_field)}

    def continuing(self, api: Api, body: Body, token_ids: Sequence[int], text: str) -> Json | None:
        """The fields that make a completion or chat go on from a partial reply, or None if none do.

        `token_ids` are those of the prompt and the partial reply, and `text` is the partial reply with its
        markup. The new stream must report its prompt's ids or length no later than its first output.
        """
        return None
