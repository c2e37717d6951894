"""Recognises the system prefix that upstream's users keep in front of their transcripts."""

from __future__ import annotations

END_OF_PROMPT = "<|endofprompt|>"
PREFIX_WARNING = f"the transcript starts with a system prefix and {END_OF_PROMPT}, which is ignored; leave it out"


def without_system_prefix(transcript: str | None) -> str | None:
    """Returns the words of the clip, or None if there are none."""
    return (transcript or "").rpartition(END_OF_PROMPT)[2].strip() or None
