"""Helpers that batch rows so that padding stays cheap and one row's failure does not spread to the others."""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence
from typing import TypeVar

log = logging.getLogger(__name__)

Row = TypeVar("Row")
Result = TypeVar("Result")


def similar_lengths(rows: Sequence[Row], length: Callable[[Row], int], budget: int) -> list[list[Row]]:
    """Splits rows into groups of similar length, which are at most half padding.

    A group's padded size fits `budget`, unless one row alone exceeds it.
    """
    groups: list[list[Row]] = []
    for row in sorted(rows, key=length):
        if groups:
            padded = (len(groups[-1]) + 1) * length(row)
            if padded <= min(budget, 2 * (sum(map(length, groups[-1])) + length(row))):
                groups[-1].append(row)
                continue
        groups.append([row])
    return groups


def together_or_alone(call: Callable[[list[Row]], Sequence[Result]], rows: list[Row]) -> list[Result | Exception]:
    """Runs `call` on the batch, and on each row alone if that fails. Returns each row's result or error.

    A `call` that raises must leave its rows unchanged, so that they can run again.
    """
    try:
        return list(call(rows))
    except Exception as error:
        if len(rows) == 1:
            return [error]
        log.warning("a batch of %d failed with %s, so its rows run alone", len(rows), type(error).__name__)
    # The retry is outside the handler, whose traceback holds the failed batch's memory.
    return [result for row in rows for result in together_or_alone(call, [row])]
