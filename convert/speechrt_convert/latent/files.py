"""Reads the files that latent checkpoints have in common: a JSON config, safetensors and a tokenizer."""

from __future__ import annotations

from pathlib import Path

from tokenizers import AddedToken, Tokenizer

from speechrt.errors import ModelError, first_line
from speechrt.models.latent.stacks import StackSizes
from speechrt_convert.checkpoint import read_start
from speechrt_convert.fields import Fields, read_json
from speechrt_convert.folder_files import write_tokenizer

CONFIG, WEIGHTS = "config.json", "model.safetensors"
_MAX_LAYERS, _MAX_HEAD_DIM = 256, 1024


def declares(checkpoint: Path, key: str, value: str) -> bool:
    """True if the checkpoint has a config in which `key` is `value`."""
    return (checkpoint / CONFIG).is_file() and read_json(checkpoint / CONFIG).get(key) == value


def config_fields(checkpoint: Path) -> Fields:
    return Fields(checkpoint / CONFIG, read_json(checkpoint / CONFIG))


def check_supported(fields: Fields, values: dict[str, object], stacks: list[StackSizes], *counts: int) -> None:
    """Raises unless speechrt can run a model with this config.

    `values` has the only supported value of each key, and an absent key counts as having it. `counts` are the numbers
    of layers in networks other than `stacks`.
    """
    for key, value in values.items():
        if fields.get(key, value) != value:
            raise ModelError(f"{fields.path}: speechrt supports only {value!r} for {key}; use a checkpoint with that")
    if not all(0 < count <= _MAX_LAYERS for count in (*counts, *(stack.layers for stack in stacks))):
        raise config_error(fields, f"does not give each network 1 to {_MAX_LAYERS} layers")
    for stack in stacks:
        if stack.heads % stack.kv_heads or stack.head_dim % 2 or not 0 < stack.head_dim <= _MAX_HEAD_DIM:
            raise config_error(fields, "has heads that do not divide as they must")


def config_error(fields: Fields, cause: str) -> ModelError:
    return ModelError(f"{fields.path} {cause}; use the checkpoint's own")


def copy_tokenizer(path: Path, out: Path, vocab: int) -> Tokenizer:
    """Copies the tokenizer into `out`. Each added token becomes a control token, which users' text cannot produce."""
    read_start(path)
    try:
        tokenizer = Tokenizer.from_file(str(path))
    except Exception as error:  # The library raises nothing narrower.
        raise ModelError(f"cannot read {path} ({first_line(error)}); download or copy it again") from None
    added = tokenizer.get_added_tokens_decoder().values()
    tokenizer.add_special_tokens([AddedToken(token.content, special=True, normalized=False) for token in added])
    tokenizer.no_padding()
    tokenizer.no_truncation()
    if tokenizer.get_vocab_size() > vocab:
        raise ModelError(f"{path} has more ids than the model's {vocab}; use the tokenizer that it was trained with")
    write_tokenizer(out, tokenizer)
    return tokenizer
