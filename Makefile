# Every target does its own set-up in .venv. It needs only Python 3.11 or later, and pip.
PYTHON ?= python3
BIN := .venv/bin
PYTEST := $(BIN)/pytest -q -n auto --dist worksteal

LOWEST := .tools/lowest

.PHONY: demo quick test lowest lint docs bench lock

demo: .venv/.installed
	@echo "The example agent has a weakness for the matrix to find, so the demo passes at --min-pass-rate 0.7."
	$(BIN)/evalmatrix run experiments/refund --min-pass-rate 0.7

quick: .venv/.installed-dev
	$(PYTEST) -m "not slow"

test: .venv/.installed-dev
	$(PYTEST)

# The demo and the quick tests on the oldest version of each dependency that pyproject.toml allows.
# The files that are left out have only slow tests, and import packages that need newer versions.
lowest: $(LOWEST)/.installed
	$(LOWEST)/bin/evalmatrix run experiments/refund --min-pass-rate 0.7 --store $(LOWEST)/results.duckdb
	$(LOWEST)/bin/pytest -q -n auto -m "not slow" \
		$(foreach name,agent_frameworks local_model notebooks report_firefox report_page view,--ignore tests/test_$(name).py)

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

$(LOWEST)/.installed: pyproject.toml
	$(PYTHON) -m venv --clear $(LOWEST)
	$(LOWEST)/bin/pip install --quiet uv
	$(LOWEST)/bin/uv pip install --quiet --python $(LOWEST) --resolution lowest-direct --compile-bytecode \
		--editable ".[cluster]" --group lowest
	touch $@
