"""One kernel for a residual stream's additions, its norm, and the cast to the next linear layer's type."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from speechrt.layers.kernels.twins import Norm, Update


@triton.jit
def _gated(update: tl.tensor, gate: tl.tensor, places: tl.tensor, columns: tl.tensor, exists: tl.tensor) -> tl.tensor:
    value = tl.load(update + places, exists, 0.0).to(tl.float32)
    if gate is not None:
        value *= tl.load(gate + columns, exists, 0.0)
    return value


@triton.jit
def add_norm_kernel(
    x: tl.tensor,
    first: tl.tensor,
    first_gate: tl.tensor,
    second: tl.tensor,
    second_gate: tl.tensor,
    scale: tl.tensor,
    shift: tl.tensor,
    out: tl.tensor,
    total: tl.tensor,
    EPS: tl.constexpr,
    WIDTH: tl.constexpr,
    PADDED_WIDTH: tl.constexpr,
    SPLITS: tl.constexpr,
) -> None:
    """Each program takes one row."""
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, PADDED_WIDTH)
    places, exists = row * WIDTH + columns, columns < WIDTH
    value = tl.load(x + places, exists, 0.0).to(tl.float32)
    if first is not None:
        value += _gated(first, first_gate, places, columns, exists)
    if second is not None:
        value += _gated(second, second_gate, places, columns, exists)
    if total is not None:
        tl.store(total + places, value, exists)

    if shift is not None:
        value = tl.where(exists, value - tl.sum(value) / WIDTH, 0.0)
    value = value * tl.rsqrt(tl.sum(value * value) / WIDTH + EPS) * tl.load(scale + columns, exists, 0.0)
    if shift is not None:
        value += tl.load(shift + columns, exists, 0.0)

    if SPLITS:
        rounded, thirds = value.to(tl.float16), out + row * 3 * WIDTH + columns
        tl.store(thirds, value - rounded.to(tl.float32), exists)
        tl.store(thirds + WIDTH, rounded, exists)
        tl.store(thirds + 2 * WIDTH, rounded, exists)
    else:
        tl.store(out + places, value, exists)


def add_norm(
    x: Tensor, updates: Sequence[Update], norm: Norm, dtype: torch.dtype, keeps_sum: bool, splits: bool
) -> tuple[Tensor, Tensor | None]:
    """Computes `twins.add_norm` in one launch."""
    rows, width = x.shape
    out = x.new_empty(rows, 3 * width, dtype=torch.float16) if splits else x.new_empty(rows, width, dtype=dtype)
    total = x.new_empty(rows, width) if keeps_sum else None
    terms = [term for value, gate in updates for term in (value.contiguous(), gate)]
    padded_width = triton.next_power_of_2(width)
    add_norm_kernel[(rows,)](
        x.contiguous(),
        *terms,
        *[None] * (4 - len(terms)),
        norm.scale,
        norm.shift,
        out,
        total,
        EPS=norm.eps,
        WIDTH=width,
        PADDED_WIDTH=padded_width,
        SPLITS=splits,
        num_warps=min(8, max(1, padded_width // 256)),
        enable_fp_fusion=True,
    )
    return out, total
