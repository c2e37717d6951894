"""Maps CosyVoice's published tensors to ours. The shapes come from the runtime's networks."""

from __future__ import annotations

import re
from dataclasses import dataclass

import torch
from torch import nn

from speechrt.models.cosyvoice import networks
from speechrt.models.cosyvoice.config import FLOW_FILE, LLM_FILE, VOCODER_FILE, Config
from speechrt.models.cosyvoice.llm.qwen2 import Embeddings, Qwen2
from speechrt.models.cosyvoice.vocoder.source import Excitation
from speechrt_convert.cosyvoice.unet_names import unet_flow_prefixes

#: CosyVoice2's start and task embeddings.
PROMPT_EMBEDDINGS = "llm_embedding.weight"
#: Qwen2's text head is saved with the rest, and never used.
TEXT_HEAD = "llm.model.lm_head.weight"
#: This maps our names inside one decoder layer to Hugging Face's.
QWEN2_LAYER_NAMES = {
    "attention_norm": "input_layernorm",
    "out": "self_attn.o_proj",
    "mlp_norm": "post_attention_layernorm",
    **{name: f"self_attn.{name}_proj" for name in "qkv"},
    **{name: f"mlp.{name}_proj" for name in ("gate", "up", "down")},
}


@dataclass(frozen=True)
class Layout:
    """The tensors of one published file, and their names in the converted file."""

    converted_file: str
    #: The shape of each published tensor, with weight norm folded.
    shapes: dict[str, tuple[int, ...]]
    #: The published name of each of our tensors.
    names: dict[str, str]


def layouts(config: Config) -> dict[str, Layout]:
    """Returns the layout of each published file, by the file's name."""
    with torch.device("meta"):
        llm = {"embeddings": Embeddings(config.llm), "decoder": Qwen2(config.llm)}
        flow = {
            "encoder": networks.encoder(config.flow),
            "timing": networks.time_embedding(config.flow),
            "estimator": networks.estimator(config.flow),
        }
        vocoder = {"excitation": Excitation(config.vocoder, config.sample_rate), "hift": networks.hift(config.vocoder)}
    flow_prefixes = unet_flow_prefixes(config.flow) if config.flow.unet_levels else _flow_prefixes(config)
    result = {
        "llm.pt": _layout(LLM_FILE, nn.ModuleDict(llm), _llm_prefixes(config)),
        "flow.pt": _layout(FLOW_FILE, nn.ModuleDict(flow), flow_prefixes),
        "hift.pt": _layout(VOCODER_FILE, nn.ModuleDict(vocoder), _vocoder_prefixes(config)),
    }
    result["llm.pt"].shapes[TEXT_HEAD] = (config.llm.text_vocab, config.llm.hidden)
    if not config.llm.has_system_prompt:
        result["llm.pt"].shapes[PROMPT_EMBEDDINGS] = (2, config.llm.hidden)
    return result


def has_weight_norm(published_name: str) -> bool:
    """True if this tensor of hift.pt is published with weight norm."""
    return re.fullmatch(r"(conv_p\w+|ups\.\d+|.*\.convs\d\.\d+|.*\.condnet\.\d+)\.weight", published_name) is not None


def _layout(file: str, module: nn.Module, prefixes: dict[str, str]) -> Layout:
    layout = Layout(file, {}, {})
    for name, tensor in module.state_dict().items():
        layer, _, leaf = name.rpartition(".")
        layout.names[name] = prefixes.get(name) or f"{prefixes[layer]}.{leaf}"
        layout.shapes[layout.names[name]] = tuple(tensor.shape)
    return layout


def _llm_prefixes(config: Config) -> dict[str, str]:
    return {
        "embeddings.speech": "speech_embedding.weight",
        "embeddings.text": "llm.model.model.embed_tokens.weight",
        "decoder.norm": "llm.model.model.norm",
        "decoder.head": "llm_decoder",
        **{
            f"decoder.layers.{index}.{ours}": f"llm.model.model.layers.{index}.{theirs}"
            for index in range(config.llm.layers)
            for ours, theirs in QWEN2_LAYER_NAMES.items()
        },
    }


def _flow_prefixes(config: Config) -> dict[str, str]:
    block = {
        "out": "attn.to_out.0",
        "up": "ff.ff.0.0",
        "down": "ff.ff.2",
        **{name: f"attn.to_{name}" for name in "qkv"},
    }
    dit = {
        "timing.first": "time_embed.time_mlp.0",
        "timing.second": "time_embed.time_mlp.2",
        "timing.final": "norm_out.linear",
        "timing.frequencies": "rotary_embed.inv_freq",
        "estimator.embed": "input_embed.proj",
        "estimator.position.0": "input_embed.conv_pos_embed.conv1.0",
        "estimator.position.1": "input_embed.conv_pos_embed.conv2.0",
        "estimator.project": "proj_out",
    }
    for index in range(config.flow.depth):
        dit[f"timing.blocks.{index}"] = f"transformer_blocks.{index}.attn_norm.linear"
        dit |= {f"estimator.blocks.{index}.{a}": f"transformer_blocks.{index}.{b}" for a, b in block.items()}
    return {
        "encoder.tokens": "input_embedding.weight",
        "encoder.ahead": "pre_lookahead_layer.conv1",
        "encoder.behind": "pre_lookahead_layer.conv2",
        "encoder.speaker": "spk_embed_affine_layer",
        **{ours: f"decoder.estimator.{theirs}" for ours, theirs in dit.items()},
    }


def _vocoder_prefixes(config: Config) -> dict[str, str]:
    vocoder = config.vocoder
    prefixes = {
        "excitation.ahead": "f0_predictor.condnet.0",
        **{f"excitation.behind.{index}": f"f0_predictor.condnet.{2 * index + 2}" for index in range(4)},
        "excitation.pitch": "f0_predictor.classifier",
        "excitation.mix": "m_source.l_linear",
        "hift.first": "conv_pre",
        "hift.last": "conv_post",
    }

    def add_block(ours: str, theirs: str, dilations: list[int]) -> None:
        for unit in range(len(dilations)):
            for number, unit_name in enumerate(("dilated", "plain"), 1):
                prefixes[f"{ours}.{unit_name}.{unit}"] = f"{theirs}.activations{number}.{unit}"
                prefixes[f"{ours}.{unit_name}.{unit}.conv"] = f"{theirs}.convs{number}.{unit}"

    for index, source_dilations in enumerate(vocoder.source_dilations):
        level = f"hift.levels.{index}"
        prefixes |= {f"{level}.up": f"ups.{index}", f"{level}.source": f"source_downs.{index}"}
        add_block(f"{level}.source_block", f"source_resblocks.{index}", source_dilations)
        for block, dilations in enumerate(vocoder.block_dilations):
            add_block(f"{level}.blocks.{block}", f"resblocks.{index * len(vocoder.block_kernels) + block}", dilations)
    return prefixes
