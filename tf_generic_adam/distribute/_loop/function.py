"""The function that Keras' loop calls for each batch, in place of the model's own."""

import types
from collections.abc import Callable, Iterator
from typing import Any

import keras
import tensorflow as tf

from tf_generic_adam import _checks
from tf_generic_adam.distribute._loop.batches import BatchSource
from tf_generic_adam.distribute._loop.control import UNKNOWN_LENGTH, preprocessed
from tf_generic_adam.distribute._loop.datasets import passes_are_independent
from tf_generic_adam.distribute._loop.per_worker_batches import PerWorkerBatches, Position
from tf_generic_adam.distribute._loop.rereading import Rereading
from tf_generic_adam.distribute._runners.runner import RoundFunction, Runner
from tf_generic_adam.distribute._step.replica_batch import Nest
from tf_generic_adam.distribute._step.step import Step, StepName


class TrainFunction:
    """Serves as the model's `train_function`: each call fetches a batch and runs a round on it.

    With another `name`, it is the `test_function`, or its `predict` is the `predict_function`.
    """

    def __init__(
        self, runner: Runner, name: StepName, data: Any, steps: int | None, **options: Any
    ) -> None:
        """`options` are those arguments of Keras' loop that change the data."""
        self._runner, self._model, self._name, self._steps = runner, runner.model, name, steps
        self._what = "data" if name != "test_step" else "validation data"
        # What Keras' loop is given, and the source if the workers read their own data.
        self.data = data
        self.per_worker: PerWorkerBatches | None = None
        if callable(data):
            self.data, self.per_worker = self._per_worker_data(data, options)
        elif isinstance(data, tf.data.Dataset):
            self._refuse_endless(data)
        self.source: BatchSource | None = None
        self._round: RoundFunction | None = None
        # The latest logs, or outputs.
        self.result: Nest = None
        # Set while the calls pass over batches that an earlier run has trained.
        self.skipping: Rereading | None = None
        # Is given the iterator before the next call reads from it.
        self.before_next_call: Callable[[Iterator[Nest]], None] | None = None
        # Whether this process wants to stop training, and whether all have heard that one does.
        self.wants_stop = self.stopped = False
        # Whether the last call found the workers' own data at its end. The callbacks then end
        # Keras' loop over the batches: see `control`.
        self.at_end = False

    def _per_worker_data(
        self, make: Callable[[tf.distribute.InputContext], object], options: dict[str, Any]
    ) -> tuple[tf.data.Dataset, PerWorkerBatches]:
        """Makes the workers' datasets. Returns a dataset to give to Keras' loop, and their source.

        Keras' loop never reads that dataset. But it must look like the user's, since a model's own
        `fit` may preprocess it, and be too long to end an epoch.
        """
        pipelines = self._runner.pipelines()
        datasets: list[tf.data.Dataset] = [make(pipeline.context) for pipeline in pipelines]
        for dataset in datasets:
            if not isinstance(dataset, tf.data.Dataset):
                _checks.refuse("data", dataset, "a function that returns a tf.data.Dataset")
            self._refuse_endless(dataset)
        prepared = [preprocessed(self._model, self._name, each, options) for each in datasets]
        spans_epochs = self._name == "train_step" and self._steps is not None
        source = PerWorkerBatches(prepared, pipelines, spans_epochs)
        self._runner.with_retries(lambda: source.seek(Position(), Rereading()))
        self._runner.per_worker_sources.append(source)
        return datasets[0].repeat().take(UNKNOWN_LENGTH), source

    def _refuse_endless(self, dataset: tf.data.Dataset) -> None:
        if self._steps is None and int(dataset.cardinality()) == tf.data.INFINITE_CARDINALITY:
            trains = self._name == "train_step"
            remedy = "Pass `steps_per_epoch`" if trains else "Use `.take(...)`"
            raise ValueError(f"The {self._what} never ends. {remedy}.")

    def on_dataset(self, dataset: tf.data.Dataset) -> tf.data.Dataset:
        """Gets the dataset that Keras has made, and returns the one for its loop to read."""
        if self.per_worker:
            self._prepare(self.per_worker.spec)
            return tf.data.Dataset.range(UNKNOWN_LENGTH)
        self._refuse_endless(dataset)
        if len(set(lengths := self._runner.all_gather(int(dataset.cardinality())))) > 1:
            raise ValueError(
                f"The workers' `data` have {lengths} batches. Give all of them the same data, or "
                "a function with which each reads its own."
            )
        self._prepare(dataset.element_spec)
        return dataset

    def _prepare(self, spec: Nest) -> None:
        """Builds the model and traces the round, now that the batches' spec is known."""
        self.source = self.per_worker or self._runner.global_source(spec, self._can_skip_unread)
        step = Step(self._model, self._name, self.source.spec)
        self._runner.build(step)
        self._round = self._runner.compile(step, self.source)

    def _can_skip_unread(self) -> bool:
        """Whether a resumed run may skip a pass over the data without reading all of it."""
        if isinstance(self.data, keras.utils.PyDataset | types.GeneratorType):
            return False
        return not isinstance(self.data, tf.data.Dataset) or passes_are_independent(self.data)

    def begin(self) -> None:
        """Called before each epoch, and before each evaluation."""
        if self.skipping:
            # Keras reports the metrics for an epoch only if the last logs have all their names.
            self.result = self._model.get_metrics_result()
        if self.source and not (self.per_worker and self.skipping):
            self._runner.with_retries(self.source.begin)

    def end(self) -> None:
        """Called after each epoch and each evaluation. Raises if there was no batch at all."""
        if self.result is None and not (self.skipping or self.stopped):
            raise ValueError(f"The {self._what} holds no batch. Is the batch larger than the data?")

    def __call__(self, iterator: tf.data.Iterator) -> dict[str, tf.Tensor]:
        """Runs `steps_per_execution` rounds, and returns the latest logs."""
        if self.source is None:
            # Validation data does not pass `on_dataset`, so its spec is known only now.
            self._prepare(iterator.element_spec)
            self.begin()
        if prepare := self.before_next_call:
            self.before_next_call = None
            prepare(iterator)
        self.at_end = False
        for done in range(self._model.steps_per_execution):
            if not self._next_round(iterator):
                if not done and (self._steps or not self.per_worker):
                    raise StopIteration
                self.at_end = not done
                break
        return {} if self.result is None else self.result

    def predict(self, batches: list[Nest]) -> Nest:
        """Runs a round on each of the batches that Keras has read, and concatenates the outputs."""
        results = []
        for batch in batches:
            if self._next_round(iter([batch])):
                results.append(self.result)
        if not results:
            raise StopIteration
        return tf.nest.map_structure(lambda *parts: tf.concat(parts, 0), *results)

    def _next_round(self, iterator: Iterator[Nest]) -> bool:
        """Runs one round, or passes over it. False at the end of the data."""
        assert self.source and self._round
        if self.skipping and self.per_worker:
            # `seek` finds the place in such data, so a skipped validation can end at once.
            self._model.stop_evaluating = True
        if self.skipping:
            return self.source.skip(iterator, self.skipping)
        if self.stopped:
            return True
        if (fetched := self.source.fetch(iterator)) is None:
            return False
        counts, result = self._round(fetched, self.wants_stop)
        if counts.stops:
            self.stopped = True
            return True
        if not counts.batches:
            goes_on = self._runner.with_retries(self.source.start_next_pass)
            return goes_on and self._next_round(iterator)
        if self.per_worker:
            self.per_worker.count_round()
        if counts.examples or self._name == "predict_step":
            self.result = result
        return True
