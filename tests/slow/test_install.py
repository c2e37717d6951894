"""The package as users install it, with its dependencies, away from the checkout."""

import os
import shutil
import subprocess
import sys

import pytest

from speechrt import Voice
from tests.helpers.serving import serve_command
from tests.support import ROOT

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_say_and_serve(tmp_path, source):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    place = {"cwd": tmp_path, "env": environment | {"SPEECHRT_HOME": str(tmp_path / "my 'home'")}}
    programs = tmp_path / "venv/bin"

    def run(*command):
        subprocess.run(command, check=True, **place)

    run(sys.executable, "-m", "venv", "venv")
    package = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        run(programs / "pip", "wheel", "--quiet", "--no-deps", ROOT)
        (package,) = tmp_path.glob("*.whl")
    run(programs / "pip", "install", "--quiet", "--no-compile", "torch==2.13.0", package)

    run(programs / "speechrt", "say", "Gate 5 now.", "--model", "mini", "--seed", "0", "--stream", "-o", "local.wav")
    with serve_command([programs / "speechrt"], "--model", "mini", **place) as (addresses, _):
        run(
            programs / "speechrt-stream",
            "Gate 5 now.",
            "--url",
            addresses.of("grpc"),
            "--seed",
            "0",
            "-o",
            "served.wav",
        )
    local, served = (Voice.from_file(tmp_path / name).samples for name in ("local.wav", "served.wav"))
    assert abs(local - served).max() < 2e-2 < local.max()
    shutil.rmtree(programs.parent)
