"""Sentences spoken by Piper, with the time of every phoneme."""

from __future__ import annotations

import json
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from random import Random

import numpy as np
import onnx
import onnxruntime
import torch
from huggingface_hub import hf_hub_download
from torch import Tensor

from speechrt.audio.resample import resample
from training.data.words import WORDS, Marked, sentence

RATE = 24_000
TOKEN_SAMPLES = 960
#: The Piper voice of each preset. The preset whose name sorts first is the default.
VOICES = {"linda": "en/en_US/ljspeech/medium/en_US-ljspeech-medium", "tom": "en/en_US/john/medium/en_US-john-medium"}
PAUSE = ""
#: The range of Piper's length scale. At the voices' normal pace, words in random order run together.
SLOWNESS = (1.2, 1.45)
MEAN_SLOWNESS = sum(SLOWNESS) / 2

_SENTENCES = 600
_PIPER_HOP = 256
# These are below Piper's defaults, since speech that varies less is learnt sooner.
_NOISE, _DURATION_NOISE = 0.45, 0.3
_LEAD_SECONDS, _TAIL_SECONDS = 0.04, 0.12
_RMS, _DITHER = 0.08, 1e-4


@dataclass(frozen=True)
class Utterance:
    """One spoken sentence. Its fields' names are keys in the saved corpus."""

    words: list[Marked]
    samples: Tensor
    #: Each word or `PAUSE` in order, with the seconds that each of its phoneme ids lasts.
    spans: list[tuple[str, list[float]]]


class PiperSynthesizer:
    """Speaks in one Piper voice. Its ONNX graph gains an output, which gives the duration of each phoneme id."""

    def __init__(self, name: str, seed: int) -> None:
        model_file, config_file = (
            hf_hub_download("rhasspy/piper-voices", VOICES[name] + suffix) for suffix in (".onnx", ".onnx.json")
        )
        self._config = json.loads(Path(config_file).read_bytes())
        self._phonemes = _phonemes(self._config["espeak"]["voice"])
        model = onnx.load(model_file)
        (durations,) = (node.output[0] for node in model.graph.node if node.op_type == "Ceil")
        model.graph.output.add().name = durations
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        onnxruntime.set_seed(seed)
        self._session = onnxruntime.InferenceSession(model.SerializeToString(), options)
        self._dither = torch.Generator().manual_seed(seed)

    def say(self, words: list[Marked], slowness: float) -> Utterance:
        pieces = self._pieces(words)
        ids = [number for _, piece in pieces for number in piece]
        scales = np.array([_NOISE, slowness, _DURATION_NOISE], np.float32)
        feed = {"input": np.array([ids]), "input_lengths": np.array([len(ids)]), "scales": scales}
        audio, frames = self._session.run(None, feed)
        rate = self._config["audio"]["sample_rate"]
        seconds = iter((frames.ravel() * _PIPER_HOP / rate).tolist())
        spans = [(word, [next(seconds) for _ in piece]) for word, piece in pieces]
        spans[0][1].append(_LEAD_SECONDS)
        spans[-1][1][-1] += _TAIL_SECONDS + TOKEN_SAMPLES / RATE
        return Utterance(words, self._finish(resample(torch.from_numpy(audio.ravel()), rate, RATE)), spans)

    def _pieces(self, words: list[Marked]) -> list[tuple[str, list[int]]]:
        """Returns each word or pause with its phoneme ids. A word has the same phonemes wherever it stands."""
        table = self._config["phoneme_id_map"]

        def ids(symbols: str | list[str]) -> list[int]:
            return [number for symbol in symbols for number in table[symbol] + table["_"]]

        pieces: list[tuple[str, list[int]]] = [(PAUSE, [])]
        for index, (word, mark) in enumerate(words):
            # A word's first sound begins in the space before it.
            pieces.append((word, ids([" " if index else "^", *self._phonemes[word]])))
            if mark:
                pieces.append((PAUSE, ids(mark) + (table["$"] if mark == "." else [])))
        return pieces

    def _finish(self, samples: Tensor) -> Tensor:
        """Sets the loudness, pads with silence to a whole number of tokens, and adds dither."""
        lead, tail = round(_LEAD_SECONDS * RATE), round(_TAIL_SECONDS * RATE)
        samples = (samples * _RMS / samples.square().mean().sqrt()).clamp(-0.98, 0.98)
        samples = torch.nn.functional.pad(samples, (lead, tail + -(len(samples) + lead + tail) % TOKEN_SAMPLES))
        return samples + _DITHER * torch.randn(len(samples), generator=self._dither)


@cache
def _phonemes(accent: str) -> dict[str, list[str]]:
    """Returns the phonemes of each word said alone.

    The result is cached, since the voices share their accent and espeak crashes if a process starts it twice.
    """
    from piper.phonemize_espeak import EspeakPhonemizer

    spoken = EspeakPhonemizer().phonemize(accent, " ".join(f"{word.title()}." for word in WORDS))
    return {word: phonemes[:-1] for word, phonemes in zip(WORDS, spoken, strict=True)}


def record(work: Path, name: str, seed: int) -> None:
    """Has one voice say its random sentences, and saves them in the work folder."""
    piper = PiperSynthesizer(name, seed)
    random = Random(f"corpus {name} {seed}")
    sentences = [sentence(random, random.randint(3, 12), digit_share=0.3, comma_share=0.12) for _ in range(_SENTENCES)]
    torch.save([vars(piper.say(words, random.uniform(*SLOWNESS))) for words in sentences], work / f"{name}.pt")


def read(work: Path) -> dict[str, list[Utterance]]:
    return {name: [Utterance(**fields) for fields in torch.load(work / f"{name}.pt", mmap=True)] for name in VOICES}
