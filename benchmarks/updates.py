"""The update alone, on the backend that `KERAS_BACKEND` names."""

import math
from collections.abc import Iterator
from typing import Any

import keras
from keras.optimizers import Adam

from benchmarks.contenders import Contender, keras_optimizer, optax_adam, torch_adam
from benchmarks.gradients import stream
from benchmarks.timing import Row, race, row
from benchmarks.workloads import WORKLOADS, Shapes
from tf_generic_adam import GenericAdam

BACKEND = keras.backend.backend()


def _values(shapes: Shapes) -> int:
    return sum(map(math.prod, shapes))


def _ours(shapes: Shapes, **options: Any) -> Contender:
    """Compiled, which is the default everywhere but with PyTorch on a CPU."""
    return keras_optimizer(GenericAdam(**{"jit_compile": True} | options), shapes)


def _row(
    work: str, contenders: dict[str, Contender], shapes: Shapes, rows: int | None = None
) -> Row:
    values = _values(shapes) if rows is None else rows * shapes[0][1]
    # Whole accumulation windows, and enough of them that the call's own cost does not count.
    updates = 4 if values > 10**6 else 40
    return row(work, race(contenders, stream(shapes, updates, rows), rounds=7), updates)


def dense() -> Iterator[Row]:
    for name, make in WORKLOADS.items():
        shapes = make()
        contenders = {"ours": _ours(shapes), "Stock": keras_optimizer(Adam(), shapes)}
        if BACKEND == "tensorflow":
            contenders["Stock under XLA"] = keras_optimizer(Adam(), shapes, "xla")
        work = f"{name} ({_values(shapes) / 1e6:.2f}M values in {len(shapes)})"
        yield _row(work, contenders | optax_adam(shapes) | torch_adam(shapes), shapes)


def narrow() -> Iterator[Row]:
    for name in ("ResNet-18", "Odd sizes", "One huge"):
        shapes = WORKLOADS[name]()
        others = {"Stock": keras_optimizer(Adam(), shapes)} | torch_adam(shapes)
        for dtype in ("bfloat16", "int8"):
            yield _row(
                f"{name}, {dtype}", {"ours": _ours(shapes, state_dtype=dtype)} | others, shapes
            )


def options() -> Iterator[Row]:
    each: list[dict[str, Any]] = [{"weight_decay": 0.01}, {"clipnorm": 1.0}]
    each += [{"global_clipnorm": 1.0}, {"clipvalue": 1.0}, {"amsgrad": True}, {"use_ema": True}]
    each += [{"gradient_accumulation_steps": 4}, {"jit_compile": False}]
    workloads = {name: WORKLOADS[name]() for name in ("ResNet-18", "Odd sizes")}
    for settings in each:
        result = {"Option": ", ".join(f"`{name}={value}`" for name, value in settings.items())}
        shared = {name: value for name, value in settings.items() if name != "jit_compile"}
        for name, shapes in workloads.items():
            ours, stock = _ours(shapes, **settings), keras_optimizer(Adam(**shared), shapes)
            result[name] = _row(name, {"ours": ours, "Stock": stock}, shapes)["Stock"]
        yield result


def lazy_rows() -> Iterator[Row]:
    """JAX has no sparse gradients."""
    for shape in [(10**6, 16), (300_000, 64), (40_000, 4096)] if BACKEND != "jax" else []:
        contenders = {"ours": _ours([shape], lazy=True)} | torch_adam([shape], sparse=True)
        for count in (64, 1024, 8192):
            work = f"{count:,} rows of {shape[0]:,} × {shape[1]:,}"
            yield _row(work, contenders, [shape], rows=count)


def interfaces() -> Iterator[Row]:
    """TensorFlow's other ways to call `apply`."""
    workloads = {"one variable": lambda: [(10,)]} | WORKLOADS
    for mode in ("eager", "xla") if BACKEND == "tensorflow" else ():
        label = "Eager" if mode == "eager" else "Inside the caller's XLA function"
        for name in ("one variable", "LeNet", "ResNet-18"):
            shapes, optimizers = workloads[name](), {"ours": GenericAdam(), "Stock": Adam()}
            contenders = {who: keras_optimizer(x, shapes, mode) for who, x in optimizers.items()}
            yield _row(f"{label}: {name}", contenders, shapes)
