"""Maps VoxCPM2's published tensors to ours."""

from __future__ import annotations

from functools import partial

import torch
from torch import Tensor

from speechrt.models.voxcpm.config import DILATIONS, Config
from speechrt_convert.latent.layout import Layout

_KERNEL = 7


def model_layout(config: Config, frequencies: Tensor) -> Layout:
    layout = Layout()
    hidden, dit, encoder, dim = config.base.hidden, config.dit.hidden, config.encoder.hidden, config.latent_dim
    estimator = "feat_decoder.estimator"
    for ours, published, sizes, rotary in (
        ("llm_base", "base_lm", config.base, frequencies),
        ("llm_residual", "residual_lm", config.residual, 0 * frequencies),  # It has no rotary embedding.
        ("patch_encoder", "feat_encoder.encoder", config.encoder, frequencies),
        ("head", f"{estimator}.decoder", config.dit, frequencies),
    ):
        layout.stack(ours, published, sizes, rotary)
        layout.copy(f"{ours}.norm", f"{published}.norm.weight", sizes.hidden)
    layout.copy("loop.text", "base_lm.embed_tokens.weight", config.vocab, hidden)
    layout.derive("patch_encoder.summary", torch.flatten, layout.expect("feat_encoder.special_token", 1, 1, 1, encoder))
    for ours, published, outputs, inputs in (
        ("patch_encoder.in", "feat_encoder.in_proj", encoder, dim),
        ("patch_encoder.out", "enc_to_lm_proj", hidden, encoder),
        ("head.noisy", f"{estimator}.in_proj", dit, dim),
        ("head.previous", f"{estimator}.cond_proj", dit, dim),
        ("head.out", f"{estimator}.out_proj", dim, dit),
        *((f"loop.time.{n}", f"{estimator}.time_mlp.linear_{n + 1}", dit, dit) for n in range(2)),
        *((f"loop.interval.{n}", f"{estimator}.delta_time_mlp.linear_{n + 1}", dit, dit) for n in range(2)),
        ("loop.quantise.0", "fsq_layer.in_proj", config.quantised_dim, hidden),
        ("loop.quantise.1", "fsq_layer.out_proj", hidden, config.quantised_dim),
        ("loop.from_base", "lm_to_dit_proj", dit, hidden),
        ("loop.from_residual", "res_to_dit_proj", dit, hidden),
        ("loop.fuse", "fusion_concat_proj", hidden, 2 * hidden),
        ("loop.stop.0", "stop_proj", hidden, hidden),
    ):
        layout.linear(ours, {published: outputs}, inputs)
    layout.linear("loop.stop.1", {"stop_head": 2}, hidden, has_bias=False)
    return layout


def vae_layout(config: Config, rate_bounds: list[int]) -> Layout:
    """Returns the VAE's layout, with weight norm folded.

    The decoder has a scale and a shift for each range of output rates that `rate_bounds` separates. Only those for this
    model's rate are kept.
    """
    layout = Layout()
    dim = config.latent_dim

    def snake(ours: str, published: str, channels: int) -> None:
        layout.derive(ours, torch.flatten, layout.expect(f"{published}.alpha", 1, channels, 1))

    def as_linear(ours: str, published: str, *shape: int) -> None:
        layout.derive(f"{ours}.weight", lambda w: w.mT.flatten(1), layout.expect(f"{published}.weight", *shape))
        layout.copy(f"{ours}.bias", f"{published}.bias", shape[0])

    def units(ours: str, published: str, first: int, channels: int) -> None:
        for index in range(len(DILATIONS)):
            block, theirs = f"{ours}.{index}", f"{published}.{first + index}.block"
            snake(f"{block}.first", f"{theirs}.0", channels)
            layout.convolution(f"{block}.mix", f"{theirs}.1", channels, 1, _KERNEL)
            snake(f"{block}.second", f"{theirs}.2", channels)
            as_linear(f"{block}.out", f"{theirs}.3", channels, channels, 1)

    channels = config.vae_encoder_dim
    layout.convolution("vae_encoder.first", "encoder.block.0", channels, 1, _KERNEL)
    for level, stride in enumerate(config.vae_encoder_rates):
        block, theirs = f"vae_encoder.{level}", f"encoder.block.{level + 1}.block"
        units(block, theirs, 0, channels)
        snake(f"{block}.snake", f"{theirs}.3", channels)
        as_linear(f"{block}.down", f"{theirs}.4", 2 * channels, channels, 2 * stride)
        channels *= 2
    layout.convolution("vae_encoder.last", "encoder.fc_mu", dim, channels, 3)
    layout.expect("encoder.fc_logvar.weight", dim, channels, 3)
    layout.expect("encoder.fc_logvar.bias", dim)

    layout.expect("decoder.sr_bin_boundaries", len(rate_bounds))
    row_for_rate = partial(torch.select_copy, dim=0, index=sum(bound < config.sample_rate for bound in rate_bounds))
    layout.convolution("decoder.mix", "decoder.model.0", dim, 1, _KERNEL)
    channels = config.vae_decoder_dim
    as_linear("decoder.widen", "decoder.model.1", channels, dim, 1)
    for level, stride in enumerate(config.vae_decoder_rates):
        block, theirs = f"decoder.{level}", f"decoder.model.{level + 2}.block"
        for ours, name in (("scale", "scale"), ("shift", "bias")):
            table = f"decoder.sr_cond_model.{level + 2}.{name}_embed.weight"
            layout.derive(f"{block}.{ours}", row_for_rate, layout.expect(table, len(rate_bounds) + 1, channels))
        snake(f"{block}.snake", f"{theirs}.0", channels)
        layout.upsampling(f"{block}.up", f"{theirs}.1", channels, channels // 2, stride)
        channels //= 2
        units(block, theirs, 2, channels)
    snake("decoder.snake", f"decoder.model.{len(config.vae_decoder_rates) + 2}", channels)
    layout.convolution("decoder.last", f"decoder.model.{len(config.vae_decoder_rates) + 3}", 1, channels, _KERNEL)
    return layout
