"""CosyVoice2's estimator: a UNet of causal convolutions and transformer blocks, all at the mel's rate."""

from __future__ import annotations

import torch
from torch import Tensor, nn
from torch.nn.functional import mish

from speechrt.models.cosyvoice.config import FlowConfig
from speechrt.models.cosyvoice.flow.estimator import Blocks, Estimator, EstimatorInputs, TimeEmbedding, in_weight_dtype


class UnetTimeEmbedding(TimeEmbedding):
    """The UNet's time embedding.

    A block's norms become a modulation that is the same at every step. The last rows have one row for each level, which
    that level adds to its signal.
    """

    def __init__(self, config: FlowConfig) -> None:
        super().__init__(config, 4 * config.dim)
        self.norms = nn.ModuleList(nn.LayerNorm(config.dim) for _ in range(2 * config.depth))
        self.levels = nn.ModuleList(nn.Linear(4 * config.dim, config.dim) for _ in range(config.unet_levels))
        self.frequencies = torch.zeros(0, device="cpu")

    def forward(self, times: Tensor) -> Tensor:
        shifts, scales = (torch.stack([norm.get_parameter(name) for norm in self.norms]) for name in ("bias", "weight"))
        fixed = torch.stack([shifts, scales - 1, torch.ones_like(scales)], 1).flatten(0, 1)
        time = mish(self.embed(times))
        return torch.cat([fixed.expand(len(times), -1, -1), torch.stack([level(time) for level in self.levels], 1)], 1)


def level_inputs(config: FlowConfig) -> list[int]:
    """Returns each level's input channels. The last level also reads the first one's result."""
    return [4 * config.mel_bins, *[config.dim] * (config.unet_levels - 2), 2 * config.dim]


class Unet(Estimator):
    """A UNet whose levels are each a residual convolution and a group of transformer blocks.

    `position` holds each level's two causal convolutions and its shortcut, and then the convolutions called down, up
    and final.
    """

    def __init__(self, config: FlowConfig) -> None:
        super().__init__(config)
        dim, kernel = config.dim, config.position_kernel
        shapes = [shape for width in level_inputs(config) for shape in ((width, kernel), (dim, kernel), (width, 1))]
        self.position = nn.ModuleList(nn.Conv1d(width, dim, size) for width, size in shapes + [(dim, kernel)] * 3)
        self.norms = nn.ModuleList(nn.LayerNorm(dim) for _ in range(2 * config.unet_levels + 1))
        self.add_blocks()
        self.project = nn.Conv1d(dim, config.mel_bins, 1)

    def around(self, inputs: EstimatorInputs, blocks: Blocks) -> tuple[Tensor, Tensor]:
        config, bins = self.config, self.config.mel_bins
        levels, per_level = config.unet_levels, config.depth // config.unet_levels
        signals: list[Tensor] = []

        def convolve(index: int, x: Tensor) -> Tensor:
            return in_weight_dtype(self.position[index], x.transpose(1, 2)).transpose(1, 2).float()

        def causal(index: int, x: Tensor) -> Tensor:
            start = sum(int(signal.shape[2]) for signal in signals)
            signals.append(x.float())
            return convolve(index, torch.cat([inputs.tails[:, :, start : start + int(x.shape[2])], signals[-1]], 1))

        x = skip = torch.cat([inputs.x, inputs.context[:, :, bins:], inputs.context[:, :, :bins]], 2)
        for level in range(levels):
            x = torch.cat([x, skip], 2) if level == levels - 1 else x
            h = mish(self.norms[2 * level](causal(3 * level, x))) + inputs.modulation[6 * config.depth + level]
            h = mish(self.norms[2 * level + 1](causal(3 * level + 1, h)))
            x = (h + convolve(3 * level + 2, x)).to(self._residual)
            x = blocks(range(level * per_level, (level + 1) * per_level), x)
            if level == 0:
                skip, x = x, causal(-3, x)
        x = mish(self.norms[-1](causal(-1, causal(-2, x))))
        return self.project(x.transpose(1, 2)).transpose(1, 2), torch.cat(signals, 2)
