"""One plan for a device's memory, made before any stage loads, so that no share depends on who loads first."""

from __future__ import annotations

import logging
import os
from dataclasses import dataclass

from speechrt.errors import InputError

log = logging.getLogger(__name__)

#: What a process holds outside PyTorch's allocator: its CUDA context, the libraries' kernels and its graphs' programs.
PROCESS_BYTES = 768 << 20
#: The caches take this share of what the networks leave. The rest is for fragmentation and for other programs.
_CACHE_SHARE = 0.75
#: Beside a flow cache, the LLM's slots take at most this share of that.
_SLOT_SHARE = 0.2
#: A server's default `--max-requests`. Any further sequences wait in host memory.
_MAX_SLOTS = 128
_CPU_CACHE_LIMIT_BYTES = 6 << 30


@dataclass(frozen=True)
class MemoryNeeds:
    """What a family's stages take on a GPU, in bytes."""

    weights: int
    #: The graphs' pools and buffers, and the largest calls that run outside them.
    workspace: int
    #: One slot of the LLM's cache. It is 0 where another library manages that cache, which then counts as workspace.
    slot: int
    has_flow_cache: bool


@dataclass(frozen=True)
class MemoryPlan:
    """The sizes of the caches."""

    #: The flow cache's budget; or, in a family that has none, that of the LLM's cache.
    cache_bytes: int
    #: This is None on a CPU, where the slots grow as they are needed.
    kv_slots: int | None = None


def plan_for_cpu(cache_bytes: int | None) -> MemoryPlan:
    ram = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return MemoryPlan(min(_CPU_CACHE_LIMIT_BYTES, ram // 4) if cache_bytes is None else cache_bytes)


def plan_for_gpu(needs: MemoryNeeds, free: int, processes: int, cache_bytes: int | None) -> MemoryPlan:
    """Divides the `free` bytes. `processes` counts those still to start, and `cache_bytes` is the user's budget."""
    left = max(0, free - needs.weights - needs.workspace - max(1, processes) * PROCESS_BYTES)
    if cache_bytes is not None and cache_bytes > left:
        raise InputError(
            f"the cache budget is {_gib(cache_bytes)}, but the GPU has {_gib(left)} left beside the model; "
            "lower --cache-gib, or leave it out"
        )
    budget = int(_CACHE_SHARE * left)
    if needs.has_flow_cache:
        slot_budget = min(int(_SLOT_SHARE * budget), left - (cache_bytes or 0))
    else:
        slot_budget = budget if cache_bytes is None else cache_bytes
    slots = max(1, min(_MAX_SLOTS, slot_budget // max(1, needs.slot)))
    if not needs.has_flow_cache:
        cache_bytes = slots * needs.slot
    elif cache_bytes is None:
        cache_bytes = max(0, budget - slots * needs.slot)
    shares = {"weights": needs.weights, "graphs and workspace": needs.workspace}
    shares |= {f"{slots} LLM slots": slots * needs.slot, "the flow cache": cache_bytes * needs.has_flow_cache}
    planned = ", ".join(f"{_gib(size)} for {name}" for name, size in shares.items() if size)
    log.log(logging.INFO if left else logging.WARNING, "the GPU has %s free, and the plan is %s", _gib(free), planned)
    return MemoryPlan(cache_bytes, slots)


def _gib(size: int) -> str:
    return f"{size / 2**30:.1f} GiB"
