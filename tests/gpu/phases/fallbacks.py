"""A stage that gives up a kernel or its graphs only warns. In a phase, its figures are kept and its part fails."""

import contextlib
import logging
from logging.handlers import BufferingHandler


@contextlib.contextmanager
def no_fallback():
    warnings = BufferingHandler(capacity=10_000)
    warnings.setLevel(logging.WARNING)
    logging.getLogger("speechrt").addHandler(warnings)
    yield
    assert not warnings.buffer, [record.getMessage() for record in warnings.buffer]
