"""The commands, the server and `load`. Only `load` is public API; the submodules are internal."""

from speechrt_app.loading import load

__all__ = ["load"]
