"""Asks for a stream's usage where the client did not, and takes it out of what the client is sent."""

import re

from kvrouter.router.protocol.apis import CHAT, COMPLETIONS, Api
from kvrouter.router.protocol.body import Body
from kvrouter.router.protocol.outputs import read_output

# A quote inside a JSON string is escaped, so a reply's text cannot match these.
_EVENT_WITH_USAGE = re.compile(rb'(?m)^data: ?(\{[^\r\n]*"usage": ?\{[^\r\n]*)(?:\r?\n){0,2}')
_USAGE_FIELD = re.compile(rb', ?"usage": ?\{[^{}]*(?:\{[^{}]*\}[^{}]*)*\}')
_FIRST_CHOICE = b'"choices":[{'


class HiddenUsage:
    def __init__(self, hides_last: bool, hides_running: bool) -> None:
        self._hides_last = hides_last
        self._hides_running = hides_running

    @classmethod
    def ask(cls, api: Api, body: Body, in_each_event: bool) -> "HiddenUsage | None":
        """Amends a streamed request. None if there is nothing to hide. Other APIs always report usage."""
        options = body.get("stream_options") if "stream_options" in body else None
        options = {} if options is None else options
        if api not in (CHAT, COMPLETIONS) or not isinstance(options, dict):
            return None
        has_asked = options.get("include_usage") not in (None, False)
        in_each_event = in_each_event and options.get("continuous_usage_stats") in (None, False)
        if options.get("include_usage") is True and not in_each_event:
            return None
        asked = {"include_usage": True} | ({"continuous_usage_stats": True} if in_each_event else {})
        body.amend({"stream_options": options | asked})
        return cls(not has_asked, in_each_event)

    def strip(self, events: bytes) -> bytes:
        if self._hides_running and events.count(_FIRST_CHOICE) == events.count(b"\n\n") > 0:
            return _USAGE_FIELD.sub(b"", events)
        return _EVENT_WITH_USAGE.sub(self._strip_event, events)

    def _strip_event(self, event: re.Match[bytes]) -> bytes:
        output = read_output(event[1])
        if not output.choices:
            return b"" if self._hides_last and output.own_usage and not output.error else event[0]
        if self._hides_running:
            return _USAGE_FIELD.sub(b"", event[0])
        self._hides_last = False  # The engine is set to send usage unasked, so its clients may rely on that.
        return event[0]
