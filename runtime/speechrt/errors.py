"""The errors that reach users. Each message is one line with the cause and the remedy."""

import re

_OUT_OF_MEMORY = re.compile(r"out of memory|can't allocate memory|Failed to allocate|bad_alloc|ALLOC_FAILED")


class SpeechError(Exception):
    """The base of every error that speechrt raises on purpose. Its message gives the cause and the remedy."""


class InputError(SpeechError):
    """A text, a clip or an option cannot be used. The request will fail again until it is corrected."""


class ModelError(SpeechError):
    """A model cannot be found, read, built or run on this machine."""


class VoiceError(ModelError):
    """A stored voice cannot be read or written. A server shows only `public`, which has no voice's name and no path."""

    def __init__(self, message: str, public: str = "the voice cannot be used") -> None:
        super().__init__(message)
        self.public = public


class SynthesisError(SpeechError):
    """A valid request failed while it ran, for example because memory ran out or the engine was closed."""


class BusyError(SynthesisError):
    """A server has no room for the request. It did no work, so the request can be sent again later."""


class UnavailableError(SynthesisError):
    """A server is starting, is stopping or cannot be reached."""


class DeadlineError(SynthesisError):
    """A request took longer than its server allows, or was idle for too long."""


def first_line(error: BaseException) -> str:
    """Returns the start of a library's error, short enough to quote in a message."""
    lines = str(error).strip().splitlines()
    return lines[0][:300] if lines else type(error).__name__


def is_out_of_memory(error: BaseException) -> bool:
    """Returns whether memory ran out, which PyTorch, CUDA, cuBLAS and ONNX Runtime each word differently."""
    return isinstance(error, MemoryError) or _OUT_OF_MEMORY.search(str(error)) is not None
