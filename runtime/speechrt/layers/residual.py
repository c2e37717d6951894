"""The residual stream of a transformer."""

from __future__ import annotations

import torch
from torch import Tensor

from speechrt.layers.kernels.selection import Kernels
from speechrt.layers.kernels.twins import Norm, Update, with_updates


class ResidualStream:
    """Holds x [rows, width]. With fused kernels, an addition waits for the next norm, which reads x anyway.

    Only every second norm writes the sum back, since reading an FP16 update twice moves fewer bytes than that.
    """

    def __init__(self, x: Tensor, kernels: Kernels) -> None:
        self._x, self._kernels = x, kernels
        self._pending: list[Update] = []

    def add(self, value: Tensor, gate: Tensor | None = None) -> None:
        """A norm has to come between two additions."""
        self._pending.append(Update(value, gate))
        if not self._kernels.is_fused:
            self.value()

    def normed(self, norm: Norm, dtype: torch.dtype, splits: bool = False) -> Tensor:
        """With `splits`, the result is laid out for a `SplitFp16Linear`."""
        normed, total = self._kernels.add_norm(self._x, self._pending, norm, dtype, len(self._pending) > 1, splits)
        if total is not None:
            self._x, self._pending = total, []
        return normed

    def value(self) -> Tensor:
        self._x, self._pending = with_updates(self._x, self._pending), []
        return self._x
