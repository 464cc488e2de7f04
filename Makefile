PYTHON ?= python3
BIN = .venv/bin
DEVICE ?= cuda
# Two tests at a time. Threads that spin while they wait would take the other test's core.
PYTEST = OMP_WAIT_POLICY=PASSIVE $(BIN)/pytest -n 2 --dist worksteal

.PHONY: lab data test test-slow test-all gpu notebooks

lab: .venv/.lab
	$(BIN)/ewc-nb lab

data: .venv/.lab
	$(BIN)/ewc-nb download

test: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-logo
	$(BIN)/mypy
	$(PYTEST) -m "not slow"

test-slow: .venv/.dev
	$(PYTEST) -m slow
	$(PYTEST) -m gpu --device standin

test-all: test test-slow

# The timings come first, and neither part is skipped if the other fails.
gpu: .venv/.dev
	$(BIN)/python -c 'from ewc_nb.experiments.devices import get_device; get_device("$(DEVICE)")'
	$(BIN)/python benchmarks/gpu.py $(DEVICE); timed=$$?; $(PYTEST) -m gpu --device $(DEVICE) && exit $$timed

notebooks: .venv/.dev
	$(BIN)/python scripts/refresh_notebooks.py

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "ewc-nb needs Python 3.11 or newer. Name one: make PYTHON=python3.12")'
	$(PYTHON) -m venv .venv

# One stamp file for each extra, so that a change to the dependencies installs again.
.venv/.lab .venv/.dev: .venv/.%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -e '.[$*]'
	touch $@
