"""Which losses and metrics need the whole batch. One that does not must exchange nothing."""

import distributed_cases as cases
import keras
import pytest
import tensorflow as tf
from keras import losses, metrics, ops

from tf_generic_adam.distribute._step.collectives import Collectives
from tf_generic_adam.distribute._step.context import StepContext
from tf_generic_adam.distribute._step.losses import LossProxy
from tf_generic_adam.distribute._step.metrics import UpdateProxy

SCORES, IDS = tf.TensorSpec([None, 5]), tf.TensorSpec([None], tf.int32)
TOKENS, LOGITS = tf.TensorSpec([None, None], tf.int32), tf.TensorSpec([None, None, 200])


def joins(proxy, *specs):
    class Watching(Collectives):
        joined = False

        def note_joined(self, what):
            self.joined = True

    def step(*tensors):
        with StepContext(collectives, tf.constant(2)), keras.StatelessScope():
            proxy(*tensors)

    collectives = Watching()
    tf.function(step, autograph=False).get_concrete_function(*specs)
    return collectives.joined


def crossentropy(y_true, y_pred):
    return losses.sparse_categorical_crossentropy(ops.maximum(y_true, 0), y_pred, from_logits=True)


def rescaled(y_true, y_pred):
    """No made-up batch has this label."""
    mask = ops.cast(y_true != -100, "float32")
    return crossentropy(y_true, y_pred) * mask / ops.mean(mask)


def as_loss(function):
    class Written(keras.Loss):
        def call(self, y_true, y_pred):
            return function(y_true, y_pred)

    return function if isinstance(function, keras.Loss) else Written()


ORDINARY = {
    "ignored class": (losses.SparseCategoricalCrossentropy(True, ignore_class=-1), TOKENS, LOGITS),
    "smoothed": (losses.CategoricalCrossentropy(label_smoothing=0.1), SCORES, SCORES),
    "focal": (losses.BinaryFocalCrossentropy(), SCORES, SCORES),
    "labels of any width": (losses.KLDivergence(), tf.TensorSpec([None, None]), SCORES),
    "cosine": (losses.CosineSimilarity(), SCORES, SCORES),
    "dice of each image": (losses.Dice(axis=(1, 2)), *[tf.TensorSpec([None, 64, 64])] * 2),
    "ctc": (losses.CTC(), TOKENS, tf.TensorSpec([None, None, 5])),
    "a mean": (lambda y, p: ops.mean((y - p) ** 2) + 0.1 * ops.mean(abs(p)), SCORES, SCORES),
    "a tf.function": (tf.function(crossentropy), TOKENS, LOGITS),
    "of a fixed length": (
        lambda y, p: ops.sum(p * ops.ones((9, 5)), (1, 2)),
        IDS,
        tf.TensorSpec([None, 9, 5]),
    ),
}
COUPLING = {
    "circle": (losses.Circle(), IDS, SCORES),
    "rare padding": (rescaled, TOKENS, LOGITS),
    "rare padding in a tf.function": (tf.function(rescaled), TOKENS, LOGITS),
    "a ratio of means": (lambda y, p: ops.mean(rescaled(y, p)), TOKENS, LOGITS),
    "selection": (lambda y, p: tf.boolean_mask(crossentropy(y, p), y != -100), IDS, SCORES),
    "neighbours": (lambda y, p: ops.sum(p * ops.roll(p, 1, 0), 1), IDS, SCORES),
    "the batch size": (lambda y, p: p / ops.cast(ops.shape(p)[0], "float32"), IDS, SCORES),
    "never finite": (lambda y, p: ops.log(-p), IDS, SCORES),
}


@pytest.mark.parametrize("name", ORDINARY | COUPLING)
def test_losses(name):
    function, *specs = (ORDINARY | COUPLING)[name]
    assert joins(LossProxy(as_loss(function), is_compiled=True), *specs) == (name in COUPLING)


@pytest.mark.parametrize(
    "make, needs_all",
    [
        (metrics.BinaryAccuracy, False),
        (metrics.AUC, False),
        (metrics.Precision, False),
        (metrics.F1Score, False),
        (metrics.R2Score, False),
        (metrics.BinaryIoU, False),
        (cases.ErrorsPerBatch, False),
        (lambda: metrics.MeanMetricWrapper(lambda y, p: ops.mean(abs(y - p))), False),
        (lambda: metrics.MeanMetricWrapper(cases.masked_mean), True),
    ],
)
def test_metrics(make, needs_all):
    metric = make()
    metric.update_state(tf.ones((1, 5)), tf.ones((1, 5)))
    before = [variable.numpy() for variable in metric.variables]
    assert joins(UpdateProxy(metric, lambda *_: None), SCORES, SCORES) == needs_all
    cases.assert_equal([variable.numpy() for variable in metric.variables], before)
