"""The interface that every backend gives a compiled network."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Protocol

from torch import Tensor


class Runner(Protocol):
    """A compiled network with named inputs and outputs."""

    #: True if `run` never waits for the device, so that a CUDA graph can record it.
    can_be_captured: bool

    def run(self, inputs: Mapping[str, Tensor], outputs: Mapping[str, Tensor]) -> None:
        """Fills the caller's contiguous `outputs`. All tensors are on the runner's device."""
