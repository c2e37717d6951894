"""What a family gives the generator and the decoder, and how its networks are loaded."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar

import torch
from torch import Tensor

from speechrt.backends.cuda_graph import Outputs
from speechrt.backends.runner import Runner
from speechrt.formats.model_folder import ModelFolder
from speechrt.kv_cache.slot_cache import SlotCache, SlotShape
from speechrt.layers.kernels.selection import TWINS, Kernels
from speechrt.layers.linear import LinearFactory, float_linear
from speechrt.models.context import DEFAULT_OPTIONS, RunOptions
from speechrt.models.latent.stacks import CausalStack
from speechrt.models.latent.weights import WEIGHTS_FILE, Weights
from speechrt.request import Conditioning

#: The networks that every family has, and that `onnx` and `tensorrt` compile. The head's inputs are all per row.
HEAD, DECODER = "head", "decoder"
DECODER_INPUTS, DECODER_OUTPUTS = ("latents", "steps", "tails"), ("audio", "next_tails")
HEAD_INPUTS, HEAD_OUTPUT = ("noisy", "condition"), "velocity"

Network = Callable[..., Any]


@dataclass(frozen=True)
class StepShape:
    """Of a step, which makes one row of latents and its audio."""

    width: int
    samples: int
    sample_rate: int
    #: Of a row of the head's second input.
    condition: int
    #: Of the keys and values: layers, heads and head size.
    cache: tuple[int, int, int]
    #: The most positions that a sequence can have.
    context: int

    @property
    def per_second(self) -> float:
        return self.sample_rate / self.samples


@dataclass
class SequenceState:
    """One segment of one request."""

    voice: Conditioning
    #: To read before the next step.
    ids: list[int] = field(default_factory=list)
    #: What a step takes and gives. None until the first ids are read.
    state: Tensor | None = None
    #: Of each sequence that a step extends by one. The first is the longest.
    lengths: list[int] = field(default_factory=list)
    #: Of a sequence that only text extends.
    text_length: int = 0
    #: Latents that the decoder reads first, and does not play.
    primers: Tensor | None = None
    #: The latents so far, if this is the request's first segment; or else that one's.
    first_latents: list[Tensor] = field(default_factory=list)


class LatentModel(ABC):
    """Nothing is read until it is asked for, so a Triton step loads its own networks only."""

    #: Those that a build may round or compile, and verifies. An LLM's name starts with llm.
    NETWORKS: ClassVar[Sequence[str]]

    def __init__(
        self,
        model: ModelFolder,
        device: torch.device,
        options: RunOptions = DEFAULT_OPTIONS,
        *,
        make_linear: LinearFactory = lambda site, weight, bias: float_linear(weight, bias),
        runner: Callable[[str], Runner | None] = lambda network: None,
        kernels: Kernels = TWINS,
        cache_dtype: torch.dtype = torch.float32,
    ) -> None:
        self.model, self.device, self.options, self.cache_dtype = model, device, options, cache_dtype
        self._make_linear, self._runner, self._kernels = make_linear, runner, kernels
        #: As they serve. A build puts its observers here.
        self.loaded: dict[str, Network] = {}

    @property
    @abstractmethod
    def step_shape(self) -> StepShape: ...

    @cached_property
    def weights(self) -> Weights:
        return Weights(
            self.model.tensors(WEIGHTS_FILE, ""), self.device, self._make_linear, self._kernels, self.cache_dtype
        )

    @property
    def slot_shape(self) -> SlotShape:
        return SlotShape(*self.step_shape.cache, self.step_shape.context, self.cache_dtype)

    @property
    def has_free_length(self) -> bool:
        """True if every LLM's attention stops at each row's own length."""
        llms = (self.network(name) for name in self.NETWORKS if name.startswith("llm"))
        return all(isinstance(llm, CausalStack) and llm.transformer.attention.has_free_length for llm in llms)

    @abstractmethod
    def in_torch(self, name: str) -> Network: ...

    @abstractmethod
    def solver(self, head: Network) -> Network:
        """All diffusion steps around one call of the head."""

    @abstractmethod
    def prefill(self, rows: Sequence[SequenceState], slots: SlotCache) -> None:
        """Reads each row's ids, and sets its state and lengths. The rows lie in the first slots."""

    @abstractmethod
    def decode(self, state: Tensor, noise: Tensor, positions: Tensor, cache: Tensor) -> Outputs:
        """Latents [B, width], the next state, and who would stop [B]. A CUDA graph can replay it."""

    @abstractmethod
    def idle(self) -> SequenceState:
        """One that pads a batch."""

    def network(self, name: str) -> Network:
        if name not in self.loaded:
            runner = self._runner(name)
            own = self.in_torch(name) if runner is None else self._compiled(name, runner)
            self.loaded[name] = self.solver(own) if name == HEAD else own
        return self.loaded[name]

    @cached_property
    def tail_size(self) -> int:
        shapes_only = type(self)(self.model, meta := torch.device("meta")).in_torch(DECODER)
        latents, steps = (
            torch.zeros(1, 1, self.step_shape.width, device=meta),
            torch.ones(1, dtype=torch.long, device=meta),
        )
        return int(shapes_only(latents, steps, None)[1].shape[1])

    def _compiled(self, name: str, runner: Runner) -> Network:
        samples = self.step_shape.samples

        def run(names: Sequence[str], inputs: Sequence[Tensor], outputs: Mapping[str, Tensor]) -> Outputs:
            runner.run(dict(zip(names, inputs, strict=True)), outputs)
            return tuple(outputs.values())

        def head(noisy: Tensor, condition: Tensor) -> Tensor:
            return run(HEAD_INPUTS, (noisy, condition), {HEAD_OUTPUT: noisy.new_empty(noisy.shape)})[0]

        def decoder(latents: Tensor, steps: Tensor, tails: Tensor) -> Outputs:
            made = latents.new_empty(len(latents), latents.shape[1] * samples), tails.new_empty(tails.shape)
            return run(DECODER_INPUTS, (latents, steps, tails), dict(zip(DECODER_OUTPUTS, made, strict=True)))

        return head if name == HEAD else decoder


def padded(rows: Sequence[Tensor]) -> Tensor:
    return torch.nn.utils.rnn.pad_sequence(list(rows), batch_first=True)


def last_of(states: Tensor, counts: Sequence[int]) -> Tensor:
    """[B, T, hidden] -> [B, hidden]"""
    return torch.stack([own[count - 1] for own, count in zip(states, counts, strict=True)])
