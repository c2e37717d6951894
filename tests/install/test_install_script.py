"""Runs the real install.sh to see what it chooses on other machines. Python, pip and nvidia-smi are stand-ins."""

import shutil
import subprocess

import pytest

from tests.support import ROOT

PYTHON = """#!/bin/bash
case "$1 $2" in
    "--version "*) echo "Python {version}" ;;
    "-m venv") mkdir -p .venv/bin && cp "$0" .venv/bin/python && cp "${{0%/*}}/stand-in-pip" .venv/bin/pip
               echo "venv {version}" >>calls ;;
    *find_spec*) [[ $PREINSTALLED ]] ;;
    *getsitepackages*) echo .venv ;;
    *"import tensorrt_llm") [[ ! $BROKEN_IMPORT ]] ;;
esac
"""
PIP = """#!/bin/bash
if [[ $1 == list ]]; then printf 'tensorrt==11.4\\ntorch==2.9.1+cu130\\n'; else echo "$*" >>calls; fi
"""
NVIDIA_SMI = """#!/bin/bash
case "$2" in *driver_version) echo {driver} ;; *compute_cap) echo {capability} ;; *) echo "a GPU" ;; esac
"""
PLAIN = "install --quiet torch==2.13.0 -e .[dev,play,tensorrt-rtx]"


@pytest.fixture
def install(tmp_path):
    programs, project = tmp_path / "bin", tmp_path / "my project"
    programs.mkdir()
    project.mkdir()
    shutil.copy(ROOT / "install.sh", project)
    for name in ("bash", "cp", "dirname", "grep", "mkdir"):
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
        return result.returncode, (project / "calls").read_text().splitlines(), result.stderr

    run.project = project
    return run


def test_without_a_gpu_it_installs_no_gpu_library_and_keeps_the_environment(install):
    assert install(driver=None) == (0, ["venv 3.11.7", PLAIN], "")
    assert install(driver=None) == (0, [PLAIN], "")


def test_a_gpu_gets_tensorrt_llm_on_python_3_12_and_a_cuda_13_torch_that_stays(install):
    code, calls, warnings = install()
    assert (code, calls[0], warnings) == (0, "venv 3.12.3", "")
    assert calls[1].endswith("/whl/cu130") and "--constraint .venv/pins.txt -e .[dev,play,tensorrt-llm," in calls[2]
    assert (install.project / ".venv/pins.txt").read_text() == "torch==2.9.1+cu130\n"
    assert calls[3:] == [
        "uninstall --quiet --yes onnxruntime onnxruntime-gpu",
        "install --quiet onnxruntime-gpu numpy<2",
    ]


@pytest.mark.parametrize(
    ("machine", "reason"),
    [
        ({"pythons": ["3.11.7"]}, "Python 3.12 or 3.10"),
        ({"PYTHON": "python3.11"}, "Python 3.12 or 3.10"),
        ({"driver": "550.54.15"}, "this one is 550.54.15"),
        ({"capability": "7.5"}, "sm80"),
        ({"mpi": False}, "libopenmpi-dev"),
        ({"BROKEN_IMPORT": "1"}, "did not install or import"),
    ],
)
def test_it_says_why_there_is_no_tensorrt_llm_and_installs_tensorrt(install, machine, reason):
    code, calls, warnings = install(**machine)
    assert code == 0 and reason in warnings and "The LLM will run on PyTorch" in warnings
    assert calls[-4:-2] == [PLAIN, "install --quiet tensorrt>=10.14"]


def test_in_the_container_it_keeps_what_is_there(install):
    calls = ["venv 3.12.3", "install --quiet --constraint .venv/pins.txt -e .[dev]"]
    assert install(pythons=["3.12.3"], driver=None, PREINSTALLED="1") == (0, calls, "")


def test_an_unsupported_python_is_one_error(install):
    code, calls, error = install(pythons=["3.13.0"])
    assert (code, calls) == (2, []) and "needs Python 3.10 to 3.12" in error
