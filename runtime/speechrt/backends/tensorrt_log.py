"""The one logger that TensorRT's builders and runtimes share, which keeps errors for our own messages to quote."""

from __future__ import annotations

import functools
import logging
from typing import Any

log = logging.getLogger(__name__)

#: Without a driver, TensorRT-RTX reports cudaError 35 and goes on. The ONNX parser warns of every INT64 input.
_HARMLESS = ("cudaError 35", "has Int64 binding")


def shared_logger(trt: Any) -> Any:
    """Returns the library's logger. TensorRT keeps the first that it is given for the life of the process."""
    return _logger(trt.ILogger)


@functools.cache
def _logger(interface: Any) -> Any:
    class Logger(interface):  # type: ignore[misc]
        def __init__(self) -> None:
            interface.__init__(self)
            self.first_error: str | None = None

        def log(self, severity: Any, message: str) -> None:
            if int(severity) > int(interface.WARNING) or any(part in message for part in _HARMLESS):
                return
            message = " ".join(message.split())
            if int(severity) == int(interface.WARNING):
                log.warning("TensorRT: %s", message)
            else:
                self.first_error = self.first_error or message

    return Logger()


def take_reason(trt: Any) -> str:
    """Returns the first error that TensorRT has logged since the last call, and forgets it."""
    logger = shared_logger(trt)
    reason, logger.first_error = logger.first_error, None
    # Where TensorRT-LLM made its logger first, TensorRT prints its errors through that one.
    return reason or "any reason that it gave is in the log above"
