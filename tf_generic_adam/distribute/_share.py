"""One worker's share of a round, as a pure function whose results need only be summed."""

import functools
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from tf_generic_adam._compat import distribute as _private
from tf_generic_adam.distribute import _loss_terms
from tf_generic_adam.distribute._feeds import Dealt

# Added to a seed for each worker, so that their random masks differ.
_SEED_STRIDE = 15_485_863


class Results(NamedTuple):
    """Each by the position of its variable. What the share left alone is absent."""

    gradients: dict[int, Any]
    # New values of non-trainable variables, such as batch statistics and seeds.
    states: dict[int, tf.Tensor]
    # Increases of the metrics' variables.
    metrics: dict[int, tf.Tensor]


class Share:
    def __init__(self, model: keras.Model, training: bool, element_spec: Any) -> None:
        self.model, self.training = model, training
        self.variables = _private.state_of(model)
        self._global_seed = _private.global_seed_generator()
        trainable = {id(variable) for variable in model.trainable_variables if training}
        self._trained = [i for i, v in enumerate(self.variables) if id(v) in trainable]
        values = [tf.TensorSpec(v.shape, v.dtype) for v in self.variables]
        traced = tf.function(self._divisors, autograph=False)
        self._has_divisors = bool(traced.get_concrete_function(values, element_spec).outputs)
        self.compute = self._compute
        if model.jit_compile:
            self.compute = tf.function(self._compute, jit_compile=True, autograph=False)

    def counts(self, values: list[tf.Tensor], dealt: Dealt) -> tf.Tensor:
        """The number of examples, and the divisor of each loss that has one of its own."""
        divisors = self._divisors(values, dealt.batch) if self._has_divisors else []
        counts = tf.stack([tf.cast(dealt.examples, tf.float64), *divisors])
        return tf.where(dealt.examples > 0, counts, tf.zeros_like(counts))

    def _divisors(self, values: list[tf.Tensor], batch: Any) -> list[tf.Tensor]:
        # Masks come out of the model. TensorFlow prunes whatever they do not depend on.
        x, y, weights = keras.utils.unpack_x_y_sample_weight(batch)
        found = []

        def record(loss: keras.Loss, *args: Any) -> tf.Tensor:
            found.append(_loss_terms.divisor(loss, *args))
            return tf.zeros((), loss.dtype)

        with self._scope(values), _private.as_one_process():
            y_pred = _private.forward(self.model, x, training=False)
            with _private.loss_terms_through(self.model, record):
                _private.compute_loss(self.model, x, y, y_pred, weights, training=self.training)
        return [divisor for divisor in found if divisor is not None]

    def _scope(self, values: list[tf.Tensor]) -> keras.StatelessScope:
        _private.use_in_this_thread(self._global_seed)
        zeros = [(v, tf.zeros(v.shape, v.dtype)) for v in self.model.metrics_variables]
        mapping = [*zip(self.variables, values, strict=True), *zeros]
        return keras.StatelessScope(mapping, collect_losses=True)

    def _compute(
        self,
        values: list[tf.Tensor],
        dealt: Dealt,
        totals: tf.Tensor,
        worker: tf.Tensor,
        loss_scale: tf.Tensor,
    ) -> Results:
        """`values` are those of `variables`, and `totals` the sum of all workers' `counts`."""
        model, count = self.model, dealt.examples
        # A spare example would enter statistics that the replicas share.
        batch = dealt.without_spare() if is_synchronized(model) else dealt.batch
        x, y, weights = keras.utils.unpack_x_y_sample_weight(batch)
        examples, *divisors = tf.unstack(totals)
        fraction = tf.math.divide_no_nan(tf.cast(count, tf.float64), examples)
        term = functools.partial(_loss_terms.reweighted, fraction=fraction, totals=iter(divisors))
        values = [_own(v, value, worker) for v, value in zip(self.variables, values, strict=True)]
        sources = {i: values[i] for i in self._trained}

        with self._scope(values) as scope:
            known, before = (
                set(scope.state_mapping),
                [*map(scope.get_current_value, self.variables)],
            )
            with tf.GradientTape() as tape:
                tape.watch(sources)
                y_pred = _private.forward(model, x, self.training)
                with _private.as_one_process(), _private.loss_terms_through(model, term):
                    loss = _private.compute_loss(
                        model, x, y, y_pred, weights, training=self.training
                    )
                objective = loss * tf.cast(fraction * loss_scale, loss.dtype)
            with _private.as_one_process():
                self._track_losses(loss, count)
                model.compute_metrics(x, y, y_pred, sample_weight=weights)
        if set(scope.state_mapping) != known:
            raise ValueError(
                "`distribute.fit` cannot honour a model that assigns to a variable which none of "
                "its layers or metrics holds. Make it a weight of a layer."
            )
        gradients = tape.gradient(objective, sources) if sources else {}
        after = [*map(scope.get_current_value, self.variables)]
        results = Results(
            {i: gradient for i, gradient in gradients.items() if gradient is not None},
            {
                i: _part(new, fraction, worker)
                for i, new in enumerate(after)
                if new is not before[i]
            },
            dict(enumerate(map(scope.get_current_value, model.metrics_variables))),
        )
        return _zero_unless(count > 0, results)

    def _track_losses(self, loss: tf.Tensor, count: tf.Tensor) -> None:
        whole, *outputs = _private.loss_trackers(self.model)
        # Keras gives an output's loss the weight 1 when the batch size is not static.
        for tracker, value in [(whole, loss), *((output, output.result()) for output in outputs)]:
            tracker.reset_state()
            tracker.update_state(value, sample_weight=count)


def is_synchronized(model: keras.Model) -> bool:
    return any(getattr(layer, "synchronized", False) for layer in _private.layers_of(model))


def _own(variable: keras.Variable, value: tf.Tensor, worker: tf.Tensor) -> tf.Tensor:
    if not _private.is_seed(variable):
        return value
    return value + tf.cast(worker, value.dtype) * tf.constant([_SEED_STRIDE, 0], value.dtype)


def _part(value: tf.Tensor, fraction: tf.Tensor, worker: tf.Tensor) -> tf.Tensor:
    """Statistics are averaged over the workers. Counters and seeds follow the first."""
    return value * tf.cast(fraction if value.dtype.is_floating else worker == 0, value.dtype)


def _zero_unless(condition: tf.Tensor, results: Results) -> Results:
    """A spare example may give NaN, which a weight of zero does not cure, and touches rows."""

    def one(x: Any) -> Any:
        if not isinstance(x, tf.IndexedSlices):
            return tf.where(condition, x, tf.zeros_like(x))
        kept = tf.where(condition, tf.size(x.indices), 0)
        return tf.IndexedSlices(x.values[:kept], x.indices[:kept], x.dense_shape)

    return Results(*tf.nest.map_structure(one, results))
