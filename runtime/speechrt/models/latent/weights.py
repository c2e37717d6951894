"""A network's tensors, taken by name as it is put together."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from speechrt.errors import ModelError
from speechrt.layers.kernels.selection import TWINS, Kernels
from speechrt.layers.linear import Linear, LinearFactory, float_linear

WEIGHTS_FILE = "weights.safetensors"


@dataclass(frozen=True)
class Weights:
    #: Mapped from the file, in the type that they were published in.
    tensors: Mapping[str, Tensor]
    device: torch.device
    make: LinearFactory
    kernels: Kernels = TWINS
    #: The type of the LLMs' keys and values.
    cache_dtype: torch.dtype = torch.float32
    prefix: str = ""

    def __truediv__(self, name: str | int) -> Weights:
        return replace(self, prefix=f"{self.prefix}{name}.")

    def __getitem__(self, name: str) -> Tensor:
        return self.mapped(name).to(self.device, torch.float32, copy=True)

    def mapped(self, name: str) -> Tensor:
        if self.prefix + name not in self.tensors:
            raise ModelError(f"{WEIGHTS_FILE} lacks {self.prefix}{name}; convert the model again")
        return self.tensors[self.prefix + name]

    def linear(self, name: str) -> Linear:
        """One whose type a build may choose, under its full name."""
        return self.make(self.prefix + name, *self._linear(name))

    def exact(self, name: str) -> Linear:
        """One that is always FP32."""
        return float_linear(*self._linear(name))

    def _linear(self, name: str) -> tuple[Tensor, Tensor | None]:
        return self[f"{name}.weight"], self[f"{name}.bias"] if f"{self.prefix}{name}.bias" in self.tensors else None


def by_rows(linear: Linear, x: Tensor) -> Tensor:
    """On [B, T, inputs]."""
    y = linear(x.flatten(0, 1))
    return y.reshape(x.shape[0], -1, int(y.shape[1]))
