"""The update alone."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from keras.optimizers import Adam

from benchmarks.contenders import copy_step, dense_peers, keras_step, sparse_peers
from benchmarks.timing import Row, Step, race, row
from benchmarks.workloads import WORKLOADS, Shapes, small
from tf_generic_adam import GenericAdam
from tf_generic_adam.schedules import GeometricBeta, PowerBeta

# The least that an update can move: it reads g, m, v and x, and writes m, v and x.
BYTES_PER_VALUE = 28


def _steps(shapes: Shapes, own: dict[str, Any] | None = None, **shared: Any) -> dict[str, Step]:
    return {
        "ours": keras_step(GenericAdam(**shared, **(own or {})), shapes),
        "Stock": keras_step(Adam(**shared), shapes),
    }


def dense() -> Iterator[Row]:
    copy = copy_step(2**26)
    for name, make in WORKLOADS.items():
        shapes = make()
        size = sum(map(math.prod, shapes))
        steps = _steps(shapes) | {"Stock under XLA": keras_step(Adam(), shapes, "xla")}
        seconds = race(steps | dense_peers(shapes) | {"copy": copy})
        rates = {
            "Ours, GB/s": BYTES_PER_VALUE * size / seconds["ours"],
            "Copy, GB/s": 8 * 2**26 / seconds.pop("copy"),
        }
        work = f"{name} ({len(shapes)} variables, {size / 1e6:.2f}M values)"
        yield row(work, seconds) | {column: f"{rate / 1e9:.0f}" for column, rate in rates.items()}


def options() -> Iterator[Row]:
    shared = [{"weight_decay": 0.01}, {"clipnorm": 1.0}, {"global_clipnorm": 1.0}]
    shared += [{"clipvalue": 1.0}, {"amsgrad": True}, {"use_ema": True}]
    shared += [{"gradient_accumulation_steps": 2}]
    own = [{"beta_1": GeometricBeta(0.9, 0.999), "beta_2": PowerBeta()}]
    own += [{"skip_nonfinite": True}, {"state_dtype": "bfloat16"}]
    workloads = {name: WORKLOADS[name]() for name in ("ResNet-18", "Transformer-XL", "500 small")}
    for settings, ours_only in [(s, None) for s in shared] + [({}, s) for s in own]:
        result = {"Option": ", ".join(f"`{name}`" for name in settings or ours_only)}
        for name, shapes in workloads.items():
            steps = _steps(shapes, ours_only, **settings)
            # Two calls, which is a whole accumulation window.
            seconds = race({n: lambda s=step: (s(), s()) for n, step in steps.items()}, rounds=5)
            result[name] = row(name, seconds)["Stock"]
        yield result


def sparse() -> Iterator[Row]:
    for length, count, lazy in [
        (10**6, 4096, True),
        (10**5, 4096, True),
        (10**6, 4096, False),
        (30_000, 4096, False),
        (10**6, 64, True),
    ]:
        shape, rows = (length, 64), np.random.RandomState(0).randint(length, size=count)
        steps = {
            "ours": keras_step(GenericAdam(lazy=lazy), [shape], rows=rows),
            "Stock": keras_step(Adam(), [shape], rows=rows),
        }
        work = f"{count:,} rows of {length:,} × 64, {'lazy' if lazy else 'exact'}"
        yield row(work, race(steps | (sparse_peers(shape, rows) if lazy else {}), rounds=7))


def interfaces() -> Iterator[Row]:
    workloads = {"one variable": lambda: [(10,)]} | WORKLOADS
    for mode, label in (("eager", "Eager"), ("xla", "Inside the caller's XLA function")):
        for name in ("one variable", "LeNet", "ResNet-18", "500 small"):
            shapes = workloads[name]()
            optimizers = {"ours": GenericAdam(), "Stock": Adam()}
            steps = {n: keras_step(optimizer, shapes, mode) for n, optimizer in optimizers.items()}
            yield row(f"{label}: {name}", race(steps, rounds=7))


def scaling() -> Iterator[Row]:
    for work, base, larger in [
        ("200 → 2,000 small variables", small(200), small(2000)),
        ("8 variables of 1M → 10M values", [(1000, 1000)] * 8, [(10_000, 1000)] * 8),
    ]:
        optimizers = {"base": GenericAdam(), "larger": GenericAdam()}
        pairs = zip(optimizers.items(), (base, larger), strict=True)
        seconds = race({name: keras_step(optimizer, shapes) for (name, optimizer), shapes in pairs})
        size = {name: sum(v.numpy().nbytes for v in o.variables) for name, o in optimizers.items()}
        ratios = {"Time": seconds, "State": size}
        yield {"Work": work} | {c: f"{r['larger'] / r['base']:.1f}×" for c, r in ratios.items()}
