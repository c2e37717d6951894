"""What the attention kernel's two launchers compute, written row by row in the plainest way."""

import torch
from torch.nn.functional import scaled_dot_product_attention

from speechrt.layers.attention import rotate


def _rotated(x, cos, sin):
    """Rotates x [T, heads, D] by angles [T, D / 2]."""
    return rotate(x, cos[:, None], sin[:, None]).to(x.dtype)


def _attend(queries, keys, values, visible):
    """Maps [T, heads, D] over [S, kv_heads, D] to [T, heads * D]."""
    operands = (x.transpose(0, 1).float()[None] for x in (queries, keys, values))
    return scaled_dot_product_attention(*operands, visible, enable_gqa=True)[0].transpose(0, 1).flatten(1)


def slot_attention(qkv, rotary, kv_heads, cache, positions, dtype):
    results, tokens = [], qkv.shape[1]
    for row, heads in enumerate(qkv):
        cos, sin = (part[0 if cache is None else row] for part in rotary)
        turned = _rotated(heads[:, :-kv_heads], cos, sin)
        queries, keys, values, visible = turned[:, :-kv_heads], turned[:, -kv_heads:], heads[:, -kv_heads:], None
        if cache is not None:
            start, (past_keys, past_values) = int(positions[row, 0]), cache[:, row].transpose(1, 2)
            queries = queries.to(cache.dtype)
            keys, values = (
                torch.cat([past[:start], new.to(past)]) for past, new in ((past_keys, keys), (past_values, values))
            )
            end = min(start + tokens, len(past_keys))
            past_keys[start:end], past_values[start:end] = keys[start:end], values[start:end]
            visible = torch.arange(start + tokens) <= positions[row, :, None]
        results.append(_attend(queries, keys, values, visible))
    return torch.cat(results).to(dtype)


def paged_attention(qk, values, rotary, pool, table, counts, is_exact, out=None):
    (rows, frames, heads, size), results = values.shape, []
    span_rows, block_frames = rows // len(table), pool[0].shape[1]
    blocks = [part.view(-1, span_rows, heads, block_frames, size).transpose(2, 3) for part in pool]
    for row in range(rows):
        span, guidance_row = divmod(row, span_rows)
        start, length, reach, kept = counts[span].tolist()
        queries, keys = qk[row].clone().unbind(1)
        for x in (queries, keys) if rotary else ():
            x[:, :1] = _rotated(x[:, :1], rotary[0][span], rotary[1][span])
        past, fresh = table[span, : (start + kept) // block_frames].tensor_split([start // block_frames])
        joined = []
        for stored, new in zip(blocks, (keys, values[row]), strict=True):
            stored[fresh, guidance_row] = new[:kept].reshape(-1, block_frames, heads, size)
            joined.append(torch.cat([stored[past, guidance_row].flatten(0, 1), new[:length]]))
        ends = start + (torch.arange(frames)[:, None] // reach + 1) * reach
        results.append(_attend(queries, *joined, torch.arange(start + length) < ends))
    return torch.stack(results).to(values.dtype)
