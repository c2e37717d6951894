import json
import subprocess
import sys
from dataclasses import asdict, replace

import pytest

from speechrt.models.cosyvoice.bench import bench_work
from speechrt.models.spec import BenchLoad
from speechrt_app.loading import LoadOptions, deploy
from speechrt_client.load_generator import poisson_times
from speechrt_convert.cosyvoice.read_config import read_config
from speechrt_convert.cosyvoice.seeded import Sizes, write_configs
from tests.support import SEEDED


def test_each_generated_frame_is_solved_once(speechrt):
    code, out, _ = speechrt(
        "bench", "--model", SEEDED, "--seconds", 3, "--prompt-seconds", 3.2, "--concurrency", 2, "--json"
    )
    report = json.loads(out)
    assert code == 0
    assert (report["audio_seconds"], report["generated_frames"]) == (pytest.approx(6), 300)
    # Of 80 prompt tokens, 75 are cached.
    assert (report["solves_per_generated_frame"], report["prompt_frames_solved_per_stream"]) == (1, 10)
    assert 0 < report["first_audio_ms"] < 1000 * report["wall_seconds"]


def test_it_shows_recomputation_when_there_is_no_cache(speechrt):
    out = speechrt("bench", "--model", SEEDED, "--seconds", 3, "--cache-gib", 0)[1]
    assert "2.00 solves per generated frame" in out


def test_its_core_runs_without_the_optional_libraries(engine, seeded_model):
    absent = "av filelock huggingface_hub inflect kaldi_native_fbank onnx onnxruntime tritonclient wetext yaml"
    absent += " fastapi grpc soxr uvicorn"
    code = f"""
import sys
from pathlib import Path
sys.modules.update(dict.fromkeys({absent.split()}))
from speechrt.deployment import Deployment
from speechrt_app.bench import Workload, measure
sys.modules.pop("yaml")
import speechrt_app.cli
print(measure(Deployment.open(Path(sys.argv[1])), Workload(seconds=1))["audio_seconds"])
"""
    result = subprocess.run(
        [sys.executable, "-c", code, seeded_model.path / "torch-fp32"], capture_output=True, text=True
    )
    assert result.stdout == "1.0\n", result.stderr


def test_poisson_arrivals_of_several_segments_with_a_plot(speechrt, tmp_path):
    flags = ("--seconds", 1, "--segments", 2, "--rate", 50, "--requests", 3, "--steps", 2, "--plot", "run.png")
    report = json.loads(speechrt("bench", "--model", SEEDED, *flags, "--json")[1])
    assert (report["audio_seconds"], report["wall_over_floor"]) == (pytest.approx(6), None)
    assert [line["sent_at"] for line in report["timelines"]] == poisson_times(50, 3)
    assert report["first_audio_p99_ms"] > report["first_audio_ms"] and report["floor_seconds"] > 0
    assert (tmp_path / "run.png").read_bytes().startswith(b"\x89PNG")


def test_the_baseline_takes_one_request_at_a_time_and_solves_history_again(speechrt):
    flags = ("--seconds", 3, "--concurrency", 2, "--steps", 2, "--baseline", "--json")
    report = json.loads(speechrt("bench", "--model", SEEDED, *flags)[1])
    assert (set(report["largest_batch"].values()), report["solves_per_generated_frame"]) == ({1}, 2)


def test_the_floor_counts_the_published_models_work(seeded_model, tmp_path):
    write_configs(tmp_path, Sizes())
    model = replace(seeded_model, config=asdict(read_config(tmp_path, 0)))
    deployment = replace(deploy(LoadOptions(SEEDED, backend="torch", precision="fp32")), model=model)
    llm, flow, _ = bench_work(deployment, BenchLoad(seconds=1, prompt_seconds=0, segments=8, streams=4))
    assert flow.flops / 8 == pytest.approx(0.38e12, rel=0.02)
    assert llm.bytes_read == pytest.approx(364e6 * 4 * 25 * 8 / 4, rel=0.01)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--rate", "nan"), "--rate is nan"),
        (("--requests", 0), "--requests is 0"),
        (("--requests", 2, "--concurrency", 3), "raise --requests"),
        (("--rate", 1, "--concurrency", 3), "not allowed with"),
        (("--steps", 0), "number of steps is 0"),
        (("--guidance", "nan"), "guidance is nan"),
        (("--metrics-url", "127.0.0.1:1"), "add --url"),
        (("--plot", "nowhere/run.png"), "not a writable folder"),
    ],
)
def test_bad_flags(speechrt, flags, message):
    code, _, err = speechrt("bench", "--model", SEEDED, *flags)
    assert code == 2 and message in err
