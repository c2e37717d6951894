"""CosyVoice2's encoder: attention with relative positions, at the tokens' rate and then at the mel's."""

from __future__ import annotations

import math

import torch
from torch import Tensor, nn
from torch.nn.functional import pad, scaled_dot_product_attention, silu

from speechrt.models.cosyvoice.config import ConformerConfig, FlowConfig
from speechrt.models.cosyvoice.flow.cache import BlockTable
from speechrt.models.cosyvoice.flow.encoder import FlowEncoder

#: Of one attention call, which bounds the memory of its position scores.
_MAX_QUERIES = 256


class _Layer(nn.Module):
    def __init__(self, config: ConformerConfig) -> None:
        super().__init__()
        dim, self.heads = config.dim, config.heads
        self.attention_norm, self.ff_norm = (nn.LayerNorm(dim, eps=1e-12) for _ in range(2))
        self.q, self.k, self.v, self.out = (nn.Linear(dim, dim) for _ in range(4))
        self.position = nn.Linear(dim, dim, bias=False)
        self.content_bias, self.position_bias = (
            nn.Parameter(torch.empty(config.heads, dim // config.heads)) for _ in range(2)
        )
        self.up, self.down = nn.Linear(dim, config.ff_dim), nn.Linear(config.ff_dim, dim)
        self._distances: Tensor | None = None

    def forward(self, x: Tensor, past: Tensor | None, block: int | None) -> tuple[Tensor, Tensor]:
        """x [T, dim] follows `past`, keys and values of [2, heads, S, head_dim]. Returns those of all S + T too."""
        h = self.attention_norm(x)
        new = torch.stack([self._by_head(linear(h)) for linear in (self.k, self.v)])
        cached = new if past is None else torch.cat([past, new], 2)
        pieces, first = [], cached.shape[2] - len(x)
        for queries in self._by_head(self.q(h)).split(_MAX_QUERIES, 1):
            pieces.append(self._attend(queries, first, cached, block))
            first += queries.shape[1]
        x = x + self.out(torch.cat(pieces, 1).transpose(0, 1).flatten(1))
        return x + self.down(silu(self.up(self.ff_norm(x)))), cached

    def _attend(self, queries: Tensor, first: int, cached: Tensor, block: int | None) -> Tensor:
        (heads, count, size), length = queries.shape, cached.shape[2]
        own, others = (
            torch.arange(first, first + count, device=cached.device),
            torch.arange(length, device=cached.device),
        )
        least = first - length + 1
        scores = (queries + self.position_bias[:, None]) @ self._encoded(least, first + count).mT * size**-0.5
        bias = scores.gather(2, (own[:, None] - others - least).expand(heads, -1, -1))
        if block:
            bias.masked_fill_(others // block > own[:, None] // block, -torch.inf)
        return scaled_dot_product_attention(queries + self.content_bias[:, None], cached[0], cached[1], bias)

    def _encoded(self, least: int, stop: int) -> Tensor:
        """[heads, stop - least, head_dim]: of each distance from a key to a query. The table grows as needed."""
        needed, dim = max(-least, stop), self.position.in_features
        if self._distances is None or self._distances.shape[1] < 2 * needed:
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
    """A stream's state is the first stack's result, then each layer's keys and values. Any start of it is valid too."""

    def __init__(self, config: FlowConfig) -> None:
        super().__init__(config)
        assert config.conformer is not None
        own, dim = config.conformer, config.conformer.dim
        self.token_entry, self.frame_entry = (nn.Sequential(nn.Linear(dim, dim), nn.LayerNorm(dim)) for _ in range(2))
        self.token_layers = nn.ModuleList(_Layer(own) for _ in range(own.token_layers))
        self.stretch = nn.Conv1d(dim, dim, 2 * config.frames_per_token + 1)
        self.frame_layers = nn.ModuleList(_Layer(own) for _ in range(own.frame_layers))
        self.norm, self.project = nn.LayerNorm(dim), nn.Linear(dim, config.mel_bins)
        self._scale = math.sqrt(dim)

    def embed(self, tokens: Tensor) -> Tensor:
        return self.token_entry(self.tokens[tokens]) * self._scale

    def to_frames(self, features: Tensor, start: int, table: BlockTable | None) -> Tensor:
        ratio, earlier = self.config.frames_per_token, iter(table.encoded if table and start else ())
        before, kept = next(earlier, features)[:start], []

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
