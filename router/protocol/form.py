"""A multipart body, as the audio routes take. Its short text fields can be read, and the rest is not touched.

It is read strictly, so that an engine cannot find another model in it than the router does.
"""

import re
from collections.abc import Callable, Generator, Iterator, Mapping
from email.message import Message
from email.parser import BytesHeaderParser
from email.utils import collapse_rfc2231_value

from kvrouter.events.time_slicer import TimeSlicer
from kvrouter.router.errors import ApiError
from kvrouter.router.http.connection import Payload
from kvrouter.router.protocol.body import ROUTER_XARGS, Body
from kvrouter.router.protocol.nesting import SLICE_BYTES

_MAX_PARTS = 256
_MAX_HEAD_BYTES = 8192
_MAX_TEXT_BYTES = 8192
_CONTENT_TYPE = re.compile(
    rb"""multipart/form-data *; *(?:charset=[\w-]+ *; *)?boundary=("?)([\w'()+,./:=? -]{1,70})\1"""
    rb"(?: *; *charset=[\w-]+)?",
    re.IGNORECASE,
)
_READ_FIELDS = ("model", "stream", "max_completion_tokens", "vllm_xargs")
_TRUE = ("1", "on", "t", "true", "y", "yes")


def _invalid(cause: str) -> ApiError:
    return ApiError(400, "invalid_form", f"The request body is not a valid form: {cause}.")


class Form(Body):
    __slots__ = ("_delimiter", "_replaced", "_spans", "content_type")

    def __init__(self, raw: bytes, content_type: bytes) -> None:
        super().__init__()
        if not (match := _CONTENT_TYPE.fullmatch(content_type)):
            raise _invalid("its content-type must be multipart/form-data with a boundary")
        self.raw, self.content_type = raw, content_type
        self._delimiter = b"\r\n--" + match[2]
        self._spans: dict[str, tuple[int, int]] = {}
        self._replaced: dict[str, bytes] = {}

    @classmethod
    async def parse(
        cls, raw: bytes, content_type: bytes, slicer: TimeSlicer, on_release: Callable[[], None] | None
    ) -> "Form":
        """Raises ApiError unless `raw` is a form."""
        form = cls(raw, content_type)
        await slicer.run(form._read_parts())
        form._on_release = on_release
        return form

    def amend(self, changes: Mapping[str, object]) -> None:
        """Only text can be set, such as the model's name."""
        super().amend(changes)
        self._replaced |= {name: value.encode() for name, value in changes.items() if isinstance(value, str)}

    @property
    def payload(self) -> Payload:
        if not self._replaced:
            return self.raw
        view, position = memoryview(self.raw), 0
        pieces: list[bytes | memoryview] = [
            b'%b\r\ncontent-disposition: form-data; name="%b"\r\n\r\n%b\r\n'
            % (self._delimiter[2:], name.encode(), value)
            for name, value in self._replaced.items()
            if name not in self._spans
        ]
        for name, (start, end) in self._spans.items():
            if name in self._replaced:
                pieces += view[position:start], self._replaced[name]
                position = end
        return [*pieces, view[position:]]

    def _read_parts(self) -> Iterator[None]:
        raw, delimiter = self.raw, self._delimiter
        if not raw.startswith(delimiter[2:]):
            raise _invalid("it does not begin with its boundary")
        position = len(delimiter) - 2
        for _ in range(_MAX_PARTS + 1):
            if raw.startswith(b"--", position) and len(raw) - position <= len(b"--\r\n"):
                return
            head_end = raw.find(b"\r\n\r\n", position, position + _MAX_HEAD_BYTES)
            if not raw.startswith(b"\r\n", position) or head_end < 0:
                raise _invalid("a boundary is not followed by a part's headers")
            end = yield from self._next_delimiter(head_end + 2)
            self._note_part(BytesHeaderParser().parsebytes(raw[position + 2 : head_end]), head_end + 4, end)
            position = end + len(delimiter)
        raise _invalid(f"it has more than {_MAX_PARTS} parts")

    def _next_delimiter(self, position: int) -> Generator[None, None, int]:
        for start in range(position, len(self.raw), SLICE_BYTES):
            yield
            if (
                found := self.raw.find(self._delimiter, start, start + SLICE_BYTES + len(self._delimiter))
            ) >= 0:
                return found
        raise _invalid("it ends before its last boundary")

    def _note_part(self, head: Message, start: int, end: int) -> None:
        names = [value for key, value in head.get_params([], "content-disposition") if key == "name"]
        if len(names) != 1 or len(head.get_all("content-disposition", ())) != 1 or end < start:
            raise _invalid("a part does not have exactly one name")
        if (name := collapse_rfc2231_value(names[0])) not in _READ_FIELDS:
            return
        if name in self._spans or end - start > _MAX_TEXT_BYTES:
            raise _invalid(f"it may have {name} once, in at most {_MAX_TEXT_BYTES} bytes")
        self._spans[name], text = (start, end), self.raw[start:end].decode(errors="replace")
        if name == "vllm_xargs" and ("\\" in text or any(each in text for each in ROUTER_XARGS)):
            raise _invalid("its vllm_xargs have an escape, or an argument that only the router may set")
        super().amend({name: text.lower() in _TRUE if name == "stream" else text})
