"""Exports the LLM as a Hugging Face Qwen2 folder, for servers that take token ids and no embeddings.

The export therefore has one vocabulary: the text ids as they are, then the speech ids. The head's rows for text are
zeros, so the sampler must ban those ids.
"""

from __future__ import annotations

from pathlib import Path

import torch
from tokenizers import AddedToken, Tokenizer
from torch.nn.functional import pad

from speechrt.formats.model_folder import ModelFolder
from speechrt.models.cosyvoice.config import MAX_LLM_TOKENS, Config, LlmConfig
from speechrt.text.tokenizer import TOKENIZER_FILE
from speechrt_convert.cosyvoice.export.llm_tensors import LlmTensors, qwen_sizes
from speechrt_convert.cosyvoice.layout import QWEN2_LAYER_NAMES
from speechrt_convert.folder_files import write_json, write_tensors, write_tokenizer


def write_hf_folder(model: ModelFolder, folder: Path) -> None:
    config = Config.from_dict(model.config).llm
    source = LlmTensors(model)
    offset = config.text_vocab
    tensors = {
        "model.embed_tokens.weight": torch.cat([source.take("embeddings.text"), source.take("embeddings.speech")]),
        "model.norm.weight": source.take("norm.weight"),
        "lm_head.weight": pad(source.take("head.weight"), (0, 0, offset, 0)),
    }
    for layer in range(config.layers):
        for ours, theirs in QWEN2_LAYER_NAMES.items():
            for leaf in ("weight", "bias") if ours in ("q", "k", "v") else ("weight",):
                tensors[f"model.layers.{layer}.{theirs}.{leaf}"] = source.take(f"layers.{layer}.{ours}.{leaf}")
    folder.mkdir(exist_ok=True)
    write_tensors(folder / "model.safetensors", tensors, {"format": "pt"})

    stop_ids = list(range(offset + config.speech_tokens, offset + config.speech_vocab))
    generation = {
        "do_sample": True,
        "top_p": config.sampling.top_p,
        "top_k": config.sampling.top_k,
        "eos_token_id": stop_ids,
        "pad_token_id": stop_ids[-1],
        "suppress_tokens": list(range(offset)),
    }
    if (bias := source.finish(folder)) is not None:
        generation["sequence_bias"] = [[[offset + token], value] for token, value in enumerate(bias.tolist())]
    write_json(folder / "generation_config.json", generation)
    _write_tokenizer(model.path / TOKENIZER_FILE, config, folder)
    fields = {
        "architectures": ["Qwen2ForCausalLM"],
        "model_type": "qwen2",
        "torch_dtype": "float32",
        "vocab_size": offset + config.speech_vocab,
        "speech_token_offset": offset,
        **qwen_sizes(config, config.layers),
        "head_dim": config.head_dim,
        "hidden_act": "silu",
        "rms_norm_eps": config.norm_eps,
        "rope_theta": config.rope_theta,
        "max_position_embeddings": MAX_LLM_TOKENS,
        "tie_word_embeddings": False,
        "eos_token_id": stop_ids,
    }
    write_json(folder / "config.json", fields)


def _write_tokenizer(text_tokenizer: Path, config: LlmConfig, folder: Path) -> None:
    tokenizer = Tokenizer.from_file(str(text_tokenizer))
    unused = [f"<|unused_{index}|>" for index in range(tokenizer.get_vocab_size(), config.text_vocab)]
    named = {config.start_id: "<|sos|>", config.task_id: "<|task_id|>"}
    speech = [named.get(index, f"<|s_{index}|>") for index in range(config.speech_vocab)]
    tokenizer.add_tokens([AddedToken(content, normalized=False) for content in unused + speech])
    write_tokenizer(folder, tokenizer)
    fields = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": speech[-1]}
    write_json(folder / "tokenizer_config.json", fields)
