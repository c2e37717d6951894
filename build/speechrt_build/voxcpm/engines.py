"""What each backend compiles for this family, and how it is verified."""

from speechrt_build.latent.family import EngineBuild

__all__ = ["EngineBuild"]
