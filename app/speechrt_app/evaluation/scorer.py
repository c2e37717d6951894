"""Runs one setup over the list, and scores what it says."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from speechrt_app.evaluation import waveform, wer
from speechrt_app.evaluation.recognizer import Recognizer
from speechrt_app.evaluation.samples import Result, Sample, faults_of, record
from speechrt_app.evaluation.setups import Say
from speechrt_app.evaluation.similarity import SpeakerSimilarity
from speechrt_app.evaluation.spectrogram import save_spectrogram
from speechrt_app.lists import Item
from speechrt_client.daemon_pool import DaemonPool, result_of

log = logging.getLogger(__name__)

#: Items are said, then scored, this many at a time, which bounds the audio in memory.
_ROUND_ITEMS = 256
_RECOGNIZER_BATCH = 10


@dataclass(frozen=True)
class Scorer:
    """Transcribes and scores samples, and saves their audio and spectrograms in the report's folder."""

    recognizer: Recognizer
    #: The language of items that name none. Without it, each text's writing system decides.
    language: str | None
    min_similarity: float
    #: The report's folder.
    folder: Path

    def language_of(self, item: Item) -> str:
        return item.language or self.language or wer.language_of(item.text)

    def run(
        self, items: list[Item], say: Say, concurrency: int, similarity_model: SpeakerSimilarity | None, name: str
    ) -> list[Result]:
        """Returns a result for each item. Audio and spectrograms go to the folder `name` inside the report's folder."""
        (self.folder / name).mkdir(parents=True)
        results: list[Result] = []
        for samples in _rounds(items, say, concurrency):
            for start in range(0, len(samples), _RECOGNIZER_BATCH):
                batch = list(zip(items[len(results) :], samples[start : start + _RECOGNIZER_BATCH], strict=False))
                transcripts = self._transcripts(batch)
                for item, sample in batch:
                    results.append(self._score(item, sample, transcripts.get(item, ""), similarity_model, name))
                log.info("scored %d of %d", len(results), len(items))
        return results

    def _transcripts(self, batch: list[tuple[Item, Sample]]) -> dict[Item, str]:
        """Transcribes the samples that are not silent, because Whisper hears words in silence."""
        audible = {item: sample.speech for item, sample in batch if not waveform.is_empty(sample.speech)}
        transcripts: dict[Item, str] = {}
        for language in set(map(self.language_of, audible)):
            group = {item: speech for item, speech in audible.items() if self.language_of(item) == language}
            transcripts.update(zip(group, self.recognizer.transcribe(list(group.values()), language), strict=True))
        return transcripts

    def _score(
        self, item: Item, sample: Sample, transcript: str, similarity_model: SpeakerSimilarity | None, name: str
    ) -> Result:
        speech = sample.speech
        language = self.language_of(item)
        difference = wer.compare(item.text, transcript, language, self.recognizer.spellings)
        similarity = similarity_model.of(speech, item) if similarity_model and not waveform.is_empty(speech) else None
        clicks = waveform.clicks(speech, sample.seams) if sample.seams else []
        audio = spectrogram = None
        if len(speech.samples):
            audio, spectrogram = (f"{name}/{item.file_stem}{suffix}" for suffix in (".wav", ".png"))
            speech.save(self.folder / audio)
            save_spectrogram(speech, self.folder / spectrogram)
        is_wrong_voice = similarity is not None and similarity < self.min_similarity
        return Result(
            id=item.id,
            text=item.text,
            language=language,
            transcript=transcript,
            difference=difference,
            seconds=speech.seconds,
            similarity=similarity,
            seam_seconds=[seam / speech.sample_rate for seam in sample.seams],
            click_seconds=[click / speech.sample_rate for click in clicks],
            faults=faults_of(sample, difference, is_wrong_voice=is_wrong_voice, has_clicks=bool(clicks)),
            error=str(sample.error) if sample.error else None,
            audio=audio,
            spectrogram=spectrogram,
        )


def _rounds(items: list[Item], say: Say, concurrency: int) -> Iterator[list[Sample]]:
    size = max(_ROUND_ITEMS, 4 * concurrency)
    with closing(DaemonPool(concurrency)) as pool:
        for start in range(0, len(items), size):
            places = range(start, min(start + size, len(items)))
            log.info("saying %d to %d of %d", start + 1, places.stop, len(items))
            futures = [pool.submit(record, say, items[place], place) for place in places]
            samples = list(map(result_of, futures))
            if start == 0 and samples[0].error and all(sample.error for sample in samples):
                raise samples[0].error  # there is nothing to score, as with a wrong address
            yield samples
