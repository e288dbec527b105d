"""One JSON line for each request. It does not use the logging module, which costs four times as much."""

import logging
from datetime import UTC, datetime

import msgspec

from kvrouter.router.pipeline.request_entry import RequestEntry
from kvrouter.router.stats.log_writer import LogWriter, stderr_writer

_LOGGER = "kvrouter.access"
_encode = msgspec.json.Encoder().encode


class AccessLog:
    def __init__(self, writer: LogWriter) -> None:
        self._writer = writer

    @classmethod
    def if_wanted(cls, is_on: bool) -> "AccessLog | None":
        """Its lines have the level info, so a higher --log-level turns it off too."""
        return (
            cls(stderr_writer()) if is_on and logging.getLogger(_LOGGER).isEnabledFor(logging.INFO) else None
        )

    def add(self, entry: RequestEntry) -> None:
        attempt, timings = entry.final_attempt, entry.timings
        line = {
            "time": datetime.now(UTC),
            "level": "info",
            "logger": _LOGGER,
            "message": "request",
            "request_id": entry.id,
            "tenant": entry.tenant,
            "model": entry.model,
            "path": entry.route,
            "status": entry.status,
            "outcome": entry.outcome,
            "prefill": attempt and attempt.prefill.id,
            "decode": attempt and (attempt.decode or attempt.prefill).id,
            "attempts": entry.attempts[-1].number if attempt else 0,
            "prompt_tokens": entry.prompt_tokens,
            "cached_tokens": entry.cached_tokens,
            "predicted_cached_tokens": attempt and attempt.prefill.cached_tokens,
            "completion_tokens": entry.completion_tokens,
            "prepare_ms": _ms(timings.prepare_seconds),
            "queue_ms": _ms(timings.queue_seconds),
            "prefill_ms": _ms(timings.prefill_seconds),
            "handoff_ms": _ms(timings.handoff_seconds),
            "decode_ms": _ms(timings.decode_seconds),
            "first_token_ms": _ms(timings.first_token_seconds),
            "total_ms": _ms(timings.total_seconds),
        }
        self._writer.write(_encode(line), is_routine=True)


def _ms(seconds: float | None) -> float | None:
    return seconds and (seconds * 10_000 + 0.5) // 1 / 10  # `round` with digits is several times slower.
