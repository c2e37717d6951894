"""Every call of every network while the checkpoint speaks in plain FP32.

A quantiser inside the loop turns the least rounding into other speech, so a candidate gets these calls' inputs.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from speechrt.backends.products import Product
from speechrt.errors import ModelError
from speechrt.latent.decoder import DecoderStage
from speechrt.latent.family import Family
from speechrt.latent.generator import GeneratorStage
from speechrt.latent.loop import Network
from speechrt.messages import Failed, Message, Start
from speechrt.model_folder import ModelFolder
from speechrt.request import BENCH_TEXT, Request
from speechrt.stage import Stage
from speechrt_build.checks import relative_error


class Probes:
    @torch.inference_mode()
    def __init__(self, family: Family, model: ModelFolder, device: torch.device, steps: int) -> None:
        """Two requests: a stream, and a shorter one that is not streamed."""
        self._calls: dict[str, list[tuple[list[Tensor], tuple[Tensor, ...]]]] = defaultdict(list)
        loop = family.loop(model, device, lambda site, weight, bias: Product(weight, bias))
        loop.loaded = {name: partial(self._record, name, loop.network(name)) for name in loop.NETWORKS}
        frontend, generator, decoder = (
            family.frontend(model),
            GeneratorStage(loop, lambda: None, 0),
            DecoderStage(loop, lambda: None),
        )
        stream = Request(BENCH_TEXT, seed=0, normalize=False, stream=True, exact_tokens=steps)
        whole = Request("Is it 3:45 yet?", seed=1, normalize=False, exact_tokens=steps // 2 + 1)
        messages = _drive(frontend, [Start("stream", stream), Start("whole", whole)])
        messages = _drive(decoder, generator.receive(messages))
        while generator.has_work():  # in turns, so that the decoder carries its tails
            messages += _drive(decoder, generator.step())
        for message in messages:
            if isinstance(message, Failed):
                raise ModelError(f"the checkpoint cannot speak in FP32: {message.reason.partition(';')[0]}")

    @torch.inference_mode()
    def error(self, name: str, candidate: Network) -> float:
        """Relative L2 of the worst result of any call."""
        return float(torch.tensor(list(self._errors(name, candidate))).max())

    def _errors(self, name: str, candidate: Network) -> Iterator[float]:
        for inputs, expected in self._calls[name]:
            yield from map(relative_error, _as_tuple(candidate(*map(torch.clone, inputs))), expected)

    def _record(self, name: str, network: Network, *inputs: Tensor) -> Any:
        before = list(map(torch.clone, inputs))  # an LLM writes to its cache
        results = network(*inputs)
        self._calls[name].append((before, _as_tuple(results)))
        return results


def _drive(stage: Stage[Any], messages: list[Message]) -> list[Message]:
    out = stage.receive(messages)
    while stage.has_work():
        out += stage.step()
    return out


def _as_tuple(results: Tensor | tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    return results if isinstance(results, tuple) else (results,)
