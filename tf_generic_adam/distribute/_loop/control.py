"""The ways in which `distribute` takes control of Keras' `fit`, `evaluate` and `predict`.

Keras' own loop runs, so that its arguments, its callbacks and a model's own `fit` all work as
they do in one process. It is steered in five places.

**The function.** Keras calls `model.train_function` for each batch, and that is a
`TrainFunction` while the loop runs. The callbacks put it there as the loop begins, after Keras'
`make_train_function`. A model whose `fit` compiles it cannot undo that. And `test_function` is
ours only during validation, so a callback's own `model.evaluate` involves no other worker.

**The callbacks.** Keras is given one callback, `DistributedCallbacks`, which holds the user's.
It keeps them quiet while a resumed run passes its finished batches, and has all workers agree
before `stop_training` reaches the loop.

**A fake strategy**, in `taken_over`. With the real one, Keras would split each batch itself, and
weigh an uneven one wrongly. Having none at all is not enough. The dataset that Keras makes from
the user's data is needed before the first callback, to compare the workers' lengths and to build
the model that a checkpoint is restored into. Keras shows that dataset to the strategy alone:
`make_train_function` is given nothing, and the function only an iterator, at the first batch.

**An exception**, in `preprocessed`. A worker's own dataset needs the class weights and the
preprocessing that the model's `fit` adds, and no method offers those by themselves. So `fit` is
called, and left by an exception as soon as it has made its dataset. Letting it return would not
do: `evaluate` and `predict` have no `epochs=0`, and the rest of a model's own `fit` would run.

**`END_OF_DATA` in `stop_training`.** Where workers read their own data, only a round finds out
that it has ended. A `StopIteration` would end the epoch, but older releases of Keras then warn
that the data ran out too early. The one other way out of the loop over batches is
`stop_training`, which is set and then taken back. It is not set to True, since taking that back
would also undo a stop that a signal handler has asked for in between.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import keras
import tensorflow as tf

from tf_generic_adam._compat.distribute import dataset_intercepted, strategy_replaced
from tf_generic_adam.distribute._step.step import StepName

# The method of `keras.Model` that loops over each step.
LOOPS = {"train_step": "fit", "test_step": "evaluate", "predict_step": "predict"}
# The number of batches that Keras is told of, where the workers read their own data.
UNKNOWN_LENGTH = 2**62
END_OF_DATA = object()
# The real strategy of each model that is in a `taken_over` block, by the model's id.
_hidden: dict[int, tf.distribute.Strategy] = {}


@contextlib.contextmanager
def taken_over(
    model: keras.Model, on_dataset: Callable[[tf.data.Dataset], tf.data.Dataset]
) -> Iterator[None]:
    """Around Keras' loop: hides the model's strategy, and the functions that were made under it.

    `on_dataset` gets the dataset that Keras makes, and returns the one for the loop to read.
    """
    functions = model.train_function, model.test_function, model.predict_function
    model.train_function = model.test_function = model.predict_function = None
    is_outermost = id(model) not in _hidden
    _hidden[id(model)] = model.distribute_strategy
    try:
        with dataset_intercepted(model, on_dataset):
            yield
    finally:
        model.train_function, model.test_function, model.predict_function = functions
        if is_outermost:
            del _hidden[id(model)]


def strategy_shown(model: keras.Model) -> contextlib.AbstractContextManager[None]:
    """Gives a model its strategy back, for a loop that a callback starts within `taken_over`."""
    if id(model) in _hidden:
        return strategy_replaced(model, _hidden[id(model)])
    return contextlib.nullcontext()


class _DatasetMade(Exception):
    """Leaves Keras' loop before it starts. Its argument is the dataset that would be read."""


def preprocessed(
    model: keras.Model, name: StepName, dataset: tf.data.Dataset, options: dict[str, Any]
) -> tf.data.Dataset:
    """`dataset` as the model's step would get it, if its loop were called with `options`."""

    def leave(made: tf.data.Dataset) -> tf.data.Dataset:
        raise _DatasetMade(made)

    try:
        with dataset_intercepted(model, leave):
            getattr(model, LOOPS[name])(dataset, **options)
    except _DatasetMade as made:
        return made.args[0]
    raise ValueError(f"The model's `{LOOPS[name]}` must call that of `keras.Model`.")
