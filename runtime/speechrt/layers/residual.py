"""The residual stream of a transformer."""

from __future__ import annotations

import torch
from torch import Tensor

from speechrt.layers.kernels.selection import Kernels
from speechrt.layers.kernels.twins import Norm, Update, with_updates


class ResidualStream:
    """The running sum x [rows, width] of a transformer's sublayers.

    With fused kernels, an addition is deferred to the next norm, which reads x anyway. Only every second norm writes
    the sum back, since reading an FP16 update twice moves fewer bytes than that write.
    """

    def __init__(self, x: Tensor, kernels: Kernels) -> None:
        self._x, self._kernels = x, kernels
        self._pending: list[Update] = []

    def add(self, value: Tensor, gate: Tensor | None = None) -> None:
        """Adds `value`, times `gate` if there is one. The caller must call `normed` between two additions."""
        self._pending.append(Update(value, gate))
        if not self._kernels.is_fused:
            self.value()

    def normed(self, norm: Norm, dtype: torch.dtype, splits: bool = False) -> Tensor:
        """Returns the normalised sum. With `splits`, the result is laid out for a `SplitFp16Linear`."""
        normed, total = self._kernels.add_norm(self._x, self._pending, norm, dtype, len(self._pending) > 1, splits)
        if total is not None:
            self._x, self._pending = total, []
        return normed

    def value(self) -> Tensor:
        """Applies the deferred additions, and returns the sum."""
        self._x, self._pending = with_updates(self._x, self._pending), []
        return self._x
