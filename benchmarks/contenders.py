"""Updates by each optimizer, on its own copy of the same variables and gradients."""

import importlib.util
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from benchmarks.timing import Step
from benchmarks.workloads import Shapes

# Updates in one step. It is even, so that it holds whole accumulation windows.
REPEATS = 4


def arrays(shapes: Shapes) -> list[np.ndarray]:
    random = np.random.default_rng(0)
    return [random.standard_normal(shape, "float32") for shape in shapes]


def keras_update(
    optimizer: keras.Optimizer, shapes: Shapes, rows: np.ndarray | None = None
) -> Step:
    """One eager update. With `rows`, the gradient is sparse."""
    weights = [keras.Variable(tf.ones(shape)) for shape in shapes]
    if rows is not None:
        shapes = [(len(rows), *shape[1:]) for shape in shapes]
    # Variables, since TensorFlow would fold constants into the graph.
    values = [tf.Variable(array) for array in arrays(shapes)]
    indices = None if rows is None else tf.Variable(rows)
    optimizer.build(weights)

    def update() -> None:
        gradients = [value.read_value() for value in values]
        if indices is not None:
            shape = tf.constant(tuple(weights[0].shape))
            gradients = [tf.IndexedSlices(g, indices.read_value(), shape) for g in gradients]
        optimizer.apply(gradients, weights)

    return update


def keras_step(
    optimizer: keras.Optimizer,
    shapes: Shapes,
    mode: str = "graph",
    rows: np.ndarray | None = None,
    repeats: int = REPEATS,
) -> Step:
    """`mode` is eager, graph or xla. A graph loops by itself, as calling it costs milliseconds."""
    update = keras_update(optimizer, shapes, rows)
    if mode == "eager":
        return _repeated(update, repeats)
    if mode == "xla":
        update = tf.function(update, jit_compile=True, autograph=False)

    def turn(i: tf.Tensor) -> list[tf.Tensor]:
        update()
        return [i + 1]

    return tf.function(
        lambda: tf.while_loop(lambda i: i < repeats, turn, [0], parallel_iterations=1),
        autograph=False,
    )


def _repeated(update: Step, repeats: int) -> Step:
    return lambda: [update() for _ in range(repeats)]


def _optax(shapes: Shapes) -> Step:
    import jax
    import optax

    adam = optax.adam(1e-3)
    weights, gradients = (jax.tree.map(jax.numpy.array, arrays(shapes)) for _ in range(2))
    state = [weights, adam.init(weights)]

    def update(weights: Any, moments: Any, gradients: Any) -> list[Any]:
        updates, moments = adam.update(gradients, moments)
        return [optax.apply_updates(weights, updates), moments]

    compiled = jax.jit(update, donate_argnums=(0, 1))

    def step() -> None:
        state[:] = jax.block_until_ready(compiled(*state, gradients))

    return step


def _torch_fused(shapes: Shapes) -> Step:
    import torch

    weights = [torch.ones(shape, requires_grad=True) for shape in shapes]
    for weight, gradient in zip(weights, arrays(shapes), strict=True):
        weight.grad = torch.tensor(gradient)
    return torch.optim.Adam(weights, fused=True).step


def _torch_sparse(shape: tuple[int, ...], rows: np.ndarray) -> Step:
    import torch

    table, (values,) = torch.ones(shape, requires_grad=True), arrays([(len(rows), *shape[1:])])
    table.grad = torch.sparse_coo_tensor(rows[None], values, shape, check_invariants=True)
    return torch.optim.SparseAdam([table]).step


def _if_installed(
    module: str, name: str, make: Callable[[], Step], repeats: int
) -> dict[str, Step]:
    return {name: _repeated(make(), repeats)} if importlib.util.find_spec(module) else {}


def fused_peer(shapes: Shapes, repeats: int = REPEATS) -> dict[str, Step]:
    return _if_installed("torch", "PyTorch fused", lambda: _torch_fused(shapes), repeats)


def optax_peer(shapes: Shapes, repeats: int = REPEATS) -> dict[str, Step]:
    return _if_installed("optax", "Optax", lambda: _optax(shapes), repeats)


def sparse_peer(shape: tuple[int, ...], rows: np.ndarray, repeats: int) -> dict[str, Step]:
    return _if_installed("torch", "PyTorch SparseAdam", lambda: _torch_sparse(shape, rows), repeats)
