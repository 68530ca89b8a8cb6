"""Every private name of Keras and TensorFlow that `distribute` relies on."""

import contextlib
import types
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import keras
import tensorflow as tf
from tensorflow.python.eager.context import context

Kind = TypeVar("Kind")


def unwatched(make: Callable[[], tf.distribute.Strategy]) -> tf.distribute.Strategy:
    """Makes a multi-worker strategy without TensorFlow's two watches over its tasks.

    One waits for an absent task while holding Python's lock, and neither has a public timeout.
    """
    context().configure_coordination_service(service_type="")
    strategy = make()
    strategy.extended._check_health_thread_should_stop.set()
    return strategy


def resolver_of(strategy: tf.distribute.Strategy) -> Any:
    """`ParameterServerStrategy` leaves its public `cluster_resolver` empty."""
    if isinstance(strategy, tf.distribute.ParameterServerStrategy):
        return strategy._cluster_resolver
    return strategy.cluster_resolver


@contextlib.contextmanager
def without_strategy(
    model: keras.Model, on_dataset: Callable[[tf.data.Dataset], tf.data.Dataset]
) -> Iterator[None]:
    """Has Keras' `fit`, `evaluate` or `predict` treat its data as one process would.

    Keras first hands the dataset that it has made to the model's strategy. `on_dataset` gets it
    instead, and from then on the model has no strategy.
    """

    def hand_over(dataset: tf.data.Dataset) -> tf.data.Dataset:
        model._distribute_strategy = None
        return on_dataset(dataset)

    strategy = model._distribute_strategy
    model._distribute_strategy = types.SimpleNamespace(
        experimental_distribute_dataset=hand_over, num_replicas_in_sync=1
    )
    try:
        yield
    finally:
        model._distribute_strategy = strategy


@contextlib.contextmanager
def compiled_losses_wrapped(model: keras.Model, wrap: Callable[[Any], Any]) -> Iterator[None]:
    """For a while, each output of a built model has the loss `wrap(loss)`."""
    entries = (model._compile_loss._flat_losses if model._compile_loss else None) or []
    before = list(entries)
    entries[:] = [type(e)(e.path, wrap(e.loss), e.loss_weights, e.name) for e in before]
    try:
        yield
    finally:
        entries[:] = before


def output_loss_metrics(model: keras.Model) -> list[keras.Metric]:
    return list(model._compile_loss.metrics) if model._compile_loss else []


def storage_of(variable: keras.Variable) -> Any:
    """TensorFlow's variable, even in a `StatelessScope`. None if it was made in one."""
    return variable._value


def move(variable: keras.Variable, home: tf.Variable) -> None:
    variable._value = home


@contextlib.contextmanager
def own_losses_kept(model: keras.Model) -> Iterator[None]:
    """Around a wait for other replicas, whose calls make each layer forget its `add_loss`."""
    known = [(layer._loss_ids, set(layer._loss_ids)) for layer in layers_of(model)]
    yield
    for ids, before in known:
        ids.clear()
        ids.update(before)


def held(value: Any, kind: type[Kind]) -> Iterator[Kind]:
    """The objects of `kind` in nested lists, tuples and dicts."""
    if isinstance(value, kind):
        yield value
    elif isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from held(item, kind)


def layers_of(model: keras.Model) -> list[keras.Layer]:
    """The model, and every layer that it holds at any depth."""
    layers, seen = [model], {id(model)}
    for layer in layers:
        for inner in held(vars(layer), keras.Layer):
            if id(inner) not in seen:
                seen.add(id(inner))
                layers.append(inner)
    return layers


def state_of(model: keras.Model) -> list[keras.Variable]:
    """All that a model reads, but for its metrics."""
    skipped = {id(variable) for variable in model.metrics_variables}
    variables = [*model.variables, global_seed()]
    return list({id(v): v for v in variables if id(v) not in skipped}.values())


def is_seed(variable: keras.Variable) -> bool:
    return bool(variable.name == "seed_generator_state")


def global_seed() -> keras.Variable:
    """The variable that this thread's unseeded `keras.random` calls advance."""
    advanced = []

    class Watch(keras.StatelessScope):
        def add_update(self, update: tuple[keras.Variable, Any]) -> None:
            advanced.append(update[0])

    with Watch():
        keras.random.uniform(())
    return advanced[0]
