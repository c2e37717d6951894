"""The vocabulary that hand-written networks use. A binding maps it onto one builder's API."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal, Protocol, TypeVar

import torch
from torch import Tensor

Node = TypeVar("Node")

Activation = Literal["gelu_tanh", "softplus", "tanh"]


class Ops(Protocol[Node]):
    """Strongly typed: operands share a type and a rank, and nothing converts but `cast`. Size 1 broadcasts."""

    def input(self, name: str, dtype: torch.dtype, shape: Sequence[int | str]) -> Node:
        """A string names a dynamic size; equal names are equal sizes."""

    def output(self, name: str, x: Node) -> None: ...

    def constant(self, value: Tensor) -> Node: ...

    def cast(self, x: Node, dtype: torch.dtype) -> Node: ...

    def add(self, a: Node, b: Node) -> Node: ...

    def sub(self, a: Node, b: Node) -> Node: ...

    def mul(self, a: Node, b: Node) -> Node: ...

    def matmul(self, a: Node, b: Node, transpose_b: bool = False) -> Node: ...

    def conv1d(self, x: Node, weight: Tensor, bias: Tensor, groups: int) -> Node:
        """[B, channels, T] without padding."""

    def activation(self, x: Node, kind: Activation) -> Node: ...

    def softmax(self, x: Node) -> Node:
        """Over the last axis."""

    def layer_norm(self, x: Node, eps: float) -> Node:
        """Over the last axis, without weights."""

    def where(self, condition: Node, a: Node, b: Node) -> Node: ...

    def concat(self, parts: Sequence[Node], axis: int) -> Node: ...

    def narrow(self, x: Node, axis: int, start: int, size: int) -> Node: ...

    def reshape(self, x: Node, shape: Sequence[int]) -> Node:
        """0 keeps the size that is at that position, and -1 takes what is left."""

    def permute(self, x: Node, order: Sequence[int]) -> Node: ...
