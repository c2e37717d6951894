"""Checkpoints in the published layout with seeded random weights. Their output is not speech."""

from __future__ import annotations

import json
import math
from dataclasses import dataclass, replace
from pathlib import Path

import torch
import yaml
from tokenizers.pre_tokenizers import ByteLevel
from torch import Tensor

from speechrt.formats.model_folder import VOICES_FOLDER
from speechrt.models.cosyvoice.config import Config
from speechrt.speech import Speech
from speechrt_convert.checkpoint import WEIGHT_NORM_SPELLINGS
from speechrt_convert.cosyvoice.converter import encoder_files
from speechrt_convert.cosyvoice.layout import has_weight_norm, layouts
from speechrt_convert.cosyvoice.read_config import QWEN_FOLDER, V2, V3, marker_file, read_config
from speechrt_convert.cosyvoice.seeded_encoders import write_speaker_encoder, write_speech_tokenizer
from speechrt_convert.folder_files import write_pickled

_RATE = 24_000
_SPEAKER_DIM = 192


@dataclass(frozen=True)
class Sizes:
    """The sizes of a seeded checkpoint. The defaults are those of the published CosyVoice3."""

    text_vocab: int = 151_936
    speech_tokens: int = 6561
    llm_hidden: int = 896
    llm_layers: int = 24
    llm_heads: int = 14
    llm_kv_heads: int = 2
    llm_intermediate: int = 4864
    lookahead_channels: int = 1024
    dit_dim: int = 1024
    dit_depth: int = 22
    dit_heads: int = 16
    dit_head_dim: int = 64
    block_tokens: int = 25
    hift_channels: int = 512
    f0_channels: int = 512
    #: CosyVoice2 takes the `dit` sizes for its UNet's blocks, and `lookahead_channels` for its encoder's width.
    family: str = V3
    unet_levels: int = 14
    encoder_layers: int = 6
    encoder_heads: int = 8


TINY = Sizes(
    text_vocab=576,
    llm_hidden=64,
    llm_layers=2,
    llm_heads=4,
    llm_intermediate=128,
    lookahead_channels=32,
    dit_dim=64,
    dit_depth=2,
    dit_heads=4,
    dit_head_dim=16,
    hift_channels=32,
    f0_channels=32,
)
FULL_V2 = Sizes(family=V2, lookahead_channels=512, dit_dim=256, dit_depth=56, dit_heads=8)
TINY_V2 = replace(TINY, family=V2, dit_depth=3, unet_levels=3, encoder_layers=2, encoder_heads=2)
NAMED = {f"random:{V3}": Sizes(), f"random:{V3}-tiny": TINY, f"random:{V2}": FULL_V2, f"random:{V2}-tiny": TINY_V2}


def write_named(name: str, folder: Path) -> None:
    write_checkpoint(folder, NAMED[name])


def write_checkpoint(folder: Path, sizes: Sizes, seed: int = 0) -> None:
    config = write_configs(folder, sizes)
    generator = torch.Generator().manual_seed(seed)
    for file, shapes in published_shapes(config).items():
        write_pickled(folder / file, _weights(shapes, generator))
    speech_tokenizer, speaker_encoder = encoder_files(sizes.family)
    write_speech_tokenizer(folder / speech_tokenizer, sizes.speech_tokens, generator)
    write_speaker_encoder(folder / speaker_encoder, _SPEAKER_DIM, generator)
    (folder / VOICES_FOLDER).mkdir()
    for name, hz in (("high", 210), ("low", 110)):
        _hum(hz, generator).save(folder / VOICES_FOLDER / f"{name}.wav")
        (folder / VOICES_FOLDER / f"{name}.txt").write_text(f"A {name} hum.\n")


def published_shapes(config: Config) -> dict[str, dict[str, tuple[int, ...]]]:
    """Returns the keys and shapes of each file, with weight norm as it is published."""
    files = {file: dict(layout.shapes) for file, layout in layouts(config).items()}
    magnitude, direction = WEIGHT_NORM_SPELLINGS[0]
    for name in filter(has_weight_norm, list(files["hift.pt"])):
        layer = name.removesuffix("weight")
        shape = files["hift.pt"].pop(name)
        files["hift.pt"] |= {layer + magnitude: (shape[0], 1, 1), layer + direction: shape}
    return files


def write_configs(folder: Path, sizes: Sizes) -> Config:
    """Writes the YAML and a Qwen2 folder whose vocabulary is the 256 bytes, and returns their config."""
    qwen = folder / QWEN_FOLDER
    qwen.mkdir(parents=True)
    (qwen / "vocab.json").write_text(json.dumps({byte: i for i, byte in enumerate(sorted(ByteLevel.alphabet()))}))
    (qwen / "merges.txt").write_text("#version: 0.2\n")
    (qwen / "tokenizer_config.json").write_text("{}")
    llm = {
        "hidden_size": sizes.llm_hidden,
        "num_hidden_layers": sizes.llm_layers,
        "num_attention_heads": sizes.llm_heads,
        "num_key_value_heads": sizes.llm_kv_heads,
        "intermediate_size": sizes.llm_intermediate,
        "vocab_size": sizes.text_vocab,
        "rms_norm_eps": 1e-6,
        "rope_theta": 1e6,
    }
    (qwen / "config.json").write_text(json.dumps(llm, indent=2))
    (folder / marker_file(sizes.family)).write_text(yaml.safe_dump(_description(sizes)))
    return read_config(folder, 0, sizes.family)


def _flow_description(sizes: Sizes) -> dict[str, object]:
    estimator: dict[str, object]
    if sizes.family == V2:
        width = sizes.lookahead_channels
        encoder = {"static_chunk_size": sizes.block_tokens, "output_size": width, "linear_units": 4 * width}
        encoder |= {"attention_heads": sizes.encoder_heads, "num_blocks": sizes.encoder_layers}
        encoder_section = {"encoder": encoder}
        estimator = {"in_channels": 320, "channels": [sizes.dit_dim], "attention_head_dim": sizes.dit_head_dim}
        estimator |= {"n_blocks": sizes.dit_depth // sizes.unet_levels, "num_mid_blocks": sizes.unet_levels - 2}
        estimator["num_heads"] = sizes.dit_heads
    else:
        encoder_section = {"pre_lookahead_layer": {"channels": sizes.lookahead_channels, "pre_lookahead_len": 3}}
        estimator = {"dim": sizes.dit_dim, "depth": sizes.dit_depth, "ff_mult": 2}
        estimator |= {"heads": sizes.dit_heads, "dim_head": sizes.dit_head_dim}
    return {
        "vocab_size": sizes.speech_tokens,
        "output_size": 80,
        "spk_embed_dim": _SPEAKER_DIM,
        "token_mel_ratio": 2,
        **encoder_section,
        "decoder": {
            "cfm_params": {"content": {"t_scheduler": "cosine", "inference_cfg_rate": 0.7}},
            "estimator": estimator | {"static_chunk_size": 2 * sizes.block_tokens},
        },
    }


def _description(sizes: Sizes) -> dict[str, object]:
    hift = {
        "in_channels": 80,
        "base_channels": sizes.hift_channels,
        "conv_pre_look_right": 4,
        "upsample_rates": [8, 5, 3],
        "upsample_kernel_sizes": [16, 11, 7],
        "resblock_kernel_sizes": [3, 7, 11],
        "resblock_dilation_sizes": [[1, 3, 5]] * 3,
        "source_resblock_kernel_sizes": [7, 7, 11],
        "source_resblock_dilation_sizes": [[1, 3, 5]] * 3,
        "istft_params": {"n_fft": 16, "hop_len": 4},
        "lrelu_slope": 0.1,
        "audio_limit": 0.99,
        "f0_predictor": {"cond_channels": sizes.f0_channels},
        "nb_harmonics": 8,
        "nsf_alpha": 0.1,
        "nsf_sigma": 0.003,
        "nsf_voiced_threshold": 10,
    }
    mel = {"num_mels": 80, "n_fft": 1920, "win_size": 1920, "hop_size": 480, "fmin": 0, "fmax": None}
    llm = {"speech_token_size": sizes.speech_tokens}
    return {"sample_rate": _RATE, "llm": llm, "flow": _flow_description(sizes), "hift": hift, "feat_extractor": mel}


def _weights(shapes: dict[str, tuple[int, ...]], generator: torch.Generator) -> dict[str, Tensor]:
    tensors: dict[str, Tensor] = {}
    for name, shape in shapes.items():
        is_tied = name == "llm.model.lm_head.weight"
        tensors[name] = tensors["llm.model.model.embed_tokens.weight"] if is_tied else _tensor(name, shape, generator)
    return tensors


def _tensor(name: str, shape: tuple[int, ...], generator: torch.Generator) -> Tensor:
    """Returns one random tensor.

    Its scale is such that every layer matters, activations stay near 1, most frames are voiced, and audio is not loud.
    """
    noise = torch.randn(shape, generator=generator)
    if name.endswith("inv_freq"):
        return 10_000 ** -(torch.arange(shape[0]) / shape[0])
    if name.endswith("alpha") or (name.endswith("weight") and len(shape) == 1):
        return 1 + 0.1 * noise
    if name.endswith("original0"):
        return (1 + 0.1 * noise) * (0.3 if "convs" in name or "conv_post" in name else 1)
    if name.endswith("bias"):
        return 0.1 * noise + {"f0_predictor.classifier.bias": 100, "conv_post.bias": -1}.get(name, 0)
    if name.endswith(("embedding.weight", "embed_tokens.weight")):
        return noise
    gain = {"f0_predictor.classifier.weight": 100, "llm_decoder.weight": 3}.get(name, 1)
    return noise.mul_(gain / math.sqrt(math.prod(shape[1:])))


def _hum(hz: float, generator: torch.Generator) -> Speech:
    time = torch.arange(int(3.2 * _RATE)) / _RATE
    phase = 2 * math.pi * hz * (time + 0.01 * torch.sin(7 * time))
    tone = torch.stack([torch.sin(harmonic * phase) / harmonic for harmonic in range(1, 12)]).sum(0)
    hiss = 0.003 * torch.randn(len(time), generator=generator)
    return Speech((0.1 * tone * (1.1 + torch.sin(11 * time)) + hiss).numpy(), _RATE)
