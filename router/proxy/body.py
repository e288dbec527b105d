"""A client's JSON body. Top-level fields can be read and edited; all other values stay byte for byte."""

import codecs
import json
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import msgspec
from msgspec import Raw

from router.errors import ApiError
from router.proxy.errors import UNREADABLE
from router.proxy.nesting import SLICE_BYTES, measure

_decode_fields = msgspec.json.Decoder(dict[str, Raw]).decode

# Decoding holds up every other request, for a time that grows with the number of values.
_SMALL_BYTES = 512 * 1024
_MAX_VALUES = 400_000
_MAX_CONTAINERS = 50_000
_MAX_BRACKETS = 1_600_000
_WHITE_SPACE = b" \t\r\n"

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
    # The engines also take NaN, and the half of an emoji that is left when JavaScript cuts a string.
    try:
        fields = json.loads(raw.decode())
        if isinstance(fields, dict):
            return {key.encode().decode(): Raw(json.dumps(value).encode()) for key, value in fields.items()}
    except (ValueError, RecursionError) as error:
        raise ApiError(400, "invalid_json", f"The request body is not valid JSON: {error}") from None
    raise ApiError(400, "invalid_json", "The request body must be a JSON object.")


class Body:
    __slots__ = ("_complex", "_fields", "_values", "raw")

    def __init__(self, raw: bytes, is_checked: bool = False) -> None:
        """Drops the fields that are the router's to set. Raises ApiError unless `raw` is a JSON object."""
        self.raw = raw = raw.removeprefix(b"\xef\xbb\xbf")
        if not is_checked:
            list(checks(raw, DEFAULT_DEPTH))
        self._fields = fields = _split(raw)
        self._values: dict[str, Any] = {}
        self._complex: dict[str, bool] = {}

        dropped_extras = "vllm_xargs" in fields and self._drop_extras()
        if dropped_extras or not _ROUTER_FIELDS.isdisjoint(fields):
            self._fields = {key: value for key, value in fields.items() if key not in _ROUTER_FIELDS}
            self.raw = self.edited({})

    def _drop_extras(self) -> bool:
        """True if `raw` has to be written again."""
        extras = bytes(self._fields["vllm_xargs"])
        if extras.startswith(b"{"):  # Anything else the engine will refuse, in its own words.
            arguments = _split(extras)
            if not _ROUTER_EXTRAS.isdisjoint(arguments):
                kept = {key: value for key, value in arguments.items() if key not in _ROUTER_EXTRAS}
                self._fields["vllm_xargs"] = Raw(msgspec.json.encode(kept))
                return True
        # The field may be there twice, and we have seen only the last.
        return self.raw.translate(None, _WHITE_SPACE) != self.edited({}).translate(None, _WHITE_SPACE)

    def __contains__(self, key: str) -> bool:
        return key in self._fields

    def has_any(self, keys: Collection[str]) -> bool:
        return not self._fields.keys().isdisjoint(keys)

    def only(self, keys: Collection[str]) -> dict[str, Any]:
        """Those of these fields that have a value."""
        return {key: value for key in keys if key in self._fields and (value := self.get(key)) is not None}

    def is_too_complex(self, key: str) -> bool:
        if len(self._fields.get(key, b"")) <= _SMALL_BYTES:
            return False
        if key not in self._complex:
            raw = bytes(self._fields[key])
            self._complex[key] = (
                raw.count(b",") > _MAX_VALUES or raw.count(b'{"') + raw.count(b"],") > _MAX_CONTAINERS
            )
        return self._complex[key]

    def get(self, key: str) -> Any:
        """A field's value, or None if it is absent, unreadable or too complex. Do not change it."""
        if key not in self._fields:
            return None
        if key not in self._values:
            try:
                self._values[key] = (
                    None if self.is_too_complex(key) else msgspec.json.decode(self._fields[key])
                )
            except UNREADABLE:
                self._values[key] = None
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

    def edited(self, changes: Mapping[str, object], without: Collection[str] = ()) -> bytes:
        fields = {**self._fields, **changes}
        for key in without:
            fields.pop(key, None)
        return msgspec.json.encode(fields)
