"""Resolves each file in constraints/ with real pip, and imports what can be installed without a GPU.

Only PyPI is asked. It has the metadata of the wheels on NVIDIA's index, so those are resolved and not installed. PyPI's
build of a torch release stands in for the one on PyTorch's index.
"""

import json
import os
import re
import shutil
import subprocess

import pytest
from packaging.utils import canonicalize_name
from packaging.version import Version

from tests.support import ROOT

pytestmark = pytest.mark.slow

#: Each stack has the extras that install.sh asks for, and its Pythons. The first of these is the one to install on.
STACKS = {
    "cpu": ("dev,play,tensorrt-rtx", ["3.11", "3.10", "3.12"]),
    "cuda12": ("dev,play,tensorrt-rtx-cu12,tensorrt-cu12", ["3.10", "3.11", "3.12"]),
    "cuda13": ("dev,play,tensorrt-rtx,tensorrt", ["3.12", "3.11"]),
    "cuda13-tensorrt-llm": ("dev,play,tensorrt-rtx,tensorrt-llm", ["3.12", "3.10"]),
}
#: On PyPI these packages are source archives that download their wheel from NVIDIA's index.
ON_NVIDIAS_INDEX = {"tensorrt-llm", "tensorrt-cu12-libs", "tensorrt-cu13-libs"}
#: This stands in for the build backend of those archives, and gives pip the metadata that they hold.
WHEEL_STUB = """
import email, pathlib, shutil

def prepare_metadata_for_build_wheel(folder, config_settings=None):
    metadata = email.message_from_bytes(pathlib.Path("PKG-INFO").read_bytes())
    name = f"{metadata['Name'].replace('-', '_')}-{metadata['Version']}.dist-info"
    pathlib.Path(folder, name).mkdir()
    shutil.copy("PKG-INFO", pathlib.Path(folder, name, "METADATA"))
    return name
"""
#: torch 2.9.1+cu130 pins these packages, which TensorRT-LLM and TensorRT also require.
CU130_PINS = "nvidia-cuda-nvrtc==13.0.48\nnvidia-cuda-runtime==13.0.48\nnvidia-nccl-cu13==2.27.7\n"
#: TensorRT-LLM requires these modules, which in turn depend on the versions of numpy, torch or transformers.
TENSORRT_LLM_IMPORTS = (
    *("accelerate", "cuda.bindings.driver", "cutlass", "cv2", "datasets", "diffusers.models.embeddings", "evaluate"),
    *("flashinfer", "h5py", "modelopt.torch.quantization", "onnx_graphsurgeon", "pandas", "peft", "pyarrow"),
    *("torchao", "torchvision", "transformers.models.qwen2.modeling_qwen2", "xgrammar"),
)
#: This loads each library that ONNX Runtime's CUDA provider links to, but the driver's. Only torch can supply them.
LOAD_CUDA_LIBRARIES = """
import ctypes, pathlib, re, subprocess, onnxruntime, torch
provider = pathlib.Path(onnxruntime.__file__).parent / "capi/libonnxruntime_providers_cuda.so"
names = set(re.findall(r"(libcu\\S+) =>", subprocess.check_output(["ldd", provider], text=True)))
assert f"libcudart.so.{torch.version.cuda[:2]}" in names, names
for name in names - {"libcuda.so.1"}:
    ctypes.CDLL(name)
"""


class Environment:
    """A virtual environment with a pip that can resolve without downloading whole wheels."""

    def __init__(self, folder, python):
        self.folder = folder
        self._variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        self._variables |= {"SPEECHRT_HOME": str(folder / "home")}
        program = shutil.which(f"python{python}")
        if not program or subprocess.run([program, "-V"], capture_output=True).returncode:
            pytest.skip(f"python{python} is not on PATH")
        subprocess.run([program, "-m", "venv", folder], check=True)
        self.run("pip", "install", "--quiet", "pip>=25.3", "hatchling", "setuptools>=70.1")
        self._packages = folder / f"lib/python{python}/site-packages"
        (self._packages / "wheel_stub").mkdir()
        (self._packages / "wheel_stub/buildapi.py").write_text(WHEEL_STUB)

    def run(self, program, *arguments):
        subprocess.run([self.folder / "bin" / program, *arguments], check=True, cwd=self.folder, env=self._variables)

    def limit_glibc(self, minor):
        """Makes pip refuse the wheels for a later glibc, through the module that PEP 600 gives distributions."""
        rule = f"def manylinux_compatible(major, minor, architecture):\n    return minor <= {minor}\n"
        (self._packages / "_manylinux.py").write_text(rule)

    def resolve(self, *arguments):
        """Returns the entries of pip's report, by package."""
        flags = ("--quiet", "--dry-run", "--ignore-installed", "--no-build-isolation", "--use-feature=fast-deps")
        self.run("pip", "install", *flags, "--report", "report.json", *arguments)
        entries = json.loads((self.folder / "report.json").read_text())["install"]
        return {canonicalize_name(entry["metadata"]["name"]): entry for entry in entries}

    def resolve_stack(self, stack, python):
        constraints = self.folder / "constraints.txt"
        text = (ROOT / f"constraints/{stack}.txt").read_text()
        constraints.write_text(text.replace("+cu130\n", "\n" + CU130_PINS))
        has_onnxruntime_gpu = stack == "cuda12" or (stack != "cpu" and python != "3.10")
        wanted = [f"{ROOT}[{STACKS[stack][0]}]", *(["onnxruntime-gpu"] if has_onnxruntime_gpu else [])]
        return self.resolve("--prefer-binary", "--constraint", constraints, *wanted)


@pytest.fixture
def environment(tmp_path, python):
    yield Environment(tmp_path / "venv", python)
    shutil.rmtree(tmp_path / "venv")


def cuda_versions(entry):
    """Returns the major versions of CUDA that the names of a package's requirements mention."""
    return set(re.findall(r"[-_]cu(1\d)\b", " ".join(entry["metadata"].get("requires_dist", []))))


def test_every_constraints_file_is_covered():
    assert {file.stem for file in (ROOT / "constraints").iterdir()} == STACKS.keys()


@pytest.mark.parametrize(("stack", "python"), [(stack, python) for stack in STACKS for python in STACKS[stack][1]])
def test_a_stack_resolves_on_glibc_2_28_without_triton_or_a_compiler(environment, stack, python):
    environment.limit_glibc(28)
    packages = environment.resolve_stack(stack, python)
    assert "nvidia-pytriton" not in packages and "tritonclient" in packages
    assert Version(packages["numpy"]["metadata"]["version"]).major == 1
    sources = {name for name, entry in packages.items() if entry["download_info"]["url"].endswith(".tar.gz")}
    assert {name for name in sources if not name.startswith("tensorrt")} == set()
    if stack != "cpu":
        names = {"torch", "tensorrt", "tensorrt-cu12", "tensorrt-rtx", "tensorrt-rtx-cu12", "onnxruntime-gpu"}
        names -= {"torch"} if stack == "cuda13-tensorrt-llm" else set()
        assert set().union(*(cuda_versions(packages[name]) for name in names & packages.keys())) == {stack[4:6]}


@pytest.mark.parametrize(("stack", "python"), [(stack, pythons[0]) for stack, (_, pythons) in STACKS.items()])
def test_a_stack_installs_imports_and_speaks(environment, stack, python):
    packages = environment.resolve_stack(stack, python)
    assert "nvidia-pytriton" in packages
    left_out = {"speechrt", *ON_NVIDIAS_INDEX, *(["onnxruntime"] if stack != "cpu" else [])}
    pins = [f"{name}=={entry['metadata']['version']}" for name, entry in packages.items() if name not in left_out]
    environment.run("pip", "install", "--quiet", "--no-compile", "--no-deps", ROOT, *pins)

    modules = ["speechrt_app.serving.launch", "tensorrt_rtx", "transformers.models.whisper.modeling_whisper", "wetext"]
    modules += TENSORRT_LLM_IMPORTS if stack == "cuda13-tensorrt-llm" else ()
    environment.run("python", "-c", f"import torch, {', '.join(modules)}")
    if stack in ("cuda12", "cuda13"):
        environment.run("python", "-c", LOAD_CUDA_LIBRARIES)
    environment.run("python", "-m", "speechrt_app.demo", "--model", "mini", "--backend", "torch")
    assert (environment.folder / "demo.wav").stat().st_size > 100_000


@pytest.mark.parametrize("python", ["3.11"])
@pytest.mark.parametrize(("glibc_minor", "has_triton"), [(34, False), (35, True)])
def test_a_plain_install_has_triton_wherever_its_wheel_fits(environment, glibc_minor, has_triton):
    environment.limit_glibc(glibc_minor)
    assert ("nvidia-pytriton" in environment.resolve(ROOT)) == has_triton
