"""The vocabulary of the pipeline.

Data flows forward: Start -> Begin, Segment... -> Begin, Tokens... -> Begin, Mel... -> Opened, Audio..., and
every stage ends a request with exactly one Done or Failed. A voice conversion has Tokens in place of its Segments.
A family that makes latents has Begin, Latents... in place of both Tokens and Mel.
Control messages go to all stages at once.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from speechrt.errors import DeadlineError, InputError, SpeechError, SynthesisError
from speechrt.request import Conditioning, Request
from speechrt.speech import Speech


@dataclass(frozen=True, eq=False)
class Message:
    request_id: str

    def voiced_tokens(self) -> int:
        """How much speech it carries."""
        return 0


@dataclass(frozen=True, eq=False)
class Start(Message):
    request: Request


@dataclass(frozen=True, eq=False)
class Begin(Message):
    """What the stages need to know for the whole request."""

    voice: Conditioning
    stream: bool
    seed: int = 0
    temperature: float = 1.0
    speed: float = 1.0
    trace: bool = False
    #: How long a speech token plays, by which the stages judge who would run dry first.
    token_seconds: float = 0.0


@dataclass(frozen=True, eq=False)
class Prefill(Message):
    """One piece of the text, as the LLM's prefill ids. Segments are synthesised independently."""

    prompt_ids: NDArray[np.int64]
    min_tokens: int
    max_tokens: int
    #: This is one turn of live text: the next `Prefill` goes on from its end, and has only the further ids.
    pauses: bool = False


@dataclass(frozen=True, eq=False)
class Tokens(Message):
    tokens: NDArray[np.int64]
    ends_segment: bool
    truncated: bool = False
    #: The most tokens that may still follow in this segment, as far as its text is known.
    most_left: int = 0

    def voiced_tokens(self) -> int:
        return len(self.tokens)


@dataclass(frozen=True, eq=False)
class Mel(Message):
    mel: NDArray[np.float32]  # [frames, bins]
    tokens: NDArray[np.int64]  # those that these frames voice
    ends_segment: bool
    truncated: bool = False

    def voiced_tokens(self) -> int:
        return len(self.tokens)


@dataclass(frozen=True, eq=False)
class Latents(Message):
    """One step of a family that has no speech tokens. It counts as one."""

    #: [steps, width]. Any before the last are the voice's, which the decoder reads first and does not play.
    latents: NDArray[np.float32]
    ends_segment: bool
    truncated: bool = False

    def voiced_tokens(self) -> int:
        return 1


@dataclass(frozen=True, eq=False)
class Opened(Message):
    """Every stage now knows the request, so none will miss a control message."""


@dataclass(frozen=True, eq=False)
class Audio(Message):
    speech: Speech
    num_tokens: int  # speech tokens voiced since the last Audio; the unit of playback credit

    def voiced_tokens(self) -> int:
        return self.num_tokens


@dataclass(frozen=True, eq=False)
class Done(Message):
    pass


@dataclass(frozen=True, eq=False)
class Failed(Message):
    """Errors travel as data: Triton hangs a caller when an ensemble raises one after a delivered chunk."""

    kind: Literal["input", "internal", "timeout", "cancelled"]
    reason: str

    def exception(self) -> SpeechError:
        return {"input": InputError, "timeout": DeadlineError}.get(self.kind, SynthesisError)(self.reason)


@dataclass(frozen=True, eq=False)
class Control(Message):
    pass


@dataclass(frozen=True, eq=False)
class AppendText(Control):
    text: str


@dataclass(frozen=True, eq=False)
class EndText(Control):
    pass


@dataclass(frozen=True, eq=False)
class Credit(Control):
    """The listener has taken the audio of this many speech tokens in all. The LLM stays a bounded way ahead."""

    played_tokens: int


@dataclass(frozen=True, eq=False)
class Cancel(Control):
    pass
