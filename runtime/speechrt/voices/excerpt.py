"""Chooses the part of a recording that a saved voice uses."""

from __future__ import annotations

import io
import math
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from speechrt.audio.activity import FRAME_SECONDS, Activity, find_activity, runs
from speechrt.audio.decode import MAX_SAMPLES, MAX_SOURCE_SECONDS, decode_file
from speechrt.audio.loudness import cut_at_pauses
from speechrt.errors import InputError
from speechrt.request import MAX_CLIP_SECONDS, MIN_CLIP_SECONDS, Voice, check_audible, check_samples
from speechrt.voices.advice import FULL_SCALE

#: This much is left around the speech. Noise hides more of a word that fades out, so a noisy clip keeps more.
_MARGIN_SECONDS, _NOISY_MARGIN_SECONDS = 0.3, 0.6
#: An end with less than this to lose is left alone, so that a tidy clip is used whole.
_LEAST_TRIM_SECONDS = 0.25
_BEST_SECONDS = 10
_ENOUGH_SPEECH_SECONDS = 1.5
#: The silence in a stop consonant is shorter than the first, and the second is likely to end a sentence.
_PAUSE_SECONDS, _FULL_PAUSE_SECONDS = 0.12, 0.5
#: Speech this far above the background counts as clean.
_CLEAN_DB = 30


@dataclass(frozen=True)
class Limits:
    """The times, in seconds, between which the user wants the voice to be taken. None is the recording's own end."""

    start: float | None = None
    end: float | None = None
    #: Errors put this before the two names, since a command has flags where a form has fields.
    prefix: str = ""

    def __post_init__(self) -> None:
        for name, seconds in (("start", self.start), ("end", self.end)):
            if seconds is not None and not 0 <= seconds < math.inf:
                raise InputError(f"{self.prefix}{name} is {seconds:g}; give a time in seconds, from 0 on")
        if self.end is not None and self.end - (self.start or 0) < MIN_CLIP_SECONDS:
            raise InputError(f"{self.prefix}end must be after the start; choose a part of 3 to 10 s")


@dataclass(frozen=True)
class Excerpt:
    """The chosen audio, without a transcript, and what the user should be told about it."""

    voice: Voice
    #: These are its start and end in the recording, in seconds, or None if it is the whole recording.
    span: tuple[float, float] | None
    speech_seconds: float
    notices: list[str]


def choose_excerpt(content: bytes, label: str, limits: Limits, keep_all_speech: bool) -> Excerpt:
    """Trims the silence at both ends. If too much remains, takes the best stretch unless `keep_all_speech` is set."""
    recording, rate = decode_file(io.BytesIO(content), label, min(limits.end or math.inf, MAX_SOURCE_SECONDS))
    check_samples("reference audio", recording, rate)
    readable = min(MAX_SOURCE_SECONDS * rate, MAX_SAMPLES)
    wanted = len(recording) if limits.end is None else round(min(limits.end * rate, len(recording)))
    offset = round(min((limits.start or 0) * rate, len(recording)))
    samples = recording[offset : min(wanted, readable)]
    unread = f"only the first {readable / rate:.0f} s of the recording are read" if wanted > readable else None
    if len(samples) < MIN_CLIP_SECONDS * rate:
        cause = unread or f"{label} lasts {len(recording) / rate:.1f} s"
        raise InputError(f"{limits.prefix}start is too late, since {cause}; choose an earlier part")
    check_audible(samples, rate, label if len(samples) == len(recording) else f"the part of {label} that was read")

    activity = find_activity(samples, rate)
    start, end = _without_silence(activity, len(samples), rate)
    is_long = end - start > MAX_CLIP_SECONDS * rate
    if keep_all_speech and (is_long or unread):
        raise InputError(
            f"{label} is longer than {MAX_CLIP_SECONDS:g} s, and cutting its speech would make the transcript wrong; "
            f"leave out the transcript, or choose a part with {limits.prefix}start and {limits.prefix}end and give "
            "only its words"
        )
    if is_long:
        start, end = _best_stretch(samples, rate, activity)
    voice = Voice(samples[start:end], rate)
    check_audible(voice.samples, rate, label)

    span = (offset + start) / rate, (offset + end) / rate
    speech_frames = activity.is_speech[start // activity.frame_samples : end // activity.frame_samples].sum()
    speech_seconds = float(speech_frames * FRAME_SECONDS)
    notices = [_too_little(speech_seconds)] if speech_seconds < _ENOUGH_SPEECH_SECONDS else []
    notices += [unread] if unread else []
    if end - start < len(samples):
        cause = f"the clip is longer than {MAX_CLIP_SECONDS:g} s" if is_long else "silence was trimmed"
        part = "its best stretch," if is_long else "the clip"
        notices.append(f"{cause}, so the voice uses {part} from {span[0]:.1f} to {span[1]:.1f} s")
    return Excerpt(voice, span if end - start < len(recording) else None, speech_seconds, notices)


def _too_little(seconds: float) -> str:
    found = f"only {seconds:.1f} s of speech" if seconds else "no speech"
    return f"{found} was found in the clip, so the voice may clone badly; use 3 to 10 s of clear speech"


def _without_silence(activity: Activity, length: int, rate: int) -> tuple[int, int]:
    """Returns the first and last sample to keep. The margins shrink if they alone would make the clip too long."""
    sounding = np.flatnonzero(activity.is_sound)
    if not len(sounding):
        return 0, length
    first, last = int(sounding[0]) * activity.frame_samples, min(int(sounding[-1] + 1) * activity.frame_samples, length)
    is_clean = np.median(activity.clearance_db[sounding]) >= _CLEAN_DB
    margin = round((_MARGIN_SECONDS if is_clean else _NOISY_MARGIN_SECONDS) * rate)
    least = round(_LEAST_TRIM_SECONDS * rate)
    start = first - margin if first >= margin + least else 0
    end = last + margin if length - last >= margin + least else length
    room = int(MAX_CLIP_SECONDS * rate) - (last - first)
    if 0 <= room < (first - start) + (end - last):
        return max(start, first - room // 2), min(end, last + room // 2)
    return start, end


def _best_stretch(samples: NDArray[np.float32], rate: int, activity: Activity) -> tuple[int, int]:
    """Returns the first and last sample of the run of phrases that has the most clean speech in about 10 s."""
    size = activity.frame_samples
    phrases = np.array(_phrases(samples, rate, activity))
    # The recording may begin or end in the middle of a word, so its ends count only for the silence that they have.
    pauses = np.r_[phrases[:, 0], len(activity.is_sound)] - np.r_[0, phrases[:, 1]]
    margins = np.minimum(pauses // 2, round(_MARGIN_SECONDS / FRAME_SECONDS))
    starts, ends = phrases[:, 0] - margins[:-1], phrases[:, 1] + margins[1:]
    ease = 0.5 + 0.5 * np.minimum(pauses * FRAME_SECONDS / _FULL_PAUSE_SECONDS, 1)

    # Other sound counts for a little, so that a whispered recording has a best stretch too.
    worth = activity.is_speech * np.clip(activity.clearance_db / _CLEAN_DB, 0.1, 1) + 0.01 * activity.is_sound
    frame_starts = np.arange(0, len(samples), size)
    worth[np.logical_or.reduceat((samples >= FULL_SCALE) | (samples <= -FULL_SCALE), frame_starts)] *= 0.1
    totals = np.r_[0, worth.cumsum()]

    # Each of these is [first phrase, last phrase].
    seconds = (ends - starts[:, None]) * size / rate
    scores = (totals[ends] - totals[starts, None]) * ease[:-1, None] * ease[1:]
    scores *= (_BEST_SECONDS / np.maximum(seconds, _BEST_SECONDS)) ** 3
    scores[(seconds < MIN_CLIP_SECONDS) | (seconds > MAX_CLIP_SECONDS)] = -1
    first, last = np.unravel_index(scores.argmax(), scores.shape)
    return int(starts[first]) * size, min(int(ends[last]) * size, len(samples))


def _phrases(samples: NDArray[np.float32], rate: int, activity: Activity) -> list[tuple[int, int]]:
    """Returns the frames between pauses. Sound that goes on too long without one is cut at its quietest moments."""
    size = activity.frame_samples
    phrases: list[tuple[int, int]] = []
    for start, end in runs(activity.is_sound, round(_PAUSE_SECONDS / FRAME_SECONDS)) or [(0, len(activity.is_sound))]:
        if (end - start) * FRAME_SECONDS <= 2 * _BEST_SECONDS:
            phrases.append((start, end))
        else:
            pieces = cut_at_pauses(samples[start * size : end * size], rate, _BEST_SECONDS)
            phrases += pairwise([start, *(start + np.cumsum([len(piece) for piece in pieces]) // size)])
    return phrases
