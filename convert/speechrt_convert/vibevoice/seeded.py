"""Checkpoints in the published layout with seeded random weights. Their output is not speech."""

from __future__ import annotations

from pathlib import Path

from speechrt_convert.folder_files import write_json, write_tensors
from speechrt_convert.latent import files
from speechrt_convert.latent.seeded import seeded_tensors, write_byte_tokenizer
from speechrt_convert.vibevoice.converter import BLANK, read_config

_GAINS = {"o_proj": 0.5, "down_proj": 0.5, "gamma": 0.3, "adaLN": 0.5, "bias_factor": 0.1, "decoder.head": 0.1}


def write_description(name: str, folder: Path) -> None:
    """Writes the checkpoint's config and tokenizer, but not its weights."""

    def sized(full: int, tiny: int) -> int:
        return tiny if name.endswith("-tiny") else full

    llm = {
        "model_type": "qwen2",
        "hidden_size": sized(896, 48),
        "intermediate_size": sized(4864, 80),
        "num_hidden_layers": sized(24, 5),
        "num_attention_heads": sized(14, 4),
        "num_key_value_heads": 2,
        "vocab_size": sized(151_936, 272),
        "max_position_embeddings": 8192,
        "rms_norm_eps": 1e-6,
        "rope_theta": 1e6,
    }
    audio = {
        "decoder_n_filters": sized(32, 2),
        "decoder_ratios": [8, 5, 5, 4, 2, 2],
        "encoder_depths": "1-1-1-1-1-1-2" if sized(0, 1) else "3-3-3-3-3-3-8",
        "layernorm_eps": 1e-5,
    }
    fields = {
        "model_type": "vibevoice_streaming",
        "acoustic_vae_dim": sized(64, 8),
        "tts_backbone_num_hidden_layers": sized(20, 3),
        "decoder_config": llm,
        "acoustic_tokenizer_config": audio,
        "diffusion_head_config": {
            "ddpm_num_steps": 1000,
            "head_ffn_ratio": 3.0,
            "head_layers": sized(4, 2),
            "rms_norm_eps": 1e-5,
        },
    }
    write_json(folder / files.CONFIG, fields)
    write_byte_tokenizer(folder, ["<|endoftext|>", BLANK])


def write_named(name: str, folder: Path) -> None:
    write_description(name, folder)
    write_tensors(folder / files.WEIGHTS, seeded_tensors(read_config(folder)[1].shapes, _GAINS))
