"""The ways to get one request through its ranks: one file for each prefill/decode protocol."""

from events.types import EngineKind
from router.handoff import nixl
from router.handoff.exchange import Handoff

HANDOFFS: dict[tuple[EngineKind, str], Handoff] = {(EngineKind.VLLM, "nixl"): nixl.run}
