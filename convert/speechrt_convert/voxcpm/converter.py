"""Converts a VoxCPM2 checkpoint folder to our files."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch

from speechrt.models.latent.stacks import StackSizes
from speechrt.models.latent.weights import WEIGHTS_FILE
from speechrt.models.voxcpm.config import Config
from speechrt.text.tokenizer import TOKENIZER_FILE
from speechrt_convert.checkpoint import check_tensors, fold_weight_norm, read_weights, require_files
from speechrt_convert.folder_files import write_tensors
from speechrt_convert.latent import files
from speechrt_convert.latent.layout import Layout, rotary_frequencies
from speechrt_convert.lora import merge_lora
from speechrt_convert.sources import LORA
from speechrt_convert.spec import Part
from speechrt_convert.voxcpm.layout import model_layout, vae_layout

VAE = "audiovae.pth"
#: The makers keep the LLMs and the diffusion head in one file, so `--llm` replaces them together.
PARTS = {
    "llm": Part((files.WEIGHTS, "pytorch_model.bin"), "base_lm.embed_tokens.", takes_lora=True),
    "vocoder": Part(("audiovae.safetensors", VAE), "encoder.fc_mu."),
}
_SUPPORTED: dict[str, object] = {
    "lm_config.use_mup": False,
    "residual_lm_no_rope": True,
    "dit_config.dit_mean_mode": False,
    "audio_vae_config.depthwise": True,
    "audio_vae_config.use_noise_block": False,
}


def is_family(family: str, checkpoint: Path) -> bool:
    return files.declares(checkpoint, "architecture", family)


def wanted_files(family: str) -> list[str]:
    return [files.CONFIG, TOKENIZER_FILE, "voices/*"]


def convert(family: str, checkpoint: Path, out: Path, weights: Mapping[str, Path]) -> dict[str, Any]:
    require_files(checkpoint, [TOKENIZER_FILE])
    config, main_layout, audio_layout = read_config(checkpoint)
    files.copy_tokenizer(checkpoint / TOKENIZER_FILE, out, config.vocab)
    main, vae = weights["llm"], weights["vocoder"]
    tensors = read_weights(main)
    if LORA in weights:
        check_tensors(main, tensors, main_layout.shapes)  # A fault of the base must not be blamed on the adapter.
        tensors = merge_lora(weights[LORA], tensors)
    ours = main_layout.convert(main, tensors)
    ours |= audio_layout.convert(vae, fold_weight_norm(vae, read_weights(vae)))
    write_tensors(out / WEIGHTS_FILE, ours)
    return asdict(config)


def read_config(checkpoint: Path) -> tuple[Config, Layout, Layout]:
    """Returns the config, the layout of the model's file, and the layout of the VAE's."""
    fields = files.config_fields(checkpoint)
    names = "hidden_size num_hidden_layers num_attention_heads num_key_value_heads kv_channels intermediate_size"
    hidden, layers, heads, kv_heads, head_dim, ff_dim = (fields.size(f"lm_config.{name}") for name in names.split())
    base = StackSizes(hidden, layers, heads, kv_heads, head_dim, ff_dim, fields.number("lm_config.rms_norm_eps"))

    def local(name: str) -> StackSizes:
        keys = ("hidden_dim", "num_layers", "num_heads", "ffn_dim")
        hidden, layers, heads, ff_dim = (fields.size(f"{name}.{key}") for key in keys)
        return replace(base, hidden=hidden, layers=layers, heads=heads, intermediate=ff_dim)

    config = Config(
        sample_rate=fields.size("audio_vae_config.out_sample_rate"),
        base=base,
        residual=replace(base, layers=fields.size("residual_lm_num_layers")),
        encoder=local("encoder_config"),
        dit=local("dit_config"),
        vocab=fields.size("lm_config.vocab_size"),
        context=fields.size("max_length"),
        patch_frames=fields.size("patch_size"),
        latent_dim=fields.size("feat_dim"),
        quantised_dim=fields.size("scalar_quantization_latent_dim"),
        quantised_levels=fields.size("scalar_quantization_scale"),
        guidance=fields.number("dit_config.cfm_config.inference_cfg_rate"),
        clip_rate=fields.size("audio_vae_config.sample_rate"),
        vae_encoder_dim=fields.size("audio_vae_config.encoder_dim"),
        vae_encoder_rates=fields.sizes("audio_vae_config.encoder_rates"),
        vae_decoder_dim=fields.size("audio_vae_config.decoder_dim"),
        vae_decoder_rates=fields.sizes("audio_vae_config.decoder_rates"),
    )
    same: dict[str, object] = {f"{name}_config.kv_channels": head_dim for name in ("encoder", "dit")}
    # Another length would scale the rotation.
    same["lm_config.rope_scaling.original_max_position_embeddings"] = fields.size("lm_config.max_position_embeddings")
    stacks = [base, config.residual, config.encoder, config.dit]
    levels = config.vae_encoder_rates + config.vae_decoder_rates
    files.check_supported(fields, _SUPPORTED | same, stacks, len(levels))
    factors = torch.tensor(fields.numbers("lm_config.rope_scaling.short_factor"))
    if len(factors) != head_dim // 2:
        raise files.config_error(fields, f"has {len(factors)} rotary factors, not {head_dim // 2}")
    frequencies = rotary_frequencies(fields.number("lm_config.rope_theta"), head_dim) / factors
    rate_bounds = fields.sizes("audio_vae_config.sr_bin_boundaries")
    return config, model_layout(config, frequencies), vae_layout(config, rate_bounds)
