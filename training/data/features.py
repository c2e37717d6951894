"""Each voice's corpus as one long recording, with all that the networks are trained on."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from speechrt.audio.features import log_mel
from speechrt.models.cosyvoice.config import Config
from training import description
from training.data import corpus, pitch
from training.data.sounds import Sounds

_PITCH_HZ = {"linda": (130, 420), "tom": (70, 220)}
_FILE = "features.pt"


@dataclass(frozen=True)
class Recording:
    """All of one voice's utterances, end to end. The fields' names are keys in the saved features."""

    samples: Tensor
    tokens: Tensor
    mel: Tensor  # [frames, bins]
    hz: Tensor  # [frames]; its running sum is the fundamental's phase
    voiced: Tensor  # [frames]
    #: The speech tokens of every occurrence of a unit: a word with its mark, the pause at a mark, or "^".
    takes: dict[str, list[list[int]]]


def prepare(work: Path) -> None:
    voices = corpus.read(work)
    sounds = Sounds(utterance for utterances in voices.values() for utterance in utterances)
    description.write(work, sounds.count)
    config = description.read(work)
    recordings = [vars(_recording(name, utterances, sounds, config)) for name, utterances in voices.items()]
    torch.save(recordings, work / _FILE)


def read(work: Path) -> list[Recording]:
    return [Recording(**fields) for fields in torch.load(work / _FILE, mmap=True)]


def speaker_vectors(config: Config) -> Tensor:
    """Returns the voices' one-hot embeddings, [voices, dim]. The speaker encoder learns them, the flow reads them."""
    return torch.eye(len(corpus.VOICES), config.flow.speaker_dim)


def _recording(name: str, utterances: list[corpus.Utterance], sounds: Sounds, config: Config) -> Recording:
    tokens: list[int] = []
    takes: dict[str, list[list[int]]] = {}
    for utterance in utterances:
        # "^" is the silence before a sentence. How a word is said depends on the mark after it.
        units = ["^", *(unit for word, mark in utterance.words for unit in (word + mark, mark) if unit)]
        for unit, example in zip(units, sounds.tokens(utterance), strict=True):
            takes.setdefault(unit, []).append(example)
            tokens += example
    tracks = [pitch.track(utterance.samples, config.mel.hop, *_PITCH_HZ[name]) for utterance in utterances]
    cycles = torch.cat([torch.zeros(1), *(counts[1:] for counts, _ in tracks)])
    steps = torch.cat([counts.diff() for counts, _ in tracks])
    # Each utterance's first step absorbs the jump in phase from the end of the utterance before.
    steps += (cycles.diff() - steps + 0.5) % 1 - 0.5
    return Recording(
        samples=torch.cat([utterance.samples for utterance in utterances]),
        tokens=torch.tensor(tokens),
        mel=torch.cat([log_mel(utterance.samples, corpus.RATE, config.mel) for utterance in utterances]),
        hz=steps * corpus.RATE / config.mel.hop,
        voiced=torch.cat([voiced for _, voiced in tracks]),
        takes=takes,
    )
