"""The work that the benchmark's requests need."""

from speechrt.models.latent.bench import work_of

__all__ = ["work_of"]
