"""Where models and engines go without `--out`. The checkout and the user's home are temporary folders."""

import os
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from speechrt_app import checkup, home
from speechrt_app.loading import LoadOptions, converted, deploy
from speechrt_build import builder, recipe
from speechrt_build.recipe import Recipe
from speechrt_build.spec import CompileResult
from speechrt_convert.sources import resolve
from tests.support import ROOT, needs_no_gpu

pytestmark = [needs_no_gpu, pytest.mark.usefixtures("few_steps")]
FP32, MIXED = Recipe("torch", "fp32", "torch"), Recipe("torch", "mixed", "torch")


@pytest.fixture
def places(tmp_path, monkeypatch, quick_checkpoint):
    """The model's folder in each home. Neither exists yet."""
    (tmp_path / "checkout").mkdir()
    (tmp_path / "checkout/pyproject.toml").touch()
    monkeypatch.setattr(home, "CHECKOUT", tmp_path / "checkout")
    monkeypatch.setenv("HOME", str(tmp_path / "user"))
    monkeypatch.delenv("SPEECHRT_HOME")
    name = resolve(quick_checkpoint).name
    return {"checkout": tmp_path / "checkout/engines" / name, "cache": tmp_path / "user/.cache/speechrt" / name}


@pytest.fixture
def compiled(monkeypatch):
    """Lists the engines that get built. Compiling and verifying them is left out, since only their place matters."""
    folders = []

    def start_build(model, chosen, scratch):
        folders.append(model.path / chosen.name)
        report = SimpleNamespace(fault=None, checks=[], text=str, save=lambda *_: None)
        return SimpleNamespace(compile=lambda folder: CompileResult(), verify=lambda deployment: report)

    monkeypatch.setattr(builder, "family_builder", lambda family: SimpleNamespace(start_build=start_build))
    return folders


@pytest.fixture
def build(speechrt, quick_checkpoint, compiled):
    """Runs `speechrt build`, and returns the model folder that it used."""

    def run(*flags):
        code, out, errors = speechrt("build", "--model", quick_checkpoint, *flags)
        assert code == 0, errors
        return Path(out.rpartition("engines: ")[2].strip()).parent

    return run


@pytest.fixture
def loaded_from(quick_checkpoint):
    return lambda **options: deploy(LoadOptions(quick_checkpoint, **options)).model.path


@pytest.fixture
def make_read_only(monkeypatch):
    """Refuses writes below a folder. Permission bits would not stop root."""
    access, mkdir = os.access, os.mkdir

    def protect(folder):
        def refusing_access(path, mode, **options):
            return not (mode & os.W_OK and Path(path).is_relative_to(folder)) and access(path, mode, **options)

        def refusing_mkdir(path, *args, **options):
            if Path(path).is_relative_to(folder):
                raise PermissionError(path)
            mkdir(path, *args, **options)

        monkeypatch.setattr(os, "access", refusing_access)
        monkeypatch.setattr(os, "mkdir", refusing_mkdir)

    return protect


def test_a_new_model_goes_to_the_checkouts_engines(places, build, loaded_from, compiled):
    assert build() == loaded_from() == places["checkout"]
    assert len(compiled) == 1 and not places["cache"].parent.exists()


def test_without_a_checkout_it_goes_to_the_cache(places, build, loaded_from, monkeypatch):
    build("--out", places["checkout"])
    monkeypatch.setattr(home, "CHECKOUT", None)
    assert build() == loaded_from() == places["cache"]


@pytest.mark.parametrize(("place", "other"), [("checkout", "cache"), ("cache", "checkout")])
def test_a_model_is_used_and_built_on_where_it_is(places, build, loaded_from, compiled, quick_checkpoint, place, other):
    build("--out", places[place])
    assert build() == loaded_from() == converted(quick_checkpoint).path == places[place] and len(compiled) == 1
    assert build("--precision", "mixed") == places[place] and not places[other].exists()


@pytest.mark.parametrize(("first", "second"), [("checkout", "cache"), ("cache", "checkout")])
def test_engines_that_only_one_copy_has_are_not_built_again(
    places, build, loaded_from, compiled, speechrt, quick_checkpoint, monkeypatch, first, second
):
    build("--out", places[first], "--precision", "fp32")
    build("--out", places[second], "--precision", "mixed")
    assert build("--precision", "fp32") == loaded_from(precision="fp32") == places[first]
    assert build("--precision", "mixed") == loaded_from(precision="mixed") == places[second]

    monkeypatch.setattr(recipe, "choose_recipes", lambda *_: [MIXED, FP32])
    assert loaded_from() == places[second]

    monkeypatch.setattr(checkup, "_recipes", lambda: [FP32, MIXED])
    monkeypatch.setattr(checkup, "_check", lambda model, chosen: [builder.build(model, chosen).name, "", "", ""])
    assert speechrt("doctor", "--check", "--model", quick_checkpoint)[0] == 0
    assert len(compiled) == 2


def test_engines_for_earlier_weights_do_not_hide_current_ones(places, build, compiled, quick_checkpoint):
    build("--out", places["checkout"])
    tensors = torch.load(quick_checkpoint / "flow.pt")
    torch.save({name: 2 * tensor for name, tensor in tensors.items()}, quick_checkpoint / "flow.pt")
    build("--out", places["cache"])
    assert build() == build() == places["cache"] and len(compiled) == 2


def test_speechrt_home_and_out_mean_exactly_that_folder(places, build, loaded_from, monkeypatch, tmp_path):
    build("--out", places["checkout"])
    assert build("--out", places["cache"]) == loaded_from(out=places["cache"]) == places["cache"]
    assert loaded_from(out=tmp_path / "out") == tmp_path / "out"
    assert converted(places["cache"]).path == places["cache"]
    monkeypatch.setenv("SPEECHRT_HOME", "~/chosen")
    assert build() == loaded_from() == tmp_path / "user/chosen" / places["cache"].name


def test_a_read_only_checkout_builds_in_the_cache(places, build, loaded_from, make_read_only):
    make_read_only(home.CHECKOUT)
    assert build() == loaded_from() == places["cache"]


def test_a_read_only_copy_is_used_if_it_lacks_nothing(places, build, loaded_from, make_read_only, quick_checkpoint):
    build("--draft", "random:dspark")
    make_read_only(home.CHECKOUT)
    assert build() == loaded_from(draft="random:dspark") == converted(quick_checkpoint).path == places["checkout"]
    assert not places["cache"].exists()


@pytest.mark.parametrize("lack", ["engines", "draft", "exports", "current conversion"])
def test_what_a_read_only_copy_lacks_goes_to_the_cache(places, build, speechrt, make_read_only, quick_checkpoint, lack):
    build()
    make_read_only(home.CHECKOUT)
    if lack == "current conversion":
        (quick_checkpoint / "flow.pt").touch()
    command = {"engines": "build --precision mixed", "draft": "build --draft random:dspark", "exports": "convert"}
    assert speechrt(*command.get(lack, "build").split(), "--model", quick_checkpoint)[0] == 0
    assert places["cache"].is_dir()


@pytest.mark.parametrize(("folder", "is_checkout"), [("app", True), ("site-packages", False)])
def test_the_checkout_is_where_the_code_is_and_not_the_current_directory(tmp_path, folder, is_checkout):
    root = tmp_path.resolve()
    (root / folder / "speechrt_app").mkdir(parents=True)
    shutil.copy(home.__file__, root / folder / "speechrt_app")
    (root / "pyproject.toml").touch()
    if is_checkout:
        (root / "runtime/speechrt").mkdir(parents=True)
    code = "import runpy, sys; print(runpy.run_path(sys.argv[1])['CHECKOUT'])"
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-c", code, root / folder / "speechrt_app/home.py"]
    assert (
        subprocess.check_output(command, cwd=ROOT, env=environment, text=True) == f"{root if is_checkout else None}\n"
    )


@pytest.mark.parametrize("chosen", [{}, {"SPEECHRT_HOME": "/my home"}])
def test_make_passes_on_only_a_home_that_the_user_set(tmp_path, chosen):
    (tmp_path / "speechrt").write_text('#!/bin/sh\necho "${SPEECHRT_HOME-unset}"')
    (tmp_path / "speechrt").chmod(0o755)
    command = ["make", "--silent", "--old-file=.venv/.installed", "engines", f"BIN={tmp_path}"]
    seen = subprocess.check_output(command, cwd=ROOT, env={"PATH": os.environ["PATH"]} | chosen, text=True)
    assert seen.strip() == chosen.get("SPEECHRT_HOME", "unset")
