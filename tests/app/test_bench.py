import json
import subprocess
import sys

import pytest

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
    code = f"""
import sys
from pathlib import Path
sys.modules.update(dict.fromkeys({absent.split()}))
from speechrt.deployment import Deployment
from speechrt_app.bench import Workload, measure
print(measure(Deployment.open(Path(sys.argv[1])), Workload(seconds=1))["audio_seconds"])
"""
    result = subprocess.run(
        [sys.executable, "-c", code, seeded_model.path / "torch-fp32"], capture_output=True, text=True
    )
    assert result.stdout == "1.0\n", result.stderr
