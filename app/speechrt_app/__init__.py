"""What a person runs. `load` is the public API; submodules are internal."""

from speechrt_app.loading import load

__all__ = ["load"]
