"""From speech tokens and a voice to the estimator's context."""

from __future__ import annotations

import torch
from torch import Tensor, nn
from torch.nn.functional import leaky_relu, normalize, pad

from speechrt.cosyvoice.config import FlowConfig

_BEHIND_TOKENS = 2


class FlowEncoder(nn.Module):
    def __init__(self, config: FlowConfig) -> None:
        super().__init__()
        self.config = config
        self.tokens = nn.Parameter(torch.empty(config.vocab, config.mel_bins))
        self.ahead = nn.Conv1d(config.mel_bins, config.lookahead_channels, config.lookahead_tokens + 1)
        self.behind = nn.Conv1d(config.lookahead_channels, config.mel_bins, _BEHIND_TOKENS + 1)
        self.speaker = nn.Linear(config.speaker_dim, config.mel_bins)

    def forward(self, tokens: Tensor, start: int, stop: int, prompt_mel: Tensor, speaker: Tensor) -> Tensor:
        """[frames, 3 * mel_bins] for tokens[start:stop], where `tokens` begins with the prompt's.

        It reads only the neighbouring tokens, so it needs no state. Past the last token it looks ahead at zeros.
        """
        ratio, lookahead = self.config.frames_per_token, self.config.lookahead_tokens
        first = max(0, start - _BEHIND_TOKENS)
        embeds = self.tokens[tokens[first : stop + lookahead].to(self.tokens.device)].T
        ahead = leaky_relu(self.ahead(pad(embeds, (0, stop + lookahead - first - embeds.shape[1]))))
        features = embeds[:, start - first : stop - first] + self.behind(
            pad(ahead, (first + _BEHIND_TOKENS - start, 0))
        )
        features = features.T.repeat_interleave(ratio, 0)

        known = prompt_mel[start * ratio : stop * ratio].to(features.device)
        voice = self.speaker(normalize(speaker.to(features.device), dim=0)).expand(len(features), -1)
        return torch.cat([pad(known, (0, 0, 0, len(features) - len(known))), features, voice], 1)
