"""One comparison of an engine with FP32."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class Check:
    name: str
    #: Relative L2 distance; NaN or infinite if either side is not finite.
    error: float
    limit: float
    #: Where in the network the error arises, if that can be told.
    origin: str | None = None

    @property
    def fault(self) -> str | None:
        if self.error <= self.limit:
            return None
        size = f"is {self.error:.2g} from FP32 (relative L2), and the limit is {self.limit:g}"
        origin = f", starting in {self.origin}" if self.origin else ""
        return f"{self.name} {size if math.isfinite(self.error) else 'holds NaN or infinity'}{origin}"


def relative_error(actual: Tensor, expected: Tensor) -> float:
    actual, expected = actual.double().cpu(), expected.double().cpu()
    return float((actual - expected).norm() / expected.norm())


def worst(errors: Sequence[float]) -> float:
    """Gives the largest error, or NaN if there is one; `max` would pass over it."""
    return math.nan if any(map(math.isnan, errors)) else max(errors)
