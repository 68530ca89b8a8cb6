PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
OLDEST := .venv-oldest
HUB := .venv-hub
# XLA's GPU compiler lies apart, so that JAX looks for a GPU nowhere else.
CUDA := $(VENV)/cuda
WITH_CUDA := PYTHONPATH=$(CUDA) JAX_PLATFORMS=cpu
PYTEST = -m pytest -q -n 2 --dist worksteal $(ARGS)
MARKS ?= not slow
# Most of TensorFlow is never imported, so Python compiles only what is, and keeps that.
INSTALL := -m pip install --no-compile --editable
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo finetune test test-slow test-jax test-torch test-oldest test-hub lint environments
.PHONY: test-gpu-bytes bench bench-peers bench-gpu-bytes saved-model

demo: $(VENV)/examples.installed
	$(BIN)/python examples/lenet.py

finetune: $(HUB)/installed
	$(HUB)/bin/python examples/finetune.py $(ARGS)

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

test-hub: $(HUB)/installed
	KERAS_BACKEND=tensorflow $(HUB)/bin/python $(PYTEST) tests/tensorflow_only/test_finetune.py

test-gpu-bytes: $(CUDA)/installed
	KERAS_BACKEND=tensorflow $(WITH_CUDA) $(BIN)/python $(PYTEST) tests/gpu_bytes
	KERAS_BACKEND=jax $(WITH_CUDA) $(BIN)/python $(PYTEST) tests/gpu_bytes

environments: $(VENV)/examples,serving,test,jax.installed $(OLDEST)/installed $(HUB)/installed

lint: $(VENV)/examples,serving,test,jax.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(VENV)/examples.installed
	$(BIN)/python -m benchmarks $(ARGS)

bench-peers: $(VENV)/bench,jax,torch.installed bench

bench-gpu-bytes: $(CUDA)/installed $(VENV)/bench,jax,torch.installed
	$(WITH_CUDA) $(BIN)/python -m benchmarks --only=gpu_bytes

saved-model: $(VENV)/examples,serving.installed
	rm -rf saved_models/lenet
	$(BIN)/python examples/lenet.py --export_dir=saved_models/lenet --warmup

# The name of the marker lists the extras to install.
$(VENV)/%.installed: setup.cfg
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python $(INSTALL) '.[$*]'
	touch $@

$(CUDA)/installed: $(VENV)/examples,serving,test,jax.installed
	$(BIN)/python -m pip install --no-compile --no-deps --upgrade --target $(CUDA) \
		jax-cuda13-pjrt==0.10.2 jax-cuda13-plugin==0.10.2 nvidia-cuda-nvcc==13.0.88 nvidia-nvvm==13.0.88
	touch $@

$(OLDEST)/installed: EXTRAS := examples,serving,test,oldest
$(HUB)/installed: EXTRAS := examples,serving,test,hub
$(OLDEST)/installed $(HUB)/installed: setup.cfg
	test -x $(@D)/bin/python || $(PYTHON) -m venv $(@D)
	$(@D)/bin/python $(INSTALL) '.[$(EXTRAS)]'
	touch $@
