"""The speech tokens of `mini`. Each names a word and how far into it the speech is, whoever speaks."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable

import numpy as np

from training.data.corpus import PAUSE, RATE, TOKEN_SAMPLES, Utterance
from training.data.words import WORDS

_TOKEN_SECONDS = TOKEN_SAMPLES / RATE
_PAUSE_STATES = 12


class Sounds:
    """The speech vocabulary, in which each token is one state of a word or of a pause.

    A word has one state for each token of its mean length. A pause's states count its tokens.
    """

    def __init__(self, utterances: Iterable[Utterance]) -> None:
        durations = defaultdict(list)
        for utterance in utterances:
            for word, seconds in utterance.spans:
                durations[word].append(seconds)
        #: Where each phoneme id of a word begins, in tokens, at the mean pace.
        self._edges = {word: np.cumsum([0, *np.mean(durations[word], 0)]) / _TOKEN_SECONDS for word in WORDS}
        states = {PAUSE: _PAUSE_STATES} | {word: int(edges[-1]) + 1 for word, edges in self._edges.items()}
        self._first = dict(zip(states, np.cumsum([0, *states.values()]).tolist(), strict=False))
        self.count = sum(states.values())

    def tokens(self, utterance: Utterance) -> list[list[int]]:
        """Returns each span's tokens. A word's first state comes exactly once, so a repeated word can be counted."""
        times = (np.arange(len(utterance.samples) // TOKEN_SAMPLES) + 0.5) * _TOKEN_SECONDS
        start = 0.0
        result = []
        for word, seconds in utterance.spans:
            edges = start + np.cumsum([0, *seconds])
            inside = times[(edges[0] <= times) & (times < edges[-1])]
            start = edges[-1]
            states = np.arange(len(inside)).clip(max=_PAUSE_STATES - 1)
            if word != PAUSE:
                states[1:] = np.interp(inside[1:], edges, self._edges[word]).clip(min=1)
            result.append((self._first[word] + states).tolist())
        return result
