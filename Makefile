# A version, or an interpreter's name or path.
PYTHON = $(shell cat .python-version)
VENV ?= .venv
BIN = $(VENV)/bin
TORCH_VENV ?= .venv-torch
MINIMUM_VENV ?= .venv-minimum
# What `test-install` installs on: versions or interpreters' paths. Missing versions are skipped.
PYTHONS ?= 3.12 3.14 3.15
# For pytest, such as OPTIONS="-k notebook".
OPTIONS ?=
PARALLEL = -n auto --maxprocesses 4 --dist loadfile --no-loadscope-reorder

.PHONY: install demo test test-quick test-install test-minimum test-torch lint benchmark FORCE

install: $(VENV)/.installed

demo: install
	$(BIN)/flowunc demo -o out/demo --overwrite

test: $(VENV)/.installed-test
	$(BIN)/pytest $(PARALLEL) $(OPTIONS)

test-quick: $(VENV)/.installed-test
	$(BIN)/pytest $(PARALLEL) -m quick $(OPTIONS)

test-install: $(VENV)/.installed-test
	PYTHONS="$(PYTHONS)" $(BIN)/pytest tests/test_installation.py -m installation -rs $(OPTIONS)

test-minimum: $(MINIMUM_VENV)/.installed-minimum
	$(MINIMUM_VENV)/bin/pytest $(PARALLEL) $(OPTIONS)

test-torch: $(TORCH_VENV)/.installed-references
	$(TORCH_VENV)/bin/pytest tests_torch

lint: $(VENV)/.installed-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

benchmark: $(TORCH_VENV)/.installed-references
	$(TORCH_VENV)/bin/python experiments/benchmark.py $(OPTIONS)

# The check runs every time, but pyvenv.cfg changes only when the environment is recreated.
$(VENV)/pyvenv.cfg $(TORCH_VENV)/pyvenv.cfg: FORCE
	@scripts/ensure-venv "$(PYTHON)" $(@D)

$(MINIMUM_VENV)/pyvenv.cfg: FORCE
	@scripts/ensure-venv "$$(sed -n 's/^python_requires = >=//p' setup.cfg)" $(@D)

$(VENV)/.installed: setup.cfg $(VENV)/pyvenv.cfg
	$(BIN)/pip install --quiet --editable .
	touch $@

$(VENV)/.installed-%: $(VENV)/.installed
	$(BIN)/pip install --quiet --editable '.[$*]'
	touch $@

# Without --upgrade, uv would keep an installed version that is above a lowered bound.
$(MINIMUM_VENV)/.installed-minimum: setup.cfg $(MINIMUM_VENV)/pyvenv.cfg
	$(MINIMUM_VENV)/bin/pip install --quiet uv
	$(MINIMUM_VENV)/bin/uv pip install --quiet --python $(MINIMUM_VENV) --upgrade \
	    --resolution lowest-direct --editable '.[test]'
	touch $@

# ptlflow's metadata excludes Python 3.14, but the models that the tests import run on it.
$(TORCH_VENV)/.installed-references: setup.cfg tests_torch/requirements.txt $(TORCH_VENV)/pyvenv.cfg
	$(TORCH_VENV)/bin/pip install --quiet --no-compile --editable '.[test]' -r tests_torch/requirements.txt
	$(TORCH_VENV)/bin/pip install --quiet --no-compile --no-deps --ignore-requires-python ptlflow==0.4.2
	touch $@
