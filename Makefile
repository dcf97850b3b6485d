PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PYTEST := pytest --numprocesses 2 --dist loadgroup

.PHONY: demo test test-lowest test-newest test-small lint install install-small gpu gpu-commands gpu-checks gpu-bench

install: $(VENV)/.installed

$(VENV)/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@

demo: install
	$(BIN)/python examples/demo.py runs/demo-$$(date +%Y%m%d-%H%M%S)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test: lint
	$(BIN)/$(PYTEST)

# The small install, in a fresh venv outside the checkout.
SMALL_VENV ?= $(HOME)/.cache/eexit-small-venv

install-small: $(SMALL_VENV)/.installed

$(SMALL_VENV)/.installed: deploy/small/pyproject.toml $(shell find eexit -name '*.py')
	$(PYTHON) -m venv --clear $(SMALL_VENV)
	$(SMALL_VENV)/bin/pip install --quiet ./deploy/small
	touch $@

test-small: install-small
	$(SMALL_VENV)/bin/python -I tests/small_install.py

# The two ends of the version ranges, each in a venv of its own. uv fetches a Python that it does not find.
UV ?= uv
LOWEST_PYTHON ?= 3.11
LOWEST_VENV ?= .venv-lowest
# torch has wheels for 3.15 too, but onnxruntime has none.
NEWEST_PYTHON ?= 3.14
NEWEST_VENV ?= .venv-newest

$(LOWEST_VENV)/.installed: pyproject.toml
	$(UV) venv --clear --python $(LOWEST_PYTHON) $(@D)
	$(UV) pip install --python $(@D) --resolution lowest-direct --editable ".[dev]"
	touch $@

$(NEWEST_VENV)/.installed: pyproject.toml
	$(UV) venv --clear --python $(NEWEST_PYTHON) $(@D)
	$(UV) pip install --python $(@D) --editable ".[dev]"
	touch $@

test-lowest: $(LOWEST_VENV)/.installed
	$(LOWEST_VENV)/bin/$(PYTEST)

test-newest: $(NEWEST_VENV)/.installed
	$(NEWEST_VENV)/bin/$(PYTEST)

# Give GPU_PYTHON to use an environment that already has torch for your GPU. Nothing is then installed.
GPU_PYTHON ?= $(BIN)/python
GPU_INSTALL := $(if $(filter $(BIN)/python,$(GPU_PYTHON)),install)
GPU_RUN = HF_HUB_OFFLINE=1 PYTHONPATH=.$${PYTHONPATH:+:$$PYTHONPATH} $(GPU_PYTHON)
GPU_MODELS ?= bert-base vit-large
GPU_DEVICE ?= auto
GPU_CHECK = $(GPU_RUN) -m tests.gpu.check --device $(GPU_DEVICE) --models $(GPU_MODELS)

gpu: $(GPU_INSTALL)
	$(GPU_CHECK)

gpu-commands: $(GPU_INSTALL)
	$(GPU_CHECK) --parts commands

gpu-checks: $(GPU_INSTALL)
	$(GPU_CHECK) --parts tests

gpu-bench: $(GPU_INSTALL)
	$(GPU_CHECK) --parts bench
