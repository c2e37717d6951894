"""The published names of CosyVoice2's flow."""

from __future__ import annotations

from speechrt.models.cosyvoice.config import FlowConfig

_ENCODER = {
    "tokens": "input_embedding.weight",
    "speaker": "spk_embed_affine_layer",
    "ahead": "encoder.pre_lookahead_layer.conv1",
    "behind": "encoder.pre_lookahead_layer.conv2",
    **{f"token_entry.{index}": f"encoder.embed.out.{index}" for index in range(2)},
    **{f"frame_entry.{index}": f"encoder.up_embed.out.{index}" for index in range(2)},
    "stretch": "encoder.up_layer.conv",
    "norm": "encoder.after_norm",
    "project": "encoder_proj",
}
_ENCODER_LAYER = {
    "attention_norm": "norm_mha",
    "ff_norm": "norm_ff",
    **{name: f"self_attn.linear_{name}" for name in ("q", "k", "v", "out")},
    "position": "self_attn.linear_pos",
    "content_bias": "self_attn.pos_bias_u",
    "position_bias": "self_attn.pos_bias_v",
    "up": "feed_forward.w_1",
    "down": "feed_forward.w_2",
}
_BLOCK = {
    **{name: f"attn1.to_{name}" for name in "qkv"},
    "out": "attn1.to_out.0",
    "up": "ff.net.0.proj",
    "down": "ff.net.2",
}


def unet_flow_prefixes(config: FlowConfig) -> dict[str, str]:
    """Returns the published name for each of our names, which are of a layer or of a single tensor."""
    assert config.conformer is not None
    encoder = dict(_ENCODER)
    for ours, theirs in (("token_layers", "encoders"), ("frame_layers", "up_encoders")):
        for index in range(getattr(config.conformer, ours)):
            encoder |= {f"{ours}.{index}.{a}": f"encoder.{theirs}.{index}.{b}" for a, b in _ENCODER_LAYER.items()}
    return {
        **{f"encoder.{ours}": theirs for ours, theirs in encoder.items()},
        **{ours: f"decoder.estimator.{theirs}" for ours, theirs in _unet(config).items()},
    }


def _unet(config: FlowConfig) -> dict[str, str]:
    levels = ["down_blocks.0", *(f"mid_blocks.{index}" for index in range(config.unet_levels - 2)), "up_blocks.0"]
    causal = ("block1.block.0", "block2.block.0", "res_conv")
    blocks = [f"{level}.1.{index}" for level in levels for index in range(config.depth // len(levels))]
    lists = {
        "estimator.position": [f"{level}.0.{name}" for level in levels for name in causal]
        + ["down_blocks.0.2", "up_blocks.0.2", "final_block.block.0"],
        "estimator.norms": [f"{level}.0.block{n}.block.2" for level in levels for n in (1, 2)]
        + ["final_block.block.2"],
        "timing.norms": [f"{block}.norm{n}" for block in blocks for n in (1, 3)],
        "timing.levels": [f"{level}.0.mlp.1" for level in levels],
    }
    return {
        "timing.first": "time_mlp.linear_1",
        "timing.second": "time_mlp.linear_2",
        "estimator.project": "final_proj",
        **{f"{ours}.{index}": name for ours, names in lists.items() for index, name in enumerate(names)},
        **{f"estimator.blocks.{i}.{a}": f"{block}.{b}" for i, block in enumerate(blocks) for a, b in _BLOCK.items()},
    }
