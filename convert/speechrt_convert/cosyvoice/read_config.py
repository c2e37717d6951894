"""Reads a checkpoint's YAML and Qwen2 config into our `Config`."""

from __future__ import annotations

import reprlib
from dataclasses import replace
from pathlib import Path
from typing import Any

from speechrt.audio.features import MelConfig
from speechrt.errors import ModelError
from speechrt.llm.sampler import RasConfig
from speechrt.models.cosyvoice.config import Config, ConformerConfig, FlowConfig, LlmConfig, VocoderConfig
from speechrt_convert.fields import MAX_SIZE, read_json
from speechrt_convert.hyperyaml import HyperYaml

V2, V3 = "cosyvoice2", "cosyvoice3"
QWEN_FOLDER = "CosyVoice-BlankEN"

# These are fixed by the architecture, and appear in none of its files.
_CONTROL_IDS = 200
_SILENT_TOKENS = [1, 2, 28, 29, 55, 248, 494, 2241, 2242, 2322, 2323]
_POSITION_KERNEL, _POSITION_GROUPS = 31, 16
_TIME_DIM = 256
_EULER_STEPS = 10
_CONFORMER_FRAME_LAYERS = 4
_V2_LOOKAHEAD = 3
_ESTIMATOR = "flow.decoder.estimator."


def marker_file(family: str) -> str:
    return f"{family}.yaml"


def read_config(folder: Path, end_of_prompt_id: int, family: str = V3) -> Config:
    yaml = HyperYaml(folder / marker_file(family))
    rate = yaml.size("sample_rate")
    mel = MelConfig(
        bins=yaml.size("feat_extractor.num_mels"),
        fft_size=yaml.size("feat_extractor.n_fft"),
        window=yaml.size("feat_extractor.win_size"),
        hop=yaml.size("feat_extractor.hop_size"),
        low_hz=yaml.number("feat_extractor.fmin"),
        high_hz=yaml.number("feat_extractor.fmax") if yaml.get("feat_extractor.fmax") else rate / 2,
    )
    llm = _llm(yaml, folder / QWEN_FOLDER / "config.json", end_of_prompt_id)
    if family == V2:
        config = Config(rate, mel, _as_v2(llm), _unet_flow(yaml), _vocoder(yaml, is_causal=False))
    else:
        config = Config(rate, mel, llm, _dit_flow(yaml), _vocoder(yaml, is_causal=True))
    flow, vocoder = config.flow, config.vocoder
    per_level: list[list[Any]] = [vocoder.upsample_rates, vocoder.upsample_kernels]
    per_level += [vocoder.source_kernels, vocoder.source_dilations]
    for holds, rule in (
        (yaml.get("flow.decoder.cfm_params.content.t_scheduler") == "cosine", "t_scheduler is cosine"),
        (rate != 22_050, "sample_rate is not 22050, where HiFT has another excitation"),
        (llm.speech_tokens == flow.vocab, "llm.speech_token_size equals flow.vocab_size"),
        (llm.heads % llm.kv_heads == 0, "the LLM's key-value heads divide its heads"),
        (mel.bins == flow.mel_bins == vocoder.mel_bins, "the mel has the same number of bins throughout"),
        (mel.hop == vocoder.frame_samples, "hop_size equals the product of upsample_rates and hop_len"),
        (flow.block_frames % flow.frames_per_token == 0, "static_chunk_size is a multiple of token_mel_ratio"),
        (flow.dim % flow.position_groups == 0, f"the estimator's dim is a multiple of {flow.position_groups}"),
        (vocoder.fft_size % (2 * vocoder.hop) == 0, "hift's n_fft is a multiple of twice hop_len"),
        (len({len(values) for values in per_level}) == 1, "hift's lists have one entry per upsampling"),
        (not flow.conformer or flow.conformer.dim % flow.conformer.heads == 0, "the encoder's heads divide its size"),
        (len(vocoder.block_kernels) == len(vocoder.block_dilations), "hift has dilations for each resblock kernel"),
    ):
        if not holds:
            raise _unsupported(yaml, rule)
    return config


def _unsupported(yaml: HyperYaml, rule: str) -> ModelError:
    return ModelError(f"{yaml.path} is not supported; speechrt needs a model in which {rule}")


def _llm(yaml: HyperYaml, path: Path, end_of_prompt_id: int) -> LlmConfig:
    qwen = read_json(path)
    sounds = yaml.size("llm.speech_token_size")
    rope = qwen.get("rope_parameters") or qwen.get("rope_scaling") or {}
    has_plain_rope = isinstance(rope, dict) and rope.get("rope_type", rope.get("type", "default")) == "default"
    if not has_plain_rope or qwen.get("use_sliding_window"):
        raise ModelError(f"{path} asks for scaled rotary or a sliding window; only plain Qwen2 is supported")
    if qwen.get("hidden_act", "silu") != "silu":
        raise ModelError(f"{path} asks for the activation {qwen['hidden_act']}; only plain Qwen2 is supported")

    def positive(key: str, types: Any = int, within: dict[str, Any] = qwen) -> Any:
        if not isinstance(within[key], types) or not 0 < within[key] < MAX_SIZE:
            raise ModelError(f"{path}: {key} is {reprlib.repr(within[key])}; it must be a positive number")
        return within[key]

    try:
        hidden, heads = positive("hidden_size"), positive("num_attention_heads")
        return LlmConfig(
            hidden=hidden,
            layers=positive("num_hidden_layers"),
            heads=heads,
            kv_heads=positive("num_key_value_heads"),
            head_dim=positive("head_dim") if qwen.get("head_dim") else hidden // heads,
            intermediate=positive("intermediate_size"),
            norm_eps=positive("rms_norm_eps", int | float),
            rope_theta=positive("rope_theta", int | float, rope if rope.get("rope_theta") else qwen),
            text_vocab=positive("vocab_size"),
            speech_vocab=sounds + _CONTROL_IDS,
            speech_tokens=sounds,
            start_id=sounds,
            task_id=sounds + 2,
            fill_id=sounds + 3,
            end_of_prompt_id=end_of_prompt_id,
            silent_tokens=[token for token in _SILENT_TOKENS if token < sounds],
            sampling=RasConfig(
                top_p=yaml.number("llm.sampling.top_p", 0.8),
                top_k=yaml.size("llm.sampling.top_k", 25),
                window=yaml.size("llm.sampling.win_size", 10),
                repeat_share=yaml.number("llm.sampling.tau_r", 0.1),
            ),
        )
    except KeyError as error:
        raise ModelError(f"{path} has no {error.args[0]}; use the Qwen2 config that the LLM was trained with") from None


def _as_v2(llm: LlmConfig) -> LlmConfig:
    """Returns the config with CosyVoice2's ids.

    Its start and task embeddings are published apart. Here they take the rows of two stop ids, which are never read.
    """
    llm = replace(llm, silent_tokens=[], has_head_bias=True, has_system_prompt=False)
    return replace(llm, speech_vocab=llm.start_id + 3, task_id=llm.start_id + 1, fill_id=llm.start_id + 2)


def _flow(yaml: HyperYaml, **fields: Any) -> FlowConfig:
    return FlowConfig(
        vocab=yaml.size("flow.vocab_size"),
        mel_bins=yaml.size("flow.output_size"),
        speaker_dim=yaml.size("flow.spk_embed_dim"),
        frames_per_token=yaml.size("flow.token_mel_ratio"),
        block_frames=yaml.size(_ESTIMATOR + "static_chunk_size"),
        steps=_EULER_STEPS,
        guidance=yaml.number("flow.decoder.cfm_params.content.inference_cfg_rate"),
        **fields,
    )


def _unet_flow(yaml: HyperYaml) -> FlowConfig:
    dim, *more = yaml.sizes(_ESTIMATOR + "channels")
    levels = yaml.size(_ESTIMATOR + "num_mid_blocks") + 2
    if more:
        raise _unsupported(yaml, "the estimator has one width")
    for key, value in {
        _ESTIMATOR + "act_fn": "gelu",
        _ESTIMATOR + "static_chunk_size": 2 * yaml.size("flow.encoder.static_chunk_size"),
        "flow.token_mel_ratio": 2,
        "flow.pre_lookahead_len": _V2_LOOKAHEAD,
        "flow.encoder.normalize_before": True,
        "flow.encoder.pos_enc_layer_type": "rel_pos_espnet",
    }.items():
        if yaml.get(key, value) != value:
            raise _unsupported(yaml, f"{key} is {value}")
    keys = ("output_size", "attention_heads", "linear_units", "num_blocks")
    encoder_dim, heads, ff_dim, token_layers = (yaml.size(f"flow.encoder.{key}") for key in keys)
    return _flow(
        yaml,
        lookahead_tokens=_V2_LOOKAHEAD,
        lookahead_channels=encoder_dim,
        dim=dim,
        depth=levels * yaml.size(_ESTIMATOR + "n_blocks"),
        heads=yaml.size(_ESTIMATOR + "num_heads"),
        head_dim=yaml.size(_ESTIMATOR + "attention_head_dim"),
        ff_dim=4 * dim,
        position_kernel=3,
        position_groups=1,
        time_dim=yaml.size(_ESTIMATOR + "in_channels"),
        conformer=ConformerConfig(encoder_dim, heads, ff_dim, token_layers, _CONFORMER_FRAME_LAYERS),
        unet_levels=levels,
    )


def _dit_flow(yaml: HyperYaml) -> FlowConfig:
    return _flow(
        yaml,
        lookahead_tokens=yaml.size("flow.pre_lookahead_layer.pre_lookahead_len"),
        lookahead_channels=yaml.size("flow.pre_lookahead_layer.channels"),
        dim=yaml.size(_ESTIMATOR + "dim"),
        depth=yaml.size(_ESTIMATOR + "depth"),
        heads=yaml.size(_ESTIMATOR + "heads"),
        head_dim=yaml.size(_ESTIMATOR + "dim_head"),
        ff_dim=int(yaml.size(_ESTIMATOR + "dim") * yaml.number(_ESTIMATOR + "ff_mult")),
        position_kernel=_POSITION_KERNEL,
        position_groups=_POSITION_GROUPS,
        time_dim=_TIME_DIM,
    )


def _vocoder(yaml: HyperYaml, is_causal: bool) -> VocoderConfig:
    return VocoderConfig(
        mel_bins=yaml.size("hift.in_channels"),
        channels=yaml.size("hift.base_channels"),
        lookahead_frames=yaml.size("hift.conv_pre_look_right") if is_causal else _V2_LOOKAHEAD,
        upsample_rates=yaml.sizes("hift.upsample_rates"),
        upsample_kernels=yaml.sizes("hift.upsample_kernel_sizes"),
        block_kernels=yaml.sizes("hift.resblock_kernel_sizes"),
        block_dilations=yaml.size_lists("hift.resblock_dilation_sizes"),
        source_kernels=yaml.sizes("hift.source_resblock_kernel_sizes"),
        source_dilations=yaml.size_lists("hift.source_resblock_dilation_sizes"),
        fft_size=yaml.size("hift.istft_params.n_fft"),
        hop=yaml.size("hift.istft_params.hop_len"),
        slope=yaml.number("hift.lrelu_slope"),
        limit=yaml.number("hift.audio_limit"),
        f0_channels=yaml.size("hift.f0_predictor.cond_channels"),
        harmonics=yaml.size("hift.nb_harmonics") + 1,
        sine_amplitude=yaml.number("hift.nsf_alpha"),
        voiced_noise=yaml.number("hift.nsf_sigma"),
        voiced_above_hz=yaml.number("hift.nsf_voiced_threshold"),
        is_causal=is_causal,
    )
