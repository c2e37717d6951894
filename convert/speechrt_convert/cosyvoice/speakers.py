"""Reads the voices in upstream's `spk2info.pt`. It holds what the encoders made of each clip, and not the clip."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from speechrt.errors import InputError
from speechrt.formats.model_folder import ModelFolder
from speechrt.models.cosyvoice.config import MAX_SEGMENT_FRAMES, Config, FlowConfig
from speechrt.models.cosyvoice.frontend.stage import encoder_name
from speechrt.models.cosyvoice.voice import VoicePrompt
from speechrt.request import Conditioning
from speechrt.text.tokenizer import TOKENIZER_FILE, TextTokenizer
from speechrt.voices.store import EncodedVoice
from speechrt.voices.transcript import END_OF_PROMPT

#: A log-mel and a speaker vector stay far below this.
_MAX_VALUE = 1e4


def read_speakers(path: Path, model: ModelFolder) -> dict[str, EncodedVoice]:
    try:
        speakers = torch.load(path, "cpu", weights_only=True)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}; check the path") from None
    except Exception:  # Unpickling raises many types of error.
        speakers = None
    entries = speakers.values() if isinstance(speakers, dict) else ()
    if not entries or not all(isinstance(fields, dict) for fields in entries):
        raise InputError(f"{path} is not an intact spk2info.pt of plain tensors; write it with upstream's save_spkinfo")
    config = Config.from_dict(model.config)
    tokenizer = TextTokenizer(model.path / TOKENIZER_FILE)
    voices = {}
    for name, fields in speakers.items():
        try:
            voice = _conditioning(fields, config.flow)
            voices[str(name)] = EncodedVoice(voice, _transcript(fields, tokenizer), encoder_name(model))
        except InputError as error:
            raise InputError(f"{path}: the voice {name!r} {error}; give --model the model that made it") from None
    return voices


def _conditioning(fields: dict[str, Any], flow: FlowConfig) -> Conditioning:
    """Returns one speaker's voice prompt.

    Each field has two names. `add_zero_shot_spk` writes the first, and a fine-tuned speaker has the second or only a
    speaker vector.
    """

    def field(*names: str) -> Tensor:
        return next((value for name in names if isinstance(value := fields.get(name), Tensor)), torch.zeros(0))

    speaker = field("flow_embedding", "embedding").flatten().float()
    tokens = field("flow_prompt_speech_token", "speech_token").flatten()
    mel = field("prompt_speech_feat", "speech_feat")
    if len(speaker) != flow.speaker_dim:
        raise InputError(f"has no speaker vector of {flow.speaker_dim} numbers")
    if mel.numel() and mel.shape[-1:] != (flow.mel_bins,):
        raise InputError(f"has no mel of {flow.mel_bins} bins")
    mel = mel.reshape(-1, flow.mel_bins).float()
    ratio = flow.frames_per_token
    count = min(len(tokens), len(mel) // ratio)
    if abs(len(mel) / ratio - len(tokens)) > 2 or ((tokens < 0) | (tokens >= flow.vocab)).any():
        raise InputError("has speech tokens that are not this model's")
    is_sane = all((values.abs() < _MAX_VALUE).all() for values in (mel, speaker))
    if count * ratio > MAX_SEGMENT_FRAMES // 3 or not is_sane:
        raise InputError("is over 30 s long, or holds NaN or absurd numbers")
    arrays = [tensor.detach().contiguous().numpy() for tensor in (tokens[:count].long(), mel[: count * ratio], speaker)]
    return VoicePrompt(*arrays).as_conditioning("")


def _transcript(fields: dict[str, Any], tokenizer: TextTokenizer) -> str | None:
    text = fields.get("prompt_text")
    if isinstance(text, Tensor):
        text = tokenizer.decode(text.flatten().long().clamp(min=0).tolist())
    return (text.rpartition(END_OF_PROMPT)[2] or None) if isinstance(text, str) else None
