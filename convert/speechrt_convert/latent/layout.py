"""A checkpoint's tensors with their shapes, and how ours are made from them."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import torch
from torch import Tensor

from speechrt.models.latent.stacks import StackSizes
from speechrt_convert.checkpoint import check_tensors

Rule = Callable[..., Tensor]


class Layout:
    def __init__(self) -> None:
        self.shapes: dict[str, tuple[int, ...]] = {}
        self._rules: dict[str, tuple[Rule, Sequence[str]]] = {}

    def expect(self, published: str, *shape: int) -> str:
        self.shapes[published] = shape
        return published

    def make(self, ours: str, rule: Rule, *published: str) -> None:
        self._rules[ours] = rule, published

    def copy(self, ours: str, published: str, *shape: int) -> None:
        self.join(ours, self.expect(published, *shape))

    def join(self, ours: str, *published: str) -> None:
        self.make(ours, lambda *tensors: torch.cat(tensors), *published)

    def linear(self, ours: str, layers: Mapping[str, int], inputs: int, has_bias: bool = True) -> None:
        """One product from `layers`, with their outputs."""
        self.join(f"{ours}.weight", *(self.expect(f"{name}.weight", size, inputs) for name, size in layers.items()))
        if has_bias:
            self.join(f"{ours}.bias", *(self.expect(f"{name}.bias", size) for name, size in layers.items()))

    def convolution(self, ours: str, published: str, *shape: int) -> None:
        self.copy(f"{ours}.weight", f"{published}.weight", *shape)
        self.copy(f"{ours}.bias", f"{published}.bias", shape[0])

    def upsampling(self, ours: str, published: str, inputs: int, outputs: int, stride: int) -> None:
        """A transposed convolution's first taps are for the present position, and its last for the one before."""
        weight = self.expect(f"{published}.weight", inputs, outputs, 2 * stride)
        self.make(f"{ours}.weight", lambda w: torch.cat(w.chunk(2, 2)[::-1]).permute(2, 1, 0).flatten(0, 1), weight)
        self.make(f"{ours}.bias", lambda bias: bias.repeat(stride), self.expect(f"{published}.bias", outputs))

    def stack(self, ours: str, published: str, sizes: StackSizes, frequencies: Tensor, has_bias: bool = False) -> None:
        """Llama's layers, without the last norm."""
        hidden, inner, shared = sizes.hidden, sizes.heads * sizes.head_dim, sizes.kv_heads * sizes.head_dim
        self.make(f"{ours}.frequencies", frequencies.clone)
        for index in range(sizes.layers):
            own, theirs = f"{ours}.{index}", f"{published}.layers.{index}"
            qkv = {f"{theirs}.self_attn.{name}_proj": inner if name == "q" else shared for name in "qkv"}
            self.linear(f"{own}.qkv", qkv, hidden, has_bias)
            self.linear(f"{own}.out", {f"{theirs}.self_attn.o_proj": hidden}, inner, False)
            self.gated(own, f"{theirs}.mlp", hidden, sizes.intermediate)
            self.copy(f"{own}.attention_norm", f"{theirs}.input_layernorm.weight", hidden)
            self.copy(f"{own}.mlp_norm", f"{theirs}.post_attention_layernorm.weight", hidden)

    def gated(self, ours: str, published: str, hidden: int, wide: int) -> None:
        self.linear(f"{ours}.up", {f"{published}.{name}_proj": wide for name in ("gate", "up")}, hidden, False)
        self.linear(f"{ours}.down", {f"{published}.down_proj": hidden}, wide, False)

    def convert(self, path: Path, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        check_tensors(path, tensors, self.shapes)
        return {
            ours: rule(*(tensors[name] for name in names)).contiguous() for ours, (rule, names) in self._rules.items()
        }


def rotary_frequencies(theta: float, head_dim: int) -> Tensor:
    return 1 / theta ** (torch.arange(0, head_dim, 2) / head_dim)
