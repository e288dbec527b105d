"""Reads a UTF-8 text file, which may be gzipped."""

import gzip
import zlib
from pathlib import Path

from kvrouter.simulator.workloads.parameters import WorkloadError

_GZIP_MAGIC = b"\x1f\x8b"


def read_text(path: Path) -> str:
    try:
        data = path.expanduser().read_bytes()
        if data.startswith(_GZIP_MAGIC):
            data = gzip.decompress(data)
    except (OSError, EOFError, ValueError, RuntimeError, zlib.error) as error:
        raise WorkloadError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from None
    try:
        text = data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise WorkloadError(f"{path}, line {line}: this is not UTF-8 text; save it as UTF-8") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")
