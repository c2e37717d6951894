"""The comparisons with FP32 that verification is made of."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class Check:
    """One measured distance between an engine's result and FP32's, with the limit that it must stay within."""

    name: str
    #: The relative L2 distance. It is NaN or infinite if either result is not finite.
    error: float
    limit: float
    #: The place in the network where the error arises, if that can be told.
    origin: str | None = None

    @property
    def fault(self) -> str | None:
        """A description of the failure, or None if the check passed."""
        if self.error <= self.limit:
            return None
        size = f"is {self.error:.2g} from FP32 (relative L2), and the limit is {self.limit:g}"
        origin = f", starting in {self.origin}" if self.origin else ""
        return f"{self.name} {size if math.isfinite(self.error) else 'holds NaN or infinity'}{origin}"


def relative_error(actual: Tensor, expected: Tensor) -> float:
    actual, expected = actual.double().cpu(), expected.double().cpu()
    return float((actual - expected).norm() / expected.norm())


def worst(errors: Sequence[float]) -> float:
    """Returns the largest error, or NaN if there is one, which `max` could pass over."""
    return math.nan if any(map(math.isnan, errors)) else max(errors)
