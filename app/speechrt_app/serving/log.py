"""The launcher's log while it serves."""

from __future__ import annotations

import asyncio
import logging
import queue
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from logging.handlers import QueueHandler

from speechrt_triton.logs import JsonFormatter

_MAX_WAITING_LINES = 10_000


class _DroppingHandler(QueueHandler):
    def enqueue(self, record: logging.LogRecord) -> None:
        with suppress(queue.Full):
            self.queue.put_nowait(record.msg)


def _is_worth_a_line(record: logging.LogRecord) -> bool:
    """Returns False for uvicorn's traceback of a response that it cancels at a stop. The stop has its own line."""
    return not (record.name == "uvicorn.error" and record.exc_info and record.exc_info[0] is asyncio.CancelledError)


@contextmanager
def json_log() -> Iterator[None]:
    """Writes the log to standard error as JSON lines.

    A thread does the writing, so that a log that nobody reads, or a full disk, loses lines but stops no audio.
    """
    lines: queue.Queue[str | None] = queue.Queue(_MAX_WAITING_LINES)

    def write() -> None:
        # The writer avoids sys.stderr, whose lock a blocked write would keep past the interpreter's exit.
        with open(sys.stderr.fileno(), "wb", buffering=0, closefd=False) as stream:
            while line := lines.get():
                with suppress(OSError):
                    stream.write(f"{line}\n".encode())

    writer = threading.Thread(target=write, name="speechrt-log", daemon=True)
    handler = _DroppingHandler(lines)
    handler.setFormatter(JsonFormatter())
    handler.addFilter(_is_worth_a_line)
    loggers = {logger: logger.handlers for logger in map(logging.getLogger, ("", "speechrt", "speechrt_app"))}
    for logger in loggers:
        logger.handlers = [handler]
    writer.start()
    try:
        yield
    finally:
        for logger, handlers in loggers.items():
            logger.handlers = handlers
        with suppress(queue.Full):
            lines.put_nowait(None)
        writer.join(1)
