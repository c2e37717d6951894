"""The estimator, written against `Ops`. It computes what `speechrt.models.cosyvoice.flow.estimator.Estimator` does.

A `Precision` says which parts are FP16. Every change of type is an explicit cast, since TensorRT 11 has no other way.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Generic

import torch
from torch import Tensor

from speechrt.models.cosyvoice.compiled import ESTIMATOR_OUTPUTS, cache_names
from speechrt.models.cosyvoice.config import FlowConfig
from speechrt.models.cosyvoice.flow.estimator import PROJECTION_PARTS
from speechrt.models.cosyvoice.flow.unet import level_inputs
from speechrt.models.cosyvoice.precision import Precision
from speechrt_build.tensorrt.ops import Node, Ops

FP32 = torch.float32
# The score is finite, so that a fused softmax never subtracts one infinity from another.
_MASKED_SCORE = -1e30


def estimator_weights(tensors: Mapping[str, Tensor], precision: Precision) -> dict[str, Tensor]:
    """Returns the converted estimator's tensors, in the types and shapes that `define_estimator` asks a binding for."""
    weights = {}
    for name, tensor in tensors.items():
        match name.split("."):
            case ["blocks", layer, projection, _]:
                tensor = tensor.to(precision.dtype(PROJECTION_PARTS[projection], int(layer)))
            case ["position", _, leaf]:
                tensor = (tensor[..., None] if leaf == "weight" else tensor).to(precision.dtype("position"))
            case ["project", "weight"]:
                tensor = tensor.flatten(1)
        weights[name] = tensor
    if precision.is_fp16("paged"):  # The kernel takes queries and keys from one tensor, so one product makes both.
        for name in [name for name in weights if ".q." in name]:
            pair = weights.pop(name), weights.pop(name.replace(".q.", ".k."))
            weights[name.replace(".q.", ".qk.")] = torch.cat(pair)
    return weights


def define_estimator(ops: Ops[Node], config: FlowConfig, precision: Precision) -> None:
    """Adds the estimator to `ops`.

    Its dynamic sizes are `rows` and `frames`. Unless it is `paged`, it also has `past` and `slots` (past + frames).
    """
    results = (_Unet if config.unet_levels else _Dit)(ops, config, precision).define()
    for name, result in zip(ESTIMATOR_OUTPUTS, results, strict=True):
        ops.output(name, result)


class _Estimator(Generic[Node]):
    """The inputs and the layers that the DiT and the UNet share."""

    def __init__(self, ops: Ops[Node], config: FlowConfig, precision: Precision) -> None:
        self.ops = ops
        self.config = config
        self.precision = precision
        #: The input of each causal convolution so far, with its width.
        self.signals: list[tuple[Node, int]] = []
        self.x = ops.input("x", FP32, ("rows", "frames", config.mel_bins))
        self.context = ops.input("context", FP32, ("rows", "frames", 3 * config.mel_bins))
        modulation = ops.input("modulation", FP32, (config.modulation_rows, config.dim))
        self.modulation = ops.reshape(modulation, (1, -1, config.dim))
        self.tails = ops.input("tails", FP32, ("rows", config.position_kernel - 1, config.signal_width))
        if precision.is_fp16("paged"):
            return
        if not config.unet_levels:
            self.cos, self.sin = (ops.input(n, FP32, ("rows", "frames", config.head_dim // 2)) for n in ("cos", "sin"))
        mask = ops.input("mask", torch.bool, ("rows", "frames", "slots"))
        self.mask = ops.permute(ops.reshape(mask, (0, 0, 0, 1)), (0, 3, 1, 2))

    def block(self, layer: int, x: Node) -> Node:
        shift, scale, gate, ff_shift, ff_scale, ff_gate = (self.row(6 * layer + index) for index in range(6))
        x = self.residual(x, self.ops.mul(gate, self.attention(layer, self.modulate(x, shift, scale))))
        return self.residual(x, self.ops.mul(ff_gate, self.feed_forward(layer, self.modulate(x, ff_shift, ff_scale))))

    def residual(self, x: Node, change: Node) -> Node:
        return self.ops.cast(self.ops.cast(self.ops.add(x, change), self.precision.dtype("residual")), FP32)

    def convolve(self, index: int, x: Node) -> Node:
        ops = self.ops
        x = ops.permute(ops.cast(x, self.precision.dtype("position")), (0, 2, 1))
        return ops.cast(ops.permute(ops.conv1d(x, f"position.{index}", self.config.position_groups), (0, 2, 1)), FP32)

    def causal(self, index: int, x: Node, width: int) -> Node:
        tail = self.ops.narrow(self.tails, 2, sum(earlier_width for _, earlier_width in self.signals), width)
        self.signals.append((x, width))
        return self.convolve(index, self.ops.concat([tail, x], 1))

    def results(self, x: Node) -> tuple[Node, Node]:
        return self.linear("project", x, FP32), self.ops.concat([signal for signal, _ in self.signals], 2)

    def mish(self, x: Node) -> Node:
        return self.ops.mul(x, self.ops.activation(self.ops.activation(x, "softplus"), "tanh"))

    def attention(self, layer: int, x: Node) -> Node:
        ops = self.ops
        key_type, value_type = dtypes = self.precision.cache_dtypes(layer)
        rounded = {dtype: ops.cast(x, dtype) for dtype in dict.fromkeys(dtypes)}
        values = self.linear(f"blocks.{layer}.v", rounded[value_type], value_type)
        if self.precision.is_fp16("paged"):
            mixed = ops.paged_attention(layer, self.linear(f"blocks.{layer}.qk", rounded[key_type], key_type), values)
        else:
            queries, keys = (self.linear(f"blocks.{layer}.{name}", rounded[key_type], key_type) for name in "qk")
            mixed = self.attend_to_copy(layer, queries, keys, values)
        return ops.cast(self.linear(f"blocks.{layer}.out", mixed, value_type), FP32)

    def attend_to_copy(self, layer: int, queries: Node, keys: Node, values: Node) -> Node:
        """Attends to the new frames and to a copy of the past ones, which is an input. The new ones are outputs."""
        ops, config = self.ops, self.config
        dtypes = self.precision.cache_dtypes(layer)
        queries = self.heads(ops.mul(self.rotate_first_head(queries), self.scalar(config.head_dim**-0.5, 3)))
        # New keys are used as the cache will hold them, so a cached frame and a recomputed one agree.
        fresh = self.heads(ops.cast(self.rotate_first_head(keys), dtypes[0])), self.heads(values)
        parts = []
        for past_name, new_name, new, dtype in zip(
            cache_names("past", layer), cache_names("new", layer), fresh, dtypes, strict=True
        ):
            parts.append([ops.input(past_name, dtype, ("rows", config.heads, "past", config.head_dim)), new])
            ops.output(new_name, new)

        if self.precision.is_fp16("fused", layer):
            joined_keys, joined_values = (ops.concat(pair, 2) for pair in parts)
            mixed = ops.attention(ops.cast(queries, torch.float16), joined_keys, joined_values, self.mask)
        else:
            mixed = self.attend_in_parts(layer, queries, *parts)
        return ops.reshape(ops.permute(mixed, (0, 2, 1, 3)), (0, 0, config.inner_dim))

    def attend_in_parts(self, layer: int, queries: Node, keys: list[Node], values: list[Node]) -> Node:
        """Joins the scores of the past and the new frames. Joining their keys and values would copy the past again."""
        ops, precision = self.ops, self.precision
        # An FP32 softmax is not enough: trained scores are reported near 1.6e6, and FP16 ends at 65,504.
        score_type, softmax_type = precision.dtype("scores", layer), precision.dtype("softmax", layer)
        queries = ops.cast(queries, score_type)
        scores = [ops.matmul(queries, ops.cast(part, score_type), transpose_b=True) for part in keys]
        masked = ops.where(self.mask, ops.cast(ops.concat(scores, 3), FP32), self.scalar(_MASKED_SCORE, 4))
        weights = ops.cast(ops.softmax(ops.cast(masked, softmax_type)), precision.dtype("values", layer))
        return ops.add(*map(ops.matmul, ops.split(weights, *scores), values))

    def feed_forward(self, layer: int, x: Node) -> Node:
        dtype = self.precision.dtype("ff", layer)
        x = self.ops.cast(self.linear(f"blocks.{layer}.up", x, dtype), FP32)
        x = self.ops.activation(x, "gelu_tanh" if self.config.gelu == "tanh" else "gelu_erf")
        return self.ops.cast(self.linear(f"blocks.{layer}.down", x, dtype), FP32)

    def rotate_first_head(self, x: Node) -> Node:
        ops = self.ops
        half = self.config.head_dim // 2
        x = ops.cast(x, FP32)
        if self.config.unet_levels:
            return x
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
        normed = self.ops.layer_norm(x, self.config.norm_eps)
        return self.ops.add(self.ops.mul(normed, self.ops.add(scale, self.scalar(1, 3))), shift)

    def linear(self, name: str, x: Node, dtype: torch.dtype) -> Node:
        ops = self.ops
        x = ops.matmul(ops.cast(x, dtype), ops.weight(f"{name}.weight", 3), transpose_b=True)
        has_no_bias = self.config.unet_levels and name.endswith((".q", ".k", ".qk", ".v"))
        return x if has_no_bias else ops.add(x, ops.weight(f"{name}.bias", 3))

    def row(self, index: int) -> Node:
        return self.ops.narrow(self.modulation, 1, index, 1)

    def scalar(self, value: float, rank: int) -> Node:
        return self.ops.constant(torch.full([1] * rank, value, dtype=FP32))


class _Dit(_Estimator[Node]):
    def define(self) -> tuple[Node, Node]:
        dim, depth = self.config.dim, self.config.depth
        embedded = self.linear("embed", self.ops.concat([self.x, self.context], 2), FP32)
        x = self.residual(embedded, self.mish(self.causal(1, self.mish(self.causal(0, embedded, dim)), dim)))
        for layer in range(depth):
            x = self.block(layer, x)
        return self.results(self.modulate(x, shift=self.row(6 * depth + 1), scale=self.row(6 * depth)))


class _Unet(_Estimator[Node]):
    def define(self) -> tuple[Node, Node]:
        ops, config = self.ops, self.config
        dim, bins, levels = config.dim, config.mel_bins, config.unet_levels
        x = skip = ops.concat(
            [self.x, ops.narrow(self.context, 2, bins, 2 * bins), ops.narrow(self.context, 2, 0, bins)], 2
        )
        for level, width in enumerate(level_inputs(config)):
            x = ops.concat([x, skip], 2) if level == levels - 1 else x
            h = ops.add(self.activated(2 * level, self.causal(3 * level, x, width)), self.row(6 * config.depth + level))
            h = self.activated(2 * level + 1, self.causal(3 * level + 1, h, dim))
            x = self.residual(h, self.convolve(3 * level + 2, x))
            for layer in range(level * config.depth // levels, (level + 1) * config.depth // levels):
                x = self.block(layer, x)
            if level == 0:
                skip, x = x, self.causal(3 * levels, x, dim)
        x = self.causal(3 * levels + 2, self.causal(3 * levels + 1, x, dim), dim)
        return self.results(self.activated(2 * levels, x))

    def activated(self, norm: int, x: Node) -> Node:
        weight, bias = (self.ops.weight(f"norms.{norm}.{leaf}", 3) for leaf in ("weight", "bias"))
        return self.mish(self.ops.add(self.ops.mul(self.ops.layer_norm(x, self.config.norm_eps), weight), bias))
