PYTHON ?= python3
# For a CPU-only build: make demo TORCH="torch --index-url https://download.pytorch.org/whl/cpu"
TORCH ?= torch
BIN := .venv/bin
# The packages of the API reference. zoo and experiments are used through their commands.
PACKAGES := dqn replay spaces kernels datasets envs tabular lqr linear

.PHONY: demo test test-default test-bounds test-slow lint gpu docs

demo: .venv/.installed
	$(BIN)/python examples/demo.py

test: test-default test-bounds

test-default: .venv/.installed-dev
	$(BIN)/python -m pytest -q -n auto --maxprocesses 4

# In one process, because compilation takes most of its time. The omitted tests spend theirs outside the kernels.
test-bounds: .venv/.installed-dev
	NUMBA_BOUNDSCHECK=1 $(BIN)/python -m pytest -q -m 'bounds and not slow' -k 'not wrapper_order and not export'

test-slow: .venv/.installed-dev
	$(BIN)/python -m pytest -q -m slow

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

gpu: .venv/.installed-dev
	$(BIN)/python -m pytest -q -m gpu -n auto --maxprocesses 8
	$(BIN)/sb3-accelq bench gpu --repeats 1
	$(BIN)/python -m rl_zoo3.train --algo nespaql --env PongNoFrameskip-v4 --device cuda -f results/gpu \
		--eval-freq 50000 --n-eval-envs 5 --log-interval 100

docs: .venv/.installed-docs
	$(BIN)/pdoc --docformat restructuredtext --output-directory build/api $(addprefix sb3_accelq.,$(PACKAGES) errors)

.venv/.installed: pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install $(TORCH)
	$(BIN)/pip install -e .
	touch $@

.venv/.installed-dev: .venv/.installed
	$(BIN)/pip install -e '.[dev]'
	touch $@

.venv/.installed-docs: .venv/.installed
	$(BIN)/pip install -e '.[docs]'
	touch $@
