"""The tracing interface that the request path uses. Spans are None unless traces are exported."""

from collections.abc import Mapping
from typing import Protocol

from kvrouter.router.http.headers import Headers

Attributes = Mapping[str, str | int | float]


class Span(Protocol):
    def child(self, name: str, attributes: Attributes | None = None, is_client: bool = False) -> "Span": ...

    def inject(self, headers: Headers) -> Headers:
        """The headers plus this span's trace context, which makes it the parent of the engine's spans."""

    def note(self, attributes: Attributes) -> None: ...

    def end(self, error: str | None = None) -> None:
        """Safe to repeat. `error` is a code, since a message may quote the request."""


class Tracer(Protocol):
    def begin(self, route: str, headers: Headers) -> Span:
        """Starts a request's span, as a child of the client's if the headers carry a trace context."""
