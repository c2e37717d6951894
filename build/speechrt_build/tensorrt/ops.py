"""The operations that hand-written networks use. A binding maps them onto one builder's API."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Literal, Protocol, TypeVar

import torch
from torch import Tensor

Node = TypeVar("Node")

Activation = Literal["gelu_erf", "gelu_tanh", "softplus", "tanh"]
#: A profile gives the minimum, optimum and maximum of each dynamic size.
Profile = Mapping[str, tuple[int, int, int]]


class Ops(Protocol[Node]):
    """The operations of a strongly typed graph.

    Operands share a type and a rank, and only `cast` converts. An axis of size 1 broadcasts.
    """

    def input(self, name: str, dtype: torch.dtype, shape: Sequence[int | str]) -> Node:
        """Declares an input. A string in `shape` names a dynamic size, and equal names are equal sizes."""

    def output(self, name: str, x: Node) -> None: ...

    def constant(self, value: Tensor) -> Node: ...

    def weight(self, name: str, rank: int) -> Node:
        """Returns one of the tensors that the binding was given, for use beside operands of `rank`."""

    def cast(self, x: Node, dtype: torch.dtype) -> Node: ...

    def add(self, a: Node, b: Node) -> Node: ...

    def sub(self, a: Node, b: Node) -> Node: ...

    def mul(self, a: Node, b: Node) -> Node: ...

    def matmul(self, a: Node, b: Node, transpose_b: bool = False) -> Node: ...

    def conv1d(self, x: Node, name: str, groups: int) -> Node:
        """Convolves [B, channels, T] without padding.

        It uses the tensors `name`.weight, which is [out, in / groups, kernel, 1], and `name`.bias.
        """

    def activation(self, x: Node, function: Activation) -> Node: ...

    def softmax(self, x: Node) -> Node:
        """Takes the softmax over the last axis."""

    def attention(self, queries: Node, keys: Node, values: Node, mask: Node) -> Node:
        """Computes softmax(queries · keys where mask) · values in one kernel, on [B, heads, T, D] in FP16."""

    def paged_attention(self, layer: int, qk: Node, values: Node) -> Node:
        """Leaves a layer's attention to whoever runs the plan, through `speechrt.backends.tensorrt_plugin`.

        `qk` is [B, T, 2 * width], and the values and the result are [B, T, width]. `qk` may differ from them in type.
        """

    def layer_norm(self, x: Node, eps: float) -> Node:
        """Normalises over the last axis, without weights."""

    def where(self, condition: Node, a: Node, b: Node) -> Node: ...

    def concat(self, parts: Sequence[Node], axis: int) -> Node: ...

    def narrow(self, x: Node, axis: int, start: int, size: int) -> Node: ...

    def split(self, x: Node, first: Node, second: Node) -> tuple[Node, Node]:
        """Cuts the last axis of `x` in two, giving parts with the shapes of `first` and `second`."""

    def reshape(self, x: Node, shape: Sequence[int]) -> Node:
        """Reshapes `x`. In `shape`, 0 keeps the size at that position, and -1 takes what is left."""

    def permute(self, x: Node, order: Sequence[int]) -> Node: ...
