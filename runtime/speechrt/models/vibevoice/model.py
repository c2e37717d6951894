"""VibeVoice's step, which makes a latent from the guided and the unguided row. Both rows then read it in one call."""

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
from speechrt.models.latent.model import DECODER, HEAD, LatentModel, Network, SequenceState, last_of, padded
from speechrt.models.latent.stacks import CausalStack
from speechrt.models.vibevoice.acoustic_decoder import AcousticDecoder
from speechrt.models.vibevoice.config import Config
from speechrt.models.vibevoice.head import GUIDANCE, STEPS, Head, Solver
from speechrt.request import Conditioning

#: A preset has these KV caches, each [layers * 2, kv_heads, T, head_dim], and the unguided row's `state`.
PRESET_CACHES = "text", "speech", "unguided"


class VibeVoiceModel(LatentModel):
    """VibeVoice's networks. A sequence's state is the speech LLM's last output for its guided and unguided rows."""

    NETWORKS = ("llm_text", "llm_speech", HEAD, DECODER)
    CONNECTORS = ("connect.0", "connect.1", "stop.0", "stop.1")
    CONFIG_CLASS = Config
    config: Config

    def in_torch(self, name: str) -> Network:
        weights = self.weights / name
        if name == "llm_text":
            return CausalStack(weights, self.config.text, has_norm=False)
        if name == "llm_speech":
            return CausalStack(weights, self.config.speech)
        return (Head if name == HEAD else AcousticDecoder)(weights, self.config)

    def solver(self, head: Network) -> Network:
        guidance = GUIDANCE if self.options.guidance is None else self.options.guidance
        return Solver(head, self.weights / "loop", self.config, self.options.steps or STEPS, guidance)

    def idle(self) -> SequenceState:
        state = torch.zeros(2, self.config.speech.hidden, device=self.device)
        return SequenceState(Conditioning(), state=state, lengths=[0, 0])

    def prefill(self, rows: Sequence[SequenceState], slots: SlotCache) -> None:
        for slot, row in enumerate(rows):
            if row.state is None:
                self._load_preset(row, slot, slots)
        counts = [len(row.ids) for row in rows]
        length = max(row.lengths[0] for row in rows) + max(counts)
        slots.reserve(0, length)
        cache = slots.storage[:, : len(rows), : self.config.speech.kv_heads, :length]
        starts = [(row.text_length, row.lengths[0]) for row in rows]
        states = last_of(self._read_text(padded([torch.tensor(row.ids) for row in rows]), starts, cache), counts)
        for row, state, count in zip(rows, states, counts, strict=True):
            assert row.state is not None
            row.state = torch.stack([state, row.state[1]])
            row.text_length += count
            row.lengths = [row.lengths[0] + count, row.lengths[1]]

    def decode(self, state: Tensor, noise: Tensor, positions: Tensor, cache: Tensor) -> Outputs:
        norm, markers = self._vectors
        latents = self.network(HEAD)(noise, state.flatten(0, 1))
        embed = self.connectors["connect.1"](rms_norm(self.connectors["connect.0"](latents), norm, 1e-6)) + markers[0]
        embeds = embed[:, None].expand_as(state).reshape(2 * len(state), 1, -1)
        # Each slot is viewed as two rows of the batch, the guided and the unguided.
        speech_cache = cache[2 * self.config.text.layers :]
        speech_cache = speech_cache.view(len(speech_cache), 2 * len(state), -1, *speech_cache.shape[3:])
        state = self.network("llm_speech")(embeds, positions.view(-1, 1), speech_cache).view_as(state)
        return latents, state, self.connectors["stop.1"](relu(self.connectors["stop.0"](state[:, 0])))[:, 0] > 0

    @cached_property
    def _vectors(self) -> tuple[Tensor, Tensor]:
        """The weight of the connector's norm, and the two embeddings that mark a position as speech or as text."""
        return self.weights["loop.connect.norm"], self.weights["loop.kinds"]

    def _read_text(self, ids: Tensor, starts: list[tuple[int, int]], cache: Tensor) -> Tensor:
        """Runs text through both LLMs. `starts` has each row's first position in the text and the speech LLM."""
        _, markers = self._vectors
        planes = 2 * self.config.text.layers
        embeds = upload(self.weights.mapped("loop.text")[ids].float(), self.device)
        positions = upload(torch.tensor(starts).T[:, :, None] + torch.arange(ids.shape[1]), self.device)
        text_states = self.network("llm_text")(embeds, positions[0], cache[:planes])
        return self.network("llm_speech")(text_states + markers[1], positions[1], cache[planes:])

    def _load_preset(self, row: SequenceState, slot: int, slots: SlotCache) -> None:
        preset = {name: torch.from_numpy(array) for name, array in row.voice.tensors.items()} or self._no_voice
        text, speech, unguided = (preset[name].to(self.device) for name in PRESET_CACHES)
        row.text_length, row.lengths = text.shape[2], [speech.shape[2], unguided.shape[2]]
        slots.reserve(0, max(row.lengths))
        cache = slots.storage[:, slot]
        planes, heads = text.shape[:2]
        cache[:planes, :heads, : row.text_length] = text
        cache[planes:, :heads, : row.lengths[0]] = speech
        cache[planes:, heads:, : row.lengths[1]] = unguided
        row.state = preset["state"].to(self.device).expand(2, -1)

    @cached_property
    def _no_voice(self) -> dict[str, Tensor]:
        """A stand-in preset whose guided row has read nothing, and whose unguided row has read the usual blank."""
        layers, heads, size = self.step_shape.cache
        planes = 2 * self.config.text.layers
        cache = torch.zeros(2 * layers, 1, heads // 2, 1, size, dtype=self.cache_dtype, device=self.device)
        state = self._read_text(torch.tensor([[self.config.blank_id]]), [(0, 0)], cache)[0, 0]
        text, unguided = cache[:planes, 0], cache[planes:, 0]
        return {"text": text[:, :, :0], "speech": unguided[:, :, :0], "unguided": unguided, "state": state}
