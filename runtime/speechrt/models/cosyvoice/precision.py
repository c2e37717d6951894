"""Which parts of the networks round to FP16, and which products are INT8. Every network and the cache follow it."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Literal

import torch

#: position: the DiT's two position convolutions, or all the UNet's but its last.
#: residual: the stream between blocks. The rest are per block.
#: qk: the query and key projections, and the cached keys. scores, softmax: their results.
#: values: the value and output projections, the cached values and their product with the attention weights.
#: ff: both feed-forward projections. fused: one TensorRT attention kernel takes the place of scores and softmax.
#: split: on a GPU, promoted query and key projections run as a `SplitFp16Linear`, which loses almost nothing.
Part = Literal["position", "residual", "qk", "scores", "softmax", "values", "ff", "fused", "split"]
Network = Literal["llm", "estimator", "vocoder"]
#: What `mixed` has in FP16 in a block, unless the audit promotes it.
MIXED_BLOCK_PARTS: tuple[Part, ...] = ("qk", "values", "ff")


def site(part: Part, layer: int | None = None) -> str:
    """As manifests store it."""
    return part if layer is None else f"blocks.{layer}.{part}"


def linear_site(network: Network, layer: int, product: str) -> str:
    """Of one product of a fused network, as manifests store it."""
    return f"{network}.{layer}.{product}"


@dataclass(frozen=True)
class Precision:
    """With no sites, FP32. Norms, activations, rotary and each network's ends always compute in FP32."""

    fp16_sites: frozenset[str] = frozenset()
    #: Only for the fused PyTorch networks, on a CPU.
    int8_sites: frozenset[str] = frozenset()

    @classmethod
    def mixed(cls, depth: int) -> Precision:
        """The estimator's sites, before the audit."""
        return cls().lowered([site("position"), *(site(p, layer) for layer in range(depth) for p in MIXED_BLOCK_PARTS)])

    def is_fp16(self, part: Part, layer: int | None = None) -> bool:
        return site(part, layer) in self.fp16_sites

    def has_fp16(self, network: Network) -> bool:
        """The estimator's sites are those that do not start with another network's name."""
        prefixes = {name.partition(".")[0] for name in self.fp16_sites}
        return bool(prefixes - {"llm", "vocoder"}) if network == "estimator" else network in prefixes

    def has_int8(self, network: Network) -> bool:
        return any(name.startswith(f"{network}.") for name in self.int8_sites)

    def dtype(self, part: Part, layer: int | None = None) -> torch.dtype:
        return torch.float16 if self.is_fp16(part, layer) else torch.float32

    def cache_dtypes(self, layer: int) -> tuple[torch.dtype, torch.dtype]:
        """Of keys, and of values."""
        return self.dtype("qk", layer), self.dtype("values", layer)

    def promoted(self, sites: Iterable[str]) -> Precision:
        return replace(self, fp16_sites=self.fp16_sites.difference(sites))

    def lowered(self, sites: Iterable[str]) -> Precision:
        return replace(self, fp16_sites=self.fp16_sites.union(sites))


FP32 = Precision()
