PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test test-full test-rest lint bench

demo: $(VENV)/.installed-test  ## Collect Pong on two local nodes.
	$(BIN)/python examples/single_machine/sync.py --num_nodes 2 --total_frames 16000

test: $(VENV)/.installed-test  ## The quick tests: no root, no SLURM.
	$(BIN)/pytest -m "not full"

test-full: test test-rest  ## Adds every env library and a real SLURM cluster. Needs root.

test-rest: $(VENV)/.installed-dev
	$(BIN)/pytest -m full --no-skips

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(VENV)/.installed-bench  ## Throughput beside the bare loop and the peers.
	$(BIN)/python -m benchmarks.throughput

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

.PRECIOUS: $(VENV)/.installed-%
$(VENV)/.installed-%: setup.cfg constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable ".[$*]"
	touch $@
