# Each target that needs an environment makes .venv first. PYTHON picks the interpreter.
PYTHON ?= python3
TORCH ?= 2.13.0
VENV ?= .venv
# DEVICE=cpu rehearses the targets for a GPU.
DEVICE ?= cuda
BIN := $(VENV)/bin
# Without bytecode, each of the hundreds of processes that the tests start would compile reshard.
PYTEST := PYTHONDONTWRITEBYTECODE= $(BIN)/python -m pytest -q
# A file stays in one worker, whose ranks keep what torch has worked out about the file's layouts.
PARALLEL := --numprocesses=logical --maxprocesses=4 --dist=loadfile

.PHONY: demo test quick lint docstrings fuzz kills follow compat sweep benchmark test-gpu benchmark-gpu

demo: $(VENV)/.demo
	$(BIN)/python examples/demo.py

test: $(VENV)/.dev
	$(PYTEST) $(PARALLEL)

quick: $(VENV)/.dev
	$(PYTEST) $(PARALLEL) --quick

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Writes the docstrings of the public names from docs/api.md.
docstrings: $(VENV)/.dev
	$(BIN)/python tests/support/reference.py

fuzz: $(VENV)/.dev
	RESHARD_FUZZ_ROUNDS=5000 $(PYTEST) tests/fuzz

kills: $(VENV)/.dev
	RESHARD_KILLS=200 $(PYTEST) -k kill

follow: $(VENV)/.dev
	RESHARD_FOLLOW_STEPS=500 $(PYTEST) -s tests/training/test_follow.py -k harshest

compat:
	$(PYTHON) tests/compat.py

sweep: $(VENV)/.sweep
	$(BIN)/python tests/sweep.py

benchmark: $(VENV)/.benchmark
	$(BIN)/python benchmarks/run.py

test-gpu: $(VENV)/.dev
	$(PYTEST) tests/gpu --device=$(DEVICE)

benchmark-gpu: $(VENV)/.benchmark $(if $(filter cuda,$(DEVICE)),$(VENV)/.gpu-peers)
	$(BIN)/python benchmarks/gpu.py --device=$(DEVICE)

# torch goes in first and alone, so that no other package chooses its release.
$(VENV)/.torch:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet torch==$(TORCH)
	touch $@

$(addprefix $(VENV)/.,demo dev sweep benchmark gpu-peers): $(VENV)/.%: $(VENV)/.torch pyproject.toml
	$(BIN)/pip install --quiet --editable '.[$*]'
	touch $@
