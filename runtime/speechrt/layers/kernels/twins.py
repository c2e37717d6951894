"""The twins of the elementwise kernels, which compute the same in PyTorch on a CPU or where a kernel fails."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import layer_norm, mish, pad, silu


class Update(NamedTuple):
    """A sublayer's result [rows, width] that is to be added to the residual stream, times a gate [width]."""

    value: Tensor
    gate: Tensor | None = None


class Norm(NamedTuple):
    """The parameters of an RMSNorm, or of a LayerNorm if there is a shift."""

    scale: Tensor
    shift: Tensor | None
    eps: float


class Activation(NamedTuple):
    """The steps that a signal passes through before a convolution, in the order of the fields. Each is optional."""

    #: The previous convolution's bias [channels].
    bias: Tensor | None = None
    #: A residual stream, to which the signal is added.
    residual: Tensor | None = None
    #: The frequency and the gain [channels] of a snake, which is x + gain * sin(frequency * x) ** 2.
    snake: tuple[Tensor, Tensor] | None = None
    mish: bool = False

    @property
    def keeps_sum(self) -> bool:
        """True if the new residual stream differs from the convolution's input, and so is a separate result."""
        return self.residual is not None and (self.snake is not None or self.mish)


class Carry(NamedTuple):
    """A causal convolution's state. Both tails are [B, length, channels], in any layout."""

    tail: Tensor
    #: `conv_input` fills this with the last inputs before each row's end, which is at `frames * per_frame`.
    next_tail: Tensor
    frames: Tensor
    per_frame: int


def as_dtype(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Casts x only if it has another type. An idle `Tensor.to` takes microseconds, which slows a small LLM."""
    return x if x.dtype is dtype else x.to(dtype)


def rms_norm(x: Tensor, weight: Tensor | None, eps: float) -> Tensor:
    if not torch.jit.is_tracing():  # type: ignore[attr-defined]
        return torch.nn.functional.rms_norm(x, x.shape[-1:], weight, eps)
    x = x * (x.square().mean(-1, keepdim=True) + eps).rsqrt()  # ONNX export lacks the fused operation.
    return x if weight is None else x * weight


def with_updates(x: Tensor, updates: Sequence[Update]) -> Tensor:
    for value, gate in updates:
        x = x + value if gate is None else as_dtype(torch.addcmul(x, gate, value), x.dtype)
    return x


def split_fp16(x: Tensor) -> Tensor:
    """Returns FP32 rows as [remainder, rounded, rounded] in FP16, which is what a `SplitFp16Linear` reads."""
    rounded = x.half()
    return torch.cat([(x - rounded).half(), rounded, rounded], 1)


def add_norm(
    x: Tensor, updates: Sequence[Update], norm: Norm, dtype: torch.dtype, keeps_sum: bool, splits: bool
) -> tuple[Tensor, Tensor | None]:
    """Normalises the sum of x [rows, width] and up to two updates. With `keeps_sum` it returns that sum too."""
    total = with_updates(x, updates)
    if norm.shift is None:
        normed = rms_norm(total, norm.scale, norm.eps)
    else:
        normed = layer_norm(as_dtype(total, torch.float32), total.shape[1:], norm.scale, norm.shift, norm.eps)
    return split_fp16(normed) if splits else as_dtype(normed, dtype), total if keeps_sum else None


def swiglu(gate_and_up: Tensor, dtype: torch.dtype) -> Tensor:
    """Returns silu(gate) * up, where gate and up are the two halves of [rows, 2 * width]."""
    gate, up = as_dtype(gate_and_up, torch.float32).chunk(2, 1)
    return as_dtype(silu(gate) * up, dtype)


def conv_input(
    x: Tensor, activation: Activation, dtype: torch.dtype, carry: Carry | None, zeros: tuple[int, int]
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """Activates x [B, T, channels], and puts either the carried tail before it or `zeros` steps on its two sides.

    It returns the convolution's input, the new residual stream if it is kept, and the next tail if there is one.
    """
    x = x.float() if activation.bias is None else x + activation.bias
    x = x if activation.residual is None else activation.residual + x
    total = x if activation.keeps_sum else None
    if activation.snake is not None:
        frequency, gain = activation.snake
        wave = (x * frequency).sin()
        x = torch.addcmul(x, wave * wave, gain)
    x = (mish(x) if activation.mish else x).to(dtype)
    if carry is None:
        return pad(x, (0, 0, *zeros)) if any(zeros) else x, total, None
    x = torch.cat([carry.tail.to(dtype), x], 1)
    steps = carry.frames[:, None] * carry.per_frame + torch.arange(carry.tail.shape[1], device=x.device)
    carry.next_tail.copy_(x.gather(1, steps[:, :, None].expand_as(carry.tail)))
    return x, total, carry.next_tail
