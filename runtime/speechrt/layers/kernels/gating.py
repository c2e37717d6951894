"""One kernel for SwiGLU and the cast to the next linear layer's type."""

import torch
import triton
import triton.language as tl
from torch import Tensor

_TILE = 1024


@triton.jit
def swiglu_kernel(gate_and_up: tl.tensor, out: tl.tensor, WIDTH: tl.constexpr, TILE: tl.constexpr) -> None:
    """Each program takes a tile of one row."""
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * TILE + tl.arange(0, TILE)
    gates, exists = gate_and_up + row * 2 * WIDTH + columns, columns < WIDTH
    gate = tl.load(gates, exists, 0.0).to(tl.float32)
    up = tl.load(gates + WIDTH, exists, 0.0).to(tl.float32)
    tl.store(out + row * WIDTH + columns, gate * tl.sigmoid(gate) * up, exists)


def swiglu(gate_and_up: Tensor, dtype: torch.dtype) -> Tensor:
    """Computes `twins.swiglu` in one launch."""
    rows, width = len(gate_and_up), gate_and_up.shape[1] // 2
    out = gate_and_up.new_empty(rows, width, dtype=dtype)
    swiglu_kernel[rows, triton.cdiv(width, _TILE)](
        gate_and_up.contiguous(), out, WIDTH=width, TILE=_TILE, enable_fp_fusion=True
    )
    return out
