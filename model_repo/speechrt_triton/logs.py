"""A server's log: one JSON object on each line, without users' text. docs/production.md lists the fields."""

from __future__ import annotations

import json
import logging
import os
import sys
import traceback
from datetime import datetime, timezone

from speechrt.errors import BusyError, DeadlineError, InputError, SynthesisError, UnavailableError

log = logging.getLogger(__name__)

LOG_TEXT = "SPEECHRT_LOG_TEXT"
REQUEST_EVENT = "request"


class Cancelled(SynthesisError):
    def __init__(self) -> None:
        super().__init__("the request was cancelled before its end")


FAILURE_OUTCOMES: dict[type[Exception], str] = {
    InputError: "invalid",
    BusyError: "busy",
    UnavailableError: "unavailable",
    DeadlineError: "deadline",
    Cancelled: "cancelled",
}
OUTCOMES = ("done", "failed", *FAILURE_OUTCOMES.values())


class JsonFormatter(logging.Formatter):
    """A record's extras may be `fields`, `request_id`, and `without_text` in place of a message that has some."""

    def format(self, record: logging.LogRecord) -> str:
        message, has_text = record.getMessage(), _logs_text()
        line = {
            "time": datetime.fromtimestamp(record.created, timezone.utc).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "message": message if has_text else getattr(record, "without_text", message),
        }
        if request_id := getattr(record, "request_id", None):
            line["request_id"] = request_id.partition("/")[0][:128]
        if record.exc_info and (error := record.exc_info[1]):
            # An exception's own message may quote anything.
            last = traceback.format_exception_only(error) if has_text else [type(error).__name__]
            line["traceback"] = "".join(traceback.format_tb(error.__traceback__) + last)
        return json.dumps(line | getattr(record, "fields", {}))


def log_to_launcher() -> None:
    """In one of Triton's Python processes, whose output the launcher reads."""
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(JsonFormatter())
    logging.basicConfig(handlers=[handler], force=True)
    log.setLevel(logging.INFO)


def _logs_text() -> bool:
    return bool(os.environ.get(LOG_TEXT))
