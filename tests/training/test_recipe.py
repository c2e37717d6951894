import math
from dataclasses import replace

import pytest
import torch
from torch import nn

from speechrt.layers.conv_state import ConvState
from speechrt.llm.speculation.draft import Draft
from speechrt.models.cosyvoice.config import Config
from speechrt.models.cosyvoice.loader import ModelLoader
from speechrt.models.cosyvoice.vocoder.hift import Hift
from speechrt.models.cosyvoice.vocoder.source import Excitation
from speechrt_app.loading import converted
from speechrt_convert.cosyvoice.converter import _half_split
from speechrt_convert.cosyvoice.read_config import QWEN_FOLDER, V3, marker_file
from speechrt_convert.drafting import converted_draft
from speechrt_convert.sources import SHIPPED
from tests.support import CPU
from training import description, draft, loop, pack
from training.data import pitch
from training.data.words import WORDS
from training.networks import vocoder
from training.networks.source import set_source


@pytest.fixture(scope="module")
def mini():
    return converted("mini")


def test_the_shipped_files_are_those_that_the_recipe_describes(mini, tmp_path):
    description.write(tmp_path, mini.config["llm"]["speech_tokens"])
    for name in (marker_file(V3), *(f"{QWEN_FOLDER}/{file}" for file in ("config.json", "vocab.json", "merges.txt"))):
        assert (tmp_path / description.CHECKPOINT / name).read_text() == (SHIPPED["mini"] / name).read_text()
    assert (SHIPPED["mini"] / "vocabulary.txt").read_text().split() == WORDS


def test_the_vocoder_is_trained_as_it_is_run(mini):
    hift, generator = ModelLoader(mini, CPU).torch_hift(), torch.Generator().manual_seed(0)
    mel, source = torch.randn(2, 80, 12, generator=generator) - 5, 0.01 * torch.randn(2, 4800, generator=generator)
    padded = nn.functional.pad(source, (480, 480), "reflect")
    run, _ = hift(mel, padded, torch.tensor([10, 10]), torch.tensor([True, True]), None)
    assert (vocoder.decode(hift, mel, source).clamp(-0.99, 0.99) - run[:, 480:]).norm() < 1e-3 * run.norm()


@torch.no_grad()
def test_the_source_branch_gives_the_phase_that_the_pitch_adds_up_to(mini):
    config = Config.from_dict(mini.config).vocoder
    excitation, hift = Excitation(config, 24_000), Hift(config)
    set_source(excitation, hift)
    hz = torch.linspace(90, 260, 400, dtype=torch.float64)
    spectrum = nn.functional.conv1d(vocoder._source(excitation, hz).view(1, 1, -1), hift.analysis, stride=config.hop)
    read = hift.levels[0].source(spectrum)
    channels = hift.levels[0].source_block(read, ConvState(None, torch.zeros(1, dtype=torch.long)), 1)[0]
    phase = 2 * math.pi * hz.cumsum(0)[:-1] / 50
    for multiple in (1, 3):
        assert (channels[2 * multiple] - channels[0] + torch.cos(multiple * phase)).abs().median() < 0.05 * multiple
    assert channels[-1].std() == pytest.approx(0.7, rel=0.25)


def test_pitch_tracking_recovers_the_phase_of_a_glide():
    cycles = torch.linspace(100, 160, 24_001, dtype=torch.float64).cumsum(0) / 24_000 + 0.3
    samples = sum(0.1 / order * torch.cos(2 * math.pi * order * cycles[:-1]) for order in (1, 2, 3)).float()
    tracked, voiced = pitch.track(samples, 480, 70, 220)
    assert voiced[2:-2].all() and ((tracked - cycles[::480] + 0.5) % 1 - 0.5)[2:-2].abs().max() < 0.02


def test_packing_undoes_the_converters_reordering():
    tensor = torch.arange(48).view(24, 2)
    assert not pack._interleave(tensor, 8).equal(tensor) and _half_split(pack._interleave(tensor, 8), 8).equal(tensor)


def test_a_stopped_run_resumes_to_the_same_weights(tmp_path, monkeypatch):
    monkeypatch.setattr(loop, "_SAVE_EVERY", 20)

    def fit(run, stop_after=None):
        torch.manual_seed(0)
        network, calls = nn.Linear(4, 4), []

        def losses(random):
            if len(calls) == stop_after:
                raise KeyboardInterrupt
            x = torch.randn(8, 4) + random.random()
            calls.append((network(x) - x).square().mean())
            return {"error": calls[-1]}

        run.fit(network, losses, 0.1)
        return network.weight, calls

    run = loop.Run(tmp_path, "net", 0, 80)
    with pytest.raises(KeyboardInterrupt):
        fit(run, stop_after=50)
    resumed, calls = fit(run)
    assert len(calls) == 40 and calls[-1] < 0.05
    (tmp_path / "other").mkdir()
    assert resumed.equal(fit(replace(run, work=tmp_path / "other"))[0])


def test_the_drafts_recipe_gives_one_like_the_shipped_one(mini, tmp_path, monkeypatch):
    monkeypatch.setattr("sys.argv", ["draft", "--out", str(tmp_path), "--scale", "0.002"])
    draft.main()
    new, shipped = (Draft.load(converted_draft(name, mini), CPU) for name in (tmp_path, "mini"))
    assert new.config == shipped.config and new.embed_tokens.weight.equal(shipped.embed_tokens.weight)
