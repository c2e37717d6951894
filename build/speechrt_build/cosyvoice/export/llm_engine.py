"""Builds the LLM as a TensorRT-LLM engine."""

from __future__ import annotations

import logging
import os
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from speechrt.backends.libraries import TENSORRT_LLM
from speechrt.errors import ModelError
from speechrt.llm.model_runner import EagerModelRunner
from speechrt.llm.trtllm_decoder import HEAD_BIAS_FILE, MAX_ENGINE_BATCH
from speechrt.models.cosyvoice.config import MAX_LLM_TOKENS, LlmConfig
from speechrt_build.cosyvoice.probes import Probes
from speechrt_build.recipe import Recipe
from speechrt_convert.cosyvoice.export.trtllm import write_trtllm_checkpoint

log = logging.getLogger(__name__)

#: TensorRT picks its kernels for a step of this many tokens. The default would be the largest batch.
_TYPICAL_BATCH = 32
#: The head sizes that TensorRT-LLM has attention kernels for.
_HEAD_SIZES = (32, 48, 64, 80, 96, 104, 112, 128, 144, 160, 192, 224, 256)


def why_no_llm_engine(config: LlmConfig, recipe: Recipe) -> str | None:
    """Returns why the LLM stays on PyTorch, or None. It raises if the recipe's quantised weights cannot be had."""
    if recipe.library != TENSORRT_LLM:
        return "TensorRT-LLM 1.2 is not in use"
    if recipe.precision == "fp32":
        return "TensorRT-LLM's fast kernels have no FP32"
    reason = None
    widths = (config.hidden, config.heads * config.head_dim, config.kv_width, config.intermediate)
    if config.head_dim not in _HEAD_SIZES:
        reason = f"TensorRT-LLM has no kernel for heads of size {config.head_dim}"
    elif recipe.precision == "int8" and any(width % 64 for width in widths):
        reason = "TensorRT-LLM's INT8 kernels need widths that are multiples of 64"
    if reason and recipe.precision != "mixed":
        raise ModelError(f"this LLM cannot have {recipe.precision} weights: {reason}")
    return reason


def build_llm_engine(probes: Probes, weights: str, scratch: Path, folder: Path) -> dict[str, int]:
    """Builds the engine into `folder` with `weights` as the type of its weights, and returns its limits."""
    checkpoint = scratch / "llm"
    peaks = input_peaks(probes) if weights == "fp8" else None
    write_trtllm_checkpoint(probes.fp32.model, checkpoint, weights, peaks, embeds_text=True)
    limits = {
        "max_batch_size": MAX_ENGINE_BATCH,
        "max_input_len": MAX_LLM_TOKENS - 1,
        "max_seq_len": MAX_LLM_TOKENS,
        "max_num_tokens": MAX_LLM_TOKENS,
    }
    flags = {
        "checkpoint_dir": checkpoint.resolve(),
        "output_dir": folder.resolve(),
        "model_cls_file": Path(__file__).resolve().with_name("llm_model_class.py"),
        "model_cls_name": "SpeechQwen",
        **limits,
        "opt_num_tokens": _TYPICAL_BATCH,
        # These three are what in-flight batching needs.
        "kv_cache_type": "paged",
        "remove_input_padding": "enable",
        "gpt_attention_plugin": "auto",
        # Without this, the executor turns block reuse off.
        "use_paged_context_fmha": "enable",
        # The cache stays BF16, also beside FP8 weights.
        "use_fp8_context_fmha": "disable",
        "output_timing_cache": scratch.resolve() / "timing.cache",
        "log_level": "warning",
    }
    log.info("running trtllm-build for the LLM, with %s weights", weights)
    # Running the module behind `trtllm-build` makes sure that it is this Python's. `os.environ` lacks what MPI has set
    # in this process since it started, which would make the child take itself for a part of our MPI job.
    command = [sys.executable, "-m", "tensorrt_llm.commands.build", *(f"--{n}={value}" for n, value in flags.items())]
    result = subprocess.run(
        command, env=dict(os.environ), stdout=subprocess.PIPE, stderr=subprocess.STDOUT, errors="replace"
    )
    if result.returncode:
        last_lines = result.stdout.strip().splitlines()[-20:]
        log.info("%s", "\n".join(last_lines))
        raise ModelError(f"trtllm-build failed with status {result.returncode} ({''.join(last_lines[-1:])[:300]})")
    if (checkpoint / HEAD_BIAS_FILE).exists():
        shutil.copy(checkpoint / HEAD_BIAS_FILE, folder)
    return limits


def input_peaks(probes: Probes) -> dict[str, float]:
    """Returns the largest input of each projection over the probe utterances, which sets its FP8 scale."""
    peaks: dict[str, float] = {}
    network = probes.fp32.torch_llm()
    names = {module: name for name, module in network.named_modules() if isinstance(module, nn.Linear)}

    def note(module: Any, inputs: tuple[Tensor, ...]) -> None:
        peaks[names[module]] = max(peaks.get(names[module], 0), float(inputs[0].abs().max()))

    for module in names:
        module.register_forward_pre_hook(note)
    config = probes.fp32.config.llm
    runner = EagerModelRunner(network, probes.fp32.embeddings(), config.layers, config.kv_width, probes.fp32.device)
    for row, utterance in enumerate(probes.utterances):
        runner.extend({str(row): utterance.prompt_ids + utterance.tokens})
    return peaks
