"""One typical call of each stage, as a function that can be counted or timed again and again."""

import itertools
from contextlib import contextmanager
from dataclasses import replace

import numpy as np

from speechrt.llm.graph_decoder import BURST
from speechrt.models.cosyvoice.bench import bench_request
from speechrt.models.cosyvoice.config import Config
from speechrt.models.spec import model_family
from speechrt.pipeline.messages import Begin, Cancel, Failed, Latents, Mel, Prefill, Start, Tokens

_NAMES = map(str, itertools.count())


def with_memory_plan(deployment, processes=0):
    return replace(deployment, memory=deployment.memory_plan(processes))


def voice_of(deployment, seconds, key="bench"):
    """Each key is another voice to the flow cache."""
    return replace(bench_request(deployment.model, 1, seconds, 0).voice, key=key)


def _checked(messages):
    failures = [message.reason for message in messages if isinstance(message, Failed)]
    assert not failures, failures[0]
    return messages


def _work_off(stage, messages=()):
    out = stage.receive(messages)
    while stage.has_work():
        out += stage.step()
    return _checked(out)


@contextmanager
def _requests(stage, count):
    names = [next(_NAMES) for _ in range(count)]
    yield names
    stage.receive(map(Cancel, names))


def _prompt(name, voice, tokens):
    return [Begin(name, voice, stream=False), Prefill(name, np.arange(tokens) % 100, 1000, 1000)]


@contextmanager
def llm_burst(stage, deployment, streams):
    """The call is `BURST` decode steps with their sampling, after prompts of 300 tokens."""
    with _requests(stage, streams) as names:
        stage.receive([message for name in names for message in _prompt(name, voice_of(deployment, 0), 300)])
        _checked(stage.step())
        yield lambda: [_checked(stage.step()) for _ in range(BURST)]


@contextmanager
def llm_prefill(stage, deployment, streams):
    """The call reads prompts of 200 tokens and draws their first tokens, while another sequence has the first slot."""
    voice = voice_of(deployment, 0)

    def call():
        with _requests(stage, streams) as names:
            stage.receive([message for name in names for message in _prompt(name, voice, 200)])
            _checked(stage.step())

    with llm_burst(stage, deployment, 1):
        yield call


@contextmanager
def flow_block(stage, deployment, streams):
    """The call solves one block for streams that each have a voice of their own, the first time after 7 blocks."""
    config = Config.from_dict(deployment.model.config)
    seconds = (6 * config.flow.block_tokens + config.flow.lookahead_tokens) / config.tokens_per_second
    with _requests(stage, streams) as names:

        def call():
            _work_off(stage, [Tokens(name, np.arange(config.flow.block_tokens), False) for name in names])

        stage.receive([Begin(name, voice_of(deployment, seconds, name), stream=True) for name in names])
        call()
        yield call


@contextmanager
def vocoder_chunk(stage, deployment, streams):
    """The call decodes one block of mel in the middle of each stream."""
    flow = Config.from_dict(deployment.model.config).flow
    mel = np.random.default_rng(0).normal(-5, 1, (flow.block_frames, flow.mel_bins)).astype(np.float32)
    with _requests(stage, streams) as names:

        def call():
            _work_off(stage, [Mel(name, mel, np.zeros(flow.block_tokens, np.int64), False) for name in names])

        stage.receive([Begin(name, voice_of(deployment, 0), stream=True) for name in names])
        call()
        yield call


@contextmanager
def generator_step(stage, deployment, streams):
    """The call is one step of VoxCPM2 or VibeVoice, after their prompts have been read."""
    request = model_family(deployment.model.family).bench_request(deployment.model, 20, 3, 0)
    with _requests(stage, streams) as names:
        stage.receive(_work_off(deployment.load_stage("frontend"), [Start(name, request) for name in names]))
        _checked(stage.step())
        yield lambda: _checked(stage.step())


@contextmanager
def decoder_step(stage, deployment, streams):
    """The call decodes one step's latents of each stream."""
    latents = np.ones((1, stage._step_shape.width), np.float32)
    with _requests(stage, streams) as names:
        stage.receive([Begin(name, None, stream=True) for name in names])
        yield lambda: _work_off(stage, [Latents(name, latents, False) for name in names])


#: The typical call of each stage, by its name.
CALLS = {
    "llm": llm_burst,
    "flow": flow_block,
    "vocoder": vocoder_chunk,
    "generator": generator_step,
    "decoder": decoder_step,
}
