"""Grouping rows so that padding stays cheap, and so that one row's failure stays its own."""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence
from typing import TypeVar

log = logging.getLogger(__name__)

Row = TypeVar("Row")
Result = TypeVar("Result")


def similar_lengths(rows: Sequence[Row], length: Callable[[Row], int], budget: int) -> list[list[Row]]:
    """Groups that are at most half padding, and whose padded size fits `budget` unless one row alone exceeds it."""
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
    """Each row's result, or why it fails even alone. A `call` that raises must leave its rows fit for another."""
    try:
        return list(call(rows))
    except Exception as error:
        if len(rows) == 1:
            return [error]
        log.warning("a batch of %d failed with %s, so its rows run alone", len(rows), type(error).__name__)
    # Outside the handler, whose traceback holds the failed batch's memory.
    return [result for row in rows for result in together_or_alone(call, [row])]
