"""What these checkpoints have in common: a JSON config, safetensors and a tokenizer file."""

from __future__ import annotations

from pathlib import Path

from tokenizers import AddedToken, Tokenizer

from speechrt.errors import ModelError, first_line
from speechrt.models.latent.stacks import StackSizes
from speechrt_convert.fields import Fields, read_json
from speechrt_convert.folder_files import write_tokenizer

CONFIG, WEIGHTS = "config.json", "model.safetensors"
_MAX_LAYERS, _MAX_HEAD_DIM = 256, 1024


def declares(checkpoint: Path, key: str, value: str) -> bool:
    return (checkpoint / CONFIG).is_file() and read_json(checkpoint / CONFIG).get(key) == value


def config_fields(checkpoint: Path) -> Fields:
    return Fields(checkpoint / CONFIG, read_json(checkpoint / CONFIG))


def require(checkpoint: Path, rl: bool, *names: str) -> None:
    if rl:
        raise ModelError(f"--rl picks a file of a CosyVoice checkpoint, which {checkpoint} is not; leave it out")
    for name in names:
        if not (checkpoint / name).is_file():
            raise ModelError(f"{checkpoint} has no {name}; download or copy the whole checkpoint")


def check_supported(fields: Fields, values: dict[str, object], stacks: list[StackSizes], *counts: int) -> None:
    """`values` are the only ones that speechrt has. A key that is absent has them too."""
    for key, value in values.items():
        if fields.get(key, value) != value:
            raise ModelError(f"{fields.path}: speechrt supports only {value!r} for {key}; use a checkpoint with that")
    if not all(0 < count <= _MAX_LAYERS for count in (*counts, *(stack.layers for stack in stacks))):
        raise ModelError(
            f"{fields.path} does not give each network 1 to {_MAX_LAYERS} layers; use the checkpoint's own"
        )
    if any(own.heads % own.kv_heads or own.head_dim % 2 or not 0 < own.head_dim <= _MAX_HEAD_DIM for own in stacks):
        raise ModelError(f"{fields.path} has heads that do not divide as they must; use the checkpoint's own")


def copy_tokenizer(path: Path, out: Path, vocab: int) -> Tokenizer:
    """Each added token becomes a control token, which in users' text is plain text."""
    try:
        tokenizer = Tokenizer.from_file(str(path))
    except Exception as error:  # the library raises nothing narrower
        raise ModelError(f"cannot read {path} ({first_line(error)}); download or copy it again") from None
    added = tokenizer.get_added_tokens_decoder().values()
    tokenizer.add_special_tokens([AddedToken(token.content, special=True, normalized=False) for token in added])
    tokenizer.no_padding()
    tokenizer.no_truncation()
    if tokenizer.get_vocab_size() > vocab:
        raise ModelError(f"{path} has more ids than the model's {vocab}; use the tokenizer that it was trained with")
    write_tokenizer(out, tokenizer)
    return tokenizer
