# Needs only Python 3.11 and make. Each target sets up what it needs in .venv, or in an environment of its own.
PYTHON ?= python3.11
OLDEST_PYTHON ?= python3.11
NEWEST_PYTHON ?= python3.13
OLDEST_RAY := 2.55.0
JOBS ?= 2
BIN := .venv/bin
PIP_INSTALL := -m pip install --quiet --disable-pip-version-check --no-compile
PYTEST := -m pytest --numprocesses $(JOBS)

.PHONY: demo test test-oldest test-newest test-lowest test-lowest-brief lint bench

demo: .venv/has-demo
	$(BIN)/sweepfleet demo demo

test: .venv/has-dev .venv-fakesnow/has-server
	$(BIN)/python $(PYTEST) -m "not slow" $(ARGS)

test-oldest test-newest: test-%: .venv-%/has-dev .venv-fakesnow/has-server
	.venv-$*/bin/python $(PYTEST) $(ARGS)

# The lowest version of each direct dependency that pyproject.toml allows, ahead of those in .venv.
# The platformdirs there has a pytest plugin, which the lowest lacks.
test-lowest: TESTS := tests/cache tests/fleet tests/forecasts tests/loop tests/results tests/search tests/sources
test-lowest: TESTS += tests/test_format_*.py tests/cli/test_check.py tests/deploy/test_scheduled_runs.py
test-lowest-brief: TESTS := tests/sources/test_files.py tests/fleet/test_released_digests.py tests/fleet/test_settings.py
test-lowest-brief: TESTS += tests/test_format_1.py
test-lowest test-lowest-brief: .venv/has-dev .venv-lowest/has-libraries .venv-fakesnow/has-server
	PYTHONPATH="$(CURDIR)/.venv-lowest" PYTEST_ADDOPTS="-p no:platformdirs" \
		$(BIN)/python -m pytest -m "not slow" $(TESTS) tests/batch/test_tune_adapter.py $(ARGS)

lint: .venv/has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/has-dev .venv-fakesnow/has-server
	$(BIN)/python -m benchmarks $(ARGS)

# Takes the extras and the constraints. pip would compile on one core, and a few libraries hold files that do not compile.
define install
	$(@D)/bin/python $(PIP_INSTALL) --constraint $(2) --editable '.[$(1)]'
	@$(@D)/bin/python -W ignore -m compileall -qq -j 0 $(@D)/lib src cache flows orchestrator || true
	touch $@
endef

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/has-%: pyproject.toml constraints.txt | $(BIN)/python
	$(call install,$*,constraints.txt)

.venv-oldest/has-dev: pyproject.toml constraints.txt
	$(OLDEST_PYTHON) -m venv $(@D)
	sed 's/^ray==.*/ray==$(OLDEST_RAY)/' constraints.txt > $(@D)/constraints.txt
	$(call install,dev,$(@D)/constraints.txt)

.venv-newest/has-dev: pyproject.toml constraints.txt
	$(NEWEST_PYTHON) -m venv $(@D)
	$(call install,dev,constraints.txt)

# A second torch would be gigabytes, so it is left out.
.venv-lowest/has-libraries: pyproject.toml | .venv/has-dev
	rm -rf $(@D) && mkdir $(@D) && echo torch > $(@D)/left-out.txt
	$(BIN)/uv pip compile --quiet --python $(BIN)/python --resolution lowest-direct --excludes $(@D)/left-out.txt \
		--extra s3 --output-file $(@D)/versions.txt pyproject.toml
	$(BIN)/uv pip install --quiet --python $(BIN)/python --target $(@D) --compile-bytecode --no-deps --requirements $(@D)/versions.txt
	touch $@

.venv-fakesnow/has-server: tests/support/fakesnow-requirements.txt
	$(PYTHON) -m venv .venv-fakesnow
	.venv-fakesnow/bin/python -m pip install --quiet --disable-pip-version-check --requirement $<
	touch $@
