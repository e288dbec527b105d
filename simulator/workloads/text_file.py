"""Reads a UTF-8 text file, which may be gzipped, and may hold JSON."""

import gzip
import json
import os
import zlib
from pathlib import Path
from typing import Any

from kvrouter.simulator.workloads.parameters import WorkloadError
from kvrouter.simulator.workloads.values import Pairs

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


def read_json(path: Path) -> Any:
    text = read_text(path)
    if not text.strip():
        raise WorkloadError(f"{path} is empty")
    try:
        return json.loads(text, object_pairs_hook=Pairs)
    except json.JSONDecodeError as error:
        place = f"{path}, line {error.lineno}, column {error.colno}"
        hint = "JSON takes double quotes, and no comments or trailing commas"
        near = text[error.pos :][:20].partition("\n")[0]
        raise WorkloadError(f"{place}: not valid JSON at {near!r} ({error.msg}). {hint}") from None
    except (ValueError, RecursionError):
        raise WorkloadError(f"{path}: a value is too long or too deeply nested") from None


def is_path(source: str) -> bool:
    """Whether it means a file, where the name of something built in may stand too."""
    path = Path(source)
    return bool(path.suffix) or len(path.parts) > 1 or os.path.isfile(path)
