PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/uv pip install --quiet --compile-bytecode --python $(BIN)/python

.PHONY: demo test lint bench

demo: $(VENV)/.product
	$(BIN)/python docs/examples/sunspots.py

test: $(VENV)/.test
	$(BIN)/pytest -n 2

lint: $(VENV)/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(VENV)/.product
	$(BIN)/python -m tests.benchmarks

$(VENV)/.product: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --disable-pip-version-check uv
	$(INSTALL) --editable ".[plots]"
	touch $@

# Any other marker file stands for the dependency group of its name.
$(VENV)/.%: $(VENV)/.product
	$(INSTALL) --group $*
	touch $@
