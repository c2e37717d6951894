"""One kernel for all that lies between two convolutions: bias, residual, activation, cast, and the carried tail."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from speechrt.layers.kernels.twins import Activation, Carry

_TILE_ELEMENTS, _MAX_TILE_CHANNELS = 2048, 128


@triton.jit
def _sine_squared(x: tl.tensor) -> tl.tensor:
    """Returns sin(x) ** 2 from a series, within 3e-7 for angles of up to 10,000.

    It avoids `tl.sin`, which keeps a table for huge angles in local memory.
    """
    periods = tl.floor(x * 0.3183098861837907 + 0.5)
    # Pi is split in two, so that the first product is exact.
    angle = (x - periods * 3.140625) - periods * 9.676535897932e-4
    square = angle * angle
    series = 1 / 362880 + square * (-1 / 39916800 + square * (1 / 6227020800))
    sine = angle + angle * square * (-1 / 6 + square * (1 / 120 + square * (-1 / 5040 + square * series)))
    return sine * sine


@triton.jit
def _mish(x: tl.tensor) -> tl.tensor:
    """Returns x * tanh(softplus(x)), with one exponential that cannot overflow."""
    power = tl.exp(tl.minimum(x, 20.0))
    power = power * (power + 2)
    return x * (power / (power + 2))


@triton.jit(do_not_specialize=["steps", "before", "padded_steps", "per_frame", "tail_channel", "next_channel"])
def conv_input_kernel(
    x: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    frequency: tl.tensor,
    gain: tl.tensor,
    out: tl.tensor,
    total: tl.tensor,
    tail: tl.tensor,
    next_tail: tl.tensor,
    frames: tl.tensor,
    steps: tl.tensor,
    before: tl.tensor,
    padded_steps: tl.tensor,
    per_frame: tl.tensor,
    tail_row: tl.tensor,
    tail_step: tl.tensor,
    tail_channel: tl.tensor,
    next_row: tl.tensor,
    next_step: tl.tensor,
    next_channel: tl.tensor,
    MISH: tl.constexpr,
    CHANNELS: tl.constexpr,
    TILE_STEPS: tl.constexpr,
    TILE_CHANNELS: tl.constexpr,
) -> None:
    """Each program takes a tile of one row of the result. `tail_row` to `next_channel` are the two tails' strides."""
    row = tl.program_id(2).to(tl.int64)
    at = (tl.program_id(0) * TILE_STEPS + tl.arange(0, TILE_STEPS))[:, None]
    channels = (tl.program_id(1) * TILE_CHANNELS + tl.arange(0, TILE_CHANNELS))[None, :]
    has_channel = channels < CHANNELS
    is_new = (at >= before) & (at < before + steps) & has_channel
    places = (row * steps + at - before) * CHANNELS + channels

    value = tl.load(x + places, is_new, 0.0).to(tl.float32)
    if bias is not None:
        value += tl.load(bias + channels, has_channel, 0.0)
    if residual is not None:
        value += tl.load(residual + places, is_new, 0.0)
    if total is not None:
        tl.store(total + places, value, is_new)
    if frequency is not None:
        wave = _sine_squared(value * tl.load(frequency + channels, has_channel, 0.0))
        value += wave * tl.load(gain + channels, has_channel, 0.0)
    if MISH:
        value = _mish(value)
    result = tl.where(is_new, value, 0.0).to(out.dtype.element_ty)

    if tail is not None:
        if tl.program_id(0) * TILE_STEPS < before:
            is_carried = (at < before) & has_channel
            carried = tl.load(tail + row * tail_row + at * tail_step + channels * tail_channel, is_carried, 0.0)
            result = tl.where(is_carried, carried.to(out.dtype.element_ty), result)
        end = (tl.load(frames + row) * per_frame).to(tl.int32)
        if (tl.program_id(0) + 1) * TILE_STEPS > end:
            is_kept = (at >= end) & (at < end + before) & has_channel
            tl.store(next_tail + row * next_row + (at - end) * next_step + channels * next_channel, result, is_kept)
    tl.store(out + (row * padded_steps + at) * CHANNELS + channels, result, (at < padded_steps) & has_channel)


def conv_input(
    x: Tensor, activation: Activation, dtype: torch.dtype, carry: Carry | None, zeros: tuple[int, int]
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """Computes `twins.conv_input` in one launch."""
    rows, steps, channels = x.shape
    before, after = zeros if carry is None else (carry.tail.shape[1], 0)
    residual = None if activation.residual is None else activation.residual.contiguous()
    out = x.new_empty(rows, before + steps + after, channels, dtype=dtype)
    total = x.new_empty(x.shape, dtype=torch.float32) if activation.keeps_sum else None
    tile_channels = min(_MAX_TILE_CHANNELS, triton.next_power_of_2(channels))
    tile_steps = _TILE_ELEMENTS // tile_channels
    conv_input_kernel[triton.cdiv(out.shape[1], tile_steps), triton.cdiv(channels, tile_channels), rows](
        x.contiguous(),
        activation.bias,
        residual,
        *(activation.snake or (None, None)),
        out,
        total,
        *((carry.tail, carry.next_tail, carry.frames.contiguous()) if carry else (None, None, None)),
        steps,
        before,
        out.shape[1],
        carry.per_frame if carry else 0,
        *((*carry.tail.stride(), *carry.next_tail.stride()) if carry else (0,) * 6),
        MISH=activation.mish,
        CHANNELS=channels,
        TILE_STEPS=tile_steps,
        TILE_CHANNELS=tile_channels,
        num_warps=8,
        enable_fp_fusion=True,
    )
    return out, total, carry.next_tail if carry else None
