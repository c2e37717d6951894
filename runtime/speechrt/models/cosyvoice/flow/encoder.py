"""Turns speech tokens and a voice into the estimator's context."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import leaky_relu, linear, normalize, pad

from speechrt.backends.devices import upload
from speechrt.models.cosyvoice.config import FlowConfig
from speechrt.models.cosyvoice.flow.cache import BlockTable
from speechrt.models.cosyvoice.voice import VoicePrompt

_BEHIND_TOKENS = 2


class TokenSpan(NamedTuple):
    """The part tokens[start:stop] of a segment, whose tokens begin with the prompt's."""

    tokens: list[int]
    start: int
    stop: int
    voice: VoicePrompt
    #: Only a stream has a table, in which an encoder may keep its state.
    table: BlockTable | None


class FlowEncoder(nn.Module):
    """CosyVoice3's flow encoder, and the base of CosyVoice2's. It reads only nearby tokens, so it has no state."""

    def __init__(self, config: FlowConfig) -> None:
        super().__init__()
        self.config = config
        width = config.conformer.dim if config.conformer else config.mel_bins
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
        """Returns the context [frames, 3 * mel_bins] of tokens[start:stop], where `tokens` begins with the prompt's.

        Past the last token, the look-ahead reads zeros. A stream passes its `table`.
        """
        ratio, lookahead = self.config.frames_per_token, self.config.lookahead_tokens
        first = max(0, start - _BEHIND_TOKENS)
        embeds = self.embed(upload(tokens[first : stop + lookahead], self.tokens.device)).T
        ahead = leaky_relu(self.ahead(pad(embeds, (0, stop + lookahead - first - embeds.shape[1]))))
        behind = self.behind(pad(ahead, (first + _BEHIND_TOKENS - start, 0)))
        features = self.to_frames((embeds[:, start - first : stop - first] + behind).T, start, table)

        known = upload(prompt_mel[start * ratio : stop * ratio], features.device)
        voice = self.speaker(normalize(upload(speaker, features.device), dim=0)).expand(len(features), -1)
        return torch.cat([pad(known, (0, 0, 0, len(features) - len(known))), features, voice], 1)

    def encode(self, spans: Sequence[TokenSpan]) -> list[Tensor]:
        """Returns each span's context. A GPU takes them in one batch, since launches would cost more than the work."""
        if self.tokens.is_cuda and not self.config.conformer:
            return self._encode_together(spans)
        return [
            self(torch.tensor(tokens), start, stop, torch.from_numpy(voice.mel), torch.from_numpy(voice.speaker), table)
            for tokens, start, stop, voice, table in spans
        ]

    def _encode_together(self, spans: Sequence[TokenSpan]) -> list[Tensor]:
        ratio, lookahead = self.config.frames_per_token, self.config.lookahead_tokens
        count = max(span.stop - span.start for span in spans)
        # An id of -1 stands for the zeros before a segment's start and after its end.
        ids = np.full((len(spans), _BEHIND_TOKENS + count + lookahead), -1)
        known = np.zeros((len(spans), count * ratio, self.config.mel_bins), np.float32)
        for row, (tokens, start, stop, voice, _) in enumerate(spans):
            first = max(0, start - _BEHIND_TOKENS)
            window, mel = tokens[first : stop + lookahead], voice.mel[start * ratio : stop * ratio]
            ids[row, first + _BEHIND_TOKENS - start :][: len(window)] = window
            known[row, : len(mel)] = mel
        speakers = np.stack([span.voice.speaker for span in spans])
        on_host = map(torch.from_numpy, (ids, known, speakers))
        device_ids, known_mel, speaker = (upload(x, self.tokens.device) for x in on_host)

        exists = (device_ids >= 0)[:, :, None]
        embeds = self.tokens[device_ids.clamp(min=0)].where(exists, 0)
        ahead = leaky_relu(_convolve(self.ahead, embeds)).where(exists[:, : _BEHIND_TOKENS + count], 0)
        features = embeds[:, _BEHIND_TOKENS : _BEHIND_TOKENS + count] + _convolve(self.behind, ahead)
        features = features[:, :, None].expand(-1, -1, ratio, -1).flatten(1, 2)
        contexts = torch.cat([known_mel, features, self.speaker(normalize(speaker))[:, None].expand_as(features)], 2)
        return [context[: (span.stop - span.start) * ratio] for context, span in zip(contexts, spans, strict=True)]

    def embed(self, tokens: Tensor) -> Tensor:
        return self.tokens[tokens]

    def to_frames(self, features: Tensor, start: int, table: BlockTable | None) -> Tensor:
        return features.repeat_interleave(self.config.frames_per_token, 0)


def _convolve(layer: nn.Conv1d, x: Tensor) -> Tensor:
    """Convolves [B, T, channels] as a matrix product, since cuDNN would stop to plan for each new shape."""
    return linear(x.unfold(1, layer.kernel_size[0], 1).flatten(2), layer.weight.flatten(1), layer.bias)
