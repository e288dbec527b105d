"""Mooncake's trace format: one JSON object a line."""

from pathlib import Path
from typing import Annotated

import msgspec

from kvrouter.simulator.workloads.parameters import WorkloadError
from kvrouter.simulator.workloads.text_file import read_text


class TraceLine(msgspec.Struct, frozen=True, gc=False):
    timestamp: Annotated[float, msgspec.Meta(ge=0, le=1e18)]
    """Milliseconds."""
    input_length: Annotated[int, msgspec.Meta(ge=1)]
    output_length: Annotated[int, msgspec.Meta(ge=0, le=10_000_000)]
    hash_ids: tuple[int, ...]


_DECODER = msgspec.json.Decoder(TraceLine, strict=False)


def read_trace(path: Path, block_size: int) -> tuple[TraceLine, ...]:
    """The trace's requests, in order of time."""
    lines = []
    for number, raw in enumerate(read_text(path).split("\n"), 1):
        text = raw.strip()
        if text and not text.startswith(("#", "//")):
            try:
                lines.append(_parse(text, block_size))
            except (WorkloadError, RecursionError) as error:
                raise WorkloadError(f"{path}, line {number}: {error}") from None
    if not lines:
        raise WorkloadError(f"{path} holds no requests")
    return tuple(sorted(lines, key=lambda line: line.timestamp))


def _parse(text: str, block_size: int) -> TraceLine:
    if not text.startswith("{"):
        raise WorkloadError(f"expected one JSON object a line, with no list around them, not {text[:40]!r}")
    try:
        line = _DECODER.decode(text)
    except msgspec.DecodeError as error:
        raise WorkloadError(f"{error}. The line begins {text[:80]!r}") from None
    needed = -(-line.input_length // block_size)
    if len(line.hash_ids) != needed:
        raise WorkloadError(
            f"input_length {line.input_length} takes {needed} hash_ids of {block_size} tokens, not "
            f"{len(line.hash_ids)}; if the trace has another block size, set trace_block_size"
        )
    return line
