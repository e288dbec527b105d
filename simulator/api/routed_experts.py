"""The experts that each token was routed to, in the form that each kind returns them."""

import struct
from base64 import b64encode

from kvrouter.simulator.config import EngineConfig
from kvrouter.simulator.core.sequence import Sequence
from kvrouter.simulator.http.body import Body

_LAYERS, _TOP_K, _EXPERTS = 2, 2, 127
_NPY_HEADER_BYTES = 128


def vllm_rows(sequence: Sequence, body: Body) -> str:
    """A NumPy file of bytes."""
    rows = _rows(sequence, body.routed_experts_prompt_start)
    shape = len(rows) // (_LAYERS * _TOP_K), _LAYERS, _TOP_K
    text = f"{{'descr': '|u1', 'fortran_order': False, 'shape': {shape}, }}".encode()
    magic = b"\x93NUMPY\x01\x00" + struct.pack("<H", _NPY_HEADER_BYTES - 10)
    return b64encode((magic + text).ljust(_NPY_HEADER_BYTES - 1) + b"\n" + bytes(rows)).decode()


def sglang_rows(sequence: Sequence, body: Body, config: EngineConfig) -> str:
    """Bare 32-bit integers."""
    start = body.routed_experts_start_len
    if config.role == "decode" and config.release >= (1, 0):
        start = max(start, len(sequence.prompt.tokens))
    rows = _rows(sequence, start)
    return b64encode(struct.pack(f"<{len(rows)}i", *rows)).decode()


def _rows(sequence: Sequence, start: int) -> list[int]:
    """The last token has not run through the model. Nor have those whose KV was received, which get zeros."""
    received = len(sequence.prompt.tokens) if sequence.received_tokens else 0
    return [
        0 if position < received else 1 + (token * 31 + position + slot) % _EXPERTS
        for position, token in enumerate(sequence.tokens[start:-1], start)
        for slot in range(_LAYERS * _TOP_K)
    ]
