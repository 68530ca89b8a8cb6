PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
OLDEST := .venv-oldest
PYTEST := -m pytest -q -n 2 --dist worksteal
MARKS ?= not slow

.PHONY: demo test test-slow test-jax test-torch test-oldest lint bench bench-peers saved-model

demo: $(VENV)/examples.installed
	$(BIN)/python examples/lenet.py

test: $(VENV)/examples,serving,test,jax.installed
	KERAS_BACKEND=tensorflow $(BIN)/python $(PYTEST) -m "not slow"

test-slow: $(VENV)/examples,serving,test,jax.installed
	KERAS_BACKEND=tensorflow $(BIN)/python $(PYTEST) -m slow

test-jax: $(VENV)/examples,serving,test,jax.installed
	KERAS_BACKEND=jax $(BIN)/python $(PYTEST) tests

test-torch: $(VENV)/test,torch.installed
	KERAS_BACKEND=torch OMP_NUM_THREADS=1 $(BIN)/python $(PYTEST) tests

test-oldest: $(OLDEST)/installed
	KERAS_BACKEND=tensorflow $(OLDEST)/bin/python $(PYTEST) -m "$(MARKS)"

lint: $(VENV)/examples,serving,test,jax.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(VENV)/examples.installed
	$(BIN)/python -m benchmarks $(ARGS)

bench-peers: $(VENV)/bench,jax,torch.installed bench

saved-model: $(VENV)/examples,serving.installed
	rm -rf saved_models/lenet
	$(BIN)/python examples/lenet.py --export_dir=saved_models/lenet --warmup

# The name of the marker lists the extras to install.
$(VENV)/%.installed: setup.cfg
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --editable '.[$*]'
	touch $@

$(OLDEST)/installed: setup.cfg
	test -x $(OLDEST)/bin/python || $(PYTHON) -m venv $(OLDEST)
	$(OLDEST)/bin/python -m pip install --editable '.[examples,serving,test,oldest]'
	touch $@
