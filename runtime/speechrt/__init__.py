"""The speechrt library. The names below are its public API; submodules are internal."""

from speechrt.engine import Engine
from speechrt.errors import (
    BusyError,
    DeadlineError,
    InputError,
    ModelError,
    SpeechError,
    SynthesisError,
    UnavailableError,
)
from speechrt.request import Voice
from speechrt.speech import Speech
from speechrt.stream import Stream

__all__ = [
    "BusyError",
    "DeadlineError",
    "Engine",
    "InputError",
    "ModelError",
    "Speech",
    "SpeechError",
    "Stream",
    "SynthesisError",
    "UnavailableError",
    "Voice",
]
