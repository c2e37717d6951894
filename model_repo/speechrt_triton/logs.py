"""A server's log: one JSON object on each line, without users' text. docs/production.md lists the fields."""

from __future__ import annotations

import json
import logging
import os
import sys
import traceback
from datetime import datetime, timezone

from speechrt.errors import BusyError, DeadlineError, InputError, SynthesisError, UnavailableError

LOG_TEXT = "SPEECHRT_LOG_TEXT"
REQUEST_EVENT = "request"


class Cancelled(SynthesisError):
    """The caller stopped the request, or went away."""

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
    """Formats a record as one line of JSON.

    A record's extras may be `fields`, `request_id` and `without_text`. The last replaces a message that quotes a user's
    text, unless text is logged.
    """

    def format(self, record: logging.LogRecord) -> str:
        message = record.getMessage()
        has_text = logs_text()
        line = {
            "time": datetime.fromtimestamp(record.created, timezone.utc).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "message": message if has_text else getattr(record, "without_text", message),
        }
        if request_id := getattr(record, "request_id", None):
            line["request_id"] = request_id.partition("/")[0][:128]
        if record.exc_info and (error := record.exc_info[1]):
            # An exception's message may quote a user's text.
            last = traceback.format_exception_only(error) if has_text else [type(error).__name__]
            line["traceback"] = "".join(traceback.format_tb(error.__traceback__) + last)
        return json.dumps(line | getattr(record, "fields", {}))


def log_to_stderr() -> None:
    """Sends the log of one of Triton's Python processes to its stderr, which it shares with Triton."""
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(JsonFormatter())
    logging.basicConfig(handlers=[handler], force=True)
    logging.getLogger("speechrt_triton").setLevel(logging.INFO)


def logs_text() -> bool:
    return bool(os.environ.get(LOG_TEXT))
