"""Records every call of every network while the checkpoint speaks in plain FP32.

A quantiser inside the decoding loop turns the least rounding into other speech. So a candidate network is given the
inputs of the recorded calls, and does not generate any itself.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from speechrt.backends.cuda_graph import ROW_BUCKETS, buckets_down_from
from speechrt.errors import ModelError
from speechrt.formats.model_folder import ModelFolder
from speechrt.kv_cache.memory_plan import MemoryPlan
from speechrt.layers.linear import Linear
from speechrt.models.latent.decoder_stage import DecoderStage
from speechrt.models.latent.generator_stage import GeneratorStage
from speechrt.models.latent.model import LatentModel, Network
from speechrt.models.spec import model_family
from speechrt.pipeline.messages import Audio, Failed, Message, Start
from speechrt.pipeline.stage import Stage
from speechrt.request import BENCH_TEXT, Request
from speechrt_build.checks import relative_error, worst


class Probes:
    """The recorded FP32 calls of two requests: a stream, and a shorter one that is not streamed."""

    @torch.inference_mode()
    def __init__(self, model_class: type[LatentModel], model: ModelFolder, device: torch.device, steps: int) -> None:
        self._calls: dict[str, list[tuple[list[Tensor], tuple[Tensor, ...]]]] = defaultdict(list)
        latent_model = model_class(model, device, make_linear=lambda site, weight, bias: Linear(weight, bias))
        latent_model.loaded = {
            name: partial(self._record, name, latent_model.network(name)) for name in latent_model.NETWORKS
        }
        self._frontend = model_family(model.family).frontend(model)
        stages = _eager_stages(latent_model)
        stream = Request(BENCH_TEXT, seed=0, normalize=False, stream=True, exact_tokens=steps)
        whole = Request("Is it 3:45 yet?", seed=1, normalize=False, exact_tokens=steps // 2 + 1)
        prompts = _drive(self._frontend, [Start("stream", stream), Start("whole", whole)])
        for message in _speak(*stages, prompts):
            if isinstance(message, Failed):
                raise ModelError(f"the checkpoint cannot speak in FP32: {message.reason.partition(';')[0]}")

    @torch.inference_mode()
    def error(self, name: str, candidate: LatentModel) -> float:
        """Returns the relative L2 of the candidate's worst result, over all recorded calls of the network `name`."""
        return worst(list(self._errors(name, candidate.network(name), candidate.cache_dtype)))

    def cache_peak(self, name: str) -> float:
        """Returns the largest key or value that an LLM has read."""
        return max(float(inputs[-1].abs().max()) for inputs, _ in self._calls[name])

    def graph_error(self, latent_model: LatentModel, memory: MemoryPlan) -> float | None:
        """Returns the audio's error from CUDA graphs against eager steps, or None if there are no graphs.

        It runs two steps of real requests at every batch size. The median row represents its batch, since the least
        rounding can move one row to another quantised level.
        """
        graphed = GeneratorStage(latent_model, memory, uses_graphs=True), DecoderStage(latent_model, uses_graphs=True)
        for stage in graphed:
            stage.warm_up()
        if not any(stage.graphs.is_on for stage in graphed):
            return None
        eager = _eager_stages(latent_model)
        errors = []
        request = Request(BENCH_TEXT, normalize=False, stream=True, exact_tokens=2)
        for size in buckets_down_from(graphed[0].max_batch, ROW_BUCKETS):
            starts: list[Message] = [Start(f"{size} {seed}", replace(request, seed=seed)) for seed in range(size)]
            prompts = _drive(self._frontend, starts)
            actual, expected = (_audio(_speak(*stages, prompts)) for stages in (graphed, eager))
            rows = [
                relative_error(actual[key], audio) if key in actual else math.nan for key, audio in expected.items()
            ]
            errors.append(float(torch.tensor(rows).median()))
        return worst(errors)

    def _errors(self, name: str, candidate: Network, cache_dtype: torch.dtype) -> Iterator[float]:
        for recorded, expected in self._calls[name]:
            *inputs, last = map(torch.clone, recorded)
            last = last.to(cache_dtype) if name.startswith("llm") else last
            yield from map(relative_error, _as_tuple(candidate(*inputs, last)), expected)

    def _record(self, name: str, network: Network, *inputs: Tensor) -> Any:
        before = list(map(torch.clone, inputs))  # An LLM writes to its cache.
        results = network(*inputs)
        self._calls[name].append((before, _as_tuple(results)))
        return results


def _eager_stages(latent_model: LatentModel) -> tuple[GeneratorStage, DecoderStage]:
    return GeneratorStage(latent_model, MemoryPlan(0)), DecoderStage(latent_model)


def _drive(stage: Stage[Any], messages: list[Message]) -> list[Message]:
    out = stage.receive(messages)
    while stage.has_work():
        out += stage.step()
    return out


def _speak(generator: GeneratorStage, decoder: DecoderStage, prompts: list[Message]) -> list[Message]:
    messages = _drive(decoder, generator.receive(prompts))
    while generator.has_work():  # The stages take turns, so that the decoder carries its convolution state.
        messages += _drive(decoder, generator.step())
    return messages


def _audio(messages: list[Message]) -> dict[str, Tensor]:
    """Returns the samples of each request that did not fail."""
    chunks: dict[str, list[Tensor]] = defaultdict(list)
    for message in messages:
        if isinstance(message, Audio):
            chunks[message.request_id].append(torch.from_numpy(message.speech.samples))
        elif isinstance(message, Failed):
            chunks.pop(message.request_id, None)
    return {key: torch.cat(pieces) for key, pieces in chunks.items()}


def _as_tuple(results: Tensor | tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    return results if isinstance(results, tuple) else (results,)
