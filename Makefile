# Each target sets up what it needs in .venv.
VENV ?= .venv
ifeq ($(OS),Windows_NT)
PYTHON ?= python
BIN := $(VENV)/Scripts
else
PYTHON ?= python3
BIN := $(VENV)/bin
endif
# The release that development and CI use. The package itself takes any from 2.11 on.
TORCH ?= torch==2.13.0
# Where to get it, if not from pip's usual index.
TORCH_INDEX ?=
# Not every system has the command of that name.
TOUCH := "$(BIN)/python" -c "import pathlib, sys; pathlib.Path(sys.argv[1]).touch()"

.PHONY: demo test lint docs benchmark-setup

demo: $(VENV)/.package
	"$(BIN)/corral" demo

test: $(VENV)/.group-test
	"$(BIN)/pytest" -q

lint: $(VENV)/.group-lint
	"$(BIN)/ruff" check
	"$(BIN)/ruff" format --check
	"$(BIN)/mypy"
	"$(BIN)/lint-imports"

docs: $(VENV)/.group-docs
	"$(BIN)/mkdocs" build --strict

benchmark-setup: $(VENV)/.group-benchmark

$(VENV)/.package: pyproject.toml
	$(info Downloading $(TORCH) and Corral's other dependencies into $(VENV): several hundred MB.)
	$(info On Linux, PyTorch brings about 3 GB of CUDA libraries too. Without an NVIDIA card, you can stop now)
	$(info and leave them out by adding TORCH_INDEX=, with the CPU index that PyTorch's site gives, to this command.)
	$(PYTHON) -m venv $(VENV)
	"$(BIN)/python" -m pip install --quiet "pip>=25.1"
	"$(BIN)/python" -m pip install $(if $(TORCH_INDEX),--index-url $(TORCH_INDEX)) "$(TORCH)"
	"$(BIN)/python" -m pip install --editable .
	$(TOUCH) $@

$(VENV)/.group-%: $(VENV)/.package
	"$(BIN)/python" -m pip install --quiet --group $*
	$(TOUCH) $@
