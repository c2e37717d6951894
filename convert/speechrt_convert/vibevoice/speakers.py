"""Reads one of the makers' voice presets: the LLMs' keys and values after a prompt, pickled inside two classes."""

from __future__ import annotations

from collections import OrderedDict
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from speechrt.errors import InputError
from speechrt.formats.files import stem_of
from speechrt.formats.model_folder import ModelFolder
from speechrt.models.latent.stacks import StackSizes
from speechrt.models.vibevoice.config import Config
from speechrt.request import Conditioning
from speechrt.voices.store import MAX_CLIP_BYTES, EncodedVoice


class _Inert:
    """A stand-in for a pickled class. It takes the pickled attributes, and runs none of that class's code."""


_STAND_INS: list[Any] = [
    (lambda *fields: OrderedDict(), "transformers.modeling_outputs.BaseModelOutputWithPast"),
    (_Inert, "transformers.cache_utils.DynamicCache"),
]


def read_speakers(path: Path, model: ModelFolder) -> dict[str, EncodedVoice]:
    config = Config.from_dict(model.config)
    try:
        with torch.serialization.safe_globals(_STAND_INS):
            preset = torch.load(path, "cpu", weights_only=True)
        tensors = {
            "text": _cache(preset["lm"], config.text),
            "speech": _cache(preset["tts_lm"], config.speech),
            "unguided": _cache(preset["neg_tts_lm"], config.speech),
            "state": preset["neg_tts_lm"]["last_hidden_state"][0, -1].reshape(config.speech.hidden).float(),
        }
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}; check the path") from None
    except InputError as error:
        raise InputError(f"{path} {error}; give --model the model that made it") from None
    except Exception:  # Unpickling raises many types of error.
        raise InputError(f"{path} is not an intact VibeVoice preset of plain tensors; download it again") from None
    longest = max(tensors[name].shape[2] for name in ("text", "unguided"))
    if longest > tensors["speech"].shape[2] or not all(tensor.isfinite().all() for tensor in tensors.values()):
        raise InputError(f"{path} holds NaN, or caches whose lengths do not fit; download it again")
    voice = Conditioning("", {name: tensor.detach().contiguous().numpy() for name, tensor in tensors.items()})
    return {stem_of(path): EncodedVoice(voice, None, config.preset_layout)}


def _cache(output: Any, sizes: StackSizes) -> Tensor:
    cache = output["past_key_values"]
    planes = [plane for pair in zip(cache.key_cache, cache.value_cache, strict=True) for plane in pair]
    shape = 1, sizes.kv_heads, planes[0].shape[2], sizes.head_dim
    if len(planes) != 2 * sizes.layers or any(plane.shape != shape for plane in planes):
        raise InputError("is for a model of other sizes")
    if 4 * len(planes) * planes[0].numel() > MAX_CLIP_BYTES // 2:
        raise InputError("is too long to be saved")
    return torch.cat(planes).float()
