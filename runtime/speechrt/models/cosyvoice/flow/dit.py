"""CosyVoice3's estimator: a diffusion transformer."""

from __future__ import annotations

import torch
from torch import Tensor, nn
from torch.nn.functional import mish, silu

from speechrt.models.cosyvoice.config import FlowConfig
from speechrt.models.cosyvoice.flow.estimator import (
    Blocks,
    Estimator,
    EstimatorInputs,
    TimeEmbedding,
    in_weight_dtype,
    modulate,
)


class DitTimeEmbedding(TimeEmbedding):
    """The DiT's time embedding. Its last two rows are the final norm's scale and shift, in that order."""

    def __init__(self, config: FlowConfig) -> None:
        super().__init__(config, config.dim)
        self.blocks = nn.ModuleList(nn.Linear(config.dim, 6 * config.dim) for _ in range(config.depth))
        self.final = nn.Linear(config.dim, 2 * config.dim)
        self.frequencies = nn.Parameter(torch.empty(config.head_dim // 2))

    def forward(self, times: Tensor) -> Tensor:
        time = silu(self.embed(times))
        return torch.cat([linear(time) for linear in (*self.blocks, self.final)], 1).unflatten(1, (-1, time.shape[1]))


class Dit(Estimator):
    """A diffusion transformer, with two causal position convolutions before its blocks."""

    def __init__(self, config: FlowConfig) -> None:
        super().__init__(config)
        self.embed = nn.Linear(4 * config.mel_bins, config.dim)
        self.position = nn.ModuleList(
            nn.Conv1d(config.dim, config.dim, config.position_kernel, groups=config.position_groups) for _ in range(2)
        )
        self.add_blocks()
        self.project = nn.Linear(config.dim, config.mel_bins)

    def around(self, inputs: EstimatorInputs, blocks: Blocks) -> tuple[Tensor, Tensor]:
        signals = [self.embed(torch.cat([inputs.x, inputs.context], -1))]
        for conv, tail in zip(self.position, inputs.tails.chunk(2, -1), strict=True):
            padded = torch.cat([tail, signals[-1]], 1).transpose(1, 2)
            signals.append(mish(in_weight_dtype(conv, padded).float()).transpose(1, 2))
        x = blocks(range(self.config.depth), (signals[0] + signals[2]).to(self._residual))
        x = modulate(x, inputs.modulation[-1], inputs.modulation[-2], self.config.norm_eps)
        return self.project(x), torch.cat(signals[:2], -1)
