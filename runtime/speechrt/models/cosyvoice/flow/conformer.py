"""CosyVoice2's flow encoder, which attends with relative positions at the tokens' rate and then at the mel's."""

from __future__ import annotations

import math

import torch
from torch import Tensor, nn
from torch.nn.functional import pad, scaled_dot_product_attention, silu

from speechrt.models.cosyvoice.config import ConformerConfig, FlowConfig
from speechrt.models.cosyvoice.flow.cache import BlockTable
from speechrt.models.cosyvoice.flow.encoder import FlowEncoder

#: One attention call takes at most this many queries, which bounds the memory of its position scores.
_MAX_QUERIES = 256


class _Layer(nn.Module):
    def __init__(self, config: ConformerConfig) -> None:
        super().__init__()
        dim = config.dim
        self.heads = config.heads
        self.attention_norm, self.ff_norm = (nn.LayerNorm(dim, eps=1e-12) for _ in range(2))
        self.q, self.k, self.v, self.out = (nn.Linear(dim, dim) for _ in range(4))
        self.position = nn.Linear(dim, dim, bias=False)
        self.content_bias = nn.Parameter(torch.empty(config.heads, dim // config.heads))
        self.position_bias = nn.Parameter(torch.empty(config.heads, dim // config.heads))
        self.up, self.down = nn.Linear(dim, config.ff_dim), nn.Linear(config.ff_dim, dim)
        self._distances: Tensor | None = None

    def forward(self, x: Tensor, past: Tensor | None, block: int | None) -> tuple[Tensor, Tensor]:
        """Returns the result for x [T, dim], and the keys and values of all S + T positions.

        `past` has those of the S positions before x, as [2, heads, S, head_dim]. With a `block` size, no position sees
        a later block.
        """
        h = self.attention_norm(x)
        new = torch.stack([self._by_head(linear(h)) for linear in (self.k, self.v)])
        cached = new if past is None else torch.cat([past, new], 2)
        first = cached.shape[2] - len(x)
        pieces = []
        for queries in self._by_head(self.q(h)).split(_MAX_QUERIES, 1):
            pieces.append(self._attend(queries, first, cached, block))
            first += queries.shape[1]
        x = x + self.out(torch.cat(pieces, 1).transpose(0, 1).flatten(1))
        return x + self.down(silu(self.up(self.ff_norm(x)))), cached

    def _attend(self, queries: Tensor, first: int, cached: Tensor, block: int | None) -> Tensor:
        heads, count, size = queries.shape
        query_positions = torch.arange(first, first + count, device=cached.device)[:, None]
        key_positions = torch.arange(cached.shape[2], device=cached.device)
        least = first - cached.shape[2] + 1
        scores = (queries + self.position_bias[:, None]) @ self._encoded(least, first + count).mT * size**-0.5
        bias = scores.gather(2, (query_positions - key_positions - least).expand(heads, -1, -1))
        if block:
            bias.masked_fill_(key_positions // block > query_positions // block, -torch.inf)
        return scaled_dot_product_attention(queries + self.content_bias[:, None], cached[0], cached[1], bias)

    def _encoded(self, least: int, stop: int) -> Tensor:
        """Returns the encodings [heads, stop - least, head_dim] of a range of distances from a key to a query.

        They come from a table that grows as needed.
        """
        needed = max(-least, stop)
        if self._distances is None or self._distances.shape[1] < 2 * needed:
            dim = self.position.in_features
            reach = 1 << needed.bit_length()
            rates = torch.exp(torch.arange(0, dim, 2) * -(math.log(10_000) / dim))
            angles = torch.arange(-reach, reach)[:, None] * rates
            waves = torch.stack([angles.sin(), angles.cos()], 2).flatten(1)
            self._distances = self._by_head(self.position(waves.to(self.position.weight.device))).contiguous()
        middle = self._distances.shape[1] // 2
        return self._distances[:, middle + least : middle + stop]

    def _by_head(self, x: Tensor) -> Tensor:
        return x.unflatten(1, (self.heads, -1)).transpose(0, 1)


class Conformer(FlowEncoder):
    """A flow encoder with two stacks of attention layers, whose state a stream keeps in `BlockTable.encoded`.

    The state is the first stack's result, and then each layer's keys and values. Cut at an earlier token, it is the
    valid state for that token.
    """

    def __init__(self, config: FlowConfig) -> None:
        super().__init__(config)
        assert config.conformer is not None
        sizes, dim = config.conformer, config.conformer.dim
        self.token_entry, self.frame_entry = (nn.Sequential(nn.Linear(dim, dim), nn.LayerNorm(dim)) for _ in range(2))
        self.token_layers = nn.ModuleList(_Layer(sizes) for _ in range(sizes.token_layers))
        self.stretch = nn.Conv1d(dim, dim, 2 * config.frames_per_token + 1)
        self.frame_layers = nn.ModuleList(_Layer(sizes) for _ in range(sizes.frame_layers))
        self.norm, self.project = nn.LayerNorm(dim), nn.Linear(dim, config.mel_bins)
        self._scale = math.sqrt(dim)

    def embed(self, tokens: Tensor) -> Tensor:
        return self.token_entry(self.tokens[tokens]) * self._scale

    def to_frames(self, features: Tensor, start: int, table: BlockTable | None) -> Tensor:
        ratio = self.config.frames_per_token
        earlier = iter(table.encoded if table and start else ())
        before = next(earlier, features)[:start]
        kept = []

        def stack(layers: nn.ModuleList, x: Tensor, rate: int) -> Tensor:
            for layer in layers:
                past = next(earlier)[:, :, : start * rate] if start else None
                x, cached = layer(x, past, self.config.block_tokens * rate if table else None)
                kept.append(cached)
            return x

        per_token = torch.cat([before, stack(self.token_layers, features, 1)])
        x = self.stretch(pad(per_token, (0, 0, 2, 0))[start:].repeat_interleave(ratio, 0).T).T
        x = stack(self.frame_layers, self.frame_entry(x) * self._scale, ratio)
        if table:
            table.encoded = per_token, *kept
        return self.project(self.norm(x))
