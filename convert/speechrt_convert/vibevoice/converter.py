"""Converts a VibeVoice-Realtime checkpoint folder to our files."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from speechrt.errors import ModelError
from speechrt.models.latent.stacks import StackSizes
from speechrt.models.latent.weights import WEIGHTS_FILE
from speechrt.models.vibevoice.config import SAMPLE_RATE, Config
from speechrt.text.tokenizer import TOKENIZER_FILE
from speechrt_convert import hub
from speechrt_convert.checkpoint import read_weights
from speechrt_convert.folder_files import write_tensors
from speechrt_convert.latent import files
from speechrt_convert.latent.layout import Layout, rotary_frequencies
from speechrt_convert.spec import Part
from speechrt_convert.vibevoice.layout import model_layout

#: The makers keep every network in one file, so `--llm` replaces them all.
PARTS = {"llm": Part((files.WEIGHTS,), "tts_language_model.")}
BLANK = "<|image_pad|>"
_TOKENIZER_REPOSITORY = "Qwen/Qwen2.5-0.5B"
_AUDIO, _HEAD = "acoustic_tokenizer_config", "diffusion_head_config"
#: The makers' class has an encoder, which was not published, and which a fine-tune may have saved untrained.
_ENCODER_PREFIX = "model.acoustic_tokenizer.encoder."
_SUPPORTED: dict[str, object] = {
    "decoder_config.rope_scaling": None,
    "decoder_config.hidden_act": "silu",
    "decoder_config.use_sliding_window": False,
    f"{_AUDIO}.causal": True,
    f"{_AUDIO}.pad_mode": "constant",
    f"{_AUDIO}.layernorm": "RMSNorm",
    f"{_HEAD}.ddpm_beta_schedule": "cosine",
    f"{_HEAD}.prediction_type": "v_prediction",
}


def is_family(family: str, checkpoint: Path) -> bool:
    return files.declares(checkpoint, "model_type", "vibevoice_streaming")


def wanted_files(family: str) -> list[str]:
    return [files.CONFIG, TOKENIZER_FILE]


def convert(family: str, checkpoint: Path, out: Path, weights: Mapping[str, Path]) -> dict[str, Any]:
    config, layout = read_config(checkpoint)
    path = checkpoint / TOKENIZER_FILE
    try:
        path = path if path.is_file() else hub.download(_TOKENIZER_REPOSITORY, [TOKENIZER_FILE]) / TOKENIZER_FILE
    except ModelError:
        remedy = f"check the connection, or copy the one of {_TOKENIZER_REPOSITORY} into that folder"
        raise ModelError(f"{checkpoint} has no {TOKENIZER_FILE}, and downloading it failed; {remedy}") from None
    blank = files.copy_tokenizer(path, out, config.vocab).token_to_id(BLANK)
    if blank is None:
        raise ModelError(f"{path} has no {BLANK}; use the tokenizer of {_TOKENIZER_REPOSITORY}")
    tensors = read_weights(weights["llm"])
    tensors = {name: tensor for name, tensor in tensors.items() if not name.startswith(_ENCODER_PREFIX)}
    write_tensors(out / WEIGHTS_FILE, layout.convert(weights["llm"], tensors))
    return asdict(replace(config, blank_id=blank))


def read_config(checkpoint: Path) -> tuple[Config, Layout]:
    fields = files.config_fields(checkpoint)
    names = "hidden_size num_hidden_layers num_attention_heads num_key_value_heads intermediate_size"
    hidden, layers, heads, kv_heads, ff_dim = (fields.size(f"decoder_config.{name}") for name in names.split())
    speech_layers = fields.size("tts_backbone_num_hidden_layers")
    eps = fields.number("decoder_config.rms_norm_eps")
    speech = StackSizes(hidden, speech_layers, heads, kv_heads, hidden // heads, intermediate=ff_dim, norm_eps=eps)
    rates = fields.sizes(f"{_AUDIO}.decoder_ratios")
    given = fields.get(f"{_AUDIO}.decoder_depths", None)
    depths = [int(depth) for depth in re.findall(r"\d{1,9}", str(given or fields.get(f"{_AUDIO}.encoder_depths")))]
    text = replace(speech, layers=layers - speech_layers)
    head_layers = fields.size(f"{_HEAD}.head_layers")
    files.check_supported(fields, _SUPPORTED, [text, speech], head_layers, len(rates), *depths)
    if len(depths) != len(rates) + 1:
        raise files.config_error(fields, f"has {len(depths)} depths for {len(rates)} ratios")
    config = Config(
        sample_rate=SAMPLE_RATE,
        text=text,
        speech=speech,
        vocab=fields.size("decoder_config.vocab_size"),
        context=fields.size("decoder_config.max_position_embeddings"),
        blank_id=0,
        latent_dim=fields.size("acoustic_vae_dim"),
        head_layers=head_layers,
        head_intermediate=int(hidden * fields.number(f"{_HEAD}.head_ffn_ratio")),
        head_eps=fields.number(f"{_HEAD}.rms_norm_eps"),
        train_steps=fields.size(f"{_HEAD}.ddpm_num_steps"),
        decoder_channels=fields.size(f"{_AUDIO}.decoder_n_filters") << len(rates),
        decoder_rates=rates,
        decoder_depths=depths if given else depths[::-1],
        decoder_eps=fields.number(f"{_AUDIO}.layernorm_eps"),
    )
    return config, model_layout(config, rotary_frequencies(fields.number("decoder_config.rope_theta"), speech.head_dim))
