"""Mooncake's trace format, one JSON object a line, and its extension to conversations."""

from pathlib import Path
from typing import Annotated, TypeVar

import msgspec

from kvrouter.simulator.workloads.parameters import WorkloadError
from kvrouter.simulator.workloads.text_file import read_text

TRACE_HELP = "A trace in Mooncake's format, plain or gzipped. For agents, lines have a session_id."

_Milliseconds = Annotated[float, msgspec.Meta(ge=0, le=1e18)]


class _Line(msgspec.Struct, frozen=True, gc=False):
    input_length: Annotated[int, msgspec.Meta(ge=1)]
    output_length: Annotated[int, msgspec.Meta(ge=0, le=10_000_000)]
    hash_ids: tuple[int, ...]


class TraceLine(_Line, frozen=True, gc=False):
    timestamp: _Milliseconds


class TurnLine(_Line, frozen=True, gc=False):
    session_id: int | str
    think_ms: _Milliseconds | None = None
    """The pause between the end of the previous reply and this request. A first turn needs none."""


Conversation = tuple[TurnLine, ...]
_Kind = TypeVar("_Kind", bound=_Line)


def read_trace(path: Path, block_size: int) -> tuple[TraceLine, ...]:
    """The trace's requests, in order of time."""
    return tuple(sorted(_read_lines(path, block_size, TraceLine), key=lambda line: line.timestamp))


def read_conversations(path: Path, block_size: int) -> tuple[Conversation, ...]:
    """In the order of their first lines. The lines of different conversations may be mixed."""
    conversations: dict[str, list[TurnLine]] = {}
    for line in _read_lines(path, block_size, TurnLine):
        turns = conversations.setdefault(str(line.session_id), [])
        turns.append(line)
        if line.think_ms is None and len(turns) > 1:
            place = f"turn {len(turns)} of session {line.session_id!r:.60}"
            raise WorkloadError(f"{path}: {place} has no think_ms, the pause before it; give 0 for none")
    return tuple(map(tuple, conversations.values()))


def _read_lines(path: Path, block_size: int, kind: type[_Kind]) -> list[_Kind]:
    lines, decoder = [], msgspec.json.Decoder(kind, strict=False)
    for number, raw in enumerate(read_text(path).split("\n"), 1):
        text = raw.strip()
        if text and not text.startswith(("#", "//")):
            try:
                lines.append(_parse(text, block_size, decoder))
            except (WorkloadError, RecursionError) as error:
                raise WorkloadError(f"{path}, line {number}: {error}") from None
    if not lines:
        raise WorkloadError(f"{path} holds no requests")
    return lines


def _parse(text: str, block_size: int, decoder: msgspec.json.Decoder[_Kind]) -> _Kind:
    if not text.startswith("{"):
        raise WorkloadError(f"expected one JSON object a line, with no list around them, not {text[:40]!r}")
    try:
        line = decoder.decode(text)
    except msgspec.DecodeError as error:
        raise WorkloadError(f"{error}. The line begins {text[:80]!r}") from None
    needed = -(-line.input_length // block_size)
    if len(line.hash_ids) != needed:
        raise WorkloadError(
            f"input_length {line.input_length} takes {needed} hash_ids of {block_size} tokens, not "
            f"{len(line.hash_ids)}; if the trace has another block size, set trace_block_size"
        )
    return line
