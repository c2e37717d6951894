"""Loads a converted model's networks, in PyTorch or from compiled engines."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from speechrt.backends.graphs import Recorder, recorder_for
from speechrt.backends.int8 import int8_product
from speechrt.backends.products import ProductMaker, float_product, pack_convolutions
from speechrt.backends.runner import Runner
from speechrt.backends.trtllm_decoder import TrtLlmDecoder
from speechrt.cosyvoice import networks
from speechrt.cosyvoice.compiled import CompiledCentredHift, CompiledEstimator, CompiledHift, CompiledLlm
from speechrt.cosyvoice.config import FLOW_FILE, LLM_FILE, VOCODER_FILE, Config
from speechrt.cosyvoice.estimator import Estimator, EstimatorNetwork, Timing
from speechrt.cosyvoice.excitation import Excitation
from speechrt.cosyvoice.flow_cache import FlowCache
from speechrt.cosyvoice.flow_encoder import FlowEncoder
from speechrt.cosyvoice.flow_solver import FlowSolver
from speechrt.cosyvoice.fused_estimator import FusedEstimator
from speechrt.cosyvoice.fused_qwen2 import FusedQwen2
from speechrt.cosyvoice.graphed_hift import GraphedHift
from speechrt.cosyvoice.hift import CentredHift, Hift
from speechrt.cosyvoice.overlap_vocoder import OverlapVocoder
from speechrt.cosyvoice.precision import FP32, Precision
from speechrt.cosyvoice.qwen2 import Embeddings, Qwen2
from speechrt.cosyvoice.ragged_history import fastest_history
from speechrt.cosyvoice.vocoder import Vocoder
from speechrt.decoding import Decoder, Pick, RasPick, SteppedDecoder
from speechrt.graphed_decoder import GraphedDecoder
from speechrt.kv_slots import KvSlots
from speechrt.llm_backend import SteppedLlm
from speechrt.model_folder import ModelFolder
from speechrt.slotted_llm import SlottedLlm
from speechrt.speculation.decoder import SpeculativeDecoder
from speechrt.speculation.draft import Draft
from speechrt.speculation.round import Drafted


class Parts:
    """Nothing is read until it is asked for, so a Triton step loads its own network only."""

    def __init__(
        self,
        model: ModelFolder,
        device: torch.device,
        precision: Precision = FP32,
        runner: Callable[[str], Runner | None] = lambda network: None,
        llm_engine: Path | None = None,
        eager: bool = False,
        steps: int | None = None,
        guidance: float | None = None,
        sampling: Mapping[str, Any] | None = None,
        draft: Path | None = None,
    ) -> None:
        """`runner` gives the compiled form of "llm", "estimator" or "hift"; or None, to run it in PyTorch.

        `llm_engine` is a folder that `trtllm-build` wrote. With `eager`, every fast path gives way to its plain twin.
        `steps`, `guidance` and the fields in `sampling` take the place of the checkpoint's. With the folder of a
        `draft`, the LLM runs in PyTorch.
        """
        self.model, self.device, self.precision, self.llm_engine = model, device, precision, llm_engine
        config = Config.from_dict(model.config)
        guidance = config.flow.guidance if guidance is None else guidance
        config = replace(config, llm=replace(config.llm, sampling=replace(config.llm.sampling, **sampling or {})))
        self.config = replace(config, flow=replace(config.flow, steps=steps or config.flow.steps, guidance=guidance))
        self.recorder: Callable[[], Recorder | None] = lambda: None if eager else recorder_for(device)
        self.product: ProductMaker = lambda site, weight, bias: (
            int8_product(site, weight, bias) if site in precision.int8_sites else float_product(weight, bias)
        )
        self._runner, self._eager, self._draft = runner, eager, draft

    def torch_llm(self) -> Qwen2:
        return self.model.network(lambda: Qwen2(self.config.llm), LLM_FILE, "decoder", self.device)

    def torch_estimator(self) -> Estimator:
        estimator = self.model.network(
            lambda: networks.estimator(self.config.flow), FLOW_FILE, "estimator", self.device
        )
        return estimator.in_precision(self.precision)

    def torch_hift(self) -> Hift | CentredHift:
        return self.model.network(lambda: networks.hift(self.config.vocoder), VOCODER_FILE, "hift", self.device)

    def embeddings(self) -> Embeddings:
        return self.model.network(lambda: Embeddings(self.config.llm), LLM_FILE, "embeddings", None)

    def timing(self) -> Timing:
        return self.model.network(lambda: networks.timing(self.config.flow), FLOW_FILE, "timing", None)

    def flow_encoder(self) -> FlowEncoder:
        return self.model.network(lambda: networks.encoder(self.config.flow), FLOW_FILE, "encoder", self.device)

    def llm(self) -> SteppedLlm | SlottedLlm:
        config, runner = self.config.llm, self._runner("llm")
        if runner is None and not self._eager:
            slots = KvSlots(config.layers, config.kv_heads, config.head_dim, self.device)
            return SlottedLlm(self._fused_llm(), self.embeddings(), slots)
        network = self.torch_llm() if runner is None else CompiledLlm(runner, config)
        return SteppedLlm(network, self.embeddings(), config.layers, config.kv_width, self.device)

    def decoder(self, pick: Pick | None = None) -> Decoder:
        """Close it. It samples as the model was meant to, unless given another `pick`."""
        config = self.config.llm
        pick = pick or RasPick(config.sampling, config.speech_tokens)
        if self._draft is not None and isinstance(pick, RasPick) and not self._eager:
            return self._speculative_decoder(Draft.load(self._draft, self.device), pick)
        if self.llm_engine is not None:
            return TrtLlmDecoder(self.llm_engine, self.embeddings(), pick, config.speech_tokens, self.device)
        backend = self.llm()
        if (
            isinstance(backend, SlottedLlm)
            and isinstance(pick, RasPick)
            and pick.config.penalty is None
            and self.recorder()
        ):
            return GraphedDecoder(backend, pick, backend.embed(torch.arange(config.speech_vocab)), self.recorder)
        return SteppedDecoder(backend, pick)

    def _fused_llm(self) -> FusedQwen2:
        plain = self.model.network(lambda: Qwen2(self.config.llm), LLM_FILE, "decoder", None)
        return FusedQwen2(plain, self.config.llm, self.device, self.product)

    def _speculative_decoder(self, draft: Draft, pick: RasPick) -> SpeculativeDecoder:
        config, embed = self.config.llm, self.embeddings()
        network = Drafted(self._fused_llm(), draft, embed(torch.arange(config.speech_vocab)).to(self.device), pick)
        slots = KvSlots(config.layers + len(draft.layers), config.kv_heads, config.head_dim, self.device)
        return SpeculativeDecoder(SlottedLlm(network, embed, slots), network, self.recorder)

    def estimator(self) -> EstimatorNetwork:
        if runner := self._runner("estimator"):
            return CompiledEstimator(runner, self.config.flow)
        plain = self.torch_estimator()
        return plain if self._eager else FusedEstimator(plain, self.config.flow, self.product)

    def flow_solver(self, cache_bytes: int) -> FlowSolver:
        config, estimator = self.config.flow, self.estimator()
        cache = FlowCache(config, cache_bytes, self.precision, self.device)
        if not isinstance(estimator, FusedEstimator):
            return FlowSolver(estimator, self.timing(), cache)
        history = fastest_history(config, self.precision, self.device)
        return FlowSolver(estimator, self.timing(), cache, self.recorder, history)

    def vocoder(self) -> Vocoder | OverlapVocoder:
        config, runner = self.config.vocoder, self._runner("hift")
        excitation = self.model.network(
            lambda: Excitation(config, self.config.sample_rate), VOCODER_FILE, "excitation", self.device
        ).with_float64_f0()
        block_frames, hift = self.config.flow.block_frames, None if runner else self.torch_hift()
        if hift and not self._eager:
            pack_convolutions(hift)
        if runner and config.is_causal:
            return Vocoder(excitation, CompiledHift(runner, config))
        if runner:
            return OverlapVocoder(excitation, CompiledCentredHift(runner, config), block_frames, lambda: None)
        assert hift is not None
        if config.is_causal:
            return Vocoder(excitation, GraphedHift(hift, config, block_frames, self.recorder))
        return OverlapVocoder(excitation, hift, block_frames, self.recorder)
