"""Each optimizer's updates, on its own variables and on its library's default device."""

import importlib.util
import uuid
from collections.abc import Callable
from typing import Any, Literal

import keras

from benchmarks.gradients import Gradients
from benchmarks.timing import Step
from benchmarks.workloads import Shapes

# Takes the gradients of some updates, and returns the function that makes those.
Contender = Callable[[list[Gradients]], Step]
# How TensorFlow calls `apply`. JAX always compiles the call, and PyTorch never.
Mode = Literal["eager", "graph", "xla"]


def keras_optimizer(optimizer: keras.Optimizer, shapes: Shapes, mode: Mode = "graph") -> Contender:
    weights = [keras.Variable("ones", shape) for shape in shapes]
    optimizer.build(weights)
    if keras.backend.backend() == "tensorflow":
        return _on_tensorflow(optimizer, weights, mode)
    if keras.backend.backend() == "torch":
        return _on_torch(lambda gradients: optimizer.apply(gradients, weights), shapes)
    state = [[v.value for v in each] for each in (optimizer.variables, weights)]
    return _on_jax(lambda state, g: optimizer.stateless_apply(state[0], g, state[1])[::-1], state)


def _on_tensorflow(optimizer: keras.Optimizer, weights: list[Any], mode: Mode) -> Contender:
    import tensorflow as tf

    def update(tensors: list[tf.Tensor]) -> None:
        if len(tensors) > len(weights):
            tensors = [tf.IndexedSlices(*tensors, tf.constant(tuple(weights[0].shape)))]
        optimizer.apply(tensors, weights)

    if mode == "xla":
        update = tf.function(update, jit_compile=True, autograph=False)
    # Passing hundreds of tensors to a `tf.function` costs milliseconds that `fit` never pays.
    # So they wait in a queue on the device, and the graph loops by itself.
    queue = {"shared_name": uuid.uuid4().hex}

    @tf.function(autograph=False)
    def loop(count: int, specs: list[tuple[tuple[int, ...], tf.DType]]) -> None:
        def turn(i: tf.Tensor) -> list[tf.Tensor]:
            tensors = tf.raw_ops.Unstage(dtypes=[dtype for _, dtype in specs], **queue)
            for tensor, (shape, _) in zip(tensors, specs, strict=True):
                tensor.set_shape(shape)
            update(tensors)
            return [i + 1]

        tf.while_loop(lambda i: i < count, turn, [0], parallel_iterations=1)

    def prepare(updates: list[Gradients]) -> Step:
        arrays = [values if rows is None else [*values, rows] for values, rows in updates]
        given = tf.nest.map_structure(lambda x: tf.identity(tf.constant(x)), arrays)
        if mode == "eager":
            run: Step = lambda: [*map(update, given)]  # noqa: E731
        else:
            run = loop.get_concrete_function(
                len(given), [(tuple(x.shape), x.dtype) for x in given[0]]
            )
            for tensors in given:
                tf.raw_ops.Stage(values=tensors, **queue)
        has_gpu = bool(tf.config.list_logical_devices("GPU"))
        wait = tf.test.experimental.sync_devices if has_gpu else lambda: None
        wait()
        # `given` stays alive, so that freeing it is not timed.
        return lambda: (run(), wait(), given)

    return prepare


def _on_jax(update: Callable[[Any, Any], Any], first_state: Any) -> Contender:
    import jax

    compiled, state = jax.jit(update, donate_argnums=0), [tuple(first_state)]

    def prepare(updates: list[Gradients]) -> Step:
        given = jax.block_until_ready(jax.device_put([each.values for each in updates]))

        def run() -> None:
            for gradients in given:
                state[0] = compiled(state[0], gradients)
            jax.block_until_ready(state)

        return run

    return prepare


def _torch_device() -> Any:
    import torch

    return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")


def _on_torch(update: Callable[[list[Any]], object], shapes: Shapes) -> Contender:
    import torch

    device = _torch_device()
    wait = (lambda: None) if device.type == "cpu" else torch.accelerator.synchronize

    def tensors(gradients: Gradients) -> list[Any]:
        values = [torch.tensor(x, device=device) for x in gradients.values]
        if gradients.rows is None:
            return values
        rows = torch.tensor(gradients.rows[None], device=device)
        return [torch.sparse_coo_tensor(rows, values[0], shapes[0], check_invariants=True)]

    def prepare(updates: list[Gradients]) -> Step:
        given = [*map(tensors, updates)]
        wait()
        return lambda: ([*map(update, given)], wait())

    return prepare


def optax_adam(shapes: Shapes) -> dict[str, Contender]:
    """Optax's Adam, if it is installed."""
    if not importlib.util.find_spec("optax"):
        return {}
    import jax
    import optax

    adam, weights = optax.adam(1e-3), [jax.numpy.ones(shape) for shape in shapes]

    def update(state: Any, gradients: Any) -> Any:
        updates, moments = adam.update(gradients, state[1])
        return optax.apply_updates(state[0], updates), moments

    return {"Optax": _on_jax(update, (weights, adam.init(weights)))}


def torch_adam(shapes: Shapes, sparse: bool = False) -> dict[str, Contender]:
    """PyTorch's fused Adam or its SparseAdam, if PyTorch is installed."""
    if not importlib.util.find_spec("torch"):
        return {}
    import torch

    weights = [torch.ones(shape, device=_torch_device(), requires_grad=True) for shape in shapes]
    adam = torch.optim.SparseAdam(weights) if sparse else torch.optim.Adam(weights, fused=True)

    def update(gradients: list[Any]) -> None:
        for weight, gradient in zip(weights, gradients, strict=True):
            weight.grad = gradient
        adam.step()
        adam.zero_grad()

    return {"PyTorch SparseAdam" if sparse else "PyTorch fused": _on_torch(update, shapes)}
