"""Every private name of Keras and TensorFlow that `distribute` relies on."""

import contextlib
import functools
import types
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import h5py
import keras
import tensorflow as tf
from keras.src.saving import saving_lib
from tensorflow.python.eager.context import context

from tf_generic_adam._objects import layers_of


def without_health_checks(make: Callable[[], tf.distribute.Strategy]) -> tf.distribute.Strategy:
    """Makes a multi-worker strategy without TensorFlow's coordination service and health check.

    The first waits for an absent task while holding Python's lock, and neither has a public
    timeout. `Cluster.with_timeout` does their job.
    """
    context().configure_coordination_service(service_type="")
    strategy = make()
    strategy.extended._check_health_thread_should_stop.set()
    return strategy


def abort_collectives(reason: str) -> None:
    """Ends this process's running collectives with an error, and all later ones."""
    context().abort_collective_ops(tf.errors.UNAVAILABLE, reason)


def resolver_of(
    strategy: tf.distribute.Strategy,
) -> tf.distribute.cluster_resolver.ClusterResolver | None:
    """The strategy's cluster resolver, which `ParameterServerStrategy` does not make public."""
    if isinstance(strategy, tf.distribute.ParameterServerStrategy):
        return strategy._cluster_resolver
    return strategy.cluster_resolver


@contextlib.contextmanager
def dataset_intercepted(
    model: keras.Model, on_dataset: Callable[[tf.data.Dataset], tf.data.Dataset]
) -> Iterator[None]:
    """Has Keras' `fit`, `evaluate` or `predict` treat its data as one process would.

    Keras first hands the dataset that it has made to the model's strategy. A fake strategy passes
    it to `on_dataset`, and from then on the model has none. `distribute/_loop/control.py` says why.
    """

    def hand_over(dataset: tf.data.Dataset) -> tf.data.Dataset:
        model._distribute_strategy = None
        return on_dataset(dataset)

    fake = types.SimpleNamespace(experimental_distribute_dataset=hand_over, num_replicas_in_sync=1)
    with strategy_replaced(model, fake):
        yield


@contextlib.contextmanager
def strategy_replaced(model: keras.Model, strategy: tf.distribute.Strategy) -> Iterator[None]:
    """For a while, the model has this strategy."""
    before, model._distribute_strategy = model._distribute_strategy, strategy
    try:
        yield
    finally:
        model._distribute_strategy = before


@contextlib.contextmanager
def compiled_losses_wrapped(
    model: keras.Model, wrap: Callable[[keras.Loss], object]
) -> Iterator[None]:
    """For a while, each output of a built model has the loss `wrap(loss)`."""
    losses = (model._compile_loss._flat_losses if model._compile_loss else None) or []
    before = list(losses)
    losses[:] = [type(e)(e.path, wrap(e.loss), e.loss_weights, e.name) for e in before]
    try:
        yield
    finally:
        losses[:] = before


def output_loss_metrics(model: keras.Model) -> list[keras.Metric]:
    """The metrics in which a model with several outputs tracks the loss of each."""
    return list(model._compile_loss.metrics) if model._compile_loss else []


def storage_of(variable: keras.Variable) -> tf.Variable | None:
    """TensorFlow's variable, even in a `StatelessScope`. None if it was made in one."""
    return variable._value


def move(variable: keras.Variable, storage: tf.Variable) -> None:
    """Has a Keras variable keep its value in another `tf.Variable`."""
    variable._value = storage


@contextlib.contextmanager
def own_losses_kept(model: keras.Model) -> Iterator[None]:
    """Keeps a replica's `add_loss` terms while it waits for the others.

    The replicas share their layers, and a call in another replica makes each layer forget them.
    """
    known = [(layer._loss_ids, set(layer._loss_ids)) for layer in layers_of(model)]
    yield
    for ids, before in known:
        ids.clear()
        ids.update(before)


def state_of(model: keras.Model) -> list[keras.Variable]:
    """The variables that a checkpoint holds: the model's but for metrics, and the global seed."""
    skipped = {id(variable) for variable in model.metrics_variables}
    variables = [*model.variables, global_seed()]
    return list({id(v): v for v in variables if id(v) not in skipped}.values())


def finish_async_callbacks(callbacks: keras.callbacks.CallbackList) -> None:
    """Waits for the calls of `on_train_batch_end` that Keras has handed to other threads."""
    for call in callbacks._futures:
        call.result()


def tensors_of(checkpoint: tf.train.Checkpoint) -> Iterator[tuple[str, tf.Tensor]]:
    """The keys and tensors that `checkpoint.write` would save, each still on its own task."""
    owners = checkpoint._saver._gather_serialized_tensors()[0].values()
    values = {key: tensors.pop(key) for tensors in owners for key in [*tensors]}
    for key in sorted(values):
        # Taken out, since a tensor that was fetched stays in memory while anything refers to it.
        value = values.pop(key)
        (value,) = value.values() if isinstance(value, dict) else [value]
        # A variable gives a `SaveSpec`, which reads it when asked.
        yield key, value if tf.is_tensor(value) else value.tensor


# Writes a value under a key of a group, given Keras' own function that writes one whole.
WriteEntry: TypeAlias = Callable[[h5py.Group, str, Any, Callable[[Any], None]], None]


def save_weights_through(model: keras.Model, path: str, write: WriteEntry) -> None:
    """`model.save_weights(path)`, in which each value goes through `write`."""

    class Entry:
        def __init__(self, entry: Any, group: str) -> None:
            self._entry, self._group = entry, group

        def __setitem__(self, key: str, value: Any) -> None:
            whole = functools.partial(self._entry.__setitem__, key)
            write(store.h5_file[self._group], key, value, whole)

        def __getattr__(self, name: str) -> Any:
            return getattr(self._entry, name)

    class Store(saving_lib.H5IOStore):
        def make(self, path: str, metadata: dict[str, str] | None = None) -> Entry:
            # With metadata, Keras makes the group at once.
            return Entry(super().make(path, metadata or {"name": ""}), f"{path}/vars")

    with contextlib.closing(Store(path, mode="w")) as store:
        saving_lib._save_state(model, store, None, "", set())


def is_seed(variable: keras.Variable) -> bool:
    """Whether `variable` is the state of a `keras.random.SeedGenerator`."""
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
