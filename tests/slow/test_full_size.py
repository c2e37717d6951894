"""Checkpoints of the published sizes, from conversion to Triton; CosyVoice within 12 GB."""

import json
import re
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
import torch

from speechrt import Speech, Voice
from speechrt.models.cosyvoice.loader import ModelLoader
from speechrt.models.cosyvoice.precision import Precision
from speechrt.models.cosyvoice.vocoder.hift_fused import rounded_parts
from speechrt.request import Request
from speechrt_app.loading import converted
from speechrt_build.cosyvoice.export import plans
from speechrt_build.cosyvoice.export.onnx_networks import export_hift
from speechrt_build.recipe import choose_recipes
from speechrt_client import GrpcClient
from speechrt_client.grpc_client import GrpcTransport
from speechrt_convert.checkpoint import read_weights
from speechrt_convert.spec import family_converter
from tests.helpers.serving import descendants, gauges, serve_command
from tests.support import CPU

pytestmark = pytest.mark.slow

LIMIT_BYTES = 12e9
PROGRAM = [sys.executable, "-m", "speechrt_app"]


class PeakMemory(threading.Thread):
    """Of all this process's descendants together, mapped weights included; shared pages count once."""

    def __init__(self):
        super().__init__(daemon=True)
        self.peak, self.stopped = 0, threading.Event()
        self.start()

    def run(self):
        while not self.stopped.wait(0.25):
            try:
                reports = [Path(f"/proc/{pid}/smaps_rollup").read_text() for pid in descendants("self")]
            except OSError:  # a process ended meanwhile
                continue
            self.peak = max(
                self.peak, sum(1024 * int(kb) for text in reports for kb in re.findall(r"\nPss: +(\d+)", text))
            )

    def check(self, phase):
        print(f"{phase}: peak {self.peak / 1e9:.1f} GB")
        assert 1e9 < self.peak < LIMIT_BYTES
        self.peak = 0


def test_it_converts_builds_and_streams_through_triton(reference, tmp_path):
    checkpoint, out, memory = tmp_path / "checkpoint", tmp_path / "built", PeakMemory()
    checkpoint.mkdir()
    write = "import sys, pathlib, speechrt_convert.cosyvoice.seeded as s\n"
    write += "s.write_named(sys.argv[2], pathlib.Path(sys.argv[1]))"
    subprocess.run([sys.executable, "-c", write, checkpoint, f"random:{reference.name}"], check=True)
    for file, keys in json.loads((reference / "manifest.json").read_bytes()).items():
        tensors = torch.load(checkpoint / file, map_location="meta")
        assert {name: [list(t.shape), str(t.dtype).removeprefix("torch.")] for name, t in tensors.items()} == keys

    subprocess.run([*PROGRAM, "convert", "--model", checkpoint, "--out", out], check=True)
    memory.check("convert")
    for flags in (["--backend", "torch"], ["--backend", "onnx"], ["--backend", "tensorrt", "--target", "sm89"]):
        subprocess.run([*PROGRAM, "build", "--model", checkpoint, "--out", out, *flags], check=True)
        memory.check(" ".join(["build", *flags]))

    with serve_command(PROGRAM, "--model", str(out)) as (addresses, _):
        voice = Voice.from_file(reference / "prompt.wav", "The morning train left the station before the rain began.")
        chunks = list(
            GrpcClient(addresses.of("grpc")).stream("A small river runs behind the house.", voice=voice, seed=0)
        )
        assert gauges(addresses)["flow", "prompt_blocks"] == 3
    memory.check("serve")
    memory.stopped.set()
    samples = Speech.join(chunks).samples
    assert len(chunks) > 2 and np.isfinite(samples).all() and samples.std() > 1e-3


@pytest.mark.parametrize("target", ["sm80", "sm86", "sm89", "sm120"])
@pytest.mark.parametrize(("family", "least_bytes"), [("cosyvoice3", 350e6), ("cosyvoice2", 110e6)])
def test_both_plans_build_for_each_target(tmp_path, caplog, family, least_bytes, target):
    """The audit and the evaluation do not depend on the target, and the test above runs them."""
    caplog.set_level("INFO", plans.__name__)
    loader, recipe = ModelLoader(converted(f"random:{family}"), CPU), choose_recipes(target=target)[-1]
    plans.build_estimator(
        loader.model, Precision.mixed(loader.config.flow.depth), recipe, tmp_path, tmp_path / "estimator"
    )
    rounded = Precision().lowered(site for site, _, _ in rounded_parts(loader.torch_hift()))
    export_hift(ModelLoader(loader.model, CPU, rounded), tmp_path / "hift.onnx")
    plans.build_vocoder(tmp_path / "hift.onnx", loader.config.vocoder, recipe, tmp_path / "vocoder")
    print(target, *(message for message in caplog.messages if message.startswith("built")), sep="; ")
    assert (tmp_path / "estimator").stat().st_size > least_bytes
    assert 30e6 < (tmp_path / "vocoder").stat().st_size < 60e6  # In FP32 it would be larger.


@pytest.mark.parametrize("reference", ["voxcpm2", "vibevoice"], indirect=True)
def test_the_other_families_load_strictly_build_plans_and_stream_through_triton(reference, tmp_path):
    checkpoint, out = tmp_path / "checkpoint", tmp_path / "built"
    checkpoint.mkdir()
    family_converter(reference.name).write_seeded(f"random:{reference.name}", checkpoint)
    shutil.copyfile(reference / "config.json", checkpoint / "config.json")
    for file, keys in json.loads((reference / "manifest.json").read_bytes()).items():
        tensors = read_weights(checkpoint / file)
        assert {name: list(tensor.shape) for name, tensor in tensors.items()} == keys
    for flags in (["--backend", "onnx"], ["--target", "sm89"]):
        subprocess.run([*PROGRAM, "build", "--model", checkpoint, "--out", out, *flags], check=True)
    print({plan.name: plan.stat().st_size // 10**6 for plan in out.glob("*/*.plan")}, "MB")
    with serve_command(PROGRAM, "--model", str(out)) as (addresses, _):
        request = Request("A small river.", seed=0, stream=True, exact_tokens=8)
        chunks = list(GrpcTransport(addresses.of("grpc")).submit(request))
    samples = Speech.join(chunks).samples
    assert len(chunks) == 8 and np.isfinite(samples).all() and samples.std() > 1e-3
