"""The flow's attention as one GPU kernel, in the Triton kernel language. Scores and softmax are FP32."""

# No postponed annotations: Triton reads `tl.constexpr` from them.
import torch
import triton
import triton.language as tl
from torch import Tensor

from speechrt.cosyvoice.flow_cache import GUIDANCE_ROWS

#: Frames of queries, and of keys, that a program holds at once.
_TILE = 64
#: A deeper pipeline would not fit the shared memory of smaller GPUs in FP32.
OPTIONS = {"num_stages": 2}


@triton.jit
def _fold(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    visible: tl.tensor,
    peak: tl.tensor,
    total: tl.tensor,
    mixed: tl.tensor,
    SCALE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Takes one more tile into a running softmax. "ieee" keeps FP32 operands from being rounded to TF32."""
    scores = tl.where(visible, tl.dot(queries, tl.trans(keys), input_precision="ieee") * SCALE, float("-inf"))
    new_peak = tl.maximum(peak, tl.max(scores, 1))
    weights, fade = tl.exp(scores - new_peak[:, None]), tl.exp(peak - new_peak)
    mixed = mixed * fade[:, None] + tl.dot(weights.to(values.dtype), values, input_precision="ieee")
    return new_peak, total * fade + tl.sum(weights, 1), mixed


@triton.jit(do_not_specialize=["frames", "width"])
def attention_kernel(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    past_keys: tl.tensor,
    past_values: tl.tensor,
    tiles: tl.tensor,
    counts: tl.tensor,
    out: tl.tensor,
    frames: tl.tensor,
    width: tl.tensor,
    QUERY_STRIDE: tl.constexpr,
    KEY_STRIDE: tl.constexpr,
    VALUE_STRIDE: tl.constexpr,
    SPAN_ROWS: tl.constexpr,
    HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    SCALE: tl.constexpr,
    BLOCK: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """A program takes a tile of one head's queries. The strides are from frame to frame."""
    row, head = (tl.program_id(0) // HEADS).to(tl.int64), tl.program_id(0) % HEADS
    own_counts = counts + row // SPAN_ROWS * 4
    start, length, reach = tl.load(own_counts), tl.load(own_counts + 1), tl.load(own_counts + 2)
    steps, channels = tl.arange(0, TILE), tl.arange(0, PADDED_DIM)[None, :]
    columns, in_head = head * HEAD_DIM + channels, channels < HEAD_DIM

    own = tl.program_id(1) * TILE + steps
    own_rows, is_own = (row * frames + own)[:, None], (own < frames)[:, None] & in_head
    q = tl.load(queries + own_rows * QUERY_STRIDE + columns, is_own, 0.0)
    peak, total = tl.full([TILE], float("-inf"), tl.float32), tl.zeros([TILE], tl.float32)
    mixed = tl.zeros([TILE, PADDED_DIM], tl.float32)

    for first in range(0, start.to(tl.int32), TILE):
        at = first + steps
        tile = tl.load(tiles + tl.program_id(0) * width + at // BLOCK, at < start, 0)
        places, exists = (tile * BLOCK + at % BLOCK)[:, None] * HEAD_DIM + channels, (at < start)[:, None] & in_head
        k, v = tl.load(past_keys + places, exists, 0.0), tl.load(past_values + places, exists, 0.0)
        peak, total, mixed = _fold(q, k, v, (at < start)[None, :], peak, total, mixed, SCALE)

    ends = tl.minimum((own // reach + 1) * reach, length)
    for first in range(0, tl.max(ends, 0).to(tl.int32), TILE):
        at = first + steps
        rows, exists = (row * frames + at)[:, None], (at < length)[:, None] & in_head
        k = tl.load(keys + rows * KEY_STRIDE + columns, exists, 0.0)
        v = tl.load(values + rows * VALUE_STRIDE + columns, exists, 0.0)
        peak, total, mixed = _fold(q, k, v, at[None, :] < ends[:, None], peak, total, mixed, SCALE)

    tl.store(out + own_rows * (HEADS * HEAD_DIM) + columns, (mixed / total[:, None]).to(out.dtype.element_ty), is_own)


def paged_attention(
    queries: Tensor, keys: Tensor, values: Tensor, past_keys: Tensor, past_values: Tensor, tiles: Tensor, counts: Tensor
) -> Tensor:
    """The new frames are [B, heads, T, D], as views of [B, T, channels]. Returns [B, T, heads * D].

    The pool is [tile, block_frames, D]. `tiles` and `counts` are `PagedHistory`'s.
    """
    rows, heads, frames, size = queries.shape
    new = [_by_frame(x) for x in (queries, keys, values)]
    out = torch.empty(rows, frames, heads * size, dtype=values.dtype, device=values.device)
    attention_kernel[rows * heads, triton.cdiv(frames, _TILE)](
        *new,
        past_keys,
        past_values,
        tiles,
        counts,
        out,
        frames,
        tiles.shape[2],
        *(x.stride(0) for x in new),
        SPAN_ROWS=GUIDANCE_ROWS,
        HEADS=heads,
        HEAD_DIM=size,
        PADDED_DIM=max(16, triton.next_power_of_2(size)),
        SCALE=size**-0.5,
        BLOCK=past_keys.shape[1],
        TILE=_TILE,
        **OPTIONS,
    )
    return out


def _by_frame(x: Tensor) -> Tensor:
    """[B * T, heads * D]: a view, unless `x` has another layout."""
    flat = x.transpose(1, 2).flatten(2).flatten(0, 1)
    return flat if flat.stride(1) == 1 else flat.contiguous()
