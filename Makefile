# `make demo`, `make test`, `make lint` and `make bench` each set up .venv first.
PYTHON ?= python3
VENV ?= .venv
BIN := $(abspath $(VENV))/bin
export PATH := $(BIN):$(PATH)

# The install builds the JupyterLab extension, so an edit to that installs again.
SOURCES := pyproject.toml $(wildcard labextension/*.json labextension/src/* \
	labextension/style/* labextension/schema/* jupyter-config/*/*)

.PHONY: demo test lint bench

demo: $(VENV)/.has-demo
	$(BIN)/jupyter lab notebooks/tour.ipynb $(if $(filter 0,$(shell id -u)),--allow-root) $(ARGS)

test: $(VENV)/.has-test
	$(BIN)/pytest -n 2 --dist loadfile --no-loadscope-reorder $(ARGS)

lint: $(VENV)/.has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/npm --prefix labextension run check

bench: $(VENV)/.has-bench
	$(BIN)/python -m benchmarks $(ARGS)

$(BIN)/uv:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet uv

# Where there is an NVIDIA driver, TensorFlow needs its CUDA libraries too.
CUDA := $(if $(shell command -v nvidia-smi),'tensorflow[and-cuda]')

$(VENV)/.has-%: $(SOURCES) | $(BIN)/uv
	$(BIN)/uv pip install --native-tls --compile-bytecode --python $(BIN)/python --editable '.[$*]' $(CUDA)
	touch $@
