"""Errors that are meant for users: each message is one line with the cause and the remedy."""

import re

_OUT_OF_MEMORY = re.compile(r"out of memory|can't allocate memory|Failed to allocate|bad_alloc|ALLOC_FAILED")


class SpeechError(Exception):
    """Base of every error that speechrt raises on purpose."""


class InputError(SpeechError):
    """Text, audio or an option cannot be used."""


class ModelError(SpeechError):
    """A model cannot be found, read, built or run on this machine."""


class SynthesisError(SpeechError):
    """A valid request failed while it ran."""


class BusyError(SynthesisError):
    """A server has no room for the request now. Nothing was done, so it can be sent again."""


class UnavailableError(SynthesisError):
    """A server is starting, stopping or gone."""


class DeadlineError(SynthesisError):
    """A request took longer than its server allows."""


def first_line(error: BaseException) -> str:
    """A library's exception, short enough to quote inside one of our messages."""
    lines = str(error).strip().splitlines()
    return lines[0][:300] if lines else type(error).__name__


def is_out_of_memory(error: BaseException) -> bool:
    """PyTorch, CUDA, cuBLAS and ONNX Runtime each report it in other words."""
    return isinstance(error, MemoryError) or _OUT_OF_MEMORY.search(str(error)) is not None
