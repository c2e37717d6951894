"""VoxCPM2's step: a patch from both LLMs' states, and then both LLMs read it."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property

import torch
from torch import Tensor
from torch.nn.functional import silu

from speechrt.backends.cuda_graph import Outputs
from speechrt.errors import InputError
from speechrt.kv_cache.slot_cache import SlotCache
from speechrt.layers.linear import Linear
from speechrt.models.latent.model import DECODER, HEAD, LatentModel, Network, SequenceState, StepShape, last_of, padded
from speechrt.models.latent.stacks import CausalStack
from speechrt.models.latent.weights import by_rows
from speechrt.models.voxcpm import config as ids
from speechrt.models.voxcpm.config import Config
from speechrt.models.voxcpm.patches import STEPS, Head, PatchEncoder, Solver
from speechrt.models.voxcpm.vae import VaeDecoder
from speechrt.request import Conditioning

_PRIMERS = 3


class VoxCpmModel(LatentModel):
    """A row's state is the two LLMs' last results, and the last patch."""

    NETWORKS = ("llm_base", "llm_residual", "patch_encoder", HEAD, DECODER)

    @cached_property
    def config(self) -> Config:
        return Config.from_dict(self.model.config)

    @cached_property
    def step_shape(self) -> StepShape:
        return self.config.step_shape

    def in_torch(self, name: str) -> Network:
        own, config = self.weights / name, self.config
        if name.startswith("llm"):
            return CausalStack(own, config.base if name == "llm_base" else config.residual)
        return (Head if name == HEAD else VaeDecoder if name == DECODER else PatchEncoder)(own, config)

    def solver(self, head: Network) -> Network:
        if self.options.steps == 1:
            raise InputError("VoxCPM2 skips its first step; use 2 or more")
        guidance = self.config.guidance if self.options.guidance is None else self.options.guidance
        return Solver(head, self.weights / "loop", self.config, self.options.steps or STEPS, guidance)

    def idle(self) -> SequenceState:
        state = torch.zeros(2 * self.config.base.hidden + self.step_shape.width, device=self.device)
        return SequenceState(Conditioning(), state=state, lengths=[0])

    def prefill(self, rows: Sequence[SequenceState], slots: SlotCache) -> None:
        laid_out = list(map(self._lay_out, rows))
        tokens, patches = (padded(own) for own in zip(*laid_out, strict=True))
        is_audio, counts = (tokens < 0).to(self.device), [len(own) for own, _ in laid_out]
        heard = torch.zeros(*tokens.shape, self.config.base.hidden, device=self.device)
        if (tokens < 0).any():
            heard[is_audio] = self.network("patch_encoder")(patches[tokens < 0].to(self.device))
        text = self.weights.mapped("loop.text")[tokens.clamp(min=0)].to(heard)
        slots.reserve(0, max(counts))
        positions = torch.arange(max(counts), device=self.device).expand_as(tokens)
        cache, is_audio = slots.storage[:, : len(rows), :, : max(counts)], is_audio[:, :, None]
        states = self._extend(torch.where(is_audio, heard, text), heard, is_audio, positions, cache)
        states = last_of(torch.cat([states, patches.to(self.device)], 2), counts)
        for row, state, (own, own_patches) in zip(rows, states, laid_out, strict=True):
            row.state, row.lengths, row.primers = state, [len(own)], own_patches[own == ids.PROMPT][-_PRIMERS:]

    def decode(self, state: Tensor, noise: Tensor, positions: Tensor, cache: Tensor) -> Outputs:
        config, glue = self.config, self._glue
        base, residual, previous = state.split([config.base.hidden, config.base.hidden, self.step_shape.width], 1)
        # The makers draw it channel by channel.
        noise = noise.view(-1, config.latent_dim, config.patch_frames).mT.flatten(1)
        patch = self.network(HEAD)(
            noise, torch.cat([glue["from_base"](base), glue["from_residual"](residual)], 1), previous
        )
        heard = self.network("patch_encoder")(patch)[:, None]
        states = self._extend(heard, heard, None, positions, cache)[:, 0]
        return patch, torch.cat([states, patch], 1), glue["stop.1"](silu(glue["stop.0"](base))).argmax(1) == 1

    @cached_property
    def _glue(self) -> dict[str, Linear]:
        names = "from_base", "from_residual", "stop.0", "stop.1", "quantise.0", "quantise.1", "fuse"
        return {name: (self.weights / "loop").exact(name) for name in names}

    def _extend(
        self, embeds: Tensor, heard: Tensor, is_audio: Tensor | None, positions: Tensor, cache: Tensor
    ) -> Tensor:
        glue, levels, planes = self._glue, self.config.quantised_levels, 2 * self.config.base.layers
        base = self.network("llm_base")(embeds, positions, cache[:planes])
        quantised = by_rows(glue["quantise.1"], (by_rows(glue["quantise.0"], base).tanh() * levels).round() / levels)
        base = quantised if is_audio is None else torch.where(is_audio, quantised, base)
        fused = by_rows(glue["fuse"], torch.cat([base, heard], 2))
        return torch.cat([base, self.network("llm_residual")(fused, positions, cache[planes:])], 2)

    def _lay_out(self, row: SequenceState) -> tuple[Tensor, Tensor]:
        """The ids, and beside each its patch or zeros."""
        voice, tokens = {name: torch.from_numpy(own) for name, own in row.voice.tensors.items()}, row.ids
        if tokens[0] == ids.SELF_REFERENCE:
            own = row.first_latents[: ids.SELF_PATCHES]
            voice = {"reference": torch.stack(own)} if own else {}
            tokens = [ids.REFERENCE_START, *[ids.REFERENCE] * len(own), ids.REFERENCE_END] * bool(own) + tokens[1:]
        laid_out, patches = torch.tensor(tokens), torch.zeros(len(tokens), self.step_shape.width)
        for name, marker in (("reference", ids.REFERENCE), ("prompt", ids.PROMPT)):
            if marker in tokens:
                patches[laid_out == marker] = voice[name]
        return laid_out, patches
