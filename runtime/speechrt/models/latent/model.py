"""The interface that a family gives the generator and the decoder, and the loading of its networks."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar, TypeVar

import torch
from torch import Tensor

from speechrt.backends.cuda_graph import Outputs
from speechrt.backends.runner import Runner
from speechrt.formats.model_folder import ModelFolder
from speechrt.kv_cache.slot_cache import SlotCache, SlotShape
from speechrt.layers.kernels.selection import TWINS, Kernels
from speechrt.layers.linear import Linear, LinearFactory, float_linear
from speechrt.models.context import DEFAULT_OPTIONS, RunOptions
from speechrt.models.latent.stacks import CausalStack, StackSizes
from speechrt.models.latent.weights import WEIGHTS_FILE, Weights
from speechrt.request import Conditioning

#: Every family has these networks, which `onnx` and `tensorrt` compile. The head's inputs are all per row.
HEAD, DECODER = "head", "decoder"
DECODER_INPUTS, DECODER_OUTPUTS = ("latents", "steps", "tails"), ("audio", "next_tails")
HEAD_INPUTS, HEAD_OUTPUT = ("noisy", "condition"), "velocity"

Network = Callable[..., Any]
FamilyConfig = TypeVar("FamilyConfig", bound="LatentConfig")


@dataclass(frozen=True)
class StepShape:
    """The sizes of one step, which makes one row of `width` latents and its `samples` of audio."""

    width: int
    samples: int
    sample_rate: int
    #: The head's second input has this width.
    condition: int
    #: The KV cache has these layers, heads and head size.
    cache: tuple[int, int, int]
    #: A sequence can have at most this many positions.
    context: int

    @property
    def per_second(self) -> float:
        return self.sample_rate / self.samples


class LatentConfig(ABC):
    """The base of a family's config dataclass, whose fields the converter stores."""

    @classmethod
    def from_dict(cls: type[FamilyConfig], fields: dict[str, Any]) -> FamilyConfig:
        """Reads the stored fields. Each nested one holds the sizes of a transformer."""
        return cls(**{name: StackSizes(**item) if isinstance(item, dict) else item for name, item in fields.items()})

    @property
    @abstractmethod
    def step_shape(self) -> StepShape: ...


@dataclass
class SequenceState:
    """The generator's state for one segment of one request."""

    voice: Conditioning
    #: The next prefill reads these ids.
    ids: list[int] = field(default_factory=list)
    #: Each step takes and returns this tensor. It is None until the first prefill.
    state: Tensor | None = None
    #: Each step extends the cached sequences that have these lengths by one. The first is the longest.
    lengths: list[int] = field(default_factory=list)
    #: A family may also cache a sequence that only text extends, which has this length.
    text_length: int = 0
    #: These latents of the voice prime the decoder, and are not played.
    primers: Tensor | None = None
    #: The latents of the request's first segment collect here, and later segments can refer to them.
    first_latents: list[Tensor] = field(default_factory=list)


class LatentModel(ABC):
    """A family's networks, and its prefill and decode steps.

    Each network is loaded at its first use, so a Triton step holds only the networks that it runs.
    """

    #: A build verifies these networks, and may quantise or compile them. An LLM's name starts with "llm".
    NETWORKS: ClassVar[Sequence[str]]
    #: These small linear layers between the networks always run in FP32. They are stored under `loop`.
    CONNECTORS: ClassVar[Sequence[str]]
    CONFIG_CLASS: ClassVar[type[LatentConfig]]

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
        self.config = self.CONFIG_CLASS.from_dict(model.config)
        self.step_shape = self.config.step_shape
        #: The networks are cached here in the form that serves. A build puts its observers in their place.
        self.loaded: dict[str, Network] = {}

    @cached_property
    def weights(self) -> Weights:
        tensors = self.model.tensors(WEIGHTS_FILE, "")
        return Weights(tensors, self.device, self._make_linear, self._kernels, self.cache_dtype)

    @cached_property
    def connectors(self) -> dict[str, Linear]:
        return {name: (self.weights / "loop").exact(name) for name in self.CONNECTORS}

    @property
    def slot_shape(self) -> SlotShape:
        return SlotShape(*self.step_shape.cache, self.step_shape.context, self.cache_dtype)

    @property
    def has_free_length(self) -> bool:
        """True if every LLM's attention stops at each row's length, so that one length of graph serves all batches."""
        llms = (self.network(name) for name in self.NETWORKS if name.startswith("llm"))
        return all(isinstance(llm, CausalStack) and llm.transformer.attention.has_free_length for llm in llms)

    @abstractmethod
    def in_torch(self, name: str) -> Network:
        """Builds the PyTorch version of one of `NETWORKS`."""

    @abstractmethod
    def solver(self, head: Network) -> Network:
        """Returns the diffusion solver, which calls `head` once for each of its steps."""

    @abstractmethod
    def prefill(self, rows: Sequence[SequenceState], slots: SlotCache) -> None:
        """Reads each row's ids, and sets its state and lengths. The rows lie in the first slots."""

    @abstractmethod
    def decode(self, state: Tensor, noise: Tensor, positions: Tensor, cache: Tensor) -> Outputs:
        """Runs one step. Returns the latents [B, width], the next state, and which rows would stop [B].

        A CUDA graph must be able to replay it.
        """

    @abstractmethod
    def idle(self) -> SequenceState:
        """Returns an empty sequence, with which a batch is padded."""

    def network(self, name: str) -> Network:
        """Returns a network, from its engine if it has one. The head comes wrapped in its solver."""
        if name not in self.loaded:
            runner = self._runner(name)
            network = self.in_torch(name) if runner is None else self._compiled(name, runner)
            self.loaded[name] = self.solver(network) if name == HEAD else network
        return self.loaded[name]

    @cached_property
    def tail_size(self) -> int:
        """The size of one row of the decoder's packed tails, which a call on the meta device gives."""
        meta = torch.device("meta")
        shapes_only = type(self)(self.model, meta).in_torch(DECODER)
        latents = torch.zeros(1, 1, self.step_shape.width, device=meta)
        steps = torch.ones(1, dtype=torch.long, device=meta)
        return int(shapes_only(latents, steps, None)[1].shape[1])

    def _compiled(self, name: str, runner: Runner) -> Network:
        samples = self.step_shape.samples

        def run(names: Sequence[str], inputs: Sequence[Tensor], outputs: Mapping[str, Tensor]) -> Outputs:
            runner.run(dict(zip(names, inputs, strict=True)), outputs)
            return tuple(outputs.values())

        def head(noisy: Tensor, condition: Tensor) -> Tensor:
            return run(HEAD_INPUTS, (noisy, condition), {HEAD_OUTPUT: noisy.new_empty(noisy.shape)})[0]

        def decoder(latents: Tensor, steps: Tensor, tails: Tensor) -> Outputs:
            outputs = latents.new_empty(len(latents), latents.shape[1] * samples), tails.new_empty(tails.shape)
            return run(DECODER_INPUTS, (latents, steps, tails), dict(zip(DECODER_OUTPUTS, outputs, strict=True)))

        return head if name == HEAD else decoder


def padded(rows: Sequence[Tensor]) -> Tensor:
    return torch.nn.utils.rnn.pad_sequence(list(rows), batch_first=True)


def last_of(states: Tensor, counts: Sequence[int]) -> Tensor:
    """Returns each row's last state before its padding, as [B, hidden] from [B, T, hidden]."""
    return torch.stack([row[count - 1] for row, count in zip(states, counts, strict=True)])
