"""Exports the LLM as a TensorRT-LLM Qwen2 checkpoint, whose head has the 6,761 speech ids and not all 158,697.

With the library's own Qwen2 class, the embedding has the same rows, and text needs a prompt-embedding table.
"""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor

from speechrt.formats.model_folder import ModelFolder
from speechrt.models.cosyvoice.config import MAX_LLM_TOKENS, Config
from speechrt_convert.cosyvoice.export.llm_tensors import LlmTensors, qwen_sizes
from speechrt_convert.trtllm_checkpoint import write_checkpoint

#: The algorithm for each type of weights. TensorRT-LLM makes INT8 weights itself, from BF16 ones, as it loads them.
_QUANT_ALGOS = {"fp32": None, "bf16": None, "int8": "W8A16", "fp8": "FP8"}
#: Each of TensorRT-LLM's projections joins these of ours. Its `fc` passes through the activation, and its `gate` does
#: not.
_PROJECTIONS = {
    "attention.qkv": ("q", "k", "v"),
    "attention.dense": ("out",),
    "mlp.fc": ("gate",),
    "mlp.gate": ("up",),
    "mlp.proj": ("down",),
}
_FP8_MAX = torch.finfo(torch.float8_e4m3fn).max
# Other prompts reach further than the measured ones. In a floating-point type, room costs little.
_FP8_HEADROOM = 2


def write_trtllm_checkpoint(
    model: ModelFolder,
    folder: Path,
    weights: str = "bf16",
    input_peaks: Mapping[str, float] | None = None,
    embeds_text: bool = False,
) -> None:
    """Writes the checkpoint. FP8 weights need `input_peaks`, the largest input of each of our projections by name.

    With `embeds_text`, the text ids follow the speech ids in the embedding, which only the builder's model class reads.
    """
    config = Config.from_dict(model.config).llm
    source = LlmTensors(model)
    dtype = torch.float32 if weights == "fp32" else torch.bfloat16
    speech, text = source.take("embeddings.speech"), source.take("embeddings.text")
    embedding = torch.cat([speech, text]) if embeds_text else speech
    plain = {
        "transformer.vocab_embedding.weight": embedding,
        "transformer.ln_f.weight": source.take("norm.weight"),
        "lm_head.weight": source.take("head.weight"),
    }
    quantised: dict[str, Tensor] = {}
    for layer in range(config.layers):
        ours, theirs = f"layers.{layer}.", f"transformer.layers.{layer}."
        plain[theirs + "input_layernorm.weight"] = source.take(ours + "attention_norm.weight")
        plain[theirs + "post_layernorm.weight"] = source.take(ours + "mlp_norm.weight")
        plain[theirs + "attention.qkv.bias"] = torch.cat([source.take(f"{ours}{name}.bias") for name in "qkv"])
        matrices = {
            name: torch.cat([source.take(f"{ours}{part}.weight") for part in parts])
            for name, parts in _PROJECTIONS.items()
        }
        if weights == "fp8":
            assert input_peaks is not None
            peaks = {name: input_peaks[ours + parts[0]] for name, parts in _PROJECTIONS.items()}
            quantised |= {theirs + name: tensor for name, tensor in _to_fp8(matrices, peaks).items()}
        else:
            plain |= {f"{theirs}{name}.weight": matrix.to(dtype) for name, matrix in matrices.items()}

    fields = {
        "architecture": "Qwen2ForCausalLM",
        "qwen_type": "qwen2",
        "dtype": str(dtype).removeprefix("torch."),
        "logits_dtype": "float32",
        "vocab_size": config.speech_vocab,
        **qwen_sizes(config, config.layers),
        "head_size": config.head_dim,
        "hidden_act": "silu",
        "norm_epsilon": config.norm_eps,
        "attn_bias": True,
        "mlp_bias": False,
        "position_embedding_type": "rope_gpt_neox",
        "rotary_base": config.rope_theta,
        "max_position_embeddings": MAX_LLM_TOKENS,
        "seq_length": MAX_LLM_TOKENS,
        "quantization": {"quant_algo": _QUANT_ALGOS[weights]},
    }
    if embeds_text:
        fields["input_vocab_size"] = len(embedding)
    write_checkpoint(folder, fields, {name: tensor.to(dtype) for name, tensor in plain.items()} | quantised)
    source.finish(folder)


def _to_fp8(matrices: Mapping[str, Tensor], input_peaks: Mapping[str, float]) -> dict[str, Tensor]:
    peaks = {name: float(matrix.abs().max()) for name, matrix in matrices.items()}
    # TensorRT-LLM joins these two under one scale, and would round them a second time if theirs differed.
    peaks["mlp.fc"] = peaks["mlp.gate"] = max(peaks["mlp.fc"], peaks["mlp.gate"])
    tensors = {}
    for name, matrix in matrices.items():
        scale = peaks[name] / _FP8_MAX
        tensors[f"{name}.weight"] = (matrix / scale).clamp(-_FP8_MAX, _FP8_MAX).to(torch.float8_e4m3fn)
        tensors[f"{name}.weights_scaling_factor"] = torch.tensor([scale])
        tensors[f"{name}.activation_scaling_factor"] = torch.tensor([_FP8_HEADROOM * input_peaks[name] / _FP8_MAX])
    return tensors
