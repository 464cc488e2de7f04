PYTHON ?= python3
BIN = .venv/bin

.PHONY: lab test test-slow test-all notebooks

lab: .venv/.lab
	$(BIN)/ewc-nb lab

test: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/pytest -m "not slow"

test-slow: .venv/.dev
	$(BIN)/pytest -m slow

test-all: test test-slow

notebooks: .venv/.dev
	$(BIN)/python scripts/refresh_notebooks.py

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "ewc-nb needs Python 3.11 or newer. Name one: make PYTHON=python3.12")'
	$(PYTHON) -m venv .venv

# One stamp file for each extra, so that a change to the dependencies installs again.
.venv/.lab .venv/.dev: .venv/.%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -e '.[$*]'
	touch $@
