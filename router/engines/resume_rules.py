"""What the router must know of an engine to continue a reply on it."""

import re
from collections.abc import Mapping

from kvrouter.router.protocol.apis import Api
from kvrouter.router.protocol.body import Body
from kvrouter.router.protocol.resume.events import Habits, Json

ASK_FOR_IDS = {"return_token_ids": True}


class ResumeRules:
    """With the defaults, a reply is only ever generated again from its start."""

    habits = Habits()
    holds_back_characters = False
    """With stop strings, its text lags by a fixed number of characters, so a delta can end inside a token."""
    penalties: tuple[str, ...] = ()
    """Its own fields for sampling rules that count generated tokens and not the prompt's."""

    # Token ids, which we ask for and the client must not see

    token_ids = re.compile(rb'"token_ids": ?\[[^\]]*\]')
    no_token_ids = b'"token_ids":null'
    prompt_ids_start = re.compile(rb'"prompt_token_ids": ?(?=\[)')
    no_prompt_ids = b'"prompt_token_ids":null'

    def streams_ids(self, api: Api, version: str | None) -> bool:
        """Whether `ASK_FOR_IDS` is known to add token ids to this API's stream, and to change no more."""
        return False

    # Continuations

    chat_fields: Mapping[Api, tuple[str, ...]] = {}
    """The sampling fields that it reads on another API, and that have the same name and meaning in a chat."""

    def sampling_of(self, api: Api, body: Body) -> Json:
        """How a request to another API is sampled, as fields of a chat."""
        return body.only(self.chat_fields[api]) | {"stop": body.get(api.stop_field)}

    def continuing(self, api: Api, body: Body, token_ids: list[int], text: str) -> Json | None:
        """The fields that make a completion or chat go on from a partial reply, or None if none do.

        `token_ids` are those of the prompt and the partial reply, and `text` is the partial reply with its
        markup. The new stream must report its prompt's ids or length no later than its first output.
        """
        return None
