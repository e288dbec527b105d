"""Transcriptions and translations. The request is a form, and the text follows from the file's bytes."""

import hashlib
import uuid
from email.parser import BytesParser
from typing import Any

from kvrouter.simulator.api.output import Step
from kvrouter.simulator.api.replies import Reply
from kvrouter.simulator.http.body import Body, Json, convert
from kvrouter.simulator.http.errors import schema_error
from kvrouter.simulator.http.server import Exchange

_TOKENS = 8


def read_form(exchange: Exchange) -> Json:
    """Each field as text. A file is given as a digest of its bytes."""
    head = f"content-type: {exchange.headers.get('content-type')}\r\n\r\n".encode("latin-1")
    fields: Json = {}
    for part in BytesParser().parsebytes(head + exchange.body).walk():
        name, value = part.get_param("name", header="content-disposition"), part.get_payload(decode=True)
        if isinstance(name, str) and isinstance(value, bytes):
            is_file = part.get_filename() is not None
            fields[name] = hashlib.sha256(value).hexdigest() if is_file else value.decode(errors="replace")
    return fields


def parse_audio(fields: Any, kind: str) -> Body:
    if "file" not in fields:
        raise schema_error({"type": "missing", "loc": "body.file", "msg": "Field required"})
    body = convert({name: fields[name] for name in ("model", "stream") if name in fields}, Body)
    body.prompt, body.max_tokens, body.ignore_eos = fields["file"], _TOKENS, True
    return body


class AudioReply(Reply):
    def whole(self, handoff: Json | None) -> Json:
        return {"text": self.outputs[0].text_of("text"), "usage": {"type": "duration", "seconds": 1}}

    def token_events(self, index: int, step: Step) -> list[Json]:
        delta = {"content": "".join(text for _, text in step.pieces)}
        choice = {"delta": delta, "finish_reason": self.outputs[index].finish_reason}
        return [self._envelope([choice]) | {"object": "transcription.chunk"}]

    def closing_events(self) -> list[Json]:
        return []

    def _make_id(self, request_id: str | None) -> str:
        return f"trsc-{request_id or uuid.uuid4().hex[:16]}"
