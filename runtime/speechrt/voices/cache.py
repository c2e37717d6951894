"""A cache of encoded reference clips, keyed by their audio."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import OrderedDict

from speechrt.request import Conditioning, Voice

CACHE_BYTES = 256 << 20


class CachingEncoder(ABC):
    """The base of a family's voice encoder. It keeps the most recently used results within a byte budget."""

    def __init__(self, budget_bytes: int = CACHE_BYTES) -> None:
        self._budget_bytes = budget_bytes
        self._cache: OrderedDict[str, Conditioning] = OrderedDict()
        self.cached_bytes = 0

    def encode(self, voice: Voice) -> Conditioning:
        key = voice.digest
        if key not in self._cache:
            self._cache[key] = self._encode(voice, key)
            self.cached_bytes += self._cache[key].nbytes
        self._cache.move_to_end(key)
        conditioning = self._cache[key]
        while self.cached_bytes > self._budget_bytes:
            self.cached_bytes -= self._cache.popitem(last=False)[1].nbytes
        return conditioning

    @abstractmethod
    def _encode(self, voice: Voice, key: str) -> Conditioning: ...
