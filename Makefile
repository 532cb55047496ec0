# Needs only Python 3.11 and make. Each target sets up what it needs in .venv.
PYTHON ?= python3.11
JOBS ?= 2
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check --no-compile --constraint constraints.txt

.PHONY: demo test lint bench

demo: .venv/has-demo
	$(BIN)/sweepfleet demo demo

test: .venv/has-dev .venv-fakesnow/has-server
	$(BIN)/python -m pytest --numprocesses $(JOBS) $(ARGS)

lint: .venv/has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/has-dev .venv-fakesnow/has-server
	$(BIN)/python -m benchmarks $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/has-%: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --editable '.[$*]'
	@# pip would compile on one core. A few libraries hold files that are not meant to compile.
	@$(BIN)/python -W ignore -m compileall -qq -j 0 .venv/lib || true
	touch $@

.venv-fakesnow/has-server: tests/support/fakesnow-requirements.txt
	$(PYTHON) -m venv .venv-fakesnow
	.venv-fakesnow/bin/python -m pip install --quiet --disable-pip-version-check --requirement $<
	touch $@
