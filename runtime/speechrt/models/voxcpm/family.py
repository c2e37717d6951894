"""The family's stages, in pipeline order."""

from speechrt.models.latent.family import LatentFamily
from speechrt.models.voxcpm.frontend_stage import VoxCpmFrontend
from speechrt.models.voxcpm.model import VoxCpmModel

__all__ = ["ABILITIES", "FAMILY", "NETWORK_REVISIONS", "STAGES", "memory_needs", "tokens_per_second"]

NETWORK_REVISIONS = {"torch": 1, "onnx": 1, "tensorrt": 1}
FAMILY = LatentFamily(VoxCpmModel, VoxCpmFrontend)
STAGES, memory_needs, tokens_per_second = FAMILY.stages, FAMILY.memory_needs, FAMILY.tokens_per_second
