#!/usr/bin/env bash
# Makes .venv with everything that this machine can use. `make setup` runs it. PYTHON chooses the interpreter.
set -euo pipefail
cd "$(dirname "$0")"

# The first of the arguments after $1 that is a Python whose minor version matches $1.
find_python() {
    local minors=$1 candidate
    shift
    for candidate in "$@"; do
        if "$candidate" --version 2>/dev/null | grep -Eq "^Python 3\.($minors)\."; then
            echo "$candidate"
            return
        fi
    done
}

gpu_fact() { nvidia-smi --id=0 --query-gpu="$1" --format=csv,noheader 2>/dev/null; }

pip_install() { .venv/bin/pip install --quiet "$@"; }

# Holds the packages that match $1 at their installed builds, which have to share one CUDA.
pin() { .venv/bin/pip list --format=freeze | grep -Ei "^($1)==" >.venv/pins.txt; }

why_no_tensorrt_llm() {
    local driver capability
    driver=$(gpu_fact driver_version)
    capability=$(gpu_fact compute_cap)
    if [[ -z $llm_python ]]; then
        echo "it needs Python 3.12 or 3.10"
    elif ((${driver%%.*} < 580)); then
        echo "it needs CUDA 13, so a driver from 580 on, and this one is $driver"
    elif ((${capability%%.*} < 8)); then
        echo "it needs a GPU of sm80 or later"
    elif ! command -v mpicc >/dev/null; then
        echo "it needs Open MPI (apt install libopenmpi-dev)"
    fi
}

make_venv() {
    [[ -x .venv/bin/pip && $(.venv/bin/python --version) == "$("$1" --version)" ]] || "$1" -m venv --clear .venv
}

install_beside_tensorrt_llm() {
    make_venv "$python"
    # In NVIDIA's image that Python is itself a virtual environment, which --system-site-packages would look past.
    "$python" -c 'import site; print(f"import site; list(map(site.addsitedir, {site.getsitepackages()!r}))")' \
        >"$(.venv/bin/python -c 'import site; print(site.getsitepackages()[0])')/inherited.pth"
    pin 'torch|torchvision|tensorrt|tensorrt.llm'
    pip_install --constraint .venv/pins.txt -e '.[dev]'
}

install_with_tensorrt_llm() {
    # PyPI's torch 2.9.1 is built for CUDA 12.
    make_venv "$llm_python" &&
        pip_install torch==2.9.1 torchvision --index-url https://download.pytorch.org/whl/cu130 &&
        pin 'torch|torchvision' &&
        pip_install --constraint .venv/pins.txt -e '.[dev,play,tensorrt-llm,tensorrt-rtx]' &&
        .venv/bin/python -c 'import tensorrt_llm' >/dev/null
}

# PyPI's torch for Linux is a CUDA build.
install_plain() {
    make_venv "$python"
    pip_install torch==2.13.0 -e '.[dev,play,tensorrt-rtx]'
}

candidates=(python3 python3.12 python3.11 python3.10)
[[ -z ${PYTHON:-} ]] || candidates=("$PYTHON")
python=$(find_python '10|11|12' "${candidates[@]}")
llm_python=$(find_python '10|12' "${candidates[@]}")
if [[ -z $python ]]; then
    echo "error: speechrt needs Python 3.10 to 3.12; install one, or set PYTHON=" >&2
    exit 2
fi

# An activated .venv is nothing to inherit from.
if "$python" -c 'import importlib.util as u, os, sys
sys.exit(not u.find_spec("tensorrt_llm") or sys.prefix == os.path.abspath(".venv"))'; then
    echo "using the TensorRT-LLM that is already installed"
    install_beside_tensorrt_llm
    exit
fi
if ! gpu_fact name >/dev/null; then
    install_plain
    exit
fi

reason=$(why_no_tensorrt_llm)
if [[ -z $reason ]] && ! install_with_tensorrt_llm; then
    reason="it did not install or import; the cause is above"
    python=$llm_python
    .venv/bin/pip uninstall --quiet --yes tensorrt_llm torchvision || true
fi
if [[ -n $reason ]]; then
    echo "warning: not using TensorRT-LLM: $reason. The LLM will run on PyTorch" >&2
    install_plain
    pip_install 'tensorrt>=10.14' || echo "warning: TensorRT did not install, so TensorRT-RTX will be used" >&2
fi
# The two ONNX Runtimes share files, so one has to go before the other comes.
.venv/bin/pip uninstall --quiet --yes onnxruntime onnxruntime-gpu
pip_install onnxruntime-gpu 'numpy<2'
