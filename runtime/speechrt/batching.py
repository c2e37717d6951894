"""Grouping rows so that padding stays cheap."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeVar

Row = TypeVar("Row")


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
