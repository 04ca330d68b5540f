PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --quiet --no-compile --disable-pip-version-check --constraint requirements.lock

# pip compiles nothing, so Python must keep what it compiles, or every process starts seconds late.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint paper reference benchmark accelerator lock

demo: $(VENV)/.installed
	$(BIN)/wqljax run six_arms --seeds 256 --out results/six_arms

test: $(VENV)/.installed-dev
	$(BIN)/python -m pytest --numprocesses auto --maxprocesses 4 --dist worksteal

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

paper: $(VENV)/.installed
	$(BIN)/python -m benchmarks.paper

reference: $(VENV)/.installed
	$(BIN)/python -m benchmarks.reference

benchmark: $(VENV)/.installed-dev
	$(BIN)/python -m benchmarks.speed

# With the machine's own Python, since its JAX is the one that knows the device.
accelerator:
	$(PYTHON) -m benchmarks.accelerator

lock: $(VENV)/.installed
	$(PIP) uv
	$(BIN)/uv pip compile pyproject.toml --extra dev --universal --python-version 3.11 \
		--no-header --no-annotate --quiet --output-file requirements.lock

$(VENV)/.installed: pyproject.toml requirements.lock
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("wqljax needs Python 3.11 or later: try make PYTHON=python3.12")'
	$(PYTHON) -m venv $(VENV)
	$(PIP) --editable .
	@touch $@

$(VENV)/.installed-dev: $(VENV)/.installed
	$(PIP) --editable '.[dev]'
	@touch $@
