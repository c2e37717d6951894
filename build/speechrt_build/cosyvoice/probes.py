"""Probe utterances that the checkpoint speaks in FP32. The audits measure them, and engines must match them."""

from __future__ import annotations

from contextlib import closing
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from speechrt.errors import ModelError
from speechrt.formats.model_folder import ModelFolder
from speechrt.llm.sampler import NOT_FINITE
from speechrt.llm.sequence import TokenSequence
from speechrt.models.context import RunOptions
from speechrt.models.cosyvoice.flow.cache import BlockTable
from speechrt.models.cosyvoice.flow.solver import Span
from speechrt.models.cosyvoice.frontend.prompt import PromptBuilder
from speechrt.models.cosyvoice.loader import ModelLoader
from speechrt.models.cosyvoice.precision import FP32, Precision
from speechrt.text.tokenizer import TOKENIZER_FILE, TextTokenizer
from speechrt_build.cosyvoice.flow_trace import FlowTracer, Trace
from speechrt_build.cosyvoice.ranges import Ranges

_SHORT_TEXT = "Good morning, and thank you for calling."
_LONG_TEXT = (
    "The ferry leaves at a quarter past seven, unless the fog is thick. 请问去火车站应该怎么走？我们下午三点在门口见。"
    "What a strange, quiet evening it was! Six hundred people waited on the bridge, and nobody spoke above a whisper. "
    "明天有小雨，出门记得带伞。"
)
#: The long utterance has this many blocks, of one second each at the published size. A CPU takes minutes even over its
#: smaller number.
_LONG_BLOCKS = {"cuda": 20, "cpu": 10}


@dataclass(frozen=True)
class Utterance:
    """The LLM's prompt for one probe text, and the speech tokens that it generated in FP32."""

    prompt_ids: list[int]
    tokens: list[int]


@dataclass(frozen=True)
class Probe:
    """One input of the flow solver, with the trace that FP32 gives for it."""

    name: str
    context: Tensor
    #: The frames at which a stream's chunks end, or None for an utterance that is solved whole.
    cuts: tuple[int, ...] | None
    #: The trace of one plain FP32 pass, with no cache.
    expected: Trace


class Probes:
    """A model's FP32 reference results. Each is computed once, when it is first needed."""

    def __init__(self, model: ModelFolder, device: torch.device, with_long: bool) -> None:
        self.fp32 = ModelLoader(model, device, options=RunOptions(eager=True))
        self._config = self.fp32.config.flow
        self._with_long = with_long
        #: Computing `flow` fills these ranges.
        self.ranges = Ranges()

    def candidate(self, precision: Precision = FP32) -> ModelLoader:
        """Returns a new loader of the same model in `precision`, with the fused networks that serve."""
        return ModelLoader(self.fp32.model, self.fp32.device, precision)

    @cached_property
    def utterances(self) -> list[Utterance]:
        """A short utterance and a longer one. Without `with_long`, the second has as few tokens as the first."""
        short = self._config.block_tokens * 8 // 5
        long = self._config.block_tokens * _LONG_BLOCKS[self.fp32.device.type] if self._with_long else short
        tokenizer = TextTokenizer(self.fp32.model.path / TOKENIZER_FILE)
        prompts = PromptBuilder(tokenizer, None, None, [], has_system_prompt=self.fp32.config.llm.has_system_prompt)
        with closing(self.fp32.decoder()) as decoder:
            spoken: dict[TokenSequence, list[int]] = {}
            for text, count in ((_SHORT_TEXT, short), (_LONG_TEXT, long)):
                ids = prompts.build(text).prefill_ids(self.fp32.config.llm)
                generator = torch.Generator(decoder.device).manual_seed(0)
                spoken[TokenSequence(text, ids, count, count, temperature=1.0, generator=generator)] = []
            while batch := [row for row, tokens in spoken.items() if len(tokens) < row.max_tokens]:
                for row, token in zip(batch, decoder.next_tokens(batch).values(), strict=True):
                    if isinstance(token, Exception) or token == NOT_FINITE:
                        raise ModelError("the LLM gives NaN or infinity even in FP32; check the checkpoint")
                    spoken[row].append(token)
        return [Utterance(row.prompt_ids, tokens) for row, tokens in spoken.items()]

    @cached_property
    def vocoder_mels(self) -> list[Tensor]:
        """The vocoder's two inputs: noise with the level and spread of speech, and the longest probe's mel."""
        mel = self.flow[-1].expected.mel
        noise = torch.randn(mel.shape, generator=torch.Generator().manual_seed(0))
        return [noise - torch.linspace(3, 7, mel.shape[1]), mel]

    @cached_property
    def flow(self) -> list[Probe]:
        """The flow's probes, in pairs of a streamed one and a whole one.

        The short utterance comes first. With `with_long` the long one follows, with the short one as its voice prompt.
        """
        size = self._config.block_frames
        encoder = self.fp32.flow_encoder()
        solver = self.fp32.flow_solver(0)
        self.ranges.watch(solver.estimator)
        tracer = FlowTracer(solver, self.ranges.note_scores)
        speaker = torch.randn(self._config.speaker_dim, generator=torch.Generator().manual_seed(0))

        def probe(name: str, context: Tensor, cuts: tuple[int, ...] | None) -> Probe:
            (trace,) = tracer.solve([Span(BlockTable(), context, chunked=cuts is not None, keep=False)])
            return Probe(name, context, cuts, trace)

        short, long = (torch.tensor(utterance.tokens) for utterance in self.utterances)
        context = encoder(short, 0, len(short), torch.zeros(0, self._config.mel_bins), speaker)
        probes = [probe("streamed", context, (size, len(context))), probe("whole", context[: size * 6 // 5], None)]
        if self._with_long:
            context = encoder(torch.cat([short, long]), 0, len(long), probes[0].expected.mel, speaker)
            # The cuts give a prompt, a recomputation and a late chunk: one for each profile of a TensorRT plan.
            cuts = 3 * size, len(context) - size, len(context)
            probes += [probe("long streamed", context, cuts), probe("long whole", context, None)]
        return probes
