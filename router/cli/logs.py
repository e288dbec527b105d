"""Logs as one JSON object per line. No caller passes a prompt or a key."""

import json
import logging
import traceback
from datetime import UTC, datetime

from kvrouter.router.stats.log_writer import stderr_writer

_STANDARD_FIELDS = {*vars(logging.makeLogRecord({})), "message", "color_message"}


class JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage(),
            **{key: value for key, value in vars(record).items() if key not in _STANDARD_FIELDS},
        }
        if record.exc_info and record.exc_info[0]:
            # Without the exception's message, which may quote a request.
            line["error"] = record.exc_info[0].__name__
            line["traceback"] = "".join(traceback.format_tb(record.exc_info[2]))
        return json.dumps(line, default=str)


class _StderrHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        try:
            stderr_writer().write(self.format(record).encode(), is_routine=record.levelno < logging.INFO)
        except Exception:  # noqa: BLE001 - a bad log call must not fail its caller
            self.handleError(record)


def configure_logs(level: str) -> None:
    handler = _StderrHandler()
    handler.setFormatter(JsonFormatter())
    # Libraries stay at warning: at debug level some of them print headers.
    logging.basicConfig(level=max(logging.WARNING, logging.getLevelName(level.upper())), handlers=[handler])
    logging.getLogger("huggingface_hub").handlers.clear()  # Its own handler prints plain text.
    logging.getLogger("kvrouter").setLevel(level.upper())
