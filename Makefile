PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# Some peers have no build for Python 3.15, and MindQuantum has none past 3.11.
PEER_BASE_PYTHON ?= python3.11
PEERS := $(VENV)/peers

.PHONY: demo test lint docs bench

demo: $(VENV)/.installed
	$(BIN)/ketlearn demo

# Each worker has a core, so the libraries' own idle threads must not spin on it.
test: lint docs $(VENV)/.installed-braket
	OPENBLAS_NUM_THREADS=1 OMP_WAIT_POLICY=passive $(BIN)/pytest -n auto --maxprocesses 4 --dist loadfile

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The pictures are committed. `python docs/pictures.py` draws them again from the examples.
docs: $(VENV)/.installed-dev
	$(BIN)/zensical build --strict --clean

bench: $(VENV)/.installed-bench $(PEERS)/.installed
	PEER_PYTHON=$(PEERS)/bin/python $(BIN)/python -m benchmarks $(ONLY)

$(PEERS)/.installed: benchmarks/peer_environment/requirements.txt | $(BIN)/python
	$(PEER_BASE_PYTHON) -m venv $(PEERS)
	$(PEERS)/bin/python -m pip install --quiet --requirement $<
	touch $@

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

# Braket's SDK pins a cloudpickle that joblib and Dask cannot use, for hybrid jobs, which ketlearn never starts.
$(VENV)/.installed-braket: $(VENV)/.installed-dev
	$(BIN)/python -m pip install --quiet --no-deps "amazon-braket-sdk>=1.127.5" "qiskit-braket-provider>=0.27.1"
	touch $@

$(VENV)/.installed-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	touch $@
