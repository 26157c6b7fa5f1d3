# `make demo`, `make test`, `make lint` and `make bench` each set up .venv first.
PYTHON ?= python3
VENV ?= .venv
BIN := $(abspath $(VENV))/bin
export PATH := $(BIN):$(PATH)
# Without bytecode on disk, each of the tests' many imports of TensorFlow takes twice as long.
unexport PYTHONDONTWRITEBYTECODE
# uv then trusts the certificates that the system does, as behind a proxy.
export UV_SYSTEM_CERTS := true

# The install builds the JupyterLab extension, so an edit to that installs again.
SOURCES := pyproject.toml $(wildcard labextension/*.json labextension/src/* \
	labextension/style/* labextension/schema/* jupyter-config/*/*)

.PHONY: demo test lint bench

demo: $(VENV)/.has-demo
	$(BIN)/jupyter lab notebooks/tour.ipynb $(if $(filter 0,$(shell id -u)),--allow-root) $(ARGS)

# Tests spend part of their time waiting, so it takes three at once to fill two cores.
# tests/conftest.py forms the groups, and puts them in order.
test: $(VENV)/.has-test
	$(BIN)/pytest -n 3 --dist loadgroup --no-loadscope-reorder $(ARGS)

lint: $(VENV)/.has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/npm --prefix labextension run check

bench: $(VENV)/.has-bench
	$(BIN)/python -m benchmarks $(ARGS)

# The tests of PyTorch, JAX and Keras on them run once this has been made. PyTorch comes through pip,
# which takes a build for the CPU if its configuration offers one. PyPI's needs 3 GB more, for CUDA.
FRAMEWORKS_PYTHON ?= $(PYTHON)
export TFALLOC_TEST_FRAMEWORKS_PYTHON ?= $(wildcard $(CURDIR)/.venv-frameworks/bin/python)

.venv-frameworks/.has-frameworks: pyproject.toml .ci/frameworks.txt .ci/libraries.txt | $(VENV)/bin/uv
	$(BIN)/uv venv --quiet --allow-existing --python $(FRAMEWORKS_PYTHON) $(@D)
	$(FRAMEWORKS_PYTHON) -m pip --python $(@D)/bin/python install --quiet --no-compile --no-deps \
		$(shell grep ^torch .ci/frameworks.txt)
	$(BIN)/uv pip install --quiet --python $(@D)/bin/python \
		--requirements pyproject.toml --requirements .ci/frameworks.txt
	$(BIN)/uv pip install --quiet --python $(@D)/bin/python \
		--target $(@D)/libraries --requirements .ci/libraries.txt
	touch $@

$(VENV)/bin/uv:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet uv

# Where there is an NVIDIA driver, TensorFlow needs its CUDA libraries too.
CUDA := $(if $(shell command -v nvidia-smi),'tensorflow[and-cuda]')

# A demo or a benchmark should not begin by compiling. The checks compile only what they import.
$(VENV)/.has-demo $(VENV)/.has-bench: export UV_COMPILE_BYTECODE := 1

$(VENV)/.has-%: $(SOURCES) | $(VENV)/bin/uv
	$(BIN)/uv pip install --python $(BIN)/python --editable '.[$*]' $(CUDA)
	touch $@
