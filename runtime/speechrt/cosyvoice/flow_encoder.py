"""From speech tokens and a voice to the estimator's context."""

from __future__ import annotations

import torch
from torch import Tensor, nn
from torch.nn.functional import leaky_relu, normalize, pad

from speechrt.cosyvoice.config import FlowConfig
from speechrt.cosyvoice.flow_cache import BlockTable

_BEHIND_TOKENS = 2


class FlowEncoder(nn.Module):
    """CosyVoice3's reads only the neighbouring tokens, so it needs no state."""

    def __init__(self, config: FlowConfig) -> None:
        super().__init__()
        self.config, width = config, config.conformer.dim if config.conformer else config.mel_bins
        self.tokens = nn.Parameter(torch.empty(config.vocab, width))
        self.ahead = nn.Conv1d(width, config.lookahead_channels, config.lookahead_tokens + 1)
        self.behind = nn.Conv1d(config.lookahead_channels, width, _BEHIND_TOKENS + 1)
        self.speaker = nn.Linear(config.speaker_dim, config.mel_bins)

    def forward(
        self,
        tokens: Tensor,
        start: int,
        stop: int,
        prompt_mel: Tensor,
        speaker: Tensor,
        table: BlockTable | None = None,
    ) -> Tensor:
        """[frames, 3 * mel_bins] for tokens[start:stop], where `tokens` begins with the prompt's.

        Past the last token it looks ahead at zeros. A stream gives its `table`.
        """
        ratio, lookahead = self.config.frames_per_token, self.config.lookahead_tokens
        first = max(0, start - _BEHIND_TOKENS)
        embeds = self.embed(tokens[first : stop + lookahead].to(self.tokens.device)).T
        ahead = leaky_relu(self.ahead(pad(embeds, (0, stop + lookahead - first - embeds.shape[1]))))
        features = embeds[:, start - first : stop - first] + self.behind(
            pad(ahead, (first + _BEHIND_TOKENS - start, 0))
        )
        features = self.to_frames(features.T, start, table)

        known = prompt_mel[start * ratio : stop * ratio].to(features.device)
        voice = self.speaker(normalize(speaker.to(features.device), dim=0)).expand(len(features), -1)
        return torch.cat([pad(known, (0, 0, 0, len(features) - len(known))), features, voice], 1)

    def embed(self, tokens: Tensor) -> Tensor:
        return self.tokens[tokens]

    def to_frames(self, features: Tensor, start: int, table: BlockTable | None) -> Tensor:
        return features.repeat_interleave(self.config.frames_per_token, 0)
