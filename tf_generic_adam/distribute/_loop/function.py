"""The function that Keras' loop calls for each batch, in place of the model's own."""

import types
from collections.abc import Callable, Iterator
from typing import Any

import keras
import tensorflow as tf

from tf_generic_adam import _checks
from tf_generic_adam._compat.distribute import without_strategy
from tf_generic_adam.distribute._loop.batches import Feed, OwnBatches, Position, restarts_plainly
from tf_generic_adam.distribute._runners.runner import Round, Team
from tf_generic_adam.distribute._step.step import Step, StepName

LOOPS = {"train_step": "fit", "test_step": "evaluate", "predict_step": "predict"}
# The length of a loop that only the workers' own data ends.
_TICKS = 2**62


class _Made(Exception):
    """Carries a dataset out of Keras' `fit`."""


class Rounds:
    """The rounds of training, of evaluation or of prediction."""

    def __init__(
        self, team: Team, name: StepName, data: Any, steps: int | None, **options: Any
    ) -> None:
        """`options` are those of Keras' loop that change the data."""
        self._team, self._model, self._name, self._steps = team, team.model, name, steps
        self._what = "data" if name != "test_step" else "validation data"
        # What Keras' loop is given, and the feed if the workers read their own data.
        self.data, self.own = data, None
        if callable(data):
            self.data, self.own = self._read_own(data, options)
        elif isinstance(data, tf.data.Dataset):
            self._check_end(data)
        self._feed: Feed | None = None
        self._round: Round | None = None
        self._result: Any = None
        # Whether the epoch is one that an earlier run has trained.
        self.skips = False
        # Whether this process wants to stop training, and whether all have heard that one does.
        self.wants_stop = self.stopped = False
        # Whether the last call found the workers' own data at its end. To a `StopIteration`,
        # most releases of Keras would answer that the data ran out too early.
        self.ended = False

    def _read_own(
        self, make: Callable[..., Any], options: dict[str, Any]
    ) -> tuple[tf.data.Dataset, OwnBatches]:
        pipelines = self._team.pipelines()
        datasets = [make(pipeline.context) for pipeline in pipelines]
        for dataset in datasets:
            if not isinstance(dataset, tf.data.Dataset):
                _checks.refuse("data", dataset, "a function that returns a tf.data.Dataset")
            self._check_end(dataset)
        prepared = [self._as_keras_has_it(dataset, options) for dataset in datasets]
        goes_on = self._name == "train_step" and self._steps is not None
        feed = OwnBatches(prepared, pipelines, goes_on)
        self._team.repeatable(lambda: feed.seek(Position()))
        self._team.own_feeds.append(feed)
        return datasets[0].repeat().take(_TICKS), feed

    def _as_keras_has_it(self, dataset: tf.data.Dataset, options: Any) -> tf.data.Dataset:
        """With class weights, and with whatever the model's own `fit` does to its data."""

        def leave(made: tf.data.Dataset) -> tf.data.Dataset:
            raise _Made(made)

        try:
            with without_strategy(self._model, leave):
                getattr(self._model, LOOPS[self._name])(dataset, **options)
        except _Made as made:
            return made.args[0]
        raise ValueError(f"The model's `{LOOPS[self._name]}` must call that of `keras.Model`.")

    def _check_end(self, dataset: tf.data.Dataset) -> None:
        if self._steps is None and int(dataset.cardinality()) == tf.data.INFINITE_CARDINALITY:
            trains = self._name == "train_step"
            remedy = "Pass `steps_per_epoch`" if trains else "Use `.take(...)`"
            raise ValueError(f"The {self._what} never ends. {remedy}.")

    def on_dataset(self, dataset: tf.data.Dataset) -> tf.data.Dataset:
        """Gets the dataset that Keras has made, and returns the one for its loop to read."""
        if self.own:
            self._prepare(self.own.spec)
            return tf.data.Dataset.range(_TICKS)
        self._check_end(dataset)
        if len(set(lengths := self._team.everyones(int(dataset.cardinality())))) > 1:
            raise ValueError(
                f"The workers' `data` have {lengths} batches. Give all of them the same data, or "
                "a function with which each reads its own."
            )
        self._prepare(dataset.element_spec)
        return dataset

    def _prepare(self, spec: Any) -> None:
        self._feed = self.own or self._team.global_feed(spec, self._skips_quickly)
        step = Step(self._model, self._name, self._feed.spec)
        self._team.build(step)
        self._round = self._team.compile(step, self._feed)

    def _skips_quickly(self) -> bool:
        if self._steps is not None or isinstance(
            self.data, keras.utils.PyDataset | types.GeneratorType
        ):
            return False
        return not isinstance(self.data, tf.data.Dataset) or restarts_plainly(self.data)

    def begin(self) -> None:
        """Called before each epoch, and before each evaluation."""
        if self.skips:
            # Keras takes an epoch's logs from the metrics if the last step named them all.
            self._result = self._model.get_metrics_result()
        if self._feed and not (self.own and self.skips):
            self._team.repeatable(self._feed.begin)

    def end(self) -> None:
        if self._result is None and not (self.skips or self.stopped):
            raise ValueError(f"The {self._what} holds no batch. Is the batch larger than the data?")

    def __call__(self, iterator: Any) -> Any:
        if self._feed is None:
            # Keras shows its validation data only now.
            self._prepare(iterator.element_spec)
            self.begin()
        self.ended = False
        for done in range(self._model.steps_per_execution):
            if not self._next(iterator):
                if not done and (self._steps or not self.own):
                    raise StopIteration
                self.ended = not done
                break
        return {} if self._result is None else self._result

    def predict(self, batches: list[Any]) -> Any:
        """Keras' `predict` reads the batches itself, and joins the results."""
        results = []
        for batch in batches:
            if self._next(iter([batch])):
                results.append(self._result)
        if not results:
            raise StopIteration
        return tf.nest.map_structure(lambda *parts: tf.concat(parts, 0), *results)

    def _next(self, iterator: Iterator[Any]) -> bool:
        """Does a round. False at the end of the data."""
        assert self._feed and self._round
        if self.skips and self.own:
            # Its place is found without Keras' loop, which need not go on.
            self._model.stop_evaluating = True
        if self.skips:
            return self._feed.skip(iterator)
        if self.stopped:
            return True
        if (fetched := self._feed.fetch(iterator)) is None:
            return False
        counts, result = self._round(fetched, self.wants_stop)
        if counts.stops:
            self.stopped = True
            return True
        if not counts.batches:
            return self._team.repeatable(self._feed.restarts) and self._next(iterator)
        if self.own:
            self.own.count_round()
        if counts.examples or self._name == "predict_step":
            self._result = result
        return True
