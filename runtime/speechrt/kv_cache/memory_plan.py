"""Divides a device's memory before any stage loads, so that no stage's share depends on the order of loading."""

from __future__ import annotations

import logging
import os
from dataclasses import dataclass

from speechrt.errors import InputError

log = logging.getLogger(__name__)

#: A process holds this much outside PyTorch's allocator, for its CUDA context, library kernels and graph programs.
PROCESS_BYTES = 768 << 20
#: The caches take this share of what the networks leave. The rest is for fragmentation and for other programs.
_CACHE_SHARE = 0.75
#: Beside a flow cache, the LLM's slots take at most this share of the caches' budget.
_SLOT_SHARE = 0.2
#: The most slots, which equals a server's default `--max-requests`. Any further sequences wait in host memory.
_MAX_SLOTS = 128
_CPU_CACHE_LIMIT_BYTES = 6 << 30


@dataclass(frozen=True)
class MemoryNeeds:
    """The GPU memory that a family's stages need, in bytes."""

    weights: int
    #: The memory for the graphs' pools and buffers, and for the largest calls that run outside graphs.
    workspace: int
    #: The size of one slot of the LLM's cache. It is 0 if another library manages that cache, which is then workspace.
    slot: int
    has_flow_cache: bool


@dataclass(frozen=True)
class MemoryPlan:
    """The sizes of the caches."""

    #: The flow cache's budget. In a family that has no flow cache, it is the budget of the LLM's cache.
    cache_bytes: int
    #: The number of slots in the LLM's cache. It is None on a CPU, where the slots grow as they are needed.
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
    slot_bytes = slots * needs.slot
    if not needs.has_flow_cache:
        cache_bytes = slot_bytes
    elif cache_bytes is None:
        cache_bytes = max(0, budget - slot_bytes)
    shares = {"weights": needs.weights, "graphs and workspace": needs.workspace, f"{slots} LLM slots": slot_bytes}
    shares["the flow cache"] = cache_bytes if needs.has_flow_cache else 0
    planned = ", ".join(f"{_gib(size)} for {name}" for name, size in shares.items() if size)
    log.log(logging.INFO if left else logging.WARNING, "the GPU has %s free, and the plan is %s", _gib(free), planned)
    return MemoryPlan(cache_bytes, slots)


def _gib(size: int) -> str:
    return f"{size / 2**30:.1f} GiB"
