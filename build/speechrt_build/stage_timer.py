"""Times each stage of a built model by itself, on the benchmark's streams."""

from __future__ import annotations

from collections import defaultdict
from contextlib import closing
from dataclasses import replace
from itertools import count, islice, pairwise, zip_longest
from time import monotonic, perf_counter
from typing import Any

import torch

from speechrt.deployment import Deployment
from speechrt.errors import SynthesisError
from speechrt.pipeline.frontend_stage import FrontendStage
from speechrt.pipeline.messages import Done, Failed, Message, Start
from speechrt.pipeline.stage import Stage

#: Each stage is timed with these numbers of streams.
STREAMS = (1, 16)
#: Each stream has this many seconds of speech, in a voice of `_PROMPT_SECONDS`.
SPEECH_SECONDS = 4.0
_PROMPT_SECONDS = 3.0
#: The quickest run counts, since the first also caches the voice and may capture graphs.
_RUNS = 3
_TIMEOUT_SECONDS = 300

#: For each stage, these are the seconds that it took with each of `STREAMS`.
StageSeconds = dict[str, list[float]]


class StageTimer:
    """Times several sets of one model's engines.

    Every set gets the messages that the first one's stages sent, so all of them do the same work.
    """

    def __init__(self) -> None:
        #: For each stage, these are the messages that it sent in each run.
        self._sent: dict[str, list[list[Message]]] = {}

    def measure(self, deployment: Deployment) -> StageSeconds:
        """Loads, warms up and times one stage after another, and frees each before the next."""
        deployment = replace(deployment, memory=deployment.memory_plan())
        if not self._sent:
            with closing(deployment.load_stage(FrontendStage.name)) as frontend:
                self._sent[FrontendStage.name] = [_work_off(frontend, starts) for starts in _starts(deployment)]
        names = deployment.family.stage_names
        return {name: self._time(deployment, name, self._sent[before]) for before, name in pairwise(names)}

    def _time(self, deployment: Deployment, name: str, runs: list[list[Message]]) -> list[float]:
        seconds, sent = [], []
        with closing(deployment.load_stage(name)) as stage:
            stage.warm_up()
            for messages in runs:
                torch.cuda.synchronize()
                started = perf_counter()
                sent.append(_work_off(stage, messages))
                torch.cuda.synchronize()
                seconds.append(perf_counter() - started)
        self._sent.setdefault(name, sent)
        return [min(seconds[first : first + _RUNS]) for first in range(0, len(seconds), _RUNS)]


def _starts(deployment: Deployment) -> list[list[Message]]:
    """Returns the requests of each run. They share a voice, but no text, which an LLM could have cached."""
    request = deployment.family.bench_request(deployment.model, SPEECH_SECONDS, _PROMPT_SECONDS, 0)
    seeds = count()
    return [
        [
            Start(str(seed), replace(request, text=f"{seed} {request.text}", seed=seed))
            for seed in islice(seeds, streams)
        ]
        for streams in STREAMS
        for _ in range(_RUNS)
    ]


def _work_off(stage: Stage[Any], messages: list[Message]) -> list[Message]:
    """Gives the stage one message of each stream at a time, so that it works chunk by chunk as it does in a server."""
    by_request = defaultdict(list)
    for message in messages:
        by_request[message.request_id].append(message)
    deadline = monotonic() + _TIMEOUT_SECONDS
    sent = []
    for batch in zip_longest(*by_request.values()):
        sent += stage.receive(filter(None, batch))
        while stage.has_work() and monotonic() < deadline:
            sent += stage.step()
    for message in sent:
        if isinstance(message, Failed):
            raise SynthesisError(message.reason)
    if sum(isinstance(message, Done) for message in sent) < len(by_request):
        raise SynthesisError(f"the {stage.name} stage did not finish its streams")
    return sent
