"""Whether a request may start, judged by those in progress. No tensors, no threads, and a clock that tests replace."""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from dataclasses import dataclass

from speechrt.errors import BusyError
from speechrt.request import Request, Voice
from speechrt.speech import Speech
from speechrt_triton.limits import Limits
from speechrt_triton.status_table import Load

#: A caller this far behind is what holds its stream up.
_BEHIND_SECONDS = 10.0
#: The weight that each chunk leaves to those before it, in the measure of throughput.
_MEMORY = 0.95
#: Of the recordings that requests in progress have brought.
_CLIP_BYTES = 512 << 20
# For guessing what a stream will cache.
_TEXT_BYTES_PER_SECOND, _SEGMENT_SECONDS, _NAMED_VOICE_SECONDS = 14, 20, 6


@dataclass(eq=False)
class AdmittedRequest:
    request: Request
    opened_at: float
    first_audio_at: float | None = None
    audio_seconds: float = 0.0
    unread_seconds: float = 0.0
    #: When a listener who played the first chunk at once runs out of audio.
    dry_at: float = 0.0
    underruns: int = 0
    share_at_last_audio: float = 0.0

    @property
    def is_playing(self) -> bool:
        """And waits for nothing but the server."""
        is_timed = self.request.stream and not self.request.live
        return is_timed and self.first_audio_at is not None and self.unread_seconds < _BEHIND_SECONDS


class Admission:
    """Of one front model's requests."""

    def __init__(self, limits: Limits, clock: Callable[[], float] = time.monotonic) -> None:
        self._limits, self._clock = limits, clock
        self._tickets: set[AdmittedRequest] = set()
        # The time that one request has had the server to itself, if all shared it evenly. Audio per unit of that is
        # the server's throughput, however the number of requests changes meanwhile.
        self._share, self._share_at = 0.0, clock()
        self._recent_audio = self._recent_share = 0.0

    def admit(self, request: Request, server: Load, cache_seconds: float, goes_on: bool) -> AdmittedRequest:
        """`server` is the load of all fronts. A request that `goes_on` with admitted speech has only hard limits."""
        limits = self._limits
        if server.requests >= limits.max_requests * (2 if goes_on else 1):
            raise _busy(f"{server.requests} requests are in progress")
        if _clip_bytes(request) and sum(_clip_bytes(ticket.request) for ticket in self._tickets) > _CLIP_BYTES:
            raise _busy("too many long recordings are in progress")
        if not goes_on:
            if server.queue >= limits.max_queue:
                raise _busy(f"{server.queue} requests wait for their first audio")
            if server.requests + 1 > server.ceiling:
                raise _busy("another request would stall the streams that are playing")
            streams = [ticket.request for ticket in self._tickets if ticket.request.stream]
            if request.stream and streams and _cached_seconds([*streams, request]) > cache_seconds:
                raise _busy("the cache has no room for another stream")
        ticket = AdmittedRequest(request, self._advance())
        self._tickets.add(ticket)
        return ticket

    def sent(self, ticket: AdmittedRequest, seconds: float) -> None:
        now = self._advance()
        if ticket.is_playing:
            ticket.underruns += now > ticket.dry_at
            self._recent_audio = _MEMORY * self._recent_audio + seconds
            self._recent_share = _MEMORY * self._recent_share + self._share - ticket.share_at_last_audio
        if ticket.first_audio_at is None:
            ticket.first_audio_at = now
        ticket.audio_seconds += seconds
        ticket.dry_at, ticket.share_at_last_audio = max(ticket.dry_at, now) + seconds, self._share

    def set_unread(self, ticket: AdmittedRequest, seconds: float) -> None:
        """A caller who has paused has that much still to play, and the pause says nothing of the server."""
        now = self._advance()
        if ticket.unread_seconds >= _BEHIND_SECONDS:
            ticket.dry_at, ticket.share_at_last_audio = max(ticket.dry_at, now + ticket.unread_seconds), self._share
        ticket.unread_seconds = seconds

    def leave(self, ticket: AdmittedRequest) -> None:
        self._advance()
        self._tickets.remove(ticket)

    def load(self) -> Load:
        queue = sum(ticket.first_audio_at is None and not ticket.request.live for ticket in self._tickets)
        return Load(len(self._tickets), queue, self._ceiling())

    def _ceiling(self) -> float:
        """Audio in hand makes no room, since the new stream has none. Nor does the gain of a larger batch, until it is
        measured. Where even one stream cannot keep up, there is none to protect."""
        throughput = self._recent_audio / self._recent_share if self._recent_share else 0.0
        can_protect = 0 < self._limits.min_pace <= throughput and any(ticket.is_playing for ticket in self._tickets)
        return throughput / self._limits.min_pace if can_protect else math.inf

    def _advance(self) -> float:
        now = self._clock()
        self._share += (now - self._share_at) / max(1, len(self._tickets))
        self._share_at = now
        return now


def _cached_seconds(streams: list[Request]) -> float:
    """Each voice once, and half of each stream's segment, since streams are at different points of theirs."""
    voices: dict[object, float] = {}
    total = 0.0
    for request in streams:
        if isinstance(voice := request.voice, Voice):
            voices[len(voice.samples), voice.transcript] = len(voice.samples) / voice.sample_rate
        else:
            voices[voice] = _NAMED_VOICE_SECONDS
        spoken = (
            math.inf if request.live or request.source else len(request.text[:1000].encode()) / _TEXT_BYTES_PER_SECOND
        )
        total += 1 + min(spoken, _SEGMENT_SECONDS) / 2
    return total + sum(voices.values())


def _clip_bytes(request: Request) -> int:
    return sum(clip.samples.nbytes for clip in (request.voice, request.source) if isinstance(clip, Voice | Speech))


def _busy(cause: str) -> BusyError:
    return BusyError(f"{cause}; send it again in a second")
