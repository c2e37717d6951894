# MODEL reaches the commands through the environment, so any path works. ARGS holds further flags.
SUITS := -c 'import sys; sys.exit(not (3, 10) <= sys.version_info < (3, 13))' 2>/dev/null
PYTHON ?= $(shell for p in python3 python3.12 python3.11 python3.10; do $$p $(SUITS) && echo $$p && break; done)
BIN := .venv/bin
export SPEECHRT_HOME ?= $(CURDIR)/engines
override MODEL := $(value MODEL)
export MODEL

.PHONY: setup demo engines serve test test-slow test-gpu

setup: .venv/.installed

# PyPI's torch for Linux is a CUDA build. The two ONNX Runtimes share files, so one has to go before the other comes.
.venv/.installed: pyproject.toml
	@$(or $(PYTHON),false) $(SUITS) || { echo "error: speechrt needs Python 3.10 to 3.12; install one, or set PYTHON=" >&2; exit 2; }
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet torch==2.13.0 -e '.[dev,play,tensorrt-rtx]'
	@if nvidia-smi -L >/dev/null 2>&1; then \
		set -ex; \
		$(BIN)/pip uninstall --quiet --yes onnxruntime onnxruntime-gpu; \
		$(BIN)/pip install --quiet onnxruntime-gpu 'numpy<2'; \
		$(BIN)/pip install --quiet 'tensorrt>=10.14' || echo "warning: TensorRT did not install, so TensorRT-RTX will be used"; \
	fi
	@touch $@

demo: setup
	$(BIN)/python -m speechrt_app.demo --model "$${MODEL:-random:cosyvoice3-tiny}" $(ARGS)

engines: setup
	$(BIN)/speechrt build --model "$${MODEL:-cosyvoice3}" $(ARGS)

serve: setup
	exec $(BIN)/speechrt serve --model "$${MODEL:-cosyvoice3}" $(ARGS)

test: setup
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/pytest $(ARGS)

test-slow: setup
	$(BIN)/pytest -m slow -s $(ARGS)

# Installs nothing, so that it also runs on a bare GPU machine.
test-gpu: PYTHON := $(if $(wildcard $(BIN)/python),$(BIN)/python,python3)
test-gpu: export PYTHONPATH := app:model_repo:client:build:convert:runtime
test-gpu:
	$(PYTHON) -m pytest tests/gpu
	$(PYTHON) -m speechrt_app bench --model random:cosyvoice3 --seconds 22
	$(PYTHON) -m speechrt_app bench --model random:cosyvoice3 --concurrency 16
