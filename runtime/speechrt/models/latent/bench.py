"""The work that the benchmark's requests need: the products of each step, without attention or prefill."""

from __future__ import annotations

from collections import Counter

import torch
from torch import Tensor

from speechrt.deployment import Deployment, family_module
from speechrt.layers.linear import Product
from speechrt.models.latent import decoder_stage, generator_stage
from speechrt.models.latent.model import DECODER, Loop
from speechrt.models.spec import Work


def work_of(deployment: Deployment, seconds: float, prompt_seconds: float, segments: int, streams: int) -> list[Work]:
    """By network and type."""
    manifest, meta = deployment.manifest, torch.device("meta")
    types = dict.fromkeys(manifest.fp16_sites if manifest.gpu else (), torch.float16)
    types |= dict.fromkeys(manifest.int8_sites, torch.int8) | dict.fromkeys(manifest.bf16_sites, torch.bfloat16)
    flops, read = Counter[tuple[str, torch.dtype]](), Counter[tuple[str, torch.dtype]]()

    class Counted(Product):
        def __init__(self, site: str, weight: Tensor, bias: Tensor | None) -> None:
            super().__init__(weight, bias)
            self._key = site.partition(".")[0], types.get(site, torch.float32)

        def __call__(self, x: Tensor) -> Tensor:
            flops[self._key] += 2 * len(x) * self._weight.numel()
            read[self._key] += self._key[1].itemsize * self._weight.numel()
            return super().__call__(x)

    kind: type[Loop] = family_module("speechrt", deployment.model.family, "stages").FAMILY.loop
    loop = kind(deployment.model, meta, Counted, steps=deployment.steps)
    (layers, heads, size), idle = loop.geometry.cache, loop.idle()
    assert idle.state is not None
    noise, cache = (
        torch.zeros(1, loop.geometry.width, device=meta),
        torch.zeros(2 * layers, 1, heads, 1, size, device=meta),
    )
    positions = torch.tensor([idle.lengths], device=meta)
    loop.network(DECODER)(loop.step(idle.state[None], noise, positions, cache)[0][None], positions[:, 0], None)
    steps = segments * seconds * loop.geometry.per_second
    decoded = min(streams, decoder_stage.MAX_BATCH) * decoder_stage.MAX_STEPS
    return [
        Work(
            steps * own,
            steps * read[key] / (decoded if key[0] == DECODER else min(streams, generator_stage.MAX_BATCH)),
            key[1],
        )
        for key, own in flops.items()
    ]
