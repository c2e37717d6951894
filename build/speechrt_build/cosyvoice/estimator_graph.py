"""The estimator, written against `Ops`. It computes what `speechrt.cosyvoice.dit.Estimator` does.

In mixed precision the blocks' projections, the position convolutions, the cache and the product of attention weights
and values are FP16. The residual stream, norms, modulation, activations, rotary, Q·K and softmax are FP32: trained
attention scores are reported near 1.6e6, far past FP16's 65,504. So are the small input and output projections, which
touch the Euler state.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Generic

import torch
from torch import Tensor

from speechrt.cosyvoice.compiled import ESTIMATOR_OUTPUTS, cache_names
from speechrt.cosyvoice.config import FlowConfig
from speechrt.cosyvoice.dit import NORM_EPS
from speechrt_build.graph_ops import Node, Ops

FP32 = torch.float32
# Finite, so that a fused softmax never subtracts one infinity from another.
_MASKED_SCORE = -1e30


def define_estimator(ops: Ops[Node], config: FlowConfig, weights: Mapping[str, Tensor], low: torch.dtype) -> None:
    """The dynamic sizes are `rows`, `frames`, `past` and `slots` (past + frames). `low` is FP16 or FP32."""
    _Estimator(ops, config, weights, low).define()


class _Estimator(Generic[Node]):
    def __init__(self, ops: Ops[Node], config: FlowConfig, weights: Mapping[str, Tensor], low: torch.dtype) -> None:
        self.ops, self.config, self.weights, self.low = ops, config, weights, low
        self.x = ops.input("x", FP32, ("rows", "frames", config.mel_bins))
        self.context = ops.input("context", FP32, ("rows", "frames", 3 * config.mel_bins))
        self.modulation = ops.reshape(
            ops.input("modulation", FP32, (6 * config.depth + 2, config.dim)), (1, -1, config.dim)
        )
        self.cos = ops.input("cos", FP32, ("rows", "frames", config.head_dim // 2))
        self.sin = ops.input("sin", FP32, ("rows", "frames", config.head_dim // 2))
        mask = ops.input("mask", torch.bool, ("rows", "frames", "slots"))
        self.mask = ops.permute(ops.reshape(mask, (0, 0, 0, 1)), (0, 3, 1, 2))
        self.tails = ops.input("tails", FP32, ("rows", config.position_kernel - 1, 2 * config.dim))

    def define(self) -> None:
        ops, depth = self.ops, self.config.depth
        embedded = self.linear("embed", ops.concat([self.x, self.context], 2), FP32)
        hidden = self.position(0, embedded)
        x = ops.add(embedded, self.position(1, hidden))
        for layer in range(depth):
            shift, scale, gate, ff_shift, ff_scale, ff_gate = (self.row(6 * layer + index) for index in range(6))
            x = ops.add(x, ops.mul(gate, self.attention(layer, self.modulate(x, shift, scale))))
            x = ops.add(x, ops.mul(ff_gate, self.feed_forward(layer, self.modulate(x, ff_shift, ff_scale))))
        x = self.modulate(x, shift=self.row(6 * depth + 1), scale=self.row(6 * depth))
        results = self.linear("project", x, FP32), ops.concat([embedded, hidden], 2)
        for name, result in zip(ESTIMATOR_OUTPUTS, results, strict=True):
            ops.output(name, result)

    def position(self, index: int, x: Node) -> Node:
        ops, dim = self.ops, self.config.dim
        x = ops.cast(ops.concat([ops.narrow(self.tails, 2, index * dim, dim), x], 1), self.low)
        weight, bias = (self.weights[f"position.{index}.{part}"].to(self.low) for part in ("weight", "bias"))
        x = ops.conv1d(ops.permute(x, (0, 2, 1)), weight, bias, self.config.position_groups)
        x = ops.cast(ops.permute(x, (0, 2, 1)), FP32)
        return ops.mul(x, ops.activation(ops.activation(x, "softplus"), "tanh"))

    def attention(self, layer: int, x: Node) -> Node:
        ops, config = self.ops, self.config
        x = ops.cast(x, self.low)
        queries, keys, values = (self.linear(f"blocks.{layer}.{name}", x, self.low) for name in "qkv")
        queries = ops.mul(self.rotate_first_head(queries), self.scalar(config.head_dim**-0.5, 3))
        # New keys are used as the cache will hold them, so a cached frame and a recomputed one agree.
        fresh = self.heads(ops.cast(self.rotate_first_head(keys), self.low)), self.heads(values)
        joined = []
        for past_name, new_name, new in zip(cache_names("past", layer), cache_names("new", layer), fresh, strict=True):
            past = ops.input(past_name, self.low, ("rows", config.heads, "past", config.head_dim))
            joined.append(ops.concat([past, new], 2))
            ops.output(new_name, new)

        scores = ops.matmul(self.heads(queries), ops.cast(joined[0], FP32), transpose_b=True)
        attention = ops.softmax(ops.where(self.mask, scores, self.scalar(_MASKED_SCORE, 4)))
        mixed = ops.permute(ops.matmul(ops.cast(attention, self.low), joined[1]), (0, 2, 1, 3))
        return ops.cast(
            self.linear(f"blocks.{layer}.out", ops.reshape(mixed, (0, 0, config.inner_dim)), self.low), FP32
        )

    def feed_forward(self, layer: int, x: Node) -> Node:
        ops = self.ops
        x = ops.activation(ops.cast(self.linear(f"blocks.{layer}.up", x, self.low), FP32), "gelu_tanh")
        return ops.cast(self.linear(f"blocks.{layer}.down", x, self.low), FP32)

    def rotate_first_head(self, x: Node) -> Node:
        ops, half = self.ops, self.config.head_dim // 2
        x = ops.cast(x, FP32)
        first, second = ops.narrow(x, 2, 0, half), ops.narrow(x, 2, half, half)
        parts = [
            ops.sub(ops.mul(first, self.cos), ops.mul(second, self.sin)),
            ops.add(ops.mul(second, self.cos), ops.mul(first, self.sin)),
        ]
        if rest := self.config.inner_dim - 2 * half:
            parts.append(ops.narrow(x, 2, 2 * half, rest))
        return ops.concat(parts, 2)

    def heads(self, x: Node) -> Node:
        return self.ops.permute(self.ops.reshape(x, (0, 0, self.config.heads, self.config.head_dim)), (0, 2, 1, 3))

    def modulate(self, x: Node, shift: Node, scale: Node) -> Node:
        ops = self.ops
        return ops.add(ops.mul(ops.layer_norm(x, NORM_EPS), ops.add(scale, self.scalar(1, 3))), shift)

    def linear(self, name: str, x: Node, dtype: torch.dtype) -> Node:
        ops = self.ops
        weight = ops.constant(self.weights[f"{name}.weight"].to(dtype)[None])
        bias = ops.constant(self.weights[f"{name}.bias"].to(dtype)[None, None])
        return ops.add(ops.matmul(ops.cast(x, dtype), weight, transpose_b=True), bias)

    def row(self, index: int) -> Node:
        return self.ops.narrow(self.modulation, 1, index, 1)

    def scalar(self, value: float, rank: int) -> Node:
        return self.ops.constant(torch.full([1] * rank, value, dtype=FP32))
