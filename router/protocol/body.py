"""A client's JSON body. Top-level fields can be read and edited; all other values stay byte for byte.

Work on a large body is written as generators. They yield wherever the event loop may run other requests.
"""

import codecs
import json
from collections.abc import Callable, Collection, Iterator, KeysView, Mapping
from itertools import islice
from typing import Any

import msgspec
from msgspec import Raw

from kvrouter.events.time_slicer import TimeSlicer
from kvrouter.router.errors import ApiError
from kvrouter.router.http.connection import Payload
from kvrouter.router.http.errors import UNREADABLE
from kvrouter.router.http.headers import JSON_TYPE
from kvrouter.router.protocol.nesting import SLICE_BYTES, measure
from kvrouter.router.protocol.outputs import NULL
from kvrouter.router.protocol.surrogates import replace_lone_surrogates

_decode_fields = msgspec.json.Decoder(dict[str, Raw]).decode

DEFAULT_DEPTH = 128
# A decode call blocks the event loop for a time that grows with the number of values. So a body over this
# size is first counted, in slices, against the three limits that follow.
_SMALL_BYTES = 512 * 1024
_MAX_VALUES = 400_000
_MAX_CONTAINERS = 50_000
_MAX_BRACKETS = 1_600_000
_PAUSE_S = 0.002
# What is still readable after `release`.
_KEPT_FIELDS = 128
_KEPT_FIELD_BYTES = 256
_WHITE_SPACE = b" \t\r\n"

# Only the router may set these: they name a host that the engine would connect to, or choose a rank.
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
        # SGLang's own routes take every field of its internal request.
        "encoder_handoff",
        "encoder_urls",
        "http_worker_ipc",
        "kv_hints",
        "lora_id",
    }
)
# vLLM also reads hand-off data from `vllm_xargs`. The report mode there makes it publish each cache hit as
# a newly stored block, with no removal to match.
ROUTER_XARGS = frozenset({"kv_transfer_params", "ec_transfer_params", "kv_cache_report_mode"})


def checks(raw: bytes, max_depth: int) -> Iterator[None]:
    """Raises ApiError unless `raw` is UTF-8 and within the limits on nesting and values."""
    # The JSON parser checks UTF-8 only in the values that it decodes, and most are never decoded.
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


def _top_level_fields(raw: bytes) -> dict[str, Raw]:
    try:
        return _decode_fields(raw)
    except UNREADABLE as error:
        if len(raw) > _SMALL_BYTES:
            raise ApiError(400, "invalid_json", f"The request body is not a JSON object: {error}") from None
    try:  # vLLM accepts NaN and Infinity, which msgspec refuses.
        fields = json.loads(raw.decode())
        if isinstance(fields, dict):
            return {key: Raw(json.dumps(value).encode()) for key, value in fields.items()}
    except (ValueError, RecursionError) as error:
        raise ApiError(400, "invalid_json", f"The request body is not valid JSON: {error}") from None
    raise ApiError(400, "invalid_json", "The request body must be a JSON object.")


def as_count(value: Any) -> int | None:
    """A whole number above 0. Engines also accept `2.0` and `"2"`."""
    try:
        return int(value) if value is not None and int(value) > 0 else None
    except (TypeError, ValueError, OverflowError):
        return None


class Body:
    __slots__ = ("_complex", "_fields", "_is_amended", "_on_release", "_values", "raw")
    content_type = JSON_TYPE

    def __init__(self, raw: bytes = b"{}", max_depth: int = DEFAULT_DEPTH) -> None:
        """Drops the fields that are the router's to set. Raises ApiError unless `raw` is a JSON object."""
        self._fields: dict[str, Raw] = {}
        self._values: dict[str, Any] = {}
        self._complex: set[str] = set()
        self._on_release: Callable[[], None] | None = None
        self._is_amended = False
        for _ in self._load(raw, max_depth):
            pass

    @classmethod
    async def read(
        cls, raw: bytes, max_depth: int, slicer: TimeSlicer, on_release: Callable[[], None] | None
    ) -> "Body":
        """Like the constructor, but other requests run while a large body is parsed."""
        if len(raw) <= SLICE_BYTES:
            body = cls(raw, max_depth)
        else:
            body = cls()
            # A thread would not help, since the parser holds the GIL.
            await slicer.run(body._load(raw, max_depth))
            # Decoding the prompt comes next and cannot be sliced, so let other requests catch up first.
            await slicer.pause(_PAUSE_S if len(raw) > _SMALL_BYTES else 0)
        body._on_release = on_release
        return body

    def amended(self, changes: Mapping[str, object]) -> "Body":
        """A body with these fields set. It shares this one's bytes, but is released on its own."""
        body = Body.__new__(Body)
        body.raw, body._complex, body._on_release = self.raw, self._complex.difference(changes), None
        body._fields = self._fields | {key: Raw(msgspec.json.encode(value)) for key, value in changes.items()}
        body._values, body._is_amended = {}, self._is_amended or bool(changes)
        return body

    def amend(self, changes: Mapping[str, object]) -> None:
        """Sets these fields for every leg that is sent from now on."""
        for key, value in changes.items():
            self._fields[key], self._is_amended = Raw(msgspec.json.encode(value)), True
            self._values.pop(key, None)
            self._complex.discard(key)

    def drop(self, keys: Collection[str]) -> None:
        """Removes these fields from every leg that is sent from now on."""
        for key in self._fields.keys() & keys:
            del self._fields[key]
            self._is_amended = True

    @property
    def payload(self) -> Payload:
        """What to send. `raw` lacks any amendments."""
        return self.edited({}) if self._is_amended else self.raw

    def drop_decoded(self) -> None:
        """Frees the cache of decoded values, which after tokenizing is only a second copy of the prompt."""
        self._values = {}

    def release(self) -> None:
        """Frees the body once it will not be sent again. Only short fields can be read afterwards."""
        fields = islice(self._fields.items(), _KEPT_FIELDS)
        self._fields = {key: value.copy() for key, value in fields if len(value) <= _KEPT_FIELD_BYTES}
        self.raw, self._values = b"", {}
        if self._on_release:
            self._on_release()

    def _load(self, raw: bytes, max_depth: int) -> Iterator[None]:
        self.raw = raw = raw.removeprefix(codecs.BOM_UTF8)  # vLLM accepts one, and PowerShell writes one.
        yield from checks(raw, max_depth)
        try:
            fields = _decode_fields(raw)
        except UNREADABLE:
            fields = None
        if fields is None:
            self.raw = yield from replace_lone_surrogates(raw)
            yield
            fields = _top_level_fields(self.raw)
        self._fields = fields
        has_stale_xargs = "vllm_xargs" in fields and self._drop_router_xargs()
        if has_stale_xargs or not _ROUTER_FIELDS.isdisjoint(fields):
            yield
            kept = {key: value for key, value in fields.items() if key not in _ROUTER_FIELDS}
            self.raw = msgspec.json.encode(kept)
            yield
            self._fields = _top_level_fields(self.raw)  # The old fields point into the old bytes.
        if len(self.raw) > _SMALL_BYTES:
            yield from self._find_complex()

    def _drop_router_xargs(self) -> bool:
        """Returns whether `raw` must be encoded again from the fields."""
        xargs = bytes(self._fields["vllm_xargs"])
        if xargs.startswith(b"{"):  # The engine will refuse anything but an object.
            arguments = _top_level_fields(xargs)
            if not ROUTER_XARGS.isdisjoint(arguments):
                kept = {key: value for key, value in arguments.items() if key not in ROUTER_XARGS}
                self._fields["vllm_xargs"] = Raw(msgspec.json.encode(kept))
                return True
        # The body may have the field twice, and we checked only the last. Encoding again drops the first.
        # For a large body, that is quicker than finding out.
        if len(self.raw) > _SMALL_BYTES:
            return True
        written = msgspec.json.encode(self._fields)
        return self.raw.translate(None, _WHITE_SPACE) != written.translate(None, _WHITE_SPACE)

    def _find_complex(self) -> Iterator[None]:
        """Notes the fields that hold too many values to decode without stalling the event loop."""
        for key, value in self._fields.items():
            yield
            if len(value) > _SMALL_BYTES:
                view, values, containers = memoryview(value), 0, 0
                for at in range(0, len(view), SLICE_BYTES):
                    piece = bytes(view[at : at + SLICE_BYTES])
                    if b"," in piece or b"{" in piece:  # Skips base64 far faster than counting would.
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
        """The named fields, without those that are absent or null."""
        return {key: value for key in keys if key in self._fields and (value := self.get(key)) is not None}

    def is_null(self, key: str) -> bool:
        return self._fields[key] == NULL

    def is_too_complex(self, key: str) -> bool:
        return key in self._complex

    def get(self, key: str) -> Any:
        """A field's value, or None if it is absent, unreadable or too complex. Do not mutate it."""
        if key not in self._fields or key in self._complex:
            return None
        if key not in self._values:
            try:
                self._values[key] = msgspec.json.decode(self._fields[key])
            except UNREADABLE:
                self._values[key] = None
        return self._values[key]

    def undecoded(self, key: str) -> Raw:
        return self._fields[key]

    def text(self, key: str) -> str | None:
        value = self.get(key) if key in self._fields else None
        return value if isinstance(value, str) else None

    def count(self, key: str) -> int | None:
        return as_count(self.get(key)) if key in self._fields else None

    def edited(self, changes: Mapping[str, object], without: Collection[str] = ()) -> Payload:
        """The body to send, with fields changed or removed. Large values are not copied."""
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
