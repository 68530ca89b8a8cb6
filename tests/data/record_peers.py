"""Writes `peers.json`: trajectories of PyTorch's and Optax's Adam, in float64.

Needs the `bench` extra. Run from the project's root: `python tests/data/record_peers.py`.
"""

import json
import pathlib

import jax
import numpy as np
import optax
import torch

jax.config.update("jax_enable_x64", True)
random = np.random.RandomState(0)
START = random.normal(size=3).round(3)
GRADIENTS = (random.normal(size=(12, 3)) * [1, 1e-2, 1e-4]).round(8)


def run_torch(cls, learning_rate, epsilon, **options):
    x = torch.tensor(START, requires_grad=True)
    optimizer = cls([x], lr=learning_rate, eps=epsilon, **options)
    for gradient in GRADIENTS:
        x.grad = torch.tensor(gradient)
        optimizer.step()
        yield x.tolist()


def run_optax(learning_rate, epsilon, **options):
    optimizer, x = optax.adam(learning_rate, eps=epsilon, **options), START
    state = optimizer.init(x)
    for gradient in GRADIENTS:
        update, state = optimizer.update(gradient, state)
        x = optax.apply_updates(x, update)
        yield x.tolist()


def runs():
    for epsilon in (1e-8, 1e-3):
        plain = {"learning_rate": 0.1, "epsilon": epsilon}
        amsgrad, decayed = plain | {"amsgrad": True}, plain | {"weight_decay": 0.2}
        yield "torch.optim.Adam", plain, run_torch(torch.optim.Adam, **plain)
        yield "torch.optim.Adam", amsgrad, run_torch(torch.optim.Adam, **amsgrad)
        yield "torch.optim.AdamW", decayed, run_torch(torch.optim.AdamW, **decayed)
        yield "optax.adam", plain, run_optax(**plain)
        nesterov, climbing = plain | {"nesterov": True}, decayed | {"maximize": True}
        yield "optax.adam", nesterov, run_optax(**nesterov)
        yield "torch.optim.AdamW", climbing, run_torch(torch.optim.AdamW, **climbing)


record = {
    "versions": {"torch": torch.__version__, "optax": optax.__version__},
    "start": START.tolist(),
    "gradients": GRADIENTS.tolist(),
    "runs": [{"peer": p, "options": o, "weights": list(xs)} for p, o, xs in runs()],
}
pathlib.Path(__file__).with_name("peers.json").write_text(json.dumps(record) + "\n")
