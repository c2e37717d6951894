"""Converts a CosyVoice checkpoint folder to our files."""

from __future__ import annotations

import re
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from speechrt.backends.onnx_runner import open_session
from speechrt.errors import ModelError
from speechrt.formats.files import read_text
from speechrt.models.cosyvoice.config import SPEAKER_ENCODER_FILE, SPEECH_TOKENIZER_FILE, Config
from speechrt.text.vocabulary import VOCABULARY_FILE
from speechrt.voices.transcript import END_OF_PROMPT
from speechrt_convert.checkpoint import check_tensors, fold_weight_norm, read_weights, require_files
from speechrt_convert.cosyvoice.layout import PROMPT_EMBEDDINGS, TEXT_HEAD, Layout, layouts
from speechrt_convert.cosyvoice.read_config import QWEN_FOLDER, marker_file, read_config
from speechrt_convert.cosyvoice.tokenizer import build_tokenizer
from speechrt_convert.folder_files import write_tensors, write_tokenizer
from speechrt_convert.lora import merge_lora
from speechrt_convert.sources import LORA
from speechrt_convert.spec import Part

PARTS = {
    "llm": Part(
        ("llm.pt", "llm.safetensors"), "llm_decoder.weight", ("llm.rl.pt", "llm.rl.safetensors"), takes_lora=True
    ),
    "flow": Part(("flow.pt", "flow.safetensors"), "decoder.estimator."),
    "vocoder": Part(("hift.pt", "hift.safetensors"), "f0_predictor."),
}
#: An adapter may have wrapped upstream's whole LLM, its `Qwen2Encoder`, the `Qwen2ForCausalLM` or the `Qwen2Model`.
_LORA_ROOTS = ("", "llm.", "llm.model.", "llm.model.model.")
_QWEN_FILES = ("config.json", "vocab.json", "merges.txt", "tokenizer_config.json")
_OPTIONAL_FILES = ("voices/*", VOCABULARY_FILE)


def encoder_files(family: str) -> dict[str, str]:
    """Returns our name for each of the two encoders' files, by its published name."""
    return {f"speech_tokenizer_v{family[-1]}.onnx": SPEECH_TOKENIZER_FILE, "campplus.onnx": SPEAKER_ENCODER_FILE}


def is_family(family: str, checkpoint: Path) -> bool:
    return (checkpoint / marker_file(family)).is_file()


def wanted_files(family: str) -> list[str]:
    qwen = [f"{QWEN_FOLDER}/{name}" for name in _QWEN_FILES]
    return [marker_file(family), *encoder_files(family), *qwen, *_OPTIONAL_FILES]


def convert(family: str, checkpoint: Path, out: Path, weights: Mapping[str, Path]) -> dict[str, Any]:
    """Writes the model's files, and returns its config."""
    require_files(checkpoint, (name for name in wanted_files(family) if name not in _OPTIONAL_FILES))
    tokenizer = build_tokenizer(checkpoint / QWEN_FOLDER, family)
    config = read_config(checkpoint, tokenizer.get_vocab()[END_OF_PROMPT], family)
    if tokenizer.get_vocab_size() > config.llm.text_vocab:
        raise ModelError(
            f"the tokenizer in {checkpoint} has {tokenizer.get_vocab_size()} ids, but vocab_size is "
            f"{config.llm.text_vocab}; use the tokenizer that the LLM was trained with"
        )
    write_tokenizer(out, tokenizer)
    published = layouts(config)
    for name, part in PARTS.items():
        adapter = weights.get(LORA) if part.takes_lora else None
        _convert_weights(weights[name], adapter, published[part.files[0]], config, out)
    for name, ours in encoder_files(family).items():
        open_session(checkpoint / name, cuda=False)  # A damaged file fails here, not at the first new voice.
        shutil.copyfile(checkpoint / name, out / ours)
    if (checkpoint / VOCABULARY_FILE).is_file():
        (out / VOCABULARY_FILE).write_text(read_text(checkpoint / VOCABULARY_FILE), encoding="utf-8")
    return config.to_dict()


def is_rotated(name: str) -> bool:
    """True if our DiT tensor of this name has its first head's rows in another order than the published one."""
    return re.fullmatch(r"estimator\.blocks\.\d+\.[qk]\.\w+", name) is not None


def _convert_weights(path: Path, adapter: Path | None, layout: Layout, config: Config, out: Path) -> None:
    tensors = fold_weight_norm(path, _generator_only(read_weights(path)))
    # The text head is never used, and tools that write safetensors often drop it, as it is tied to the embedding.
    shapes = {name: shape for name, shape in layout.shapes.items() if name != TEXT_HEAD or name in tensors}
    check_tensors(path, tensors, shapes)
    if adapter:
        tensors = merge_lora(adapter, tensors, _LORA_ROOTS)
    ours = {}
    for name, published in layout.names.items():
        # This copies, because published tensors may be tied or be views of one another.
        tensor = tensors.pop(published).detach().to(torch.float32, copy=True, memory_format=torch.contiguous_format)
        is_reordered = is_rotated(name) and not config.flow.unet_levels
        ours[name] = _half_split(tensor, config.flow.head_dim) if is_reordered else tensor
    if PROMPT_EMBEDDINGS in tensors:
        ours["embeddings.speech"][[config.llm.start_id, config.llm.task_id]] = tensors[PROMPT_EMBEDDINGS].float()
    write_tensors(out / layout.converted_file, ours)


def _generator_only(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Drops the discriminator and the `generator.` prefix, which a vocoder saved by GAN training has."""
    if not any(name.startswith("generator.") for name in tensors):
        return tensors
    return {n.removeprefix("generator."): t for n, t in tensors.items() if not n.startswith("discriminator.")}


def _half_split(tensor: Tensor, head_dim: int) -> Tensor:
    """Reorders the first head's interleaved rotary pairs. Done to queries and keys alike, it changes no score."""
    return torch.cat([tensor[0:head_dim:2], tensor[1:head_dim:2], tensor[head_dim:]])
