"""Streams of the chat and completions APIs. A new engine's events pass, edited to fit."""

from collections.abc import Iterator

from kvrouter.router.protocol.resume.client_stream import ClientStream
from kvrouter.router.protocol.resume.events import Event, Json, Kind, Piece
from kvrouter.router.protocol.resume.outcomes import NotResumableError, ResumeOutcome
from kvrouter.router.protocol.sse import encode_event

# Some releases send reasoning under both names.
_REASONING_FIELDS = ("reasoning", "reasoning_content")
_KNOWN_FIELDS = frozenset({"role", "content", "tool_calls", *_REASONING_FIELDS})


class ChoicesStream(ClientStream):
    @staticmethod
    def read(fields: Json) -> Event:
        event = Event(fields, prompt_tokens=(fields.get("usage") or {}).get("prompt_tokens"))
        for choice in fields["choices"]:
            if "delta" in choice:
                event.pieces += _pieces_of(choice["delta"])
                event.is_opening = bool(choice["delta"].get("role")) and not event.pieces
            elif choice["text"]:
                event.pieces.append(Piece(Kind.TEXT, choice["text"]))
            event.finish_reason, event.token_ids = choice.get("finish_reason"), choice.get("token_ids")
        return event

    def end(self, finish: Event, usage: Json | None) -> Iterator[bytes]:
        yield encode_event(b"[DONE]")

    def _events_for(self, event: Event) -> Iterator[Json]:
        fields = event.fields | {
            name: self._opening[name] for name in ("id", "created") if name in self._opening
        }
        if not fields["choices"]:
            yield fields
        elif event.pieces or event.finish_reason or not self._opening:
            choice = dict(fields["choices"][0])
            if "delta" in choice:
                choice["delta"] = self._delta(choice["delta"], event.pieces)
            else:
                choice["text"] = "".join(piece.text for piece in event.pieces)
            yield fields | {"choices": [choice]}

    def _delta(self, sent: Json, pieces: list[Piece]) -> Json:
        delta = {name: value for name, value in sent.items() if not value}
        if sent.get("role") and not self._opening:
            delta["role"] = sent["role"]
        calls: dict[int, Json] = {}
        for piece in pieces:
            if piece.kind is Kind.CALL:
                calls[piece.detail["index"]] = piece.detail | {"function": {"name": piece.text}}
            elif piece.kind is Kind.ARGUMENTS:
                function = calls.setdefault(piece.detail, {"index": piece.detail, "function": {}})["function"]
                function["arguments"] = function.get("arguments", "") + piece.text
            else:
                for name in piece.detail if piece.kind is Kind.REASONING else ("content",):
                    delta[name] = (delta.get(name) or "") + piece.text
        return delta | {"tool_calls": list(calls.values())} if calls else delta


def _pieces_of(delta: Json) -> Iterator[Piece]:
    if any(value and name not in _KNOWN_FIELDS for name, value in delta.items()):
        raise NotResumableError(ResumeOutcome.UNSUPPORTED)
    if names := tuple(filter(delta.get, _REASONING_FIELDS)):
        yield Piece(Kind.REASONING, delta[names[0]], names)
    if delta.get("content"):
        yield Piece(Kind.TEXT, delta["content"])
    for call in delta.get("tool_calls") or ():
        function = call.get("function") or {}
        if function.get("name"):
            yield Piece(Kind.CALL, function["name"], call)
        elif call.get("id"):  # Its name would follow, and we could not tell it from a new call.
            raise NotResumableError(ResumeOutcome.UNSUPPORTED)
        if function.get("arguments"):
            yield Piece(Kind.ARGUMENTS, function["arguments"], call["index"])
