"""Errors that are meant for users: each message is one line with the cause and the remedy."""


class SpeechError(Exception):
    """Base of every error that speechrt raises on purpose."""


class InputError(SpeechError):
    """Text, audio or an option cannot be used."""


class ModelError(SpeechError):
    """A model cannot be found, read, built or run on this machine."""


class SynthesisError(SpeechError):
    """A valid request failed while it ran."""


def first_line(error: BaseException) -> str:
    """A library's exception, short enough to quote inside one of our messages."""
    lines = str(error).strip().splitlines()
    return lines[0][:300] if lines else type(error).__name__
