"""The speechrt library. The names below are its public API; submodules are internal."""

from speechrt.engine import Engine
from speechrt.errors import BusyError, InputError, ModelError, SpeechError, SynthesisError
from speechrt.request import Voice
from speechrt.speech import Speech
from speechrt.stream import Stream

__all__ = [
    "BusyError",
    "Engine",
    "InputError",
    "ModelError",
    "Speech",
    "SpeechError",
    "Stream",
    "SynthesisError",
    "Voice",
]
