"""What PyTorch's backend asks of a GPU, and of other ranks."""

import os
import pathlib
import subprocess
import sys

import keras
import numpy as np
import pytest
import torch
from helpers import apply, assert_close, value, variables
from torch._dynamo.utils import counters
from torch.utils._python_dispatch import TorchDispatchMode

from tf_generic_adam import GenericAdam, presets
from tf_generic_adam._backend import torch_compile

SHAPES = [(256, 256), (300, 200), (40_000,), (5, 3), (3,), ()]
OPTIONS = [
    {},
    dict(state_dtype="int8", amsgrad=True, nesterov=True, maximize=True, clipvalue=1.0),
    dict(global_clipnorm=1.0, skip_nonfinite=True, loss_scale_factor=8.0, weight_decay=0.1),
    dict(gradient_accumulation_steps=2, use_ema=True, ema_overwrite_frequency=2, clipnorm=1.0),
    dict(learning_rate_multipliers={"w0": 0.5}, initial_accumulator_value=0.1),
    dict(learning_rate=lambda: 0.1),
]


class Transfers(TorchDispatchMode):
    """Lists what would cross to or from a GPU. The meta device stands in for one."""

    def __init__(self):
        super().__init__()
        self.found = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        inputs = [x for x in keras.tree.flatten((args, kwargs)) if torch.is_tensor(x)]
        result = function(*args, **kwargs or {})
        outputs = [x for x in keras.tree.flatten(result) if torch.is_tensor(x)]
        # A single number from the host is an argument of the call, unless it is being copied.
        is_copy = "copy" in function.__name__ or "lift" in function.__name__
        devices = {x.device.type for x in inputs + outputs if x.ndim or x.is_meta or is_copy}
        if len(devices) > 1 or "lift" in function.__name__:
            self.found.append(function.__name__)
        return result


@pytest.mark.filterwarnings("ignore:Gradients do not exist")
@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("options", [*OPTIONS, "schedules"], ids=str)
def test_an_update_reads_nothing_back_and_uploads_nothing(options, compiled, monkeypatch):
    # Inductor has no code for the meta device. All that leads up to it is run.
    monkeypatch.setattr(torch, "compile", lambda graph, **_: graph)
    monkeypatch.setattr(torch_compile, "_compiled", {})
    # Reading a meta tensor raises, so the constructor cannot sample the schedules.
    monkeypatch.setattr("tf_generic_adam._options.values.sample_steps", lambda _: [])
    # Under plain "meta", Keras would show a variable on the CPU as a meta tensor too.
    with keras.device("meta:0"):
        weights = [keras.Variable("zeros", shape, name=f"w{i}") for i, shape in enumerate(SHAPES)]
        if options == "schedules":
            optimizer = presets.adamnc(0.1, jit_compile=compiled)
        else:
            optimizer = GenericAdam(jit_compile=compiled, **options)
        gradients = [torch.ones(shape, device="meta:0") for shape in SHAPES[:-1]] + [None]
        for _ in range(2):
            optimizer.apply(gradients, weights)
        with Transfers() as transfers:
            for _ in range(2):
                optimizer.apply(gradients, weights)
    assert transfers.found == []


def test_one_compilation_serves_every_shape():
    def compilations(shapes):
        before, weights = counters["stats"]["unique_graphs"], variables(map(np.zeros, shapes))
        apply(GenericAdam(0.1, jit_compile=True), [*map(np.ones, shapes)], weights)
        assert_close(weights, [np.full(shape, -0.1) for shape in shapes])
        return counters["stats"]["unique_graphs"] - before

    # One for variables of their own, and one for packs.
    assert compilations(SHAPES) <= 2
    assert compilations([(7, 11, 13, 41), (50_001,), (1, 33_000), (64, 64), (9,)]) == 0


def test_compiled_8_bit_state_rounds_as_uncompiled():
    def run(jit_compile):
        weights = variables([np.zeros((181, 191)), np.zeros(50_000)])
        optimizer = GenericAdam(state_dtype="int8", jit_compile=jit_compile)
        for seed in range(3):
            random = np.random.RandomState(seed)
            apply(optimizer, [random.normal(size=w.shape) for w in weights], weights)
        return np.concatenate([value(w).ravel() for w in weights])

    # Now and then a last digit decides a rounding.
    assert np.mean(np.abs(run(True) - run(False)) > 2e-7) <= 1e-3


def test_each_rank_updates_its_own_shard(tmp_path):
    command = [sys.executable, pathlib.Path(__file__).with_name("two_ranks.py"), tmp_path / "store"]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "WORLD_SIZE": "2"}
    ranks = [subprocess.Popen(command, env=environment | {"RANK": str(i)}) for i in range(2)]
    try:
        assert [rank.wait(120) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
