PYTHON ?= python3
BIN := .venv/bin
# Programs that tests use when they are there, such as MinIO. .ci/run installs them.
export PATH := $(CURDIR)/.tools/bin:$(PATH)

.PHONY: demo test lint

demo: .venv/.runtime
	@$(BIN)/python jobs/gpt/demo.py $(ARGS)

test: .venv/.dev
	$(BIN)/pytest $(ARGS)

lint: .venv/.dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit("Outlast needs Python 3.11 or newer: make PYTHON=python3.11" * (sys.version_info < (3, 11)) or None)'
	$(PYTHON) -m venv .venv

.venv/.runtime: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/pip install --constraint constraints.txt --editable .
	@touch $@

.venv/.dev: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/pip install --constraint constraints.txt --editable '.[dev]'
	@touch $@ .venv/.runtime
