"""The audio that a setup produced for an item, and the faults found in it."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import accumulate

import numpy as np

from speechrt.errors import SpeechError, SynthesisError
from speechrt.speech import Speech
from speechrt_app.evaluation import waveform
from speechrt_app.evaluation.setups import Say
from speechrt_app.evaluation.wer import Difference
from speechrt_app.lists import Item

#: Each fault's key in the JSON, and its name for people.
FAULTS = {
    "failed": "failed",
    "empty": "empty",
    "runaway": "runaway",
    "over_half_wrong": "over 50% wrong",
    "cut_short": "cut short",
    "wrong_voice": "wrong voice",
    "clicks": "with clicks",
}
#: Speech has run away if it takes longer than the margin plus this much for each word or character.
_MARGIN_SECONDS, _SECONDS_PER_UNIT = 3.0, {"word": 1.2, "character": 0.6}


@dataclass(frozen=True)
class Sample:
    """The audio for one item. If the request failed, the audio is empty and `error` says why."""

    speech: Speech
    #: Where one chunk ends and the next begins, in samples.
    seams: list[int]
    error: SpeechError | None = None


@dataclass(frozen=True)
class Result:
    """The scores of one sample. The fields are stored in the report's JSON under these names."""

    id: str
    text: str
    language: str
    transcript: str
    difference: Difference
    seconds: float
    similarity: float | None
    seam_seconds: list[float]
    click_seconds: list[float]
    faults: list[str]
    error: str | None
    #: These two paths are relative to the report, and are None where there is no audio.
    audio: str | None
    spectrogram: str | None


def record(say: Say, item: Item, place: int) -> Sample:
    """Says one item. A failed request becomes a sample with an error, so that the rest of the list goes on."""
    nothing = Speech(np.zeros(0, np.float32), 1)
    try:
        chunks = say(item, place)
    except SpeechError as error:
        return Sample(nothing, [], error)
    speech = Speech.join(chunks) if chunks else nothing
    if not np.isfinite(speech.samples).all():
        return Sample(nothing, [], SynthesisError("the audio holds NaN or infinite samples"))
    return Sample(speech, list(accumulate(len(chunk.samples) for chunk in chunks if len(chunk.samples)))[:-1])


def faults_of(sample: Sample, difference: Difference, *, is_wrong_voice: bool, has_clicks: bool) -> list[str]:
    speech = sample.speech
    is_empty = waveform.is_empty(speech)
    longest = _MARGIN_SECONDS + _SECONDS_PER_UNIT[difference.unit] * difference.length
    found = {
        "failed": sample.error is not None,
        "empty": is_empty and sample.error is None,
        "runaway": speech.truncated or speech.seconds > longest,
        "over_half_wrong": difference.rate > 0.5,
        "cut_short": not is_empty and (difference.lacks_ending or waveform.ends_abruptly(speech)),
        "wrong_voice": is_wrong_voice,
        "clicks": has_clicks,
    }
    return [fault for fault in FAULTS if found[fault]]
