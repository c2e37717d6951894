"""Maps VibeVoice-Realtime's published tensors to ours."""

from __future__ import annotations

import torch
from torch import Tensor

from speechrt.models.vibevoice.config import TIME_DIM, Config
from speechrt_convert.latent.layout import Layout

_KERNEL = 7
_HEAD, _DECODER = "model.prediction_head", "model.acoustic_tokenizer.decoder"


def model_layout(config: Config, frequencies: Tensor) -> Layout:
    layout = Layout()
    hidden, dim = config.speech.hidden, config.latent_dim
    layout.stack("llm_text", "model.language_model", config.text, frequencies, has_bias=True)
    layout.stack("llm_speech", "model.tts_language_model", config.speech, frequencies, has_bias=True)
    layout.copy("llm_speech.norm", "model.tts_language_model.norm.weight", hidden)
    layout.copy("loop.text", "model.language_model.embed_tokens.weight", config.vocab, hidden)
    layout.expect("model.tts_language_model.embed_tokens.weight", config.vocab, hidden)  # The model never reads it.
    layout.copy("loop.kinds", "model.tts_input_types.weight", 2, hidden)
    layout.copy("loop.connect.norm", "model.acoustic_connector.norm.weight", hidden)
    for ours, published, outputs, inputs in (
        ("loop.connect.0", "model.acoustic_connector.fc1", hidden, dim),
        ("loop.connect.1", "model.acoustic_connector.fc2", hidden, hidden),
        ("loop.stop.0", "tts_eos_classifier.fc1", hidden, hidden),
        ("loop.stop.1", "tts_eos_classifier.fc2", 1, hidden),
        ("loop.condition", f"{_HEAD}.cond_proj", hidden, hidden),
        ("loop.time.0", f"{_HEAD}.t_embedder.mlp.0", hidden, TIME_DIM),
        ("loop.time.1", f"{_HEAD}.t_embedder.mlp.2", hidden, hidden),
        ("head.noisy", f"{_HEAD}.noisy_images_proj", hidden, dim),
        ("head.out", f"{_HEAD}.final_layer.linear", dim, hidden),
    ):
        layout.linear(ours, {published: outputs}, inputs, has_bias=not published.startswith(_HEAD))
    modulations = {}
    for index in range(config.head_layers):
        layout.gated(f"head.{index}", f"{_HEAD}.layers.{index}.ffn", hidden, config.head_intermediate)
        layout.copy(f"head.{index}.norm", f"{_HEAD}.layers.{index}.norm.weight", hidden)
        modulations[f"{_HEAD}.layers.{index}.adaLN_modulation.1"] = 3 * hidden
    modulations[f"{_HEAD}.final_layer.adaLN_modulation.1"] = 2 * hidden
    layout.linear("head.modulation", modulations, hidden, has_bias=False)
    _add_decoder(layout, config)
    return layout


def _add_decoder(layout: Layout, config: Config) -> None:
    channels = config.decoder_channels

    def scaled(ours: str, published: str, gamma: str, *shape: int) -> None:
        scale = layout.expect(gamma, shape[0])
        for name, sizes in (("weight", shape), ("bias", shape[:1])):
            layout.derive(f"{ours}.{name}", _rows_scaled, layout.expect(f"{published}.{name}", *sizes), scale)

    layout.derive("decoder.scale", torch.clone, layout.expect("model.speech_scaling_factor"))
    layout.derive("decoder.shift", torch.clone, layout.expect("model.speech_bias_factor"))
    ups = f"{_DECODER}.upsample_layers"
    layout.convolution("decoder.first", f"{ups}.0.0.conv.conv", channels, config.latent_dim, _KERNEL)
    for level, depth in enumerate(config.decoder_depths):
        if level:
            stride = config.decoder_rates[level - 1]
            layout.upsampling(f"decoder.{level}.up", f"{ups}.{level}.0.convtr.convtr", channels, channels // 2, stride)
            channels //= 2
        for index in range(depth):
            block, theirs = f"decoder.{level}.{index}", f"{_DECODER}.stages.{level}.{index}"
            layout.copy(f"{block}.mix_norm", f"{theirs}.norm.weight", channels)
            layout.copy(f"{block}.ff_norm", f"{theirs}.ffn_norm.weight", channels)
            scaled(f"{block}.mix", f"{theirs}.mixer.conv.conv.conv", f"{theirs}.gamma", channels, 1, _KERNEL)
            layout.linear(f"{block}.up", {f"{theirs}.ffn.linear1": 4 * channels}, channels)
            scaled(f"{block}.down", f"{theirs}.ffn.linear2", f"{theirs}.ffn_gamma", channels, 4 * channels)
    layout.convolution("decoder.last", f"{_DECODER}.head.conv.conv", 1, channels, _KERNEL)


def _rows_scaled(tensor: Tensor, scales: Tensor) -> Tensor:
    return tensor.float() * scales.float().view(-1, *[1] * (tensor.ndim - 1))
