"""What each backend compiles for this family, and how it is verified."""

__all__ = ["EngineBuild"]
