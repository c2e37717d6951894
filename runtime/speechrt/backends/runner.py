"""The one interface of compiled networks."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Protocol

from torch import Tensor


class Runner(Protocol):
    def run(self, inputs: Mapping[str, Tensor], outputs: Mapping[str, Tensor]) -> None:
        """Fill the caller's contiguous `outputs`. All tensors are on the runner's device."""
