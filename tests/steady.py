"""A script that trains on ever new ids and numbers, and prints what grows after the first steps.

`XLA_FLAGS` must have XLA dump what it compiles into the folder that is the first argument.
"""

import json
import os
import pathlib
import sys

import keras
import numpy as np
from helpers import BACKEND

from tf_generic_adam import GenericAdam
from tf_generic_adam._update import rule

ROWS, BATCH, WARM_UP, STEPS = 20_000, 16, 10, 40
EVERYTHING = dict(global_clipnorm=1.0, use_ema=True, amsgrad=True, skip_nonfinite=True)
traces, adam = [], rule.adam
rule.adam = lambda *args: traces.append(None) or adam(*args)


def counts():
    if BACKEND == "torch":
        from torch._dynamo.utils import counters

        compiled = counters["stats"]["unique_graphs"]
    else:
        compiled = len(list(pathlib.Path(sys.argv[1]).glob("*after_optimizations.txt")))
    pages = int(pathlib.Path("/proc/self/statm").read_text().split()[1])
    return np.array([compiled, len(traces), pages * os.sysconf("SC_PAGE_SIZE") / 1e6])


def new_model(optimizer, **options):
    table = [keras.Input((4,), dtype="int32"), keras.layers.Embedding(ROWS, 4)]
    model = keras.Sequential([*table, keras.layers.Flatten(), keras.layers.Dense(1)])
    model.compile(optimizer, "mse", **options)
    return model


def report(name, model, fit=None):
    random, seen = np.random.default_rng(0), []

    def after_batch(batch, logs):
        seen.append(counts())
        for setting in ("learning_rate", "beta_1", "beta_2", "epsilon", "weight_decay"):
            setattr(model.optimizer, setting, random.uniform(0.001, 0.002))

    # From nearly all ids distinct to nearly none.
    spread = np.repeat(random.choice([3, ROWS], WARM_UP + STEPS), BATCH)[:, None]
    x = random.integers(spread, size=(len(spread), 4), dtype="int32")
    callbacks = [keras.callbacks.LambdaCallback(on_train_batch_end=after_batch)]
    fit = fit or (lambda model, data, **options: model.fit(*data, **options))
    data = x, random.normal(size=len(x)).astype("float32")
    fit(model, data, batch_size=BATCH, shuffle=False, verbose=0, callbacks=callbacks)
    growth = seen[-1] - seen[WARM_UP - 1]
    print("grew", json.dumps([name, seen[-1][0], *growth]), flush=True)


def optimizer(**options):
    return GenericAdam(weight_decay=0.01, jit_compile=True, **options)


if BACKEND == "tensorflow":
    from tf_generic_adam import distribute

    strategy = distribute.get_strategy(cpu_replicas=2)
    for lazy in (False, True):
        with strategy.scope():
            model = new_model(optimizer(lazy=lazy))
        report(f"distribute, lazy={lazy}", model, distribute.fit)
    if "TF_CONFIG" in os.environ:
        sys.exit()
    with strategy.scope():
        report("mirrored", new_model(optimizer()))
    report("model's XLA", new_model(optimizer(), jit_compile=True))
    report("eager", new_model(optimizer(lazy=True), run_eagerly=True))
    report("lazy int8", new_model(optimizer(lazy=True, state_dtype="int8", clipnorm=1.0)))
if BACKEND != "torch":
    report("options", new_model(optimizer(gradient_accumulation_steps=2, **EVERYTHING)))
report("plain", new_model(optimizer()))
