"""DSpark's draft: a few Qwen3 layers that fill in a block of masks from the LLM's states, and a Markov head."""

from __future__ import annotations

from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention, silu

from speechrt.errors import ModelError, first_line
from speechrt.formats.checksums import file_checksums, first_damaged
from speechrt.formats.records import read_record, write_record

FORMAT = "speechrt-draft"
FORMAT_VERSION = 2
RECORD_FILE, TENSORS_FILE = "draft.json", "draft.safetensors"


@dataclass(frozen=True)
class DraftConfig:
    """The sizes and attention pattern of a draft, as its folder records them."""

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
    #: The LLM's layers whose inputs the draft reads.
    taps: list[int]
    #: How many positions each layer looks back, or None for all of them.
    windows: list[int | None]
    #: Whether each layer is causal inside the block.
    causal: list[bool]
    #: If true, each position of a block predicts the next token, so that the anchor makes a proposal too.
    #: Otherwise each mask predicts the token at its position.
    from_anchor: bool
    #: A stored draft has the checksum of its tensors' file. Version 2 added the field.
    checksums: dict[str, str] = field(default_factory=dict, compare=False)

    @property
    def proposals(self) -> int:
        return self.block_size - (not self.from_anchor)

    @classmethod
    def find(cls, folder: Path) -> DraftConfig | None:
        """Returns the config of the draft in `folder`, or None if there is none or the draft is damaged."""
        config = read_record(folder / RECORD_FILE, FORMAT, FORMAT_VERSION, cls, "delete its folder")
        return None if config is None or first_damaged(folder, {}, config.checksums) else config

    def write(self, folder: Path) -> None:
        """Writes the record beside the tensors, which must be there already."""
        record = replace(self, checksums=file_checksums(folder, [TENSORS_FILE]))
        write_record(folder / RECORD_FILE, FORMAT, FORMAT_VERSION, asdict(record))


def _linears(**shapes: tuple[int, int]) -> nn.ModuleDict:
    return nn.ModuleDict({f"{name}_proj": nn.Linear(*shape, bias=False) for name, shape in shapes.items()})


class _Layer(nn.Module):
    """One Qwen3 layer of the draft. Its tensors have their published names."""

    def __init__(self, config: DraftConfig) -> None:
        super().__init__()
        dim, mlp_dim = config.hidden, config.intermediate
        q_dim, kv_dim = config.heads * config.head_dim, config.kv_heads * config.head_dim
        self._head_dim = config.head_dim
        self.self_attn = _linears(q=(dim, q_dim), k=(dim, kv_dim), v=(dim, kv_dim), o=(q_dim, dim))
        self.self_attn.update({f"{name}_norm": nn.RMSNorm(config.head_dim, config.norm_eps) for name in "qk"})
        self.mlp = _linears(gate=(dim, mlp_dim), up=(dim, mlp_dim), down=(mlp_dim, dim))
        self.input_layernorm, self.post_attention_layernorm = (nn.RMSNorm(dim, config.norm_eps) for _ in range(2))

    def heads(self, name: str, x: Tensor, angles: Tensor) -> Tensor:
        """Projects x to the heads of "q", "k" or "v". Queries and keys are also normalised and rotated."""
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
        mixed = scaled_dot_product_attention(queries, keys, values, mask)
        mixed = mixed.reshape(len(x), -1, x.shape[1], self._head_dim)
        x = x + self.self_attn["o_proj"](mixed.transpose(1, 2).flatten(2))
        h = self.post_attention_layernorm(x)
        return x + self.mlp["down_proj"](silu(self.mlp["gate_proj"](h)) * self.mlp["up_proj"](h))


class Draft(nn.Module):
    """A draft model over the speech vocabulary, which proposes a block of tokens in one pass.

    A block is an anchor, which is the latest token, followed by masks. The last embedding is the mask's. The head's
    bias bans the ids that the draft's vocabulary lacks.
    """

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
                raise OSError("a file is missing or damaged")
            with torch.device("meta"):
                draft = cls(config)
            tensors = {name: tensor.to(device, copy=True) for name, tensor in load_file(folder / TENSORS_FILE).items()}
            draft.load_state_dict(tensors, assign=True)
        except (OSError, RuntimeError, SafetensorError) as error:
            raise ModelError(f"cannot read the draft in {folder} ({first_line(error)}); delete that folder") from None
        return draft.requires_grad_(False).to(device)

    def context(self, states: Tensor, positions: Tensor) -> Tensor:
        """Turns the tapped states [B, T, taps * hidden] into keys and values [layers * 2, B, kv_heads, T, D]."""
        x = self.hidden_norm(self.fc(states))
        angles = positions[:, None, :, None] * self.frequencies
        layers = [layer for layer in self.layers if isinstance(layer, _Layer)]
        return torch.stack([layer.heads(name, x, angles) for layer in layers for name in "kv"])

    def forward(self, tokens: Tensor, anchors: Tensor, context: Tensor, length: int) -> Tensor:
        """Returns the logits [B, N, length, vocab] of N blocks per row, before the Markov head is added.

        Each block starts with one of `tokens` [B, N], at the position that `anchors` [B, N] gives.
        """
        offsets, earlier = (torch.arange(size, device=tokens.device) for size in (length, context.shape[3]))
        x = self.embed_tokens(torch.where(offsets == 0, tokens[:, :, None], self.config.vocab).flatten(1))
        angles = (anchors[:, :, None] + offsets).flatten(1)[:, None, :, None] * self.frequencies
        places = torch.arange(x.shape[1], device=tokens.device)
        behind = anchors[:, places // length, None] - earlier
        in_same_block = places // length == places[:, None] // length
        layers = zip(self.layers, context.split(2), self.config.windows, self.config.causal, strict=True)
        for layer, layer_context, window, causal in layers:
            sees_past = (behind > 0) & (behind <= window) if window else behind > 0
            sees_block = in_same_block & (places <= places[:, None]) if causal else in_same_block
            x = layer(x, angles, layer_context, torch.cat([sees_past, sees_block.expand(len(x), -1, -1)], 2))
        return self.lm_head(self.norm(x)).unflatten(1, (-1, length))

    def markov(self, previous: Tensor) -> Tensor:
        """Returns the term that the token before a proposal adds to the proposal's logits."""
        return nn.functional.embedding(previous, self.markov_w1) @ self.markov_w2.T

    def proposal_logits(self, tokens: Tensor, anchors: Tensor, context: Tensor, count: int) -> Tensor:
        """Returns the logits [B, N, count, vocab] of each block's first proposals. A causal draft skips the rest."""
        first = int(not self.config.from_anchor)
        length = first + count if all(self.config.causal) else self.config.block_size
        return self(tokens, anchors, context, length)[:, :, first : first + count]
