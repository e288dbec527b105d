"""What the request path needs of tracing. It has none of these unless traces are exported."""

from collections.abc import Mapping
from typing import Protocol

from kvrouter.router.http.headers import Headers

Attributes = Mapping[str, str | int | float]


class Span(Protocol):
    def child(self, name: str, attributes: Attributes | None = None, calls_out: bool = False) -> "Span": ...

    def carried_by(self, headers: Headers) -> Headers:
        """The headers, with this span as the parent of whatever their receiver does."""

    def note(self, attributes: Attributes) -> None: ...

    def end(self, error: str | None = None) -> None:
        """Safe to repeat. `error` is a code, since a message may quote the request."""


class Tracer(Protocol):
    def begin(self, route: str, headers: Headers) -> Span:
        """A request's own span, under the client's if the headers name one."""
