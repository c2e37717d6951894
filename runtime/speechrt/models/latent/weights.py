"""Access by name to a model's tensors, while its networks are put together."""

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
    """The tensors under one prefix.

    `weights / "name"` descends to a longer prefix, and `weights["name"]` copies a tensor to the device in FP32.
    """

    #: The tensors are mapped from the file, in the dtype in which they were published.
    tensors: Mapping[str, Tensor]
    device: torch.device
    make_linear: LinearFactory
    kernels: Kernels = TWINS
    #: The LLMs cache their keys and values in this dtype.
    cache_dtype: torch.dtype = torch.float32
    prefix: str = ""

    def __truediv__(self, name: str | int) -> Weights:
        return replace(self, prefix=f"{self.prefix}{name}.")

    def __getitem__(self, name: str) -> Tensor:
        return self.mapped(name).to(self.device, torch.float32, copy=True)

    def mapped(self, name: str) -> Tensor:
        """Returns the tensor as it is in the file, without copying it."""
        if self.prefix + name not in self.tensors:
            raise ModelError(f"{WEIGHTS_FILE} lacks {self.prefix}{name}; convert the model again")
        return self.tensors[self.prefix + name]

    def linear(self, name: str) -> Linear:
        """Returns a linear layer whose precision a build may choose. Its full name is its site in the manifest."""
        return self.make_linear(self.prefix + name, *self._weight_and_bias(name))

    def exact(self, name: str) -> Linear:
        """Returns a linear layer that always runs in FP32."""
        return float_linear(*self._weight_and_bias(name))

    def _weight_and_bias(self, name: str) -> tuple[Tensor, Tensor | None]:
        return self[f"{name}.weight"], self[f"{name}.bias"] if f"{self.prefix}{name}.bias" in self.tensors else None


def by_rows(linear: Linear, x: Tensor) -> Tensor:
    """Applies a linear layer to every position of x [B, T, inputs]."""
    y = linear(x.flatten(0, 1))
    return y.reshape(x.shape[0], -1, int(y.shape[1]))
