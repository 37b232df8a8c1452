# Every target does its own set-up in .venv. It needs only Python 3.11 or later, and pip.
PYTHON ?= python3
BIN := .venv/bin
PYTEST := $(BIN)/pytest -q -n auto --dist worksteal

.PHONY: demo quick test lint docs bench lock

demo: .venv/.installed
	@echo "The example agent has a weakness for the matrix to find, so the demo passes at --min-pass-rate 0.7."
	$(BIN)/evalmatrix run experiments/refund --min-pass-rate 0.7

quick: .venv/.installed-dev
	$(PYTEST) -m "not slow"

test: .venv/.installed-dev
	$(PYTEST)

lint: .venv/.installed-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/.installed
	$(BIN)/typer evalmatrix.cli utils docs --name evalmatrix --title Commands --output docs/commands.md

bench: .venv/.installed-dev
	$(BIN)/python benchmarks/speed.py

lock: .venv/.installed-dev
	$(BIN)/pip install --quiet uv
	$(BIN)/uv pip compile --quiet pyproject.toml --all-extras --group dev --universal --python-version 3.11 \
		--no-header --no-annotate --output-file requirements.lock

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.installed: pyproject.toml requirements.lock | $(BIN)/python
	$(BIN)/pip install --quiet --constraint requirements.lock --editable .
	touch $@

.venv/.installed-dev: .venv/.installed
	$(BIN)/pip install --quiet --no-deps --requirement requirements.lock
	touch $@
