"""The language model: a Qwen2 transformer whose head covers the speech vocabulary."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from speechrt.layers.attention import attend, rotate, split_heads
from speechrt.models.cosyvoice.config import LlmConfig


class Embeddings(nn.Module):
    """The speech and text embeddings, which stay in host memory.

    They share one id space: the speech ids come first, and the text ids follow, shifted by `speech_vocab`.
    """

    def __init__(self, config: LlmConfig) -> None:
        super().__init__()
        self.speech = nn.Parameter(torch.empty(config.speech_vocab, config.hidden))
        self.text = nn.Parameter(torch.empty(config.text_vocab, config.hidden))

    def forward(self, ids: Tensor) -> Tensor:
        split = len(self.speech)
        speech, text = self.speech[ids.clamp(max=split - 1)], self.text[(ids - split).clamp(min=0)]
        return torch.where((ids < split)[..., None], speech, text)


class _RmsNorm(nn.Module):
    """An RMS norm that exports to ONNX, which `nn.RMSNorm` does not."""

    def __init__(self, config: LlmConfig) -> None:
        super().__init__()
        self.eps = config.norm_eps
        self.weight = nn.Parameter(torch.empty(config.hidden))

    def forward(self, x: Tensor) -> Tensor:
        return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + self.eps) * self.weight


class _Layer(nn.Module):
    def __init__(self, config: LlmConfig) -> None:
        super().__init__()
        self.head_dim, self.kv_heads = config.head_dim, config.kv_heads
        self.group = config.heads // config.kv_heads
        self.attention_norm = _RmsNorm(config)
        self.q = nn.Linear(config.hidden, config.heads * config.head_dim)
        self.k = nn.Linear(config.hidden, config.kv_width)
        self.v = nn.Linear(config.hidden, config.kv_width)
        self.out = nn.Linear(config.heads * config.head_dim, config.hidden, bias=False)
        self.mlp_norm = _RmsNorm(config)
        self.gate = nn.Linear(config.hidden, config.intermediate, bias=False)
        self.up = nn.Linear(config.hidden, config.intermediate, bias=False)
        self.down = nn.Linear(config.intermediate, config.hidden, bias=False)

    def forward(
        self, x: Tensor, cos: Tensor, sin: Tensor, mask: Tensor, past_keys: Tensor, past_values: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        h = self.attention_norm(x)
        by_head = (*x.shape[:2], -1, self.head_dim)
        q, k = (rotate(linear(h).reshape(by_head), cos, sin).flatten(2) for linear in (self.q, self.k))
        v = self.v(h)
        keys, values = (split_heads(torch.cat(pair, 1), self.kv_heads) for pair in ([past_keys, k], [past_values, v]))
        x = x + self.out(attend(q, keys, values, mask, self.kv_heads, self.group))
        h = self.mlp_norm(x)
        return x + self.down(nn.functional.silu(self.gate(h)) * self.up(h)), k, v


class Qwen2(nn.Module):
    """The plain `LlmNetwork`, which takes its past keys and values as an input. It is `FusedQwen2`'s eager twin."""

    def __init__(self, config: LlmConfig) -> None:
        super().__init__()
        self.layers = nn.ModuleList(_Layer(config) for _ in range(config.layers))
        self.norm = _RmsNorm(config)
        self.head = nn.Linear(config.hidden, config.speech_vocab, bias=config.has_head_bias)
        self.frequencies: Tensor
        exponents = torch.arange(0, config.head_dim, 2, device="cpu") / config.head_dim
        self.register_buffer("frequencies", 1 / config.rope_theta**exponents, persistent=False)

    def forward(
        self, embeds: Tensor, positions: Tensor, mask: Tensor, last: Tensor, past: Tensor
    ) -> tuple[Tensor, Tensor]:
        angles = positions[:, :, None, None] * self.frequencies
        cos, sin = angles.cos(), angles.sin()
        x = embeds
        new: list[Tensor] = []
        for index, layer in enumerate(self.layers):
            x, keys, values = layer(x, cos, sin, mask, past[2 * index], past[2 * index + 1])
            new += [keys, values]
        x = x.gather(1, last[:, None, None].expand(-1, 1, x.shape[2]))[:, 0]
        return self.head(self.norm(x)), torch.stack(new)
