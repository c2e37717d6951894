"""Describes a checkpoint's tensors with their shapes, and how ours are made from them."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import torch
from torch import Tensor

from speechrt.models.latent.stacks import StackSizes
from speechrt_convert.checkpoint import check_tensors

Rule = Callable[..., Tensor]


class Layout:
    """The published tensors that one file must hold, and a rule for each tensor that is converted from them."""

    def __init__(self) -> None:
        self.shapes: dict[str, tuple[int, ...]] = {}
        self._rules: dict[str, tuple[Rule, Sequence[str]]] = {}

    def expect(self, published: str, *shape: int) -> str:
        """Declares a published tensor with its shape, and returns its name."""
        self.shapes[published] = shape
        return published

    def derive(self, ours: str, rule: Rule, *published: str) -> None:
        """Declares that our tensor is the result of `rule` on the published ones."""
        self._rules[ours] = rule, published

    def copy(self, ours: str, published: str, *shape: int) -> None:
        self.join(ours, self.expect(published, *shape))

    def join(self, ours: str, *published: str) -> None:
        self.derive(ours, lambda *tensors: torch.cat(tensors), *published)

    def linear(self, ours: str, layers: Mapping[str, int], inputs: int, has_bias: bool = True) -> None:
        """Joins published linear layers that share an input into one. `layers` gives the output size of each."""
        self.join(f"{ours}.weight", *(self.expect(f"{name}.weight", size, inputs) for name, size in layers.items()))
        if has_bias:
            self.join(f"{ours}.bias", *(self.expect(f"{name}.bias", size) for name, size in layers.items()))

    def convolution(self, ours: str, published: str, *shape: int) -> None:
        self.copy(f"{ours}.weight", f"{published}.weight", *shape)
        self.copy(f"{ours}.bias", f"{published}.bias", shape[0])

    def upsampling(self, ours: str, published: str, inputs: int, outputs: int, stride: int) -> None:
        """Turns a transposed convolution into a linear layer over two positions.

        The kernel's first taps are for the present position, and its last for the one before.
        """
        weight = self.expect(f"{published}.weight", inputs, outputs, 2 * stride)
        self.derive(f"{ours}.weight", lambda w: torch.cat(w.chunk(2, 2)[::-1]).permute(2, 1, 0).flatten(0, 1), weight)
        self.derive(f"{ours}.bias", lambda bias: bias.repeat(stride), self.expect(f"{published}.bias", outputs))

    def stack(self, ours: str, published: str, sizes: StackSizes, frequencies: Tensor, has_bias: bool = False) -> None:
        """Declares a stack of Llama layers, without the last norm."""
        hidden = sizes.hidden
        q_width, kv_width = sizes.heads * sizes.head_dim, sizes.kv_heads * sizes.head_dim
        self.derive(f"{ours}.frequencies", frequencies.clone)
        for index in range(sizes.layers):
            layer, theirs = f"{ours}.{index}", f"{published}.layers.{index}"
            qkv = {f"{theirs}.self_attn.{name}_proj": q_width if name == "q" else kv_width for name in "qkv"}
            self.linear(f"{layer}.qkv", qkv, hidden, has_bias)
            self.linear(f"{layer}.out", {f"{theirs}.self_attn.o_proj": hidden}, q_width, has_bias=False)
            self.gated(layer, f"{theirs}.mlp", hidden, sizes.intermediate)
            self.copy(f"{layer}.attention_norm", f"{theirs}.input_layernorm.weight", hidden)
            self.copy(f"{layer}.mlp_norm", f"{theirs}.post_attention_layernorm.weight", hidden)

    def gated(self, ours: str, published: str, hidden: int, intermediate: int) -> None:
        gate_and_up = {f"{published}.{name}_proj": intermediate for name in ("gate", "up")}
        self.linear(f"{ours}.up", gate_and_up, hidden, has_bias=False)
        self.linear(f"{ours}.down", {f"{published}.down_proj": hidden}, intermediate, has_bias=False)

    def convert(self, path: Path, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        check_tensors(path, tensors, self.shapes)
        return {
            ours: rule(*(tensors[name] for name in names)).contiguous() for ours, (rule, names) in self._rules.items()
        }


def rotary_frequencies(theta: float, head_dim: int) -> Tensor:
    return 1 / theta ** (torch.arange(0, head_dim, 2) / head_dim)
