"""VoxCPM2's step, which makes a patch from the states of both LLMs. Both then read that patch."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import silu

from speechrt.backends.cuda_graph import Outputs
from speechrt.errors import InputError
from speechrt.kv_cache.slot_cache import SlotCache
from speechrt.models.latent.model import DECODER, HEAD, LatentModel, Network, SequenceState, last_of, padded
from speechrt.models.latent.stacks import CausalStack
from speechrt.models.latent.weights import by_rows
from speechrt.models.voxcpm import config as ids
from speechrt.models.voxcpm.config import Config
from speechrt.models.voxcpm.patches import STEPS, Head, PatchEncoder, Solver
from speechrt.models.voxcpm.vae import VaeDecoder
from speechrt.request import Conditioning

_PRIMERS = 3


class VoxCpmModel(LatentModel):
    """VoxCPM2's networks. A sequence's state is the last output of each LLM, followed by the last patch."""

    NETWORKS = ("llm_base", "llm_residual", "patch_encoder", HEAD, DECODER)
    CONNECTORS = ("from_base", "from_residual", "stop.0", "stop.1", "quantise.0", "quantise.1", "fuse")
    CONFIG_CLASS = Config
    config: Config

    def in_torch(self, name: str) -> Network:
        weights = self.weights / name
        if name.startswith("llm"):
            return CausalStack(weights, self.config.base if name == "llm_base" else self.config.residual)
        return (Head if name == HEAD else VaeDecoder if name == DECODER else PatchEncoder)(weights, self.config)

    def solver(self, head: Network) -> Network:
        if self.options.steps == 1:
            raise InputError("VoxCPM2 skips its first step; use 2 or more")
        guidance = self.config.guidance if self.options.guidance is None else self.options.guidance
        return Solver(head, self.weights / "loop", self.config, self.options.steps or STEPS, guidance)

    def idle(self) -> SequenceState:
        state = torch.zeros(2 * self.config.base.hidden + self.step_shape.width, device=self.device)
        return SequenceState(Conditioning(), state=state, lengths=[0])

    def prefill(self, rows: Sequence[SequenceState], slots: SlotCache) -> None:
        prompts = list(map(self._lay_out, rows))
        tokens, patches = map(padded, zip(*prompts, strict=True))
        counts = [len(row_ids) for row_ids, _ in prompts]
        is_audio = (tokens < 0).to(self.device)
        audio = torch.zeros(*tokens.shape, self.config.base.hidden, device=self.device)
        if (tokens < 0).any():
            audio[is_audio] = self.network("patch_encoder")(patches[tokens < 0].to(self.device))
        text = self.weights.mapped("loop.text")[tokens.clamp(min=0)].to(audio)
        slots.reserve(0, max(counts))
        positions = torch.arange(max(counts), device=self.device).expand_as(tokens)
        cache = slots.storage[:, : len(rows), :, : max(counts)]
        is_audio = is_audio[:, :, None]
        states = self._extend(torch.where(is_audio, audio, text), audio, is_audio, positions, cache)
        states = last_of(torch.cat([states, patches.to(self.device)], 2), counts)
        for row, state, (row_ids, row_patches) in zip(rows, states, prompts, strict=True):
            row.state, row.lengths = state, [len(row_ids)]
            row.primers = row_patches[row_ids == ids.PROMPT][-_PRIMERS:]

    def decode(self, state: Tensor, noise: Tensor, positions: Tensor, cache: Tensor) -> Outputs:
        config, connectors = self.config, self.connectors
        base, residual, previous = state.split([config.base.hidden, config.base.hidden, self.step_shape.width], 1)
        # The reference implementation draws the noise channel by channel.
        noise = noise.view(-1, config.latent_dim, config.patch_frames).mT.flatten(1)
        tokens = torch.cat([connectors["from_base"](base), connectors["from_residual"](residual)], 1)
        patch = self.network(HEAD)(noise, tokens, previous)
        audio = self.network("patch_encoder")(patch)[:, None]
        states = self._extend(audio, audio, None, positions, cache)[:, 0]
        next_state = torch.cat([states, patch], 1)
        return patch, next_state, connectors["stop.1"](silu(connectors["stop.0"](base))).argmax(1) == 1

    def _extend(
        self, embeds: Tensor, audio: Tensor, is_audio: Tensor | None, positions: Tensor, cache: Tensor
    ) -> Tensor:
        """Runs both LLMs, and returns their outputs side by side. `is_audio` is None if every position is audio."""
        levels = self.config.quantised_levels
        planes = 2 * self.config.base.layers
        base = self.network("llm_base")(embeds, positions, cache[:planes])
        rounded = (by_rows(self.connectors["quantise.0"], base).tanh() * levels).round() / levels
        quantised = by_rows(self.connectors["quantise.1"], rounded)
        base = quantised if is_audio is None else torch.where(is_audio, quantised, base)
        fused = by_rows(self.connectors["fuse"], torch.cat([base, audio], 2))
        return torch.cat([base, self.network("llm_residual")(fused, positions, cache[planes:])], 2)

    def _lay_out(self, row: SequenceState) -> tuple[Tensor, Tensor]:
        """Returns the prompt's ids, and for each id its patch, which is zeros for text."""
        voice = {name: torch.from_numpy(array) for name, array in row.voice.tensors.items()}
        tokens = row.ids
        if tokens[0] == ids.SELF_REFERENCE:
            tokens = tokens[1:]
            if reference := row.first_latents[: ids.SELF_PATCHES]:
                voice = {"reference": torch.stack(reference)}
                tokens = [ids.REFERENCE_START, *[ids.REFERENCE] * len(reference), ids.REFERENCE_END, *tokens]
        laid_out, patches = torch.tensor(tokens), torch.zeros(len(tokens), self.step_shape.width)
        for name, marker in (("reference", ids.REFERENCE), ("prompt", ids.PROMPT)):
            if marker in tokens:
                patches[laid_out == marker] = voice[name]
        return laid_out, patches
