"""Readers for the engine recordings in tests/data."""

import base64
import gzip
import json
from pathlib import Path

DATA = Path(__file__).parent.parent / "data"


def read_recording(name):
    with gzip.open(DATA / f"{name}.jsonl.gz", "rt", encoding="utf-8") as lines:
        return [json.loads(line) for line in lines]


def frames_of(encoded):
    return [base64.b64decode(frame) for frame in encoded]
