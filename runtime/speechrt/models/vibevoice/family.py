"""The family's stages, in pipeline order."""

from speechrt.models.latent.family import Family
from speechrt.models.vibevoice.frontend_stage import ABILITIES, FrontendStage
from speechrt.models.vibevoice.model import VibeLoop

__all__ = ["ABILITIES", "FAMILY", "NETWORK_REVISIONS", "STAGES", "memory_needs", "tokens_per_second"]

NETWORK_REVISIONS = {"torch": 1, "onnx": 1, "tensorrt": 1}
FAMILY = Family(VibeLoop, FrontendStage)
STAGES, memory_needs, tokens_per_second = FAMILY.stages, FAMILY.memory_needs, FAMILY.tokens_per_second
