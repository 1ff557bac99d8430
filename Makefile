PYTHON ?= python3
VENV ?= .venv
OLDEST_ENV ?= /tmp/oldest-env
BIN := $(VENV)/bin
# More arguments for pytest, as in `make test ARGS="-k weights"`.
ARGS ?=
# Each test starts several processes of its own, so more than four at once gain little.
PARALLEL ?= --numprocesses=auto --maxprocesses=4 --dist=worksteal
# Cluster tests count their cluster's jobs, so each process has a cluster of its own.
TWO_CLUSTERS := --numprocesses=2 --dist=loadgroup
# The tests start hundreds of processes, and each would compile the package again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-full test-rest test-newest-slurm test-oldest test-released test-gpu lint docs bench

demo: $(VENV)/.installed-test  ## Collect Pong on two local nodes.
	$(BIN)/python examples/single_machine/sync.py --num_nodes 2 --total_frames 16000

test: $(VENV)/.installed-test  ## The quick tests: no root, no SLURM.
	$(BIN)/pytest -m "not full" $(PARALLEL) $(ARGS)

test-full: test test-rest  ## Adds every env library and a real SLURM cluster. Needs root.

test-rest: $(VENV)/.installed-dev
	$(BIN)/pytest -m full --no-skips --ignore=tests/cluster $(PARALLEL)
	$(BIN)/pytest -m full --no-skips tests/cluster $(TWO_CLUSTERS)

test-newest-slurm: $(VENV)/.installed-dev  ## The cluster tests on SLURM 26.05. Needs root.
	SLURM_LAB_SUITE=forky $(BIN)/pytest --no-skips tests/cluster $(TWO_CLUSTERS) $(ARGS)

test-oldest: $(OLDEST_ENV)/.installed  ## The quick tests on the oldest versions that setup.cfg allows.
	$(OLDEST_ENV)/bin/python -m pytest -m "not full" $(PARALLEL) $(ARGS)

test-released: $(VENV)/.installed-dev  ## The released examples and the Python blocks of its docs, against this tree.
	$(BIN)/pytest tests/released/programs.py $(PARALLEL) $(ARGS)

test-gpu: $(VENV)/.installed-test  ## The tests that need a GPU. One is enough.
	$(BIN)/pytest -m gpu --require-gpu tests/test_gpu.py $(ARGS)

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: $(VENV)/.installed-test  ## Write docs/api.md from the signatures and docstrings.
	$(BIN)/python docs/make_api.py

bench: $(VENV)/.installed-bench  ## Throughput beside the bare loop and the peers.
	$(BIN)/python -m benchmarks.throughput

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

.PRECIOUS: $(VENV)/.installed-%
$(VENV)/.installed-%: setup.cfg constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable ".[$*]"
	touch $@

# Python and torch come from conda-forge, which has old builds without CUDA.
$(OLDEST_ENV)/bin/python:
	micromamba create --quiet --yes --prefix $(OLDEST_ENV) --channel conda-forge \
		pip $$($(PYTHON) tests/oldest_versions.py python torch)

$(OLDEST_ENV)/.installed: setup.cfg | $(OLDEST_ENV)/bin/python
	$(OLDEST_ENV)/bin/python -m pip install --quiet $$($(PYTHON) tests/oldest_versions.py packages)
	touch $@
