"""The items of a stored response. A run of items is held as a JSON array without its brackets."""

from collections.abc import Iterator
from typing import Any

import msgspec
from msgspec import Raw
from xxhash import xxh3_128_hexdigest

from kvrouter.router.errors import ApiError
from kvrouter.router.protocol.body import Body

PREVIOUS_ID = "previous_response_id"
Fields = dict[str, Raw]

decode_fields = msgspec.json.Decoder(Fields).decode
_decode_items = msgspec.json.Decoder(list[Fields]).decode
_encode = msgspec.json.encode


def input_of(body: Body) -> bytes | None:
    """None if `input` is of a type that the API does not have."""
    sent = bytes(body.undecoded("input")) if "input" in body else b"null"
    if sent[:1] == b'"':
        return b'{"role":"user","content":%b}' % sent
    if sent[:1] == b"[":
        return sent[1:-1].strip()
    return b"" if sent == b"null" else None


def output_of(response: Fields) -> bytes:
    """The output, as any engine takes it back as input."""
    items = msgspec.json.decode(response["output"], type=list[dict[str, Any]])
    for item in items:
        if item.get("content") or item.get("summary"):
            item.pop("encrypted_content", None)  # SGLang's repeats the text, and vLLM refuses any.
    return _encode([{key: value for key, value in item.items() if value is not None} for item in items])[1:-1]


def with_input(body: Body, runs: list[bytes]) -> bytes:
    """The request that has these items as its input, and needs no stored response."""
    others = {name: body.undecoded(name) for name in body.names() if name not in ("input", PREVIOUS_ID)}
    pieces = [piece for run in runs if run for piece in (b",", run)][1:]
    return b"".join([b'{"input":[', *pieces, b"]," if others else b"]", _encode(others)[1:]])


class ItemList:
    """What `GET /v1/responses/{id}/input_items` pages through."""

    def __init__(self, response_id: str) -> None:
        self._response_id = response_id
        self._items: list[tuple[str, Fields]] = []

    def read(self, runs: list[bytes]) -> Iterator[None]:
        """Yields wherever the event loop may run other requests."""
        seen: set[str] = set()
        for run in runs:
            for item in _decode_items(b"[%b]" % run):
                item_id = _value(item, "id")
                if not isinstance(item_id, str) or item_id in seen:  # A page begins after an id.
                    item_id = "msg_" + xxh3_128_hexdigest(_encode([self._response_id, len(seen)]))
                seen.add(item_id)
                self._items.append((item_id, item))
                yield

    def page(self, after: str | None, limit: int, is_newest_first: bool) -> bytes:
        items = self._items[::-1] if is_newest_first else self._items
        ids = [item_id for item_id, _ in items]
        if after and after not in ids:
            raise ApiError(400, "invalid_parameter", f"The response has no item '{after[:200]}'.", "after")
        start = ids.index(after) + 1 if after else 0
        shown = [_in_full(*each) for each in items[start : start + limit]]
        first, last = (shown[0]["id"], shown[-1]["id"]) if shown else (None, None)
        has_more = start + limit < len(items)
        return _encode(
            {"object": "list", "data": shown, "first_id": first, "last_id": last, "has_more": has_more}
        )


def _value(item: Fields, name: str) -> Any:
    return msgspec.json.decode(item[name]) if name in item else None


def _in_full(item_id: str, item: Fields) -> dict[str, Any]:
    """A client may send a message in a short form, which the list does not have."""
    full: dict[str, Any] = {"type": "message", "status": "completed", **item, "id": item_id}
    if "role" in item and "content" in item and bytes(item["content"])[:1] == b'"':
        is_output = _value(item, "role") == "assistant"
        part = {"type": "output_text", "annotations": []} if is_output else {"type": "input_text"}
        full["content"] = [{**part, "text": item["content"]}]
    return full
