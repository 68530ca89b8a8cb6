"""Seeded random combinations of options, variables and gradients."""

import keras
import numpy as np
from helpers import BACKEND, variables
from keras.optimizers.schedules import PiecewiseConstantDecay
from reference import Reference, Sparse

from tf_generic_adam import GenericAdam
from tf_generic_adam.schedules import GeometricBeta, InversePowerDecay, PowerBeta

SHAPES = [
    # A block of its own, which no tile divides, and a pack.
    [(8203, 7), (7, 3), (), (16,), (2, 3, 5)],
    # No pack, since only one is small. Two are empty.
    [(8203, 7), (5, 0), (), (0,), (2, 130, 130)],
]

# Each choice for the optimizer, beside the same for the reference.
SCHEDULED = {
    "learning_rate": [(0.05, 0.05), (InversePowerDecay(0.1), lambda t: 0.1 / t**0.5)],
    "beta_1": [
        (0.9, 0.9),
        (0.0, 0.0),
        (GeometricBeta(0.9, 0.8), lambda t: 0.9 * 0.8**t),
        (PiecewiseConstantDecay([1], [0.875, 0.5]), lambda t: 0.875 if t <= 2 else 0.5),
    ],
    "beta_2": [
        (0.999, 0.999),
        (PowerBeta(), lambda t: 1 - 1 / t),
        (PowerBeta(0.5, 0.5, 2), lambda t: 1 - 0.5 / max(t, 2) ** 0.5),
    ],
    "weight_decay": [(None, None), (0.3, 0.3), (InversePowerDecay(0.5, 1), lambda t: 0.5 / t)],
}
PLAIN = {
    "epsilon": [1e-8, 1e-2, 0.0],
    "amsgrad": [False, True],
    "bias_correction": [True, False],
    "initial_accumulator_value": [0.0, 0.1],
    "lazy": [False, BACKEND != "jax"],
    "skip_nonfinite": [False, True],
    "loss_scale_factor": [None, 128.0],
    "gradient_accumulation_steps": [None, None, 2, 3],
    "use_ema": [False, True],
    "ema_momentum": [0.7],
    "ema_overwrite_frequency": [None, 2],
    # `torch.compile` takes seconds for each kind of block, so it has tests of its own.
    "jit_compile": ["auto", "auto", BACKEND != "torch", False],
    "nesterov": [False, True],
    "maximize": [False, True],
}
CLIPS = [{}, {"clipnorm": 1.5}, {"global_clipnorm": 3.0}, {"clipvalue": 0.5}]


class Scenario:
    def __init__(self, seed, dtype="float32", **fixed):
        self.random = random = np.random.RandomState(seed)
        self.dtype, self.shapes = dtype, SHAPES[seed % 4 == 3]
        pairs = {name: self.pick(choices) for name, choices in SCHEDULED.items()}
        plain = {name: self.pick(choices) for name, choices in PLAIN.items()}
        self.options = plain = plain | self.pick(CLIPS) | fixed
        start = [random.normal(size=shape).astype(dtype) for shape in self.shapes]
        self.weights = variables(start, dtype)

        extras, multipliers = {}, None
        if random.rand() < 0.5:
            multipliers = {"w[01]": 0.5, "w1|w3": 2.0}
            extras["factors"] = [0.5, 0.5, 1, 2, 1]
        self.optimizer = GenericAdam(
            learning_rate_multipliers=multipliers, **{n: p[0] for n, p in pairs.items()}, **plain
        )
        if random.rand() < 0.5:
            self.optimizer.exclude_from_weight_decay(var_list=[self.weights[0]])
            self.optimizer.exclude_from_weight_decay(var_names=["w4"])
            extras["decays"] = [False, True, True, True, False]
        if random.rand() < 0.5:
            self.weights[1].constraint = keras.constraints.NonNeg()
            extras["constraints"] = [None, lambda x: x * (x >= 0), None, None, None]
        self.reference = Reference(start, **extras, **{n: p[1] for n, p in pairs.items()}, **plain)

        # Two patterns of dense, sparse and missing gradients take turns. The first leaves a
        # variable out, which so joins late.
        kinds = ["dense", "sparse", "missing"]
        self.patterns = [
            [self.pick(kinds if any(shape) else kinds[::2]) for shape in self.shapes]
            for _ in range(2)
        ]
        self.patterns[0][3], self.patterns[0][4] = "missing", "dense"
        self.patterns[1][3] = "dense"

    def pick(self, choices):
        return choices[self.random.randint(len(choices))]

    def gradients(self, call):
        """The gradients of call number `call`."""
        pattern = self.patterns[call >= 4 and call % 2]
        gradients = [self._gradient(kind, shape) for kind, shape in zip(pattern, self.shapes)]
        if self.options["skip_nonfinite"] and call == 2:
            gradients[4][0, 0, 0] = self.pick([np.nan, np.inf])
        return gradients

    def _gradient(self, kind, shape):
        scale = self.options["loss_scale_factor"] or 1

        def draw(size):
            # Multiples of 1/64 add up exactly. Where a sum cancels, rounding would decide
            # the sign of a whole step.
            return np.asarray(self.random.randint(-200, 200, size) / 64 * scale, self.dtype)

        if kind == "sparse":
            return Sparse(self.random.randint(min(shape[0], 9), size=6), draw((6, *shape[1:])))
        return draw(shape) if kind == "dense" else None
