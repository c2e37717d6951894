"""The requests that a benchmark sends."""

from __future__ import annotations

from dataclasses import dataclass, replace

from speechrt.errors import InputError
from speechrt.request import MAX_CLIP_SECONDS, Request
from speechrt_client import load_generator
from speechrt_client.load_generator import Speak, Timeline

WARM_UP_SECONDS = 1.5
_MAX_SECONDS = 60
_POISSON_REQUESTS = 100


@dataclass(frozen=True)
class Workload:
    """The length, number and arrival pattern of a run's requests. Each field is the flag of the same name."""

    #: The length of each segment's speech.
    seconds: float = 4.0
    prompt_seconds: float = 3.0
    concurrency: int = 1
    #: The total number of requests. The default is one for each concurrent stream, or 100 with `rate`.
    requests: int | None = None
    #: Poisson arrivals per second, in place of a fixed concurrency.
    rate: float | None = None
    segments: int = 1

    def __post_init__(self) -> None:
        if not 0.1 <= self.seconds <= _MAX_SECONDS:
            raise InputError(f"--seconds is {self.seconds}; use 0.1 to {_MAX_SECONDS}, which is one segment")
        if not 0 <= self.prompt_seconds <= MAX_CLIP_SECONDS:
            raise InputError(f"--prompt-seconds is {self.prompt_seconds}; use 0 to {MAX_CLIP_SECONDS:g}")
        if self.rate is not None and not 1e-3 <= self.rate <= 1e4:
            raise InputError(f"--rate is {self.rate}; use 0.001 to 10000 requests per second")
        for name in ("concurrency", "requests", "segments"):
            if (count := getattr(self, name)) is not None and count < 1:
                raise InputError(f"--{name} is {count}; use 1 or more")
        if self.count < self.concurrency:
            raise InputError(f"{self.count} requests cannot make {self.concurrency} streams at once; raise --requests")

    @property
    def count(self) -> int:
        return self.requests or (_POISSON_REQUESTS if self.rate else self.concurrency)

    def in_segments(self, request: Request, warm_up: bool = False) -> Request:
        """Returns the request with its text repeated as one paragraph per segment. A warm-up gets one paragraph."""
        if self.segments == 1:
            return request
        return replace(request, text="\n\n".join([request.text] * (1 if warm_up else self.segments)), normalize=True)

    def run(self, speak: Speak) -> list[Timeline]:
        if self.rate:
            return load_generator.open_loop(speak, load_generator.poisson_times(self.rate, self.count))
        return load_generator.closed_loop(speak, self.concurrency, self.count)
