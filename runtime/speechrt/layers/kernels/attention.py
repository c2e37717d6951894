"""One kernel for rotary embedding, the cache write and attention, on the LLMs' slots and the flow's paged cache.

Scores and softmax are FP32 in every precision. `SlotAttention` and `PagedAttention` are its twins.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

_TYPES = {torch.float16: tl.float16, torch.float32: tl.float32}
#: A decode step has at most this many queries for each head of keys. It is the tensor cores' smallest tile.
_FEW_QUERIES = 16


@triton.jit
def _rotated(
    heads: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    angles: tl.tensor,
    exists: tl.tensor,
    is_rotated: tl.tensor,
    HEAD_DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
) -> tl.tensor:
    """Loads a tile of heads, with half-split rotary embedding: each channel pairs with the one half a head away."""
    channels = tl.arange(0, PADDED_DIM)[None, :]
    x = tl.load(heads + channels, exists, 0.0)
    if cos is not None:  # noqa: SIM102 (this test is decided at compile time, and the next at run time)
        if is_rotated:
            half: tl.constexpr = HEAD_DIM // 2
            partner = tl.load(heads + (channels + half) % HEAD_DIM, exists, 0.0).to(tl.float32)
            places = angles * half + channels % half
            turned = tl.where(channels < half, -partner, partner) * tl.load(sin + places, exists, 0.0)
            x = (x.to(tl.float32) * tl.load(cos + places, exists, 0.0) + turned).to(x.dtype)
    return x


@triton.jit
def _cache_frames(
    first: tl.tensor, blocks: tl.tensor, at: tl.tensor, exists: tl.tensor, BLOCK: tl.constexpr, STRIDE: tl.constexpr
) -> tl.tensor:
    """Returns the cache's frames that hold a head's positions `at`. A slot has no blocks: its frames are adjacent."""
    if blocks is not None:
        at = tl.load(blocks + at // BLOCK, exists, 0) * STRIDE + at % BLOCK
    return (first + at)[:, None]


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
    FP32_DOT: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Adds one more tile of keys to a running softmax."""
    scores = tl.where(visible, tl.dot(queries, tl.trans(keys), input_precision=FP32_DOT) * SCALE, float("-inf"))
    new_peak = tl.maximum(peak, tl.max(scores, 1))
    weights, fade = tl.exp(scores - new_peak[:, None]), tl.exp(peak - new_peak)
    mixed = mixed * fade[:, None] + tl.dot(weights.to(values.dtype), values, input_precision=FP32_DOT)
    return new_peak, total * fade + tl.sum(weights, 1), mixed


@triton.jit(do_not_specialize=["frames", "angle_frames", "width"])
def attention_kernel(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    past_keys: tl.tensor,
    past_values: tl.tensor,
    table: tl.tensor,
    counts: tl.tensor,
    out: tl.tensor,
    frames: tl.tensor,
    angle_frames: tl.tensor,
    width: tl.tensor,
    row_frames: tl.tensor,
    head_frames: tl.tensor,
    QK_STRIDE: tl.constexpr,
    VALUE_STRIDE: tl.constexpr,
    KEY_TYPE: tl.constexpr,
    VALUE_TYPE: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    ROTATED_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    SCALE: tl.constexpr,
    SPAN_ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    QUERY_TILE: tl.constexpr,
    KEY_TILE: tl.constexpr,
    FP32_DOT: tl.constexpr,
) -> None:
    """Computes attention. Each program takes a tile of the queries that share one head of keys.

    A row has `start` cached frames and `length` new ones. A new frame sees up to the next multiple of `reach`, and the
    first `kept` new frames go into the cache. With a `table` of `width` blocks, `counts` has these four numbers for
    each span. Without a table, it has the new tokens' positions in a slot of `width` frames. The cache's rows and heads
    are `row_frames` and `head_frames` apart, and the spans' angles are `angle_frames` apart.
    """
    row, head = (tl.program_id(0) // KV_HEADS).to(tl.int64), tl.program_id(0) % KV_HEADS
    blocks = table
    if table is not None:
        span, blocks = counts + row // SPAN_ROWS * 4, table + row // SPAN_ROWS * width
        start, length = tl.load(span).to(tl.int32), tl.load(span + 1).to(tl.int32)
        reach, kept = tl.load(span + 2).to(tl.int32), tl.load(span + 3).to(tl.int32)
        first_frame = row % SPAN_ROWS * row_frames + head * head_frames
    elif past_keys is not None:
        start, length, reach = tl.load(counts + row * frames).to(tl.int32), frames, 1
        kept, first_frame = tl.minimum(frames, width - start), row * row_frames + head * head_frames
    else:
        length, reach = frames, frames
    first_angle = row // SPAN_ROWS * angle_frames
    block_stride: tl.constexpr = SPAN_ROWS * KV_HEADS * BLOCK
    channels = tl.arange(0, PADDED_DIM)[None, :]
    in_head, is_rotated = channels < HEAD_DIM, head < ROTATED_HEADS

    lanes = tl.program_id(1) * QUERY_TILE + tl.arange(0, QUERY_TILE)
    query_frames, query_columns = lanes // GROUP, ((head * GROUP + lanes % GROUP) * HEAD_DIM)[:, None]
    query_rows, has_query = (row * frames + query_frames)[:, None], (query_frames < frames)[:, None] & in_head
    query_heads = queries + query_rows * QK_STRIDE + query_columns
    query_angles = (first_angle + query_frames)[:, None]
    q = _rotated(query_heads, cos, sin, query_angles, has_query, is_rotated, HEAD_DIM, PADDED_DIM).to(KEY_TYPE)
    peak, total = tl.full([QUERY_TILE], float("-inf"), tl.float32), tl.zeros([QUERY_TILE], tl.float32)
    mixed = tl.zeros([QUERY_TILE, PADDED_DIM], tl.float32)

    if past_keys is not None:
        for first in range(0, start, KEY_TILE):
            at = first + tl.arange(0, KEY_TILE)
            places = _cache_frames(first_frame, blocks, at, at < start, BLOCK, block_stride) * HEAD_DIM + channels
            exists = (at < start)[:, None] & in_head
            k, v = tl.load(past_keys + places, exists, 0.0), tl.load(past_values + places, exists, 0.0)
            peak, total, mixed = _fold(q, k, v, (at < start)[None, :], peak, total, mixed, SCALE, FP32_DOT)

    ends = tl.minimum((query_frames // reach + 1) * reach, length)
    for first in tl.range(0, tl.max(ends, 0), KEY_TILE, num_stages=1):
        at = first + tl.arange(0, KEY_TILE)
        rows, exists = (row * frames + at)[:, None], (at < length)[:, None] & in_head
        key_heads, key_angles = keys + rows * QK_STRIDE + head * HEAD_DIM, (first_angle + at)[:, None]
        k = _rotated(key_heads, cos, sin, key_angles, exists, is_rotated, HEAD_DIM, PADDED_DIM).to(KEY_TYPE)
        v = tl.load(values + rows * VALUE_STRIDE + head * HEAD_DIM + channels, exists, 0.0).to(VALUE_TYPE)
        if past_keys is not None:
            # The last tile of queries sees every new frame, so its program stores them.
            is_kept = at < tl.where(tl.program_id(1) == tl.num_programs(1) - 1, kept, 0)
            places = _cache_frames(first_frame, blocks, start + at, is_kept, BLOCK, block_stride) * HEAD_DIM + channels
            tl.store(past_keys + places, k, is_kept[:, None] & in_head)
            tl.store(past_values + places, v, is_kept[:, None] & in_head)
        peak, total, mixed = _fold(q, k, v, at[None, :] < ends[:, None], peak, total, mixed, SCALE, FP32_DOT)

    places = query_rows * (KV_HEADS * GROUP * HEAD_DIM) + query_columns + channels
    tl.store(out + places, mixed / total[:, None], has_query)


def slot_attention(
    qkv: Tensor,
    rotary: tuple[Tensor, Tensor],
    kv_heads: int,
    cache: Tensor | None,
    positions: Tensor | None,
    dtype: torch.dtype,
) -> Tensor:
    """Attends causally to the cache [2, B, kv_heads, S, D] and to the new tokens, which it adds at `positions` [B, T].

    `qkv` is [B, T, heads + 2 * kv_heads, D], and the cosines and sines [B or 1, T, D / 2]. Without a cache, every
    token sees every other.
    """
    rows, tokens, all_heads, size = qkv.shape
    heads = all_heads - 2 * kv_heads
    out = qkv.new_empty(rows * tokens, heads * size, dtype=dtype)
    operand_type = qkv.dtype if cache is None else cache.dtype
    _launch(
        qkv.contiguous().split([heads, kv_heads, kv_heads], 2),
        rotary,
        cache_tensors=[*((None, None) if cache is None else cache), None, positions],
        out=out,
        cache_sizes=(0, 0, 0) if cache is None else (cache.shape[3], cache.stride(1) // size, cache.stride(2) // size),
        operand_types=(operand_type, operand_type),
        has_few_queries=tokens * heads <= _FEW_QUERIES * kv_heads,
        is_exact=True,
        ROTATED_HEADS=kv_heads,
        SPAN_ROWS=1,
        BLOCK=1,
    )
    return out


def paged_attention(
    qk: Tensor,
    values: Tensor,
    rotary: tuple[Tensor, Tensor] | None,
    pool: tuple[Tensor, Tensor],
    table: Tensor,
    counts: Tensor,
    is_exact: bool,
    out: Tensor | None = None,
) -> Tensor:
    """Does what `PagedAttention.rotate_and_attend` does, with that object's block table and counts.

    `qk` is [B, T, 2, heads, D], `values` [B, T, heads, D], the cosines and sines [spans, T, D / 2], and the pool's keys
    and values [tiles, block_frames, D]. Unless it `is_exact`, an FP32 matrix product runs on the tensor cores as three
    TF32 products, which keep about 21 bits.
    """
    rows, frames, heads, size = values.shape
    block_frames = pool[0].shape[1]
    out = values.new_empty(rows, frames, heads * size) if out is None else out
    _launch(
        (*qk.unbind(2), values),
        rotary,
        cache_tensors=[*pool, table, counts],
        out=out,
        cache_sizes=(table.shape[1], heads * block_frames, block_frames),
        operand_types=(pool[0].dtype, pool[1].dtype),
        has_few_queries=False,
        is_exact=is_exact,
        ROTATED_HEADS=1 if rotary else 0,
        SPAN_ROWS=rows // len(table),
        BLOCK=block_frames,
    )
    return out


def _launch(
    qkv: Sequence[Tensor],
    rotary: tuple[Tensor, Tensor] | None,
    cache_tensors: Sequence[Tensor | None],
    out: Tensor,
    cache_sizes: tuple[int, int, int],
    operand_types: tuple[torch.dtype, torch.dtype],
    has_few_queries: bool,
    is_exact: bool,
    **constants: int,
) -> None:
    """Launches the kernel on queries, keys and values that are views [B, T, heads, D] of linear layers' results.

    `cache_tensors` are the kernel's `past_keys`, `past_values`, `table` and `counts`. `cache_sizes` are its `width`,
    `row_frames` and `head_frames`.
    """
    queries, _, values = qkv
    rows, frames, kv_heads, size = values.shape
    group = queries.shape[2] // kv_heads
    padded_dim = max(16, triton.next_power_of_2(size))
    query_tile, key_tile, warps = _tiles(padded_dim, operand_types, has_few_queries, is_exact)
    if operand_types == (torch.float16, torch.float16) and torch.float32 in (queries.dtype, out.dtype):
        key_tile //= 2  # An FP32 linear layer beside an FP16 cache takes more registers.
    attention_kernel[rows * kv_heads, triton.cdiv(frames * group, query_tile)](
        *qkv,
        *(rotary or (None, None)),
        *cache_tensors,
        out,
        frames,
        rotary[0].stride(0) // rotary[0].shape[2] if rotary and len(rotary[0]) > 1 else 0,
        *cache_sizes,
        QK_STRIDE=queries.stride(1),
        VALUE_STRIDE=values.stride(1),
        KEY_TYPE=_TYPES[operand_types[0]],
        VALUE_TYPE=_TYPES[operand_types[1]],
        KV_HEADS=kv_heads,
        GROUP=group,
        HEAD_DIM=size,
        PADDED_DIM=padded_dim,
        SCALE=size**-0.5,
        QUERY_TILE=query_tile,
        KEY_TILE=key_tile,
        FP32_DOT="ieee" if is_exact else "tf32x3",
        num_warps=warps,
        num_stages=2,
        maxnreg=255,  # Without an explicit limit, ptxas spills a few registers to reach a higher occupancy.
        enable_fp_fusion=True,
        **constants,
    )


def _tiles(
    head_dim: int, operand_types: tuple[torch.dtype, torch.dtype], has_few_queries: bool, is_exact: bool
) -> tuple[int, int, int]:
    """Returns the largest tiles of queries and of keys that spill no registers on sm80 to sm90, and their warps."""
    if torch.float32 in operand_types:
        if is_exact:
            return 16, 16, 8
        return 64, 32 if operand_types[1] == torch.float16 else 16, 4
    if head_dim > 64:
        return _FEW_QUERIES if has_few_queries else 32, 32, 4
    return (_FEW_QUERIES, 128, 8) if has_few_queries else (64, 64, 4)
