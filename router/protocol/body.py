"""A client's JSON body. Top-level fields can be read and edited; all other values stay byte for byte."""

import codecs
import json
import re
from collections.abc import Callable, Collection, Generator, Iterator, KeysView, Mapping
from contextlib import suppress
from itertools import islice
from typing import Any

import msgspec
from msgspec import Raw

from kvrouter.events.time_slicer import TimeSlicer
from kvrouter.router.errors import ApiError
from kvrouter.router.http.connection import Payload as Payload
from kvrouter.router.http.errors import UNREADABLE
from kvrouter.router.protocol.nesting import SLICE_BYTES, measure

_decode_fields = msgspec.json.Decoder(dict[str, Raw]).decode

# Decoding holds up every other request, for a time that grows with the number of values.
_SMALL_BYTES = 512 * 1024
_MAX_VALUES = 400_000
_MAX_CONTAINERS = 50_000
_MAX_BRACKETS = 1_600_000
_REST_S = 0.002
_KEPT_FIELDS = 128
_KEPT_FIELD_BYTES = 256
_WHITE_SPACE = b" \t\r\n"
# An escaped backslash, a whole surrogate pair, or half of one.
_ESCAPES = re.compile(
    rb"""\\(?: \\ | u[dD][89abAB][0-9a-fA-F]{2} \\u[dD][c-fC-F][0-9a-fA-F]{2}
    | (?P<lone>u[dD][89a-fA-F][0-9a-fA-F]{2}) )""",
    re.VERBOSE,
)
_PAIR_BYTES = 12

# These name hosts that the engine would dial, or overrule the rank that we chose.
_ROUTER_FIELDS = frozenset(
    {
        "kv_transfer_params",
        "ec_transfer_params",
        "bootstrap_host",
        "bootstrap_port",
        "bootstrap_room",
        "bootstrap_pair_key",
        "decode_tp_size",
        "data_parallel_rank",
        "routed_dp_rank",
        "disagg_prefill_dp_rank",
    }
)
# vLLM reads hand-off data from these too. The report mode announces hits as copies that are never removed.
_ROUTER_EXTRAS = frozenset({"kv_transfer_params", "ec_transfer_params", "kv_cache_report_mode"})
DEFAULT_DEPTH = 128


def checks(raw: bytes, max_depth: int) -> Iterator[None]:
    """What must hold before `raw` is parsed, in short steps. Raises ApiError."""
    # The parser checks the UTF-8 only of values that it decodes, and we leave most as they are.
    if len(raw) > SLICE_BYTES or not raw.isascii():
        decode = codecs.getincrementaldecoder("utf-8")().decode
        for at in range(0, len(raw), SLICE_BYTES):
            try:
                decode(raw[at : at + SLICE_BYTES])
            except UnicodeDecodeError as error:
                message = f"The request body is not valid UTF-8: {error.reason}."
                raise ApiError(400, "invalid_json", message) from None
            yield
    if len(raw) <= _SMALL_BYTES and raw.count(b"[") + raw.count(b"{") <= max_depth:
        return
    for shape in measure(raw):
        if shape.depth > max_depth:
            raise ApiError(
                400, "invalid_json", f"The request body is nested more than {max_depth} levels deep."
            )
        if shape.fields > _MAX_VALUES:
            raise ApiError(400, "too_many_fields", f"The request body has more than {_MAX_VALUES} fields.")
        if shape.brackets > _MAX_BRACKETS:
            raise ApiError(400, "too_many_fields", "The request body has too many values.")
        yield


def _split(raw: bytes) -> dict[str, Raw]:
    try:
        return _decode_fields(raw)
    except UNREADABLE as error:
        if len(raw) > _SMALL_BYTES:
            raise ApiError(400, "invalid_json", f"The request body is not a JSON object: {error}") from None
    try:  # vLLM also takes NaN.
        fields = json.loads(raw.decode())
        if isinstance(fields, dict):
            return {key: Raw(json.dumps(value).encode()) for key, value in fields.items()}
    except (ValueError, RecursionError) as error:
        raise ApiError(400, "invalid_json", f"The request body is not valid JSON: {error}") from None
    raise ApiError(400, "invalid_json", "The request body must be a JSON object.")


def _without_lone_surrogates(raw: bytes) -> Generator[None, None, bytes]:
    """Puts U+FFFD for half an emoji, as is left when JavaScript cuts a string. Both engines refuse one."""
    pieces, at = [], 0
    while at < len(raw):
        start, end = at, at + SLICE_BYTES
        piece = bytearray(raw[start : end + _PAIR_BYTES])
        for escape in _ESCAPES.finditer(raw, start, end + _PAIR_BYTES):
            if escape.start() >= end:
                break
            at = escape.end()
            if escape["lone"]:
                piece[escape.start() - start : at - start] = rb"\ufffd"
        at = max(at, end)
        pieces.append(piece[: at - start])
        yield
    return b"".join(pieces)


def _decode(value: Raw) -> Any:
    with suppress(*UNREADABLE):
        return msgspec.json.decode(value)
    return None


class Body:
    __slots__ = ("_complex", "_fields", "_on_release", "_values", "raw")

    def __init__(self, raw: bytes = b"{}", max_depth: int = DEFAULT_DEPTH) -> None:
        """Drops the fields that are the router's to set. Raises ApiError unless `raw` is a JSON object."""
        self._fields: dict[str, Raw] = {}
        self._values: dict[str, Any] = {}
        self._complex: set[str] = set()
        self._on_release: Callable[[], None] | None = None
        for _ in self._load(raw, max_depth):
            pass

    @classmethod
    async def read(
        cls, raw: bytes, max_depth: int, slicer: TimeSlicer, on_release: Callable[[], None]
    ) -> "Body":
        """The same, but a large body is read in steps, between which other requests run."""
        if len(raw) <= SLICE_BYTES:
            body = cls(raw, max_depth)
        else:
            body = cls()
            # A thread would hold the interpreter, and the loop would wait for it at each call.
            await slicer.run(body._load(raw, max_depth))
            # Its prompt is decoded next, in one step. Between two of those, other requests get several turns.
            await slicer.pause(_REST_S if len(raw) > _SMALL_BYTES else 0)
        body._on_release = on_release
        return body

    def drop_decoded(self) -> None:
        """Once the prompt has been read, its decoded text is only a second copy."""
        self._values = {}

    def release(self) -> None:
        """Call it once the body will not be sent again. Only short fields can be read afterwards."""
        fields = islice(self._fields.items(), _KEPT_FIELDS)
        self._fields = {key: value.copy() for key, value in fields if len(value) <= _KEPT_FIELD_BYTES}
        self.raw, self._values = b"", {}
        if self._on_release:
            self._on_release()

    def _load(self, raw: bytes, max_depth: int) -> Iterator[None]:
        self.raw = raw = raw.removeprefix(b"\xef\xbb\xbf")
        yield from checks(raw, max_depth)
        fields = None
        with suppress(*UNREADABLE):
            fields = _decode_fields(raw)
        if fields is None:
            self.raw = yield from _without_lone_surrogates(raw)
            yield
            fields = _split(self.raw)
        self._fields = fields
        dropped_extras = "vllm_xargs" in fields and self._drop_extras()
        if dropped_extras or not _ROUTER_FIELDS.isdisjoint(fields):
            yield
            kept = {key: value for key, value in fields.items() if key not in _ROUTER_FIELDS}
            self.raw = msgspec.json.encode(kept)
            yield
            self._fields = _split(self.raw)  # Or the old views would keep a second copy.
        if len(self.raw) > _SMALL_BYTES:
            yield from self._find_complex()

    def _drop_extras(self) -> bool:
        """True if `raw` has to be written again."""
        extras = bytes(self._fields["vllm_xargs"])
        if extras.startswith(b"{"):  # Anything else the engine will refuse, in its own words.
            arguments = _split(extras)
            if not _ROUTER_EXTRAS.isdisjoint(arguments):
                kept = {key: value for key, value in arguments.items() if key not in _ROUTER_EXTRAS}
                self._fields["vllm_xargs"] = Raw(msgspec.json.encode(kept))
                return True
        # The field may be there twice, and we have seen only the last. Writing is quicker than comparing.
        if len(self.raw) > _SMALL_BYTES:
            return True
        written = msgspec.json.encode(self._fields)
        return self.raw.translate(None, _WHITE_SPACE) != written.translate(None, _WHITE_SPACE)

    def _find_complex(self) -> Iterator[None]:
        for key, value in self._fields.items():
            yield
            if len(value) > _SMALL_BYTES:
                view, values, containers = memoryview(value), 0, 0
                for at in range(0, len(view), SLICE_BYTES):
                    piece = bytes(view[at : at + SLICE_BYTES])
                    if b"," in piece or b"{" in piece:  # Far quicker than counting, and false of base64.
                        values += piece.count(b",")
                        containers += piece.count(b'{"') + piece.count(b"],")
                    yield
                if values > _MAX_VALUES or containers > _MAX_CONTAINERS:
                    self._complex.add(key)

    def __contains__(self, key: str) -> bool:
        return key in self._fields

    def names(self) -> KeysView[str]:
        return self._fields.keys()

    def has_any(self, keys: Collection[str]) -> bool:
        return not self._fields.keys().isdisjoint(keys)

    def only(self, keys: Collection[str]) -> dict[str, Any]:
        """Those of these fields that have a value."""
        return {key: value for key in keys if key in self._fields and (value := self.get(key)) is not None}

    def is_too_complex(self, key: str) -> bool:
        return key in self._complex

    def get(self, key: str) -> Any:
        """A field's value, or None if it is absent, unreadable or too complex. Do not change it."""
        if key not in self._fields or key in self._complex:
            return None
        if key not in self._values:
            self._values[key] = _decode(self._fields[key])
        return self._values[key]

    def text(self, key: str) -> str | None:
        value = self.get(key) if key in self._fields else None
        return value if isinstance(value, str) else None

    def count(self, key: str) -> int | None:
        """A field that is a whole number above 0. Engines also accept `2.0` and `"2"`."""
        value = self.get(key) if key in self._fields else None
        try:
            return int(value) if value is not None and int(value) > 0 else None
        except (TypeError, ValueError, OverflowError):
            return None

    def edited(self, changes: Mapping[str, object], without: Collection[str] = ()) -> Payload:
        fields = {**self._fields, **changes}
        for key in without:
            fields.pop(key, None)
        if len(self.raw) <= SLICE_BYTES:
            return msgspec.json.encode(fields)
        pieces: list[bytes | memoryview] = [b"{"]
        for key, value in list(fields.items()):
            if isinstance(value, Raw) and len(value) > SLICE_BYTES:
                pieces += msgspec.json.encode(key) + b":", memoryview(value), b","
                del fields[key]
        if not fields and len(pieces) > 1:
            pieces.pop()
        return [*pieces, msgspec.json.encode(fields)[1:]]
