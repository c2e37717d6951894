"""DSpark's draft: a few Qwen3 layers that fill in a block of masks from the LLM's states, and a Markov head."""

from __future__ import annotations

from dataclasses import asdict, dataclass
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention, silu

from speechrt.errors import ModelError, first_line
from speechrt.formats.records import read_record, write_record

FORMAT = "speechrt-draft"
FORMAT_VERSION = 1
RECORD_FILE, TENSORS_FILE = "draft.json", "draft.safetensors"


@dataclass(frozen=True)
class DraftConfig:
    hidden: int
    heads: int
    kv_heads: int
    head_dim: int
    intermediate: int
    norm_eps: float
    rope_theta: float
    vocab: int
    markov_rank: int
    block_size: int
    #: The LLM's layers whose inputs it reads.
    taps: list[int]
    #: For each layer: how far it looks back, or None; and whether it is causal inside the block.
    windows: list[int | None]
    causal: list[bool]
    #: Slot i predicts the token after its own position, and not the one at it.
    from_anchor: bool

    @property
    def proposals(self) -> int:
        return self.block_size - (not self.from_anchor)

    @classmethod
    def find(cls, folder: Path) -> DraftConfig | None:
        return read_record(folder / RECORD_FILE, FORMAT, FORMAT_VERSION, cls, "delete its folder")

    def write(self, folder: Path) -> None:
        write_record(folder / RECORD_FILE, FORMAT, FORMAT_VERSION, asdict(self))


def _linears(**shapes: tuple[int, int]) -> nn.ModuleDict:
    return nn.ModuleDict({f"{name}_proj": nn.Linear(*shape, bias=False) for name, shape in shapes.items()})


class _Layer(nn.Module):
    """Its tensors have their published names."""

    def __init__(self, config: DraftConfig) -> None:
        super().__init__()
        dim, wide, inner, narrow = (
            config.hidden,
            config.intermediate,
            *(n * config.head_dim for n in (config.heads, config.kv_heads)),
        )
        self._head_dim = config.head_dim
        self.self_attn = _linears(q=(dim, inner), k=(dim, narrow), v=(dim, narrow), o=(inner, dim))
        self.self_attn.update({f"{name}_norm": nn.RMSNorm(config.head_dim, config.norm_eps) for name in "qk"})
        self.mlp = _linears(gate=(dim, wide), up=(dim, wide), down=(wide, dim))
        self.input_layernorm, self.post_attention_layernorm = (nn.RMSNorm(dim, config.norm_eps) for _ in range(2))

    def heads(self, name: str, x: Tensor, angles: Tensor) -> Tensor:
        x = self.self_attn[f"{name}_proj"](x).unflatten(2, (-1, self._head_dim)).transpose(1, 2)
        if name == "v":
            return x
        x = self.self_attn[f"{name}_norm"](x)
        return x * angles.cos() + x.roll(self._head_dim // 2, 3) * angles.sin()

    def forward(self, x: Tensor, angles: Tensor, context: Tensor, mask: Tensor) -> Tensor:
        h = self.input_layernorm(x)
        keys, values = (torch.cat([past, self.heads(n, h, angles)], 2) for n, past in zip("kv", context, strict=True))
        # Query heads that share keys are laid out as more positions.
        queries = self.heads("q", h, angles).reshape(len(x), keys.shape[1], -1, self._head_dim)
        mask = mask.repeat(1, queries.shape[2] // x.shape[1], 1)[:, None]
        mixed = scaled_dot_product_attention(queries, keys, values, mask).reshape(
            len(x), -1, x.shape[1], self._head_dim
        )
        x = x + self.self_attn["o_proj"](mixed.transpose(1, 2).flatten(2))
        h = self.post_attention_layernorm(x)
        return x + self.mlp["down_proj"](silu(self.mlp["gate_proj"](h)) * self.mlp["up_proj"](h))


class Draft(nn.Module):
    """On the speech vocabulary. The last embedding is the mask's, and the head's bias bans the ids that it lacks."""

    frequencies: Tensor

    def __init__(self, config: DraftConfig) -> None:
        super().__init__()
        self.config = config
        self.embed_tokens = nn.Embedding(config.vocab + 1, config.hidden)
        self.fc = nn.Linear(len(config.taps) * config.hidden, config.hidden, bias=False)
        self.hidden_norm, self.norm = (nn.RMSNorm(config.hidden, config.norm_eps) for _ in range(2))
        self.layers = nn.ModuleList(_Layer(config) for _ in config.windows)
        self.lm_head = nn.Linear(config.hidden, config.vocab)
        self.markov_w1, self.markov_w2 = (nn.Parameter(torch.empty(config.vocab, config.markov_rank)) for _ in range(2))
        rates = config.rope_theta ** -(torch.arange(0, config.head_dim, 2, device="cpu") / config.head_dim)
        # With the first half's angles negated, a roll by half a head is all that the rotation needs.
        self.register_buffer("frequencies", torch.cat([-rates, rates]), persistent=False)

    @classmethod
    def load(cls, folder: Path, device: torch.device) -> Draft:
        config = DraftConfig.find(folder)
        try:
            if config is None:
                raise OSError(f"it has no {RECORD_FILE}")
            with torch.device("meta"):
                draft = cls(config)
            tensors = {name: tensor.to(device, copy=True) for name, tensor in load_file(folder / TENSORS_FILE).items()}
            draft.load_state_dict(tensors, assign=True)
        except (OSError, RuntimeError, SafetensorError) as error:
            raise ModelError(f"cannot read the draft in {folder} ({first_line(error)}); delete that folder") from None
        return draft.requires_grad_(False).to(device)

    def context(self, states: Tensor, positions: Tensor) -> Tensor:
        """The tapped states [B, T, taps * hidden] as keys and values, [layers * 2, B, kv_heads, T, head_dim]."""
        x, angles = self.hidden_norm(self.fc(states)), positions[:, None, :, None] * self.frequencies
        layers = [layer for layer in self.layers if isinstance(layer, _Layer)]
        return torch.stack([layer.heads(name, x, angles) for layer in layers for name in "kv"])

    def forward(self, tokens: Tensor, anchors: Tensor, context: Tensor, slots: int) -> Tensor:
        """Logits [B, N, slots, vocab] before the Markov head, of blocks with `tokens` at `anchors` [B, N]."""
        offsets, earlier = (torch.arange(size, device=tokens.device) for size in (slots, context.shape[3]))
        x = self.embed_tokens(torch.where(offsets == 0, tokens[:, :, None], self.config.vocab).flatten(1))
        angles = (anchors[:, :, None] + offsets).flatten(1)[:, None, :, None] * self.frequencies
        places = torch.arange(x.shape[1], device=tokens.device)
        behind = anchors[:, places // slots, None] - earlier
        is_own = places // slots == places[:, None] // slots
        for layer, own, window, causal in zip(
            self.layers, context.split(2), self.config.windows, self.config.causal, strict=True
        ):
            sees_past = (behind > 0) & (behind <= window) if window else behind > 0
            sees_block = is_own & (places <= places[:, None]) if causal else is_own
            x = layer(x, angles, own, torch.cat([sees_past, sees_block.expand(len(x), -1, -1)], 2))
        return self.lm_head(self.norm(x)).unflatten(1, (-1, slots))

    def markov(self, previous: Tensor) -> Tensor:
        """What the token before a proposal adds to its logits."""
        return nn.functional.embedding(previous, self.markov_w1) @ self.markov_w2.T

    def proposal_logits(self, tokens: Tensor, anchors: Tensor, context: Tensor, count: int) -> Tensor:
        """[B, N, count, vocab]. If every layer is causal, later slots are left out."""
        first = int(not self.config.from_anchor)
        slots = first + count if all(self.config.causal) else self.config.block_size
        return self(tokens, anchors, context, slots)[:, :, first : first + count]
