"""Says which parts of the networks are FP16 and which linear layers are INT8. The networks and caches follow it."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Literal

import torch

#: The parts of the estimator that a site can name. All but the first three are per block.
#: - position: the DiT's two position convolutions, or all of the UNet's convolutions but its last.
#: - residual: the stream between blocks.
#: - paged: a TensorRT plan leaves all its attention to our kernel, through a plugin.
#: - qk: the query and key projections, and the cached keys.
#: - scores, softmax: the attention scores, and their softmax.
#: - values: the value and output projections, the cached values and their product with the attention weights.
#: - ff: both feed-forward projections.
#: - fused: one TensorRT attention kernel takes the place of scores and softmax.
#: - split: on a GPU, promoted query and key projections run as a `SplitFp16Linear`, which loses almost nothing.
Part = Literal["position", "residual", "paged", "qk", "scores", "softmax", "values", "ff", "fused", "split"]
Network = Literal["llm", "estimator", "vocoder"]
#: The `mixed` precision has these parts of a block in FP16, unless the audit promotes them.
MIXED_BLOCK_PARTS: tuple[Part, ...] = ("qk", "values", "ff")


def site(part: Part, layer: int | None = None) -> str:
    """Returns the name under which manifests store a part of the estimator."""
    return part if layer is None else f"blocks.{layer}.{part}"


def linear_site(network: Network, layer: int, name: str) -> str:
    """Returns the name under which manifests store one linear layer of a fused network."""
    return f"{network}.{layer}.{name}"


@dataclass(frozen=True)
class Precision:
    """The sites that have less precision than FP32.

    Norms, activations, rotary embeddings and each network's ends always compute in FP32.
    """

    fp16_sites: frozenset[str] = frozenset()
    #: Only the fused PyTorch networks use these, on a CPU.
    int8_sites: frozenset[str] = frozenset()

    @classmethod
    def mixed(cls, depth: int) -> Precision:
        """Returns the estimator's FP16 sites before the audit has promoted any."""
        return cls().lowered([site("position"), *(site(p, layer) for layer in range(depth) for p in MIXED_BLOCK_PARTS)])

    def is_fp16(self, part: Part, layer: int | None = None) -> bool:
        return site(part, layer) in self.fp16_sites

    def has_fp16(self, network: Network) -> bool:
        """True if the network has an FP16 site. The estimator's are those without another network's name in front."""
        prefixes = {name.partition(".")[0] for name in self.fp16_sites}
        return bool(prefixes - {"llm", "vocoder"}) if network == "estimator" else network in prefixes

    def has_int8(self, network: Network) -> bool:
        return any(name.startswith(f"{network}.") for name in self.int8_sites)

    def dtype(self, part: Part, layer: int | None = None) -> torch.dtype:
        return torch.float16 if self.is_fp16(part, layer) else torch.float32

    def cache_dtypes(self, layer: int) -> tuple[torch.dtype, torch.dtype]:
        """Returns the types of a layer's cached keys and cached values."""
        return self.dtype("qk", layer), self.dtype("values", layer)

    def promoted(self, sites: Iterable[str]) -> Precision:
        """Returns a copy in which these sites are not FP16."""
        return replace(self, fp16_sites=self.fp16_sites.difference(sites))

    def lowered(self, sites: Iterable[str]) -> Precision:
        """Returns a copy in which these sites are FP16."""
        return replace(self, fp16_sites=self.fp16_sites.union(sites))


FP32 = Precision()
