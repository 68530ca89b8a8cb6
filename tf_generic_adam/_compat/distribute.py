"""Every private name of Keras and TensorFlow that `distribute` and `serving` rely on."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import keras
import tensorflow as tf
from keras.src.backend.common.global_state import set_global_attribute
from keras.src.backend.common.masking import get_keras_mask as mask_of
from keras.src.random.seed_generator import global_seed_generator
from tensorflow.python.data.experimental.ops import distribute
from tensorflow.python.distribute import collective_all_reduce_strategy, distribute_lib
from tensorflow.python.eager import context

__all__ = ["global_seed_generator", "mask_of"]


@contextlib.contextmanager
def as_one_process() -> Iterator[None]:
    """Hides the strategy, or Keras would divide some loss terms by the number of replicas."""
    distribute_lib._push_per_thread_mode(distribute_lib._get_default_replica_mode())
    try:
        yield
    finally:
        distribute_lib._pop_per_thread_mode()


def keep_remote_functions() -> None:
    """Python would wait for every task each time it frees a function, even as it exits."""
    context.context().remove_function = lambda name: None


def leave_results_in_place() -> None:
    """Called last in a function. Its results would otherwise make a trip to the coordinator."""
    tf.compat.v1.get_default_graph()._add_device_to_stack(
        lambda op: op.inputs[0].device if op.type == "Identity" else op.device
    )


def use_in_this_thread(seed_generator: keras.random.SeedGenerator) -> None:
    """Keras has a global generator for each thread, and each replica runs in a thread."""
    set_global_attribute("global_seed_generator", seed_generator)


def reconnect() -> None:
    """Introduces the coordinator to tasks that were restarted."""
    context.context().update_server_def(context.get_server_def())


def leave_timeouts_to_us() -> None:
    """Turns off both of a multi-worker strategy's own watches over its tasks.

    One waits for an absent task while holding Python's lock, and neither has a public timeout.
    """
    context.context().configure_coordination_service(service_type="")
    collective_all_reduce_strategy.CollectiveAllReduceExtended._enable_check_health = False


def resolver_of(strategy: tf.distribute.Strategy) -> Any:
    """`ParameterServerStrategy` leaves its public `cluster_resolver` empty."""
    return strategy.cluster_resolver or getattr(strategy, "_cluster_resolver", None)


def has_partitioner(strategy: tf.distribute.Strategy) -> bool:
    return getattr(strategy.extended, "_variable_partitioner", None) is not None


def build(model: keras.Model, element_spec: Any) -> None:
    """Builds the model, its losses, its metrics and its optimizer."""
    model._symbolic_build(data_batch=element_spec)


def layers_of(model: keras.Model) -> list[keras.Layer]:
    return list(model._flatten_layers())


def state_of(model: keras.Model) -> list[keras.Variable]:
    """All that a model reads, but for its metrics."""
    skipped = {id(variable) for variable in model.metrics_variables}
    variables = [*model.variables, global_seed_generator().state]
    return list({id(v): v for v in variables if id(v) not in skipped}.values())


def is_seed(variable: keras.Variable) -> bool:
    return bool(variable.name == "seed_generator_state")


def forward(model: keras.Model, x: Any, training: bool) -> Any:
    return model(x, training=training) if model._call_has_training_arg else model(x)


def compute_loss(model: keras.Model, *args: Any, training: bool) -> tf.Tensor:
    return model._compute_loss(*args, training=training)


def loss_trackers(model: keras.Model) -> list[keras.metrics.Mean]:
    """The metric of the whole loss, then those of each output's loss."""
    return [model._loss_tracker, *(model._compile_loss.metrics if model._compile_loss else ())]


@contextlib.contextmanager
def loss_terms_through(model: keras.Model, call: Callable[..., tf.Tensor]) -> Iterator[None]:
    """Has `call(loss, y_true, y_pred, sample_weight)` evaluate each compiled loss."""
    compiled = model._compile_loss
    if compiled is None:
        yield
        return
    original = compiled._call_loss
    compiled._call_loss = lambda loss, *args: call(loss, *args[:3])
    try:
        yield
    finally:
        compiled._call_loss = original


def move(variable: keras.Variable, home: tf.Variable) -> None:
    variable._value = home


def on_device(dataset: tf.data.Dataset, device: str) -> tf.data.Dataset:
    """The dataset, rebuilt from its graph on another task, which then does the reading."""
    return distribute.replicate(dataset, [device])[device] if "/job:" in device else dataset


def traced_input_specs(model: keras.Model) -> Any:
    """The inputs that a subclassed model was built for. Keras keeps only their shapes."""
    shapes = list((model._build_shapes_dict or {}).values())
    if len(shapes) != 1:
        return None
    return keras.tree.map_shape_structure(
        lambda shape: tf.TensorSpec(shape, model.dtype), shapes[0]
    )
