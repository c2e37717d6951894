"""The work that the benchmark's requests need: the products of each step, without attention or prefill."""

from __future__ import annotations

from collections import Counter

import torch
from torch import Tensor

from speechrt.layers.linear import Linear
from speechrt.models.context import StageContext
from speechrt.models.latent import decoder_stage, generator_stage
from speechrt.models.latent.model import DECODER, LatentModel
from speechrt.models.spec import BenchLoad, StageWork


def bench_work(model_class: type[LatentModel], context: StageContext, load: BenchLoad) -> list[StageWork]:
    """By network and type."""
    manifest, meta = context.manifest, torch.device("meta")
    types = dict.fromkeys(manifest.fp16_sites if manifest.gpu else (), torch.float16)
    types |= dict.fromkeys(manifest.int8_sites, torch.int8) | dict.fromkeys(manifest.bf16_sites, torch.bfloat16)
    flops, read = Counter[tuple[str, torch.dtype]](), Counter[tuple[str, torch.dtype]]()

    class Counted(Linear):
        def __init__(self, site: str, weight: Tensor, bias: Tensor | None) -> None:
            super().__init__(weight, bias)
            self._key = site.partition(".")[0], types.get(site, torch.float32)

        def __call__(self, x: Tensor) -> Tensor:
            flops[self._key] += 2 * len(x) * self._weight.numel()
            read[self._key] += self._key[1].itemsize * self._weight.numel()
            return super().__call__(x)

    latent_model = model_class(context.model, meta, context.options, make_linear=Counted)
    (layers, heads, size), idle = latent_model.step_shape.cache, latent_model.idle()
    assert idle.state is not None
    noise, cache = (
        torch.zeros(1, latent_model.step_shape.width, device=meta),
        torch.zeros(2 * layers, 1, heads, 1, size, device=meta),
    )
    positions = torch.tensor([idle.lengths], device=meta)
    latent_model.network(DECODER)(
        latent_model.decode(idle.state[None], noise, positions, cache)[0][None], positions[:, 0], None
    )
    steps = load.segments * load.seconds * latent_model.step_shape.per_second
    decoded = min(load.streams, decoder_stage.MAX_BATCH) * decoder_stage.MAX_STEPS
    return [
        StageWork(
            steps * own,
            steps * read[key] / (decoded if key[0] == DECODER else min(load.streams, generator_stage.MAX_BATCH)),
            key[1],
        )
        for key, own in flops.items()
    ]
