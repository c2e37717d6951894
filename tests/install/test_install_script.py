"""Runs the real install.sh to see what it chooses on other machines. Python, pip and nvidia-smi are stand-ins."""

import re
import shutil
import subprocess
from types import SimpleNamespace

import pytest

from tests.support import ROOT

PYTHON = """#!/bin/bash
case "$1 $2" in
    "--version "*) echo "Python {version}" ;;
    "-m venv") rm -rf .venv && mkdir -p .venv/bin
               cp "$0" .venv/bin/python && cp "${{0%/*}}/stand-in-pip" .venv/bin/pip
               echo "venv {version}" >>calls ;;
    *realpath*) echo "$0" ;;
    *'find_spec("tensorrt_llm")'*) [[ $INHERITED_STACK ]] ;;
    *'find_spec("tensorrt")'*) [[ $INHERITED == *tensorrt==* ]] ;;
    *builds_engines*) echo "$INHERITED_STACK" ;;
    *getsitepackages*) echo .venv ;;
    *why_no_gpu*) echo "$NO_GPU" ;;
    *"import tensorrt_llm") [[ ! $BROKEN_IMPORT ]] ;;
esac
"""
PIP = """#!/bin/bash
case "$1 $*" in
    list*) printf '%s\\n' numpy==1.26.4 $INHERITED ;;
    show*) [[ ! $OLD_GLIBC ]] ;;
    *"pip>="*) ;;
    uninstall*) echo "uninstall ${*:4}" >>calls ;;
    install*) echo "${*:5}" >>calls; [[ ! $UNAVAILABLE || $* != *"$UNAVAILABLE"* ]] ;;
esac
"""
NVIDIA_SMI = """#!/bin/bash
[[ {driver} != broken ]] || exit 9
case "$2" in *driver_version) echo {driver} ;; *compute_cap) echo {capability} ;; *) echo "a GPU" ;; esac
"""
CPU = "constraints/cpu.txt -e .[dev,play,tensorrt-rtx]"
UNINSTALL = "uninstall onnxruntime onnxruntime-gpu"


@pytest.fixture
def install(tmp_path):
    """Runs the script. Each install in its `calls` is the constraints file, followed by pip's remaining arguments."""
    programs, project = tmp_path / "bin", tmp_path / "my project"
    programs.mkdir()
    shutil.copytree(ROOT / "constraints", project / "constraints")
    shutil.copy(ROOT / "install.sh", project)
    for name in ("bash", "cp", "dirname", "grep", "mkdir", "rm", "sed", "tr"):
        (programs / name).symlink_to(shutil.which(name))

    def run(pythons=("3.11.7", "3.12.3"), driver="580.95.05", capability="9.0", mpi=True, **environment):
        scripts = {f"python{version.rpartition('.')[0]}": PYTHON.format(version=version) for version in pythons}
        scripts |= {"python3": PYTHON.format(version=pythons[0]), "stand-in-pip": PIP}
        scripts |= {"nvidia-smi": NVIDIA_SMI.format(driver=driver, capability=capability)} if driver else {}
        scripts |= {"mpicc": ""} if mpi else {}
        for name, text in scripts.items():
            (programs / name).write_text(text)
            (programs / name).chmod(0o755)
        (project / "calls").write_text("")
        environment["PATH"] = str(programs)
        result = subprocess.run([project / "install.sh"], env=environment, capture_output=True, text=True)
        calls = (project / "calls").read_text().splitlines()
        assert all((project / call.split()[0]).is_file() for call in calls if ".txt" in call)
        return SimpleNamespace(code=result.returncode, calls=calls, errors=result.stderr, project=project)

    return run


def test_without_a_gpu_it_installs_no_gpu_library_and_keeps_the_environment(install):
    first, second = install(driver=None), install(driver=None)
    assert (first.code, first.calls, first.errors) == (0, ["venv 3.11.7", CPU], "")
    assert (second.code, second.calls, second.errors) == (0, [CPU], "")


def test_a_gpu_gets_tensorrt_llm_on_python_3_12_with_a_cuda_13_torch(install):
    result, file = install(pythons=["3.10.12", "3.12.3"]), "constraints/cuda13-tensorrt-llm.txt"
    assert (result.code, result.errors) == (0, "")
    assert result.calls == [
        "venv 3.12.3",
        f"{file} torch torchvision --index-url https://download.pytorch.org/whl/cu130",
        f"{file} -e .[dev,play,tensorrt-llm,tensorrt-rtx]",
        UNINSTALL,
        f"{file} onnxruntime-gpu numpy<2",
    ]


@pytest.mark.parametrize(
    ("machine", "reason", "stack"),
    [
        ({"pythons": ["3.11.7"]}, "Python 3.12 or 3.10", "cuda13"),
        ({"PYTHON": "python3.11"}, "Python 3.12 or 3.10", "cuda13"),
        ({"driver": "535.54.03"}, "this one is 535.54.03", "cuda12"),
        ({"driver": "575.57.08"}, "this one is 575.57.08", "cuda12"),
        ({"capability": "7.5"}, "sm80", "cuda13"),
        ({"capability": "7.0"}, "sm80", "cuda12"),
        ({"mpi": False, "capability": "12.0"}, "libopenmpi-dev", "cuda13"),
        ({"mpi": False, "pythons": ["3.10.12"]}, "libopenmpi-dev", "cuda12"),
        ({"BROKEN_IMPORT": "1"}, "did not install or import", "cuda13"),
        ({"UNAVAILABLE": "/whl/cu130"}, "did not install or import", "cuda13"),
    ],
)
def test_it_says_why_there_is_no_tensorrt_llm_and_installs_the_stack_that_fits(install, machine, reason, stack):
    result, file, suffix = install(**machine), f"constraints/{stack}.txt", "-cu12" if stack == "cuda12" else ""
    assert result.code == 0 and reason in result.errors and "The LLM will run on PyTorch" in result.errors
    assert result.calls[-5].startswith("venv ")
    assert result.calls[-4:] == [
        f"{file} -e .[dev,play,tensorrt-rtx{suffix}]",
        f"{file} -e .[tensorrt{suffix}]",
        UNINSTALL,
        f"{file} onnxruntime-gpu numpy<2",
    ]


def test_the_environment_is_cleared_when_the_stack_changes_and_only_then(install):
    starts = [install(pythons=["3.11.7"], driver=driver).calls[0] for driver in ("550.54", "570.86", "580.95")]
    assert [start == "venv 3.11.7" for start in starts] == [True, False, True]


@pytest.mark.parametrize(
    "machine", [{}, {"driver": "550.54.15"}, {"INHERITED_STACK": "cuda13", "INHERITED": "torch==2.13.0"}]
)
def test_it_fails_if_torch_cannot_use_a_gpu_that_is_not_hidden(install, machine):
    result = install(NO_GPU="it is a CPU build", **machine)
    assert result.code == 2 and "but PyTorch cannot use it: it is a CPU build" in result.errors
    assert sum(call.startswith("venv ") for call in result.calls) == 1
    assert install(NO_GPU="it is a CPU build", CUDA_VISIBLE_DEVICES="", **machine).code == 0


def test_a_driver_before_535_is_refused_unless_the_gpu_is_hidden(install):
    result = install(driver="525.60.13")
    assert (result.code, result.calls) == (2, []) and "a driver from 535 on, and this one is 525.60.13" in result.errors
    assert install(driver="525.60.13", CUDA_VISIBLE_DEVICES="").calls[1:] == [CPU]


@pytest.mark.parametrize(
    ("machine", "last_call", "warning"),
    [
        ({"driver": "broken"}, CPU, "nvidia-smi finds no GPU"),
        ({"driver": None, "OLD_GLIBC": "1"}, CPU, "use Docker or put a tritonserver on PATH"),
        ({"pythons": ["3.10.12"]}, "tensorrt-llm,tensorrt-rtx]", "no CUDA 13 build for Python 3.10"),
        ({"UNAVAILABLE": "onnxruntime-gpu"}, " onnxruntime numpy<2", "not using onnxruntime-gpu: it did not install"),
        ({"mpi": False, "UNAVAILABLE": "[tensorrt]"}, " onnxruntime-gpu numpy<2", "TensorRT did not install"),
    ],
)
def test_it_says_what_it_left_out(install, machine, last_call, warning):
    result = install(**machine)
    assert result.code == 0 and result.calls[-1].endswith(last_call) and warning in result.errors


def test_in_the_image_it_keeps_the_builds_that_are_there_and_adds_onnxruntime_gpu(install):
    inherited = "tensorrt==10.14.1.48 tensorrt_llm==1.2.1 torch==2.10.0a0+nv torchvision==0.25.0a0"
    result = install(["3.12.3"], driver=None, INHERITED_STACK="cuda13-tensorrt-llm", INHERITED=inherited)
    file = ".venv/constraints.txt"
    assert (result.code, result.errors) == (0, "")
    assert result.calls == ["venv 3.12.3", f"{file} -e .[dev]", UNINSTALL, f"{file} onnxruntime-gpu numpy<2"]
    lines = re.findall(r"(?m)^\w.*", (result.project / file).read_text())
    assert {*inherited.replace("_", "-").split(), "pyarrow<26"} < set(lines)
    assert len({re.match(r"[\w-]+", line)[0] for line in lines}) == len(lines), "a package is constrained twice"


def test_a_newer_tensorrt_llm_gets_tensorrt_beside_it(install):
    result = install(["3.12.3"], INHERITED_STACK="cuda13", INHERITED="tensorrt_llm==1.3.0 torch==2.12.0")
    assert result.code == 0 and ".venv/constraints.txt -e .[tensorrt]" in result.calls
    assert "\ntensorrt==11." in (result.project / ".venv/constraints.txt").read_text()


def test_an_unsupported_python_is_one_error(install):
    result = install(pythons=["3.13.0"])
    assert (result.code, result.calls) == (2, []) and "needs Python 3.10 to 3.12" in result.errors
