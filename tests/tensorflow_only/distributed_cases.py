"""Training runs whose result must not depend on the strategy. As a script, it is a cluster's."""

import json
import pathlib
import sys

import keras
import numpy as np
import tensorflow as tf
from keras import layers

from tf_generic_adam import GenericAdam, distribute
from tf_generic_adam.schedules import PowerBeta

RANDOM = np.random.RandomState(0)
# The last batch holds one example, so all workers but one go without.
COUNT, BATCH = 37, 12
X = {
    "ids": RANDOM.randint(1, 20_000, size=(COUNT, 3)) * (RANDOM.rand(COUNT, 3) < 0.7),
    "numbers": RANDOM.normal(size=(COUNT, 4)).astype("float32"),
}
Y = {"kind": RANDOM.randint(3, size=COUNT), "each": RANDOM.normal(size=(COUNT, 3, 1)).astype("f")}
WEIGHTS = {"kind": RANDOM.rand(COUNT).astype("f"), "each": RANDOM.rand(COUNT, 3).astype("f")}

# A large epsilon makes the step depend on the gradient's scale, which Adam otherwise hides.
CASES = {
    "options": dict(
        optimizer=lambda: GenericAdam(
            0.1,
            beta_2=PowerBeta(),
            epsilon=0.1,
            amsgrad=True,
            weight_decay=0.1,
            global_clipnorm=0.5,
            gradient_accumulation_steps=3,
            use_ema=True,
            skip_nonfinite=True,
            lazy=True,
        ),
    ),
    "own_data": dict(
        optimizer=lambda: GenericAdam(0.1, epsilon=0.1),
        reductions=("mean_with_sample_weight", "sum"),
        own_data=True,
    ),
    "stock": dict(
        optimizer=lambda: keras.optimizers.LossScaleOptimizer(
            keras.optimizers.SGD(0.1, 0.9, clipvalue=0.1, gradient_accumulation_steps=2), 8.0
        ),
        sparse=False,
    ),
}


def build(optimizer, reductions=("sum_over_batch_size",) * 2, sparse=True, jit=False, **_):
    keras.utils.set_random_seed(0)
    inputs = {
        "ids": keras.Input((3,), dtype="int64", name="ids"),
        "numbers": keras.Input((4,), name="numbers"),
    }
    tokens = layers.Embedding(20_000, 4, mask_zero=True, trainable=sparse)(inputs["ids"])
    hidden = layers.Dense(5, "tanh", kernel_regularizer="l2", activity_regularizer="l1")
    joined = keras.ops.concatenate([hidden(inputs["numbers"]), keras.ops.sum(tokens, 1)], 1)
    outputs = {
        "kind": layers.Dense(3, "softmax", name="kind")(joined),
        "each": layers.Dense(1, name="each")(tokens),
    }
    model = keras.Model(inputs, outputs)
    losses = {
        "kind": keras.losses.SparseCategoricalCrossentropy(reduction=reductions[0]),
        "each": keras.losses.MeanSquaredError(reduction=reductions[1]),
    }
    model.compile(
        optimizer(),
        losses,
        loss_weights={"kind": 1.0, "each": 0.3},
        metrics={"kind": ["accuracy"]},
        weighted_metrics={"each": [keras.metrics.RootMeanSquaredError()]},
        jit_compile=jit,
    )
    return model


def examples():
    return tf.data.Dataset.from_tensor_slices((X, Y, WEIGHTS))


def own_batches(context):
    shard = examples().shard(context.num_input_pipelines, context.input_pipeline_id)
    return shard.batch(context.get_per_replica_batch_size(BATCH))


def callbacks():
    return [keras.callbacks.LearningRateScheduler(lambda epoch, rate: rate * 0.9)]


def summary(model, history):
    return {"weights": [w.tolist() for w in model.get_weights()], "history": history.history}


def distributed(strategy, **case):
    with strategy.scope():
        model = build(**case)
    data = own_batches if case.get("own_data") else examples().batch(BATCH)
    options = dict(epochs=2, validation_data=data, callbacks=callbacks(), verbose=0)
    return summary(model, distribute.fit(model, data, **options))


def one_process(**case):
    # Run eagerly, Keras knows each batch's size and weighs the outputs' losses by it.
    model, data = build(**case), examples().batch(BATCH)
    model.jit_compile, model.run_eagerly = False, True
    options = dict(epochs=2, validation_data=data, callbacks=callbacks(), verbose=0, shuffle=False)
    return summary(model, model.fit(data, **options))


def assert_equal(actual, expected):
    for a, e in zip(actual["weights"], expected["weights"], strict=True):
        np.testing.assert_allclose(a, e, atol=1e-5)
    assert actual["history"].keys() == expected["history"].keys()
    for name, values in expected["history"].items():
        np.testing.assert_allclose(actual["history"][name], values, 1e-5, 1e-5, err_msg=name)


def random_layers(strategy):
    """Batch statistics, and how many workers' dropout masks kept each unit, after 3 rounds."""
    with strategy.scope():
        norm, scale = layers.BatchNormalization(momentum=0.5), layers.Dense(1, use_bias=False)
        x = keras.Input((64,))
        model = keras.Model(x, scale(layers.Dropout(0.5, noise_shape=(1, 64))(x) + 0 * norm(x)))
        model.compile(keras.optimizers.SGD(1.0), lambda y, predicted: predicted)
    kernels = [scale.kernel.numpy()]
    record = keras.callbacks.LambdaCallback(
        on_epoch_end=lambda *_: kernels.append(scale.kernel.numpy())
    )
    data = tf.data.Dataset.from_tensors((tf.ones((6, 64)), tf.zeros((6, 1))))
    distribute.fit(model, data, epochs=3, callbacks=[record], verbose=0)
    return {"mean": norm.moving_mean.numpy().tolist(), "kept": (-np.diff(kernels, axis=0)).tolist()}


def assert_random_layers(result):
    np.testing.assert_allclose(result["mean"], 1 - 0.5**3, rtol=1e-6)
    first, second, _ = np.round(result["kept"], 3)
    # With one mask for all workers, each unit's gradient would be 0 or 2.
    assert len(np.unique(abs(first))) > 2 and (first != second).any()


if __name__ == "__main__":
    strategy = distribute.get_strategy()
    results = {name: distributed(strategy, **case) for name, case in CASES.items()}
    results["random_layers"] = random_layers(strategy)
    if distribute.is_chief():
        pathlib.Path(sys.argv[1]).write_text(json.dumps(results))
