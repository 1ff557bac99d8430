PYTHON ?= python3
VENV ?= .venv
OLDEST_ENV ?= /tmp/oldest-env
LEROBOT_ENV ?= /tmp/lerobot-env
METAWORLD_ENV ?= /tmp/metaworld-env
BIN := $(VENV)/bin
# More arguments for pytest, as in `make test ARGS="-k weights"`.
ARGS ?=
# Each test starts several processes of its own, so more than four at once gain little.
PARALLEL ?= --numprocesses=auto --maxprocesses=4 --dist=worksteal
# Cluster tests count their cluster's jobs, so each process has a cluster of its own.
TWO_CLUSTERS := --numprocesses=2 --dist=worksteal
QUICK := -m "not full and not long"
FULL := -m "full and not long" --no-skips
# The tests start hundreds of processes, and each would compile the package again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-full test-rest test-local test-cluster test-long
.PHONY: test-newest-slurm test-oldest test-released test-lerobot test-metaworld test-gpu lint docs bench

demo: $(VENV)/.installed-test  ## Collect Pong on two local nodes.
	$(BIN)/python examples/single_machine/sync.py --num_nodes 2 --total_frames 16000

test: $(VENV)/.installed-test  ## The quick tests: no root, no SLURM.
	$(BIN)/pytest $(QUICK) $(PARALLEL) $(ARGS)

test-full: test test-rest  ## Adds every env library and a real SLURM cluster. Needs root.

# Side by side, because the cluster tests often wait for SLURM.
test-rest: $(VENV)/.installed-dev
	$(MAKE) --no-print-directory --jobs=2 --output-sync test-cluster test-local

test-local: $(VENV)/.installed-dev  ## The full tests that need no SLURM. Needs root.
	$(BIN)/pytest $(FULL) --ignore=tests/cluster $(PARALLEL) $(ARGS)

test-cluster: $(VENV)/.installed-dev  ## The full tests on a real SLURM. Needs root.
	$(BIN)/pytest $(FULL) tests/cluster $(TWO_CLUSTERS) $(ARGS)

test-long: $(VENV)/.installed-dev  ## Training to convergence, and waits for real time limits. Needs root.
	$(BIN)/pytest -m long --no-skips --numprocesses=4 --dist=worksteal $(ARGS)

test-newest-slurm: $(VENV)/.installed-dev  ## The cluster tests on SLURM 26.05. Needs root.
	SLURM_LAB_SUITE=forky $(BIN)/pytest --no-skips tests/cluster $(TWO_CLUSTERS) $(ARGS)

test-oldest: $(OLDEST_ENV)/.installed  ## The quick tests on the oldest versions that setup.cfg allows.
	$(OLDEST_ENV)/bin/python -m pytest $(QUICK) $(PARALLEL) $(ARGS)

test-released: $(VENV)/.installed-dev  ## The released examples and the Python blocks of its docs, against this tree.
	$(BIN)/pytest tests/released/programs.py $(PARALLEL) $(ARGS)

test-lerobot: $(LEROBOT_ENV)/.installed  ## The export to LeRobot, read back by its own loader.
	$(LEROBOT_ENV)/bin/python -m pytest --no-skips tests/export/with_lerobot.py $(ARGS)

test-metaworld: $(METAWORLD_ENV)/.installed  ## The Meta-World example against a plain loop.
	$(METAWORLD_ENV)/bin/python -m pytest --no-skips tests/datasets/with_metaworld.py $(ARGS)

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

$(LEROBOT_ENV)/bin/python:
	micromamba create --quiet --yes --prefix $(LEROBOT_ENV) --channel conda-forge \
		python=3.12 pip 'pytorch-cpu>=2.11' 'torchvision=*=cpu*' ffmpeg

$(LEROBOT_ENV)/.installed: setup.cfg | $(LEROBOT_ENV)/bin/python
	$(LEROBOT_ENV)/bin/python -m pip install --quiet --editable ".[lerobot,test]"
	touch $@

$(METAWORLD_ENV)/.installed: setup.cfg
	$(PYTHON) -m venv $(METAWORLD_ENV)
	$(METAWORLD_ENV)/bin/python -m pip install --quiet $$(grep '^torch==' constraints.txt) --editable ".[metaworld,test]"
	touch $@
