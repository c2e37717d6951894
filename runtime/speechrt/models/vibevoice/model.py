"""VibeVoice's step: a latent from the guided and the unguided row, which both then read it in one call."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property

import torch
from torch import Tensor
from torch.nn.functional import relu

from speechrt.backends.cuda_graph import Outputs
from speechrt.backends.devices import upload
from speechrt.kv_cache.slot_cache import SlotCache
from speechrt.layers.kernels.twins import rms_norm
from speechrt.layers.linear import Linear
from speechrt.models.latent.model import DECODER, HEAD, LatentModel, Network, SequenceState, StepShape, last_of, padded
from speechrt.models.latent.stacks import CausalStack
from speechrt.models.vibevoice.acoustic_decoder import AcousticDecoder
from speechrt.models.vibevoice.config import Config
from speechrt.models.vibevoice.head import GUIDANCE, STEPS, Head, Solver
from speechrt.request import Conditioning

#: A voice's keys and values, each [layers * 2, kv_heads, T, head_dim]. With them comes the unguided row's `state`.
PRESET_CACHES = "text", "speech", "unguided"


class VibeVoiceModel(LatentModel):
    """A row's state is the last result of both rows of the speech LLM."""

    NETWORKS = ("llm_text", "llm_speech", HEAD, DECODER)

    @cached_property
    def config(self) -> Config:
        return Config.from_dict(self.model.config)

    @cached_property
    def step_shape(self) -> StepShape:
        return self.config.step_shape

    def in_torch(self, name: str) -> Network:
        own, config = self.weights / name, self.config
        if name.startswith("llm"):
            return (
                CausalStack(own, config.text, has_norm=False) if name == "llm_text" else CausalStack(own, config.speech)
            )
        return (Head if name == HEAD else AcousticDecoder)(own, config)

    def solver(self, head: Network) -> Network:
        guidance = GUIDANCE if self.options.guidance is None else self.options.guidance
        return Solver(head, self.weights / "loop", self.config, self.options.steps or STEPS, guidance)

    def idle(self) -> SequenceState:
        state = torch.zeros(2, self.config.speech.hidden, device=self.device)
        return SequenceState(Conditioning(), state=state, lengths=[0, 0])

    def prefill(self, rows: Sequence[SequenceState], slots: SlotCache) -> None:
        for slot, row in enumerate(rows):
            if row.state is None:
                self._start(row, slot, slots)
        counts = [len(row.ids) for row in rows]
        slots.reserve(0, length := max(row.lengths[0] for row in rows) + max(counts))
        cache = slots.storage[:, : len(rows), : self.config.speech.kv_heads, :length]
        starts = [(row.text_length, row.lengths[0]) for row in rows]
        states = last_of(self._read_text(padded([torch.tensor(row.ids) for row in rows]), starts, cache), counts)
        for row, state, count in zip(rows, states, counts, strict=True):
            assert row.state is not None
            row.state, row.text_length = torch.stack([state, row.state[1]]), row.text_length + count
            row.lengths = [row.lengths[0] + count, row.lengths[1]]

    def decode(self, state: Tensor, noise: Tensor, positions: Tensor, cache: Tensor) -> Outputs:
        glue, (norm, kinds) = self._glue, self._vectors
        latents = self.network(HEAD)(noise, state.flatten(0, 1))
        heard = glue["connect.1"](rms_norm(glue["connect.0"](latents), norm, 1e-6)) + kinds[0]
        own = cache[2 * self.config.text.layers :]
        both = own.view(len(own), 2 * len(state), -1, *own.shape[3:])
        embeds = heard[:, None].expand_as(state).reshape(2 * len(state), 1, -1)
        state = self.network("llm_speech")(embeds, positions.view(-1, 1), both).view_as(state)
        return latents, state, glue["stop.1"](relu(glue["stop.0"](state[:, 0])))[:, 0] > 0

    @cached_property
    def _glue(self) -> dict[str, Linear]:
        return {name: (self.weights / "loop").exact(name) for name in ("connect.0", "connect.1", "stop.0", "stop.1")}

    @cached_property
    def _vectors(self) -> tuple[Tensor, Tensor]:
        """The connector's norm, and what marks speech and text."""
        return self.weights["loop.connect.norm"], self.weights["loop.kinds"]

    def _read_text(self, ids: Tensor, starts: list[tuple[int, int]], cache: Tensor) -> Tensor:
        embeds, planes = upload(self.weights.mapped("loop.text")[ids].float(), self.device), 2 * self.config.text.layers
        positions = upload(torch.tensor(starts).T[:, :, None] + torch.arange(ids.shape[1]), self.device)
        read = self.network("llm_text")(embeds, positions[0], cache[:planes])
        return self.network("llm_speech")(read + self._vectors[1][1], positions[1], cache[planes:])

    def _start(self, row: SequenceState, slot: int, slots: SlotCache) -> None:
        preset = {name: torch.from_numpy(own) for name, own in row.voice.tensors.items()} or self._no_voice
        text, speech, unguided = (preset[name].to(self.device) for name in PRESET_CACHES)
        row.text_length, row.lengths = text.shape[2], [speech.shape[2], unguided.shape[2]]
        slots.reserve(0, max(row.lengths))
        own, heads = slots.storage[:, slot], text.shape[1]
        own[: len(text), :heads, : row.text_length] = text
        own[len(text) :, :heads, : row.lengths[0]], own[len(text) :, heads:, : row.lengths[1]] = speech, unguided
        row.state = preset["state"].to(self.device).expand(2, -1)

    @cached_property
    def _no_voice(self) -> dict[str, Tensor]:
        """The guided row has read nothing, and the unguided one what it has in a preset."""
        (layers, heads, size), planes = self.step_shape.cache, 2 * self.config.text.layers
        cache = torch.zeros(2 * layers, 1, heads // 2, 1, size, dtype=self.cache_dtype, device=self.device)
        state = self._read_text(torch.tensor([[self.config.blank_id]]), [(0, 0)], cache)[0, 0]
        text, unguided = cache[:planes, 0], cache[planes:, 0]
        return {"text": text[:, :, :0], "speech": unguided[:, :, :0], "unguided": unguided, "state": state}
