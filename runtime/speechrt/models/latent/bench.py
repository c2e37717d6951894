"""Counts the work of the benchmark's requests: the linear layers of each step, without attention or prefill."""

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
    """Returns the work of each network in each dtype, which it counts by running one step on the meta device."""
    manifest = context.manifest
    meta = torch.device("meta")
    types = dict.fromkeys(manifest.fp16_sites if manifest.gpu else (), torch.float16)
    types |= dict.fromkeys(manifest.int8_sites, torch.int8) | dict.fromkeys(manifest.bf16_sites, torch.bfloat16)
    flops, bytes_read = Counter[tuple[str, torch.dtype]](), Counter[tuple[str, torch.dtype]]()

    class CountingLinear(Linear):
        """A linear layer that adds its arithmetic and its weight traffic to the counters."""

        def __init__(self, site: str, weight: Tensor, bias: Tensor | None) -> None:
            super().__init__(weight, bias)
            self._key = site.partition(".")[0], types.get(site, torch.float32)

        def __call__(self, x: Tensor) -> Tensor:
            flops[self._key] += 2 * len(x) * self._weight.numel()
            bytes_read[self._key] += self._key[1].itemsize * self._weight.numel()
            return super().__call__(x)

    latent_model = model_class(context.model, meta, context.options, make_linear=CountingLinear)
    shape = latent_model.step_shape
    layers, heads, size = shape.cache
    idle = latent_model.idle()
    assert idle.state is not None
    noise = torch.zeros(1, shape.width, device=meta)
    cache = torch.zeros(2 * layers, 1, heads, 1, size, device=meta)
    positions = torch.tensor([idle.lengths], device=meta)
    latents = latent_model.decode(idle.state[None], noise, positions, cache)[0]
    latent_model.network(DECODER)(latents[None], positions[:, 0], None)

    steps = load.segments * load.seconds * shape.per_second
    # One call reads the weights once for all the steps in its batch.
    generator_batch = min(load.streams, generator_stage.MAX_BATCH)
    decoder_batch = min(load.streams, decoder_stage.MAX_BATCH) * decoder_stage.MAX_STEPS
    work = []
    for (network, dtype), step_flops in flops.items():
        batch = decoder_batch if network == DECODER else generator_batch
        work.append(StageWork(steps * step_flops, steps * bytes_read[network, dtype] / batch, dtype))
    return work
