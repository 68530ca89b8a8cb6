PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test test-torch lint bench bench-peers saved-model

demo: $(VENV)/examples.installed
	$(BIN)/python examples/lenet.py

test: $(VENV)/examples,serving,test.installed
	KERAS_BACKEND=tensorflow $(BIN)/pytest -q -n 2
	KERAS_BACKEND=jax $(BIN)/pytest -q -n 2 tests

test-torch: $(VENV)/test,torch.installed
	KERAS_BACKEND=torch $(BIN)/pytest -q -n 2 tests

lint: $(VENV)/examples,serving,test.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(VENV)/examples.installed
	$(BIN)/python -m benchmarks $(ARGS)

bench-peers: $(VENV)/bench.installed bench

saved-model: $(VENV)/examples,serving,test.installed
	rm -rf saved_models/lenet
	$(BIN)/python examples/lenet.py --export_dir=saved_models/lenet --warmup

# The name of the marker lists the extras to install.
$(VENV)/%.installed: setup.cfg
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --editable '.[$*]'
	touch $@
