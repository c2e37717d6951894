"""One comparison of an engine with FP32."""

from __future__ import annotations

import logging
from collections.abc import Iterable
from dataclasses import dataclass

from torch import Tensor

from speechrt.errors import ModelError

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Check:
    name: str
    #: Relative L2 distance; NaN or infinite if either side is not finite.
    error: float
    limit: float

    @classmethod
    def compare(cls, name: str, actual: Tensor, expected: Tensor, limit: float) -> Check:
        actual, expected = actual.double().cpu(), expected.double().cpu()
        return cls(name, float((actual - expected).norm() / expected.norm()), limit)


def require(checks: Iterable[Check], engines: str, remedy: str) -> dict[str, dict[str, float]]:
    """Raises at the first failure. Otherwise returns the figures for the manifest."""
    figures = {}
    for check in checks:
        if not check.error <= check.limit:
            raise ModelError(
                f"{engines} failed verification: {check.name} is {check.error:.2g} from FP32 (relative L2), "
                f"and the limit is {check.limit:g}; {remedy}"
            )
        log.info("  %-13s %.1e from FP32 (limit %g)", check.name, check.error, check.limit)
        figures[check.name] = {"error": check.error, "limit": check.limit}
    return figures
