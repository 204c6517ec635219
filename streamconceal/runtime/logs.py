"""Structured logging: one JSON line per event, with a wall-clock timestamp."""

import json
import logging
import math
import os
import sys
import time
import traceback
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import UTC, datetime
from typing import TextIO

from streamconceal.errors import StreamconcealError
from streamconceal.options import LogLevel
from streamconceal.runtime.redaction import redact

_logger = logging.getLogger("streamconceal")
# Child processes inherit the level and the channel name through these environment variables.
_LEVEL_VARIABLE, CHANNEL_VARIABLE = "STREAMCONCEAL_LOG_LEVEL", "STREAMCONCEAL_LOG_CHANNEL"
log_channel = ContextVar[str | None]("log_channel", default=None)
"""The `channel` field of the current context's log entries."""


def log_event(event_name: str, level: int = logging.INFO, /, **fields: object) -> None:
    serializable_fields = _to_serializable(fields)
    _logger.log(
        level,
        "%s %s",
        event_name,
        serializable_fields,
        extra={"event": event_name, "fields": serializable_fields},
    )


def log_warning(event_name: str, /, **fields: object) -> None:
    log_event(event_name, logging.WARNING, **fields)


def configure_json_logging(stream: TextIO | None = None) -> None:
    """Write this process's log records and Python warnings to `stream` (default: stderr) as JSON lines."""
    handler = logging.StreamHandler(stream)
    handler.setFormatter(_JsonLinesFormatter())
    logging.basicConfig(handlers=[handler], force=True)
    logging.captureWarnings(True)
    set_log_level(LogLevel(os.environ.get(_LEVEL_VARIABLE, LogLevel.INFO)))


def set_log_level(level: LogLevel) -> None:
    """Set the level of this process, and of the child processes that start later."""
    os.environ[_LEVEL_VARIABLE] = level
    _logger.setLevel(level.upper())
    logging.getLogger().setLevel(max(_logger.level, logging.WARNING))


@contextmanager
def log_fatal_errors() -> Iterator[None]:
    """Log an exception from the block as the event `fatal_error`, and exit with status 1."""
    try:
        yield
    except StreamconcealError as error:
        log_event("fatal_error", logging.ERROR, cause=error)
        sys.exit(1)
    except Exception as error:
        log_event("fatal_error", logging.ERROR, cause=repr(error), traceback=traceback.format_exc())
        sys.exit(1)


def format_wall_clock(seconds: float) -> str:
    """Format `seconds`, a `time.time()` value, as an ISO 8601 timestamp in UTC."""
    return datetime.fromtimestamp(seconds, UTC).isoformat(timespec="milliseconds")


class RateLimitedWarning:
    """A warning that is logged at most once per `interval_seconds`, for events that a peer can trigger."""

    def __init__(self, event_name: str, interval_seconds: float = 1.0) -> None:
        self._event_name, self._interval_seconds = event_name, interval_seconds
        self._next_log_time = -math.inf
        self._suppressed_count = 0

    def __call__(self, **fields: object) -> None:
        if (now := time.monotonic()) < self._next_log_time:
            self._suppressed_count += 1
            return
        log_warning(self._event_name, **fields, suppressed=self._suppressed_count)
        self._next_log_time, self._suppressed_count = now + self._interval_seconds, 0


class _JsonLinesFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": format_wall_clock(record.created),
            "level": record.levelname.lower(),
            "event": getattr(record, "event", None) or redact(record.getMessage()),
        }
        if channel := log_channel.get() or os.environ.get(CHANNEL_VARIABLE):
            line["channel"] = channel
        if record.exc_info:
            line["traceback"] = redact(self.formatException(record.exc_info))
        fields = getattr(record, "fields", {})
        return json.dumps(line | {name: value for name, value in fields.items() if name not in line})


def _to_serializable(value: object) -> object:
    """Convert `value` to JSON types, and redact the secrets in its strings."""
    if isinstance(value, Mapping):
        return {redact(str(name)): _to_serializable(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_to_serializable(item) for item in value]
    if value is None or isinstance(value, int) or (isinstance(value, float) and math.isfinite(value)):
        return value
    return redact(str(value))
