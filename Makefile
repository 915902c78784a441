PYTHON ?= python3
SEED ?= 0
BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet --constraint constraints.txt

.PHONY: install demo test check format bench

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	@echo "Installing into .venv; this takes a few minutes the first time."
	$(PYTHON) -m venv .venv
	$(INSTALL) $(shell grep '^torch==' constraints.txt)
	$(INSTALL) --editable '.[dev]'
	@touch $@

demo: install
	$(BIN)/grpo demo --seed $(SEED)

test: install
	$(BIN)/pytest

check: install
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

format: install
	$(BIN)/ruff check --fix
	$(BIN)/ruff format

bench: install
	$(INSTALL) trl
	$(BIN)/python benchmarks/long_response.py
	$(BIN)/python benchmarks/reference_step.py
