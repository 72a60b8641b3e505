# Each target sets up what it needs in .venv.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# The release that development and CI use. The package itself takes any from 2.11 on.
TORCH ?= torch==2.13.0

.PHONY: demo test lint docs benchmark-setup

demo: $(VENV)/.package
	$(BIN)/corral demo

test: $(VENV)/.group-test
	$(BIN)/pytest -q

lint: $(VENV)/.group-lint
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(VENV)/.group-docs
	$(BIN)/mkdocs build --strict

benchmark-setup: $(VENV)/.group-benchmark

$(VENV)/.package: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet "pip>=25.1" "$(TORCH)"
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

$(VENV)/.group-%: $(VENV)/.package
	$(BIN)/python -m pip install --quiet --group $*
	touch $@
