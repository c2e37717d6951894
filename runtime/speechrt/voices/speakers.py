"""The speakers that came with a model's checkpoint, which are stored in its folder as tensors with no clip."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping

from safetensors.numpy import save

from speechrt.formats.model_folder import SPEAKERS_FILE, ModelFolder
from speechrt.request import Conditioning
from speechrt.voices.store import EncodedVoice


def pack_speakers(voices: Mapping[str, EncodedVoice]) -> bytes:
    """Returns the content of a model's `SPEAKERS_FILE`."""
    named = ((_prefix(name), voice.conditioning.tensors) for name, voice in voices.items())
    return save({prefix + key: array for prefix, tensors in named for key, array in tensors.items()})


def speaker_voice(model: ModelFolder, name: str) -> EncodedVoice:
    """Reads one of the speakers that `model.speakers` names."""
    arrays = {key: tensor.numpy().copy() for key, tensor in model.tensors(SPEAKERS_FILE, _prefix(name)).items()}
    key = hashlib.sha256(save(arrays)).hexdigest()
    return EncodedVoice(Conditioning(key, arrays), model.speakers[name], encoder=model.family)


def _prefix(name: str) -> str:
    """The name is in hexadecimal, so that no speaker's prefix can begin another's."""
    return f"{name.encode().hex()}."
