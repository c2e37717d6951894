"""Warnings about a reference clip that is usable but may clone badly."""

from __future__ import annotations

import re

import numpy as np

from speechrt.audio.loudness import frame_powers
from speechrt.request import Voice
from speechrt.text.language import CJK_LETTERS
from speechrt.voices.transcript import END_OF_PROMPT, PREFIX_WARNING, without_system_prefix

FULL_SCALE = 0.985
_CLIPPED_SHARE = 1e-3
#: Speech has this many letters a second, without pauses. A syllabic character counts as three, a digit as four.
_SLOWEST, _FASTEST = 5, 35


def warnings_about(voice: Voice) -> list[str]:
    warnings = []
    powers = frame_powers(voice.samples, voice.sample_rate)
    is_speech = powers > np.percentile(powers, 95) / 300
    if (share := np.mean(np.abs(voice.samples) >= FULL_SCALE)) > _CLIPPED_SHARE:
        warnings.append(f"{share:.1%} of the clip is at full scale, so it is probably clipped; record it more quietly")
    if END_OF_PROMPT in (voice.transcript or ""):
        warnings.append(PREFIX_WARNING)
    if transcript := without_system_prefix(voice.transcript):
        seconds = is_speech.mean() * len(voice.samples) / voice.sample_rate
        letters = _letters(transcript)
        if not _SLOWEST * seconds <= letters <= _FASTEST * seconds:
            size = "long" if letters > _FASTEST * seconds else "short"
            warnings.append(f"the transcript is too {size} for {seconds:.1f} s of speech; give the clip's exact words")
        if powers[-2:].min() > np.median(powers[is_speech] if is_speech.any() else powers) / 4:
            warnings.append("the clip ends in mid-sound, so speech may start with its last word; end it in a pause")
    return warnings


def _letters(text: str) -> int:
    weights = {r"[^\W_]": 1, f"[{CJK_LETTERS}\uac00-\ud7a3]": 2, r"\d": 3}
    return sum(extra * len(re.findall(pattern, text)) for pattern, extra in weights.items())
