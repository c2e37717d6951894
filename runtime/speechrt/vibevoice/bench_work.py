"""The work that the benchmark's requests need."""

from speechrt.latent.bench_work import work_of

__all__ = ["work_of"]
