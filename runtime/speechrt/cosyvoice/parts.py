"""Loads a converted model's networks, in PyTorch or from compiled engines."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path

import torch

from speechrt.backends.runner import Runner
from speechrt.backends.trtllm_decoder import TrtLlmDecoder
from speechrt.cosyvoice.compiled import CompiledEstimator, CompiledHift, CompiledLlm
from speechrt.cosyvoice.config import FLOW_FILE, LLM_FILE, VOCODER_FILE, Config
from speechrt.cosyvoice.dit import Estimator, Timing
from speechrt.cosyvoice.excitation import Excitation
from speechrt.cosyvoice.flow_cache import FlowCache
from speechrt.cosyvoice.flow_encoder import FlowEncoder
from speechrt.cosyvoice.flow_solver import FlowSolver
from speechrt.cosyvoice.hift import Hift
from speechrt.cosyvoice.precision import FP32, Precision
from speechrt.cosyvoice.qwen2 import Embeddings, Qwen2
from speechrt.cosyvoice.vocoder import Vocoder
from speechrt.decoding import Decoder, Pick, RasPick, SteppedDecoder
from speechrt.llm_backend import SteppedLlm
from speechrt.model_folder import ModelFolder


class Parts:
    """Nothing is read until it is asked for, so a Triton step loads its own network only."""

    def __init__(
        self,
        model: ModelFolder,
        device: torch.device,
        precision: Precision = FP32,
        runner: Callable[[str], Runner | None] = lambda network: None,
        llm_engine: Path | None = None,
    ) -> None:
        """`runner` gives the compiled form of "llm", "estimator" or "hift"; or None, to run it in PyTorch.

        `llm_engine` is a folder that `trtllm-build` wrote.
        """
        self.model, self.device, self.precision, self.llm_engine = model, device, precision, llm_engine
        self.config = Config.from_dict(model.config)
        self._runner = runner

    def torch_llm(self) -> Qwen2:
        return self.model.network(lambda: Qwen2(self.config.llm), LLM_FILE, "decoder", self.device)

    def torch_estimator(self) -> Estimator:
        estimator = self.model.network(lambda: Estimator(self.config.flow), FLOW_FILE, "estimator", self.device)
        return estimator.in_precision(self.precision)

    def torch_hift(self) -> Hift:
        return self.model.network(lambda: Hift(self.config.vocoder), VOCODER_FILE, "hift", self.device)

    def embeddings(self) -> Embeddings:
        return self.model.network(lambda: Embeddings(self.config.llm), LLM_FILE, "embeddings", None)

    def timing(self) -> Timing:
        return self.model.network(lambda: Timing(self.config.flow), FLOW_FILE, "timing", None)

    def flow_encoder(self) -> FlowEncoder:
        return self.model.network(lambda: FlowEncoder(self.config.flow), FLOW_FILE, "encoder", self.device)

    def llm(self) -> SteppedLlm:
        config, runner = self.config.llm, self._runner("llm")
        network = self.torch_llm() if runner is None else CompiledLlm(runner, config)
        return SteppedLlm(network, self.embeddings(), config.layers, config.kv_width, self.device)

    def decoder(self, pick: Pick | None = None) -> Decoder:
        """Close it. It samples as the model was meant to, unless given another `pick`."""
        config = self.config.llm
        pick = pick or RasPick(config.sampling, config.speech_tokens)
        if self.llm_engine is None:
            return SteppedDecoder(self.llm(), pick)
        return TrtLlmDecoder(self.llm_engine, self.embeddings(), pick, config.speech_tokens, self.device)

    def flow_solver(self, cache_bytes: int) -> FlowSolver:
        config, runner = self.config.flow, self._runner("estimator")
        estimator = self.torch_estimator() if runner is None else CompiledEstimator(runner, config)
        cache = FlowCache(config, cache_bytes, self.precision, self.device)
        return FlowSolver(estimator, self.timing(), cache)

    def vocoder(self) -> Vocoder:
        config, runner = self.config.vocoder, self._runner("hift")
        excitation = self.model.network(
            lambda: Excitation(config, self.config.sample_rate), VOCODER_FILE, "excitation", self.device
        )
        return Vocoder(
            excitation.with_float64_f0(), self.torch_hift() if runner is None else CompiledHift(runner, config)
        )
