"""Checkpoints in the published layout with seeded random weights. Their output is not speech."""

from __future__ import annotations

from pathlib import Path

import torch

from speechrt_convert.folder_files import write_json, write_pickled, write_tensors
from speechrt_convert.latent import files
from speechrt_convert.latent.seeded import seeded_tensors, write_byte_tokenizer
from speechrt_convert.voxcpm.converter import VAE, read_config

_GAINS = {"o_proj": 0.5, "down_proj": 0.5, "block.3.weight_g": 0.3, "model.9.weight_g": 0.1}
_RATE_BOUNDS = [20_000, 30_000, 40_000]


def write_description(name: str, folder: Path) -> None:
    """Writes the checkpoint's config and tokenizer, but not its weights."""

    def sized(full: int, tiny: int) -> int:
        return tiny if name.endswith("-tiny") else full

    head_dim = sized(128, 16)
    factors = [31 ** (2 * index / head_dim) for index in range(head_dim // 2)]
    rope = {
        "type": "longrope",
        "long_factor": factors,
        "short_factor": factors,
        "original_max_position_embeddings": 32_768,
    }
    llm = {
        "hidden_size": sized(2048, 48),
        "intermediate_size": sized(6144, 80),
        "num_hidden_layers": sized(28, 3),
        "num_attention_heads": sized(16, 4),
        "num_key_value_heads": 2,
        "kv_channels": head_dim,
        "vocab_size": sized(73_448, 384),
        "max_position_embeddings": 32_768,
        "rms_norm_eps": 1e-5,
        "rope_theta": 10_000,
        "rope_scaling": rope,
        "use_mup": False,
    }
    local = {
        "hidden_dim": sized(1024, 32),
        "ffn_dim": sized(4096, 56),
        "num_heads": sized(16, 6),
        "kv_channels": head_dim,
        "num_layers": sized(12, 2),
    }
    vae = {
        "encoder_dim": sized(128, 4),
        "encoder_rates": [2, 5, 8, 8],
        "latent_dim": sized(64, 8),
        "decoder_dim": sized(2048, 128),
        "decoder_rates": [8, 6, 5, 2, 2, 2],
        "sr_bin_boundaries": _RATE_BOUNDS,
        "sample_rate": 16_000,
        "out_sample_rate": 48_000,
    }
    fields = {
        "architecture": "voxcpm2",
        "lm_config": llm,
        "patch_size": 4,
        "feat_dim": vae["latent_dim"],
        "scalar_quantization_latent_dim": sized(512, 12),
        "scalar_quantization_scale": 9,
        "residual_lm_num_layers": sized(8, 2),
        "residual_lm_no_rope": True,
        "encoder_config": local,
        "dit_config": local | {"cfm_config": {"inference_cfg_rate": 2.0}},
        "audio_vae_config": vae,
        "max_length": 8192,
    }
    write_json(folder / files.CONFIG, fields)
    write_byte_tokenizer(folder, [f"<|control_{index}|>" for index in range(128)])


def write_named(name: str, folder: Path) -> None:
    write_description(name, folder)
    _, main_layout, audio_layout = read_config(folder)
    write_tensors(folder / files.WEIGHTS, seeded_tensors(main_layout.shapes, _GAINS))
    shapes: dict[str, tuple[int, ...]] = {}
    for key, shape in audio_layout.shapes.items():
        is_normed = key.endswith("weight") and len(shape) == 3
        shapes |= {f"{key}_g": (shape[0], 1, 1), f"{key}_v": shape} if is_normed else {key: shape}
    tensors = {key: tensor.float() for key, tensor in seeded_tensors(shapes, _GAINS).items()}
    tensors["decoder.sr_bin_boundaries"] = torch.tensor(_RATE_BOUNDS).int()
    write_pickled(folder / VAE, {"state_dict": tensors})
