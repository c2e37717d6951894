"""VibeVoice-Realtime's `FamilyBuilder`, which uses the build that the latent families share."""

from __future__ import annotations

from functools import partial

from speechrt.models.vibevoice.model import VibeVoiceModel
from speechrt_build.latent.engine_build import LatentBuild
from speechrt_build.spec import FamilyBuilder

FAMILY = FamilyBuilder(partial(LatentBuild, VibeVoiceModel))
