"""The code of the families with a diffusion head, for tests that reach past their family objects."""

from __future__ import annotations

from types import SimpleNamespace

from speechrt.models.vibevoice.model import VibeVoiceModel
from speechrt.models.voxcpm.model import VoxCpmModel
from speechrt_convert.vibevoice import converter as vibevoice_converter
from speechrt_convert.vibevoice import seeded as vibevoice_seeded
from speechrt_convert.voxcpm import converter as voxcpm_converter
from speechrt_convert.voxcpm import seeded as voxcpm_seeded

LATENT_CODE = {
    "voxcpm2": SimpleNamespace(model_class=VoxCpmModel, converter=voxcpm_converter, seeded=voxcpm_seeded),
    "vibevoice": SimpleNamespace(model_class=VibeVoiceModel, converter=vibevoice_converter, seeded=vibevoice_seeded),
}
