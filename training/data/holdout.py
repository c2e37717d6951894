"""The test list: sentences that are not in the corpus, with Piper's reading of each."""

from __future__ import annotations

from pathlib import Path
from random import Random

from speechrt.speech import Speech
from training.data import corpus
from training.data.words import Marked, sentence, written

FOLDER = "holdout"
_SENTENCES = 100


def write(work: Path, seed: int) -> None:
    """Writes the list and its clips. Voices alternate, and a sentence's reference is the next clip in its voice."""
    folder = work / FOLDER
    random = Random(f"holdout {seed}")
    folder.mkdir(exist_ok=True)
    seen = {written(utterance.words) for utterances in corpus.read(work).values() for utterance in utterances}
    sentences: list[list[Marked]] = []
    while len(sentences) < _SENTENCES:
        words = sentence(random, random.randint(4, 10), digit_share=0.5)
        if written(words) not in seen:
            sentences.append(words)

    synthesizers = [corpus.PiperSynthesizer(name, seed + 1) for name in corpus.VOICES]
    lines = []
    for index, words in enumerate(sentences):
        samples = synthesizers[index % len(synthesizers)].say(words, corpus.MEAN_SLOWNESS).samples
        Speech(samples.numpy(), corpus.RATE).save(folder / f"{index:03}.wav")
        clip = (index + len(synthesizers)) % _SENTENCES
        lines.append(f"{index:03}|{written(sentences[clip])}|{clip:03}.wav|{written(words)}\n")
    (folder / "meta.lst").write_text("".join(lines))
