"""Adds the toy family of docs/adding-a-family.md to a copy of the source, exactly as that page says."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys

import numpy as np
import pytest
from safetensors.numpy import load_file

from speechrt import Speech
from tests.support import ROOT

PAGE = (ROOT / "docs/adding-a-family.md").read_text()
SOURCE_FOLDERS = ("app", "model_repo", "client", "build", "convert", "runtime")
FILES = dict(re.findall(r"```python\n# (\S+)\n(.*?)```", PAGE, re.DOTALL))


@pytest.fixture(scope="module")
def tree(tmp_path_factory):
    tree = tmp_path_factory.mktemp("source")
    for folder in SOURCE_FOLDERS:
        shutil.copytree(ROOT / folder, tree / folder, ignore=shutil.ignore_patterns("mini", "mini-draft"))
    for name, code in FILES.items():
        path = tree / name
        path.parent.mkdir(exist_ok=True)
        path.with_name("__init__.py").touch()
        with path.open("a") as file:
            file.write(code)
    return tree


def run(tree, *arguments):
    paths = os.pathsep.join(str(tree / folder) for folder in SOURCE_FOLDERS)
    environment = os.environ | {"PYTHONPATH": paths, "SPEECHRT_HOME": str(tree / "home")}
    result = subprocess.run([sys.executable, *arguments], cwd=tree, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def test_the_pages_commands_build_speak_and_measure(tree):
    commands = re.findall(r"^speechrt (.*)", PAGE, re.MULTILINE)
    built, _, measured = (run(tree, "-m", "speechrt_app", *shlex.split(command)) for command in commands)
    assert re.search(r"highest pitch .* passed", built)

    speech = Speech.from_file(tree / "hello.wav")
    tones = speech.samples.reshape(len("Hello."), -1)
    assert speech.seconds == pytest.approx(0.6)
    heard_hz = 10 * np.abs(np.fft.rfft(tones)).argmax(1)
    model = tree / "home/random-beep"
    vocabulary = json.loads((model / "tokenizer.json").read_bytes())["model"]["vocab"]
    pitches = load_file(model / "beep.safetensors")["pitches"]
    assert heard_hz == pytest.approx(pitches[[vocabulary[letter] for letter in "Hello."]], abs=10)

    assert json.loads(measured)["audio_seconds"] == pytest.approx(8)


@pytest.mark.slow
def test_mypy_accepts_the_family_and_finds_a_broken_interface(tree):
    shutil.copy(ROOT / "pyproject.toml", tree)
    run(tree, "-m", "mypy", *SOURCE_FOLDERS)

    builder = tree / "build/speechrt_build/beep/family.py"
    code = builder.read_text()
    builder.write_text(code.replace("def compile(", "def compile_engines("))
    with pytest.raises(AssertionError, match='to "FamilyBuilder" has incompatible type'):
        run(tree, "-m", "mypy", *SOURCE_FOLDERS)
    builder.write_text(code)
