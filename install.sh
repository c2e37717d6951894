#!/usr/bin/env bash
# Makes .venv with everything that this machine can use. `make setup` runs it. PYTHON chooses the interpreter.
# A stack is a set of libraries that share one CUDA. Each stack has a file in constraints/.
set -euo pipefail
cd "$(dirname "$0")"

warn() { echo "warning: $1" >&2; }

fail() {
    echo "error: $1" >&2
    exit 2
}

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

is_python_3_10() { [[ $(find_python 10 "$1") ]]; }

gpu_fact() { nvidia-smi --id=0 --query-gpu="$1" --format=csv,noheader 2>/dev/null; }

# The GPU's architecture as a number, such as 89 for sm89.
gpu_architecture() { gpu_fact compute_cap | tr -d .; }

is_gpu_hidden() { [[ ${CUDA_VISIBLE_DEVICES-all} =~ ^(-1)?$ ]]; }

# On an old glibc, the newest release of a package may come only as source, and an earlier one as a wheel.
pip_install() { .venv/bin/pip install --quiet --prefer-binary --constraint "$constraints" "$@"; }

# Prepares .venv for the stack $1 on the Python $2. The CUDA 12 and 13 packages share files, so a new stack starts empty.
use_stack() {
    stack=$1
    constraints=constraints/$stack.txt
    local earlier_stack=cpu
    [[ ! -f .venv/stack ]] || earlier_stack=$(<.venv/stack)
    if [[ ! -x .venv/bin/pip || $earlier_stack != "$stack" || $(.venv/bin/python --version) != "$("$2" --version)" ]]; then
        # The Python may be a link in the .venv that is about to be cleared.
        "$("$2" -c 'import os, sys; print(os.path.realpath(sys.executable))')" -m venv --clear .venv || return
    fi
    echo "$stack" >.venv/stack
    echo "installing the $stack stack"
    pip_install 'pip>=23.2'
}

check_that_torch_uses_the_gpu() {
    if is_gpu_hidden || ! gpu_fact name >/dev/null; then
        return
    fi
    local reason
    reason=$(.venv/bin/python -c 'from speechrt.backends.devices import why_no_gpu; print(why_no_gpu() or "")') ||
        reason="it does not import; the cause is above"
    if [[ -n $reason ]]; then
        fail "nvidia-smi lists a GPU with driver $(gpu_fact driver_version), but PyTorch cannot use it: $reason. $CPU_REMEDY"
    fi
}

swap_in_onnxruntime_gpu() {
    local reason="it did not install; the cause is above"
    if [[ $stack == cuda13* ]] && is_python_3_10 .venv/bin/python; then
        reason="it has no CUDA 13 build for Python 3.10, so use Python 3.12"
    else
        # The two ONNX Runtimes share files, so one has to go before the other comes.
        .venv/bin/pip uninstall --quiet --yes onnxruntime onnxruntime-gpu
        if pip_install onnxruntime-gpu 'numpy<2'; then
            return
        fi
        pip_install onnxruntime 'numpy<2'
    fi
    warn "not using onnxruntime-gpu: $reason. Each new voice will be encoded on the CPU"
}

add_tensorrt() {
    local extra=tensorrt
    [[ $stack != cuda12 ]] || extra=tensorrt-cu12
    pip_install -e ".[$extra]" || warn "TensorRT did not install; the cause is above"
}

why_no_tensorrt_llm() {
    if [[ -z $llm_python ]]; then
        echo "it needs Python 3.12 or 3.10"
    elif ((${driver%%.*} < 580)); then
        echo "it needs CUDA 13, so a driver from 580 on, and this one is $driver"
    elif (($(gpu_architecture) < 80)); then
        echo "it needs a GPU of sm80 or later"
    elif ! command -v mpicc >/dev/null; then
        echo "it needs Open MPI (apt install libopenmpi-dev)"
    fi
}

install_beside_tensorrt_llm() {
    local inherited_stack
    inherited_stack=$("$python" -c 'import importlib.metadata, torch
builds_engines = importlib.metadata.version("tensorrt_llm").startswith("1.2.")
print("cuda13-tensorrt-llm" if builds_engines else "cuda" + (torch.version.cuda or "13")[:2])')
    use_stack "$inherited_stack" "$python"
    # In NVIDIA's image that Python is itself a virtual environment, which --system-site-packages would look past.
    "$python" -c 'import site; print(f"import site; list(map(site.addsitedir, {site.getsitepackages()!r}))")' \
        >"$(.venv/bin/python -c 'import site; print(site.getsitepackages()[0])')/inherited.pth"
    # The builds that are already installed fit each other, so they take the place of the stack's own.
    local held
    held=$(.venv/bin/pip list --format=freeze | tr _ - | grep -Ei '^(torch|torchvision|tensorrt[a-z0-9-]*)==')
    grep -iv -f <(sed 's/^/^/; s/==.*/==/' <<<"$held") "$constraints" >.venv/constraints.txt
    echo "$held" >>.venv/constraints.txt
    constraints=.venv/constraints.txt
    pip_install -e '.[dev]'
    check_that_torch_uses_the_gpu
    # Releases of TensorRT-LLM after 1.2 may come without TensorRT.
    .venv/bin/python -c 'import importlib.util as u, sys; sys.exit(not u.find_spec("tensorrt"))' || add_tensorrt
    swap_in_onnxruntime_gpu
}

install_with_tensorrt_llm() {
    use_stack cuda13-tensorrt-llm "$llm_python" &&
        pip_install torch torchvision --index-url https://download.pytorch.org/whl/cu130 &&
        pip_install -e '.[dev,play,tensorrt-llm,tensorrt-rtx]' &&
        check_that_torch_uses_the_gpu &&
        .venv/bin/python -c 'import tensorrt_llm' >/dev/null
}

install_without_tensorrt_llm() {
    # CUDA 13 dropped the GPUs before sm75, and onnxruntime-gpu has no build of it for Python 3.10.
    if ((${driver%%.*} < 580 || $(gpu_architecture) < 75)) || is_python_3_10 "$python"; then
        use_stack cuda12 "$python"
        pip_install -e '.[dev,play,tensorrt-rtx-cu12]'
    else
        use_stack cuda13 "$python"
        pip_install -e '.[dev,play,tensorrt-rtx]'
    fi
    check_that_torch_uses_the_gpu
    add_tensorrt
}

install_for_gpu() {
    local reason
    reason=$(why_no_tensorrt_llm)
    if [[ -z $reason ]] && ! install_with_tensorrt_llm; then
        reason="it did not install or import; the cause is above"
    fi
    if [[ -n $reason ]]; then
        warn "not using TensorRT-LLM: $reason. The LLM will run on PyTorch"
        install_without_tensorrt_llm
    fi
    swap_in_onnxruntime_gpu
}

install_for_cpu() {
    use_stack cpu "$python"
    pip_install -e '.[dev,play,tensorrt-rtx]'
}

CPU_REMEDY='To run on the CPU instead, use CUDA_VISIBLE_DEVICES= make setup'

candidates=(python3 python3.12 python3.11 python3.10)
[[ -z ${PYTHON:-} ]] || candidates=("$PYTHON")
python=$(find_python '10|11|12' "${candidates[@]}")
[[ -n $python ]] || fail "speechrt needs Python 3.10 to 3.12; install one, or set PYTHON="
llm_python=$(find_python 12 "${candidates[@]}")
[[ -n $llm_python ]] || llm_python=$(find_python 10 "${candidates[@]}")

# An activated .venv is nothing to inherit from.
if "$python" -c 'import importlib.util as u, os, sys
sys.exit(not u.find_spec("tensorrt_llm") or sys.prefix == os.path.abspath(".venv"))'; then
    echo "using the TensorRT-LLM that is already installed"
    install_beside_tensorrt_llm
elif ! driver=$(gpu_fact driver_version); then
    ! command -v nvidia-smi >/dev/null || warn "nvidia-smi finds no GPU, so this install is for the CPU"
    install_for_cpu
elif ((${driver%%.*} >= 535)); then
    install_for_gpu
elif is_gpu_hidden; then
    install_for_cpu
else
    fail "the GPU needs a driver from 535 on, and this one is $driver; update it. $CPU_REMEDY"
fi

if ! command -v tritonserver >/dev/null && ! .venv/bin/pip show --quiet nvidia-pytriton 2>/dev/null; then
    warn "Triton was left out, since its wheel needs glibc 2.35. To serve, use Docker or put a tritonserver on PATH"
fi
