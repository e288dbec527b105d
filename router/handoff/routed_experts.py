"""Merges the `routed_experts` of the two legs: in base64, one row for each token that the model ran.

Only prefill has the prompt's rows. They can be tens of megabytes, so we append to them without decoding them.
"""

import re
from base64 import b64decode, b64encode
from collections import Counter
from collections.abc import Callable
from contextlib import suppress

import msgspec
from msgspec import Raw

from kvrouter.router.engines.facts import release_of
from kvrouter.router.handoff.hits import Hits
from kvrouter.router.handoff.leg import Leg
from kvrouter.router.http.errors import UNREADABLE
from kvrouter.router.protocol.body import Body
from kvrouter.router.protocol.outputs import read_output
from kvrouter.router.stats.handoff_fallbacks import HandoffFallback
from kvrouter.router.workers.worker import Worker

_NAME = b'"routed_experts"'
_FIELD = re.compile(_NAME + rb': ?"')
_PROMPT_FIELD = "prompt_routed_experts"  # vLLM 0.21 lists the prompt's rows in this field.
_PROMPT_FIELD_AS_LIST = re.compile(rb'"%b": ?\[' % _PROMPT_FIELD.encode())
_VLLM_START = "routed_experts_prompt_start"
_FIRST_SGLANG_TO_SKIP_PROMPT = (1, 0, 0)
# The header of NumPy's format. Its padding leaves room for the number of rows to grow.
_NPY_HEADER = re.compile(rb"(?s)(\x93NUMPY\x01\x00..\{[^\n]*'shape': \()(\d{1,12})(,[^\n]*\}) *\n")
_NPY_HEADER_CHARS = 256

_decode_fields = msgspec.json.Decoder(dict[str, Raw]).decode


def routed_experts_in(payload: bytes) -> bytes | None:
    """The field's value in a reply or event, still in base64."""
    field = _FIELD.search(payload)
    return field and payload[field.end() : payload.find(b'"', field.end())]


class VllmRoutedExperts:
    """The rows in a prefill reply, as a NumPy array. Most requests ask for none."""

    def __init__(self, prefill_reply: bytes, body: Body, fallbacks: Counter[HandoffFallback]) -> None:
        self._fallbacks = fallbacks
        self._reply = prefill_reply
        self._rows = routed_experts_in(prefill_reply) or b""
        self._header = _header_of(self._rows) if self._rows else None
        self.decode_fields: dict[str, object] = {}
        """Tells decode to skip the prompt's rows. Otherwise it ignores the KV and computes them."""
        if self._header:
            self.decode_fields[_VLLM_START] = (body.count(_VLLM_START) or 0) + int(self._header[2])

    def merge_into(self, leg: Leg) -> Leg:
        """Add the prompt's rows to decode's reply. vLLM's streams carry no rows."""
        if leg.is_stream:
            return leg
        if self._header:
            header, reply = self._header, leg.first
            leg.first = _replaced(reply, lambda own: self._joined(header, own, reply), self._fallbacks)
        elif _PROMPT_FIELD_AS_LIST.search(self._reply):
            with suppress(*UNREADABLE, KeyError):
                leg.first = _with_field(leg.first, _PROMPT_FIELD, _decode_fields(self._reply)[_PROMPT_FIELD])
        return leg

    def _joined(self, header: re.Match[bytes], own: bytes, reply: bytes) -> bytes:
        own_header = _header_of(own)
        if not own_header or own_header.group(1, 3) != header.group(1, 3):
            raise ValueError("the legs differ in the shape of a row")
        prompt_rows, own_rows = int(header[2]), int(own_header[2])
        data, usage = b64decode(own)[own_header.end() :], read_output(reply).usage
        if own_rows and (not usage or own_rows >= usage.prompt_tokens + (usage.output_tokens or 0) - 1):
            # Decode did not skip the prompt, and has rows of zeros for the tokens whose KV it received.
            data, own_rows = data[len(data) // own_rows * prompt_rows :], max(0, own_rows - prompt_rows)
        joined = _appended(self._rows, data)
        head = (header[1] + b"%d" % (prompt_rows + own_rows) + header[3]).ljust(header.end() - 1) + b"\n"
        start = b64decode(joined[:_NPY_HEADER_CHARS])
        return b64encode(head + start[header.end() :]) + joined[_NPY_HEADER_CHARS:]


class SglangRoutedExperts:
    """The rows in a prefill reply, as bare numbers with no header."""

    def __init__(
        self, prompt_rows: bytes | None, decode: Worker, fallbacks: Counter[HandoffFallback]
    ) -> None:
        self._rows = prompt_rows
        self._fallbacks = fallbacks
        release = release_of(decode.facts.version) or _FIRST_SGLANG_TO_SKIP_PROMPT
        self._decode_skips_prompt = release >= _FIRST_SGLANG_TO_SKIP_PROMPT

    def merge_into(self, leg: Leg, hits: Hits) -> None:
        if leg.is_stream:
            hits.edit_events(_NAME, self._completed)
        elif routed_experts_in(leg.first) is not None:
            leg.first = self._completed(leg.first)
        elif self._rows:  # After one token, decode has no row and leaves the field out.
            with suppress(*UNREADABLE):
                leg.first = _with_extension(leg.first, self._rows)

    def _completed(self, payload: bytes) -> bytes:
        return _replaced(payload, self._joined, self._fallbacks)

    def _joined(self, own: bytes) -> bytes:
        if self._rows is None:
            raise ValueError("prefill has sent no rows")
        prompt_bytes = len(self._rows.rstrip(b"=")) * 3 // 4
        return _appended(self._rows, b64decode(own)[0 if self._decode_skips_prompt else prompt_bytes :])


def _header_of(rows: bytes) -> re.Match[bytes] | None:
    try:
        return _NPY_HEADER.match(b64decode(rows[:_NPY_HEADER_CHARS]))
    except ValueError:
        return None


def _appended(rows: bytes, data: bytes) -> bytes:
    """Only the last four base64 characters can hold padding, so only they are decoded."""
    return rows[:-4] + b64encode(b64decode(rows[-4:]) + data)


def _replaced(payload: bytes, join: Callable[[bytes], bytes], fallbacks: Counter[HandoffFallback]) -> bytes:
    """If `join` fails, the field becomes null, since a client would not notice misplaced rows."""
    if (field := _FIELD.search(payload)) is None:
        return payload
    start, end = field.end(), payload.find(b'"', field.end())
    try:
        return b"".join((payload[:start], join(payload[start:end]), payload[end:]))
    except ValueError:
        fallbacks[HandoffFallback.ROUTED_EXPERTS_LOST] += 1
        return payload[: start - 1] + b"null" + payload[end + 1 :]


def _with_extension(reply: bytes, rows: bytes) -> bytes:
    extension = msgspec.json.decode(_decode_fields(reply).get("sglext", b"null"), type=dict[str, Raw] | None)
    return _with_field(reply, "sglext", {**(extension or {}), "routed_experts": Raw(b'"%b"' % rows)})


def _with_field(reply: bytes, name: str, value: object) -> bytes:
    return msgspec.json.encode({**_decode_fields(reply), name: value})
