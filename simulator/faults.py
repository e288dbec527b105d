"""Misbehaviour that can be switched on while an engine runs."""

from dataclasses import dataclass, field


@dataclass(slots=True)
class Faults:
    """`*_batches` and `reset_reused_connections` count down with each use. The rest stay until changed."""

    drop_batches: int = 0
    corrupt_batches: int = 0
    mute_events: bool = False
    replay_silent: bool = False
    fail_status: int | None = None
    hang: bool = False
    break_after_chunks: int | None = None
    stall_after_chunks: int | None = None
    error_after_chunks: int | None = None
    end_after_chunks: int | None = None
    abort_after_tokens: int | None = None
    breaks_after_bytes: list[int] = field(default_factory=list)
    """Each stream takes the first of these, and is cut after that many bytes, even inside an event."""
    reset_reused_connections: int = 0
    no_handoff_params: bool = False
    first_token_stops: bool = False
    drop_notices: bool = False
    fail_transfers: bool = False
    ignore_transfers: bool = False
    corrupt_transfers: bool = False
    kvcached_layout: bool = False
    tokenize_status: int | None = None
    unhealthy: bool = False
