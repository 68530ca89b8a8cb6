"""Runs whose result must not depend on the strategy. As a script, it is a cluster's.

Each case takes a `Way` to run it, and returns arrays and numbers.
"""

import collections
import contextlib
import functools
import os
import pathlib
import pickle
import sys
import warnings
from unittest import mock

import keras
import numpy as np
import tensorflow as tf
from keras import layers, ops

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

NUMBERS, KINDS = X["numbers"], Y["kind"]
# Later examples have more ones, so that the replicas' shares differ.
PIXELS = (RANDOM.rand(COUNT, 3) < np.arange(COUNT)[:, None] % BATCH / BATCH).astype("f")


class Way:
    """Through `distribute` under `strategy`, or without one through Keras alone."""

    def __init__(self, strategy=None):
        self.strategy = strategy

    @contextlib.contextmanager
    def scope(self):
        keras.utils.set_random_seed(0)
        with self.strategy.scope() if self.strategy else contextlib.nullcontext():
            yield

    def own(self, examples):
        """Each worker's own batches, which join to batches of `BATCH`."""

        def own_batches(context):
            shard = examples.shard(context.num_input_pipelines, context.input_pipeline_id)
            return shard.batch(context.get_per_replica_batch_size(BATCH))

        return own_batches if self.strategy else examples.batch(BATCH)

    def call(self, loop, model, data, **options):
        if self.strategy:
            return getattr(distribute, loop)(model, data, verbose=0, **options)
        # Run eagerly, Keras knows each batch's size and weighs the outputs' losses by it.
        model.jit_compile, model.run_eagerly = False, True
        if isinstance(data, tuple):
            data, options["y"] = data
        if loop == "fit" and isinstance(data, tf.data.Dataset):
            options["shuffle"] = False
        return getattr(model, loop)(data, verbose=0, **options)

    def fit(self, model, data, **options):
        history = self.call("fit", model, data, **options)
        return {"weights": model.get_weights(), "history": history.history, "epochs": history.epoch}


def slices(*arrays):
    return tf.data.Dataset.from_tensor_slices(arrays)


def dense(units, activation=None, **compile_options):
    model = keras.Sequential([keras.Input((4,)), layers.Dense(units, activation)])
    model.compile(keras.optimizers.SGD(0.1), **compile_options)
    return model


def two_outputs(way, optimizer, reductions=("sum_over_batch_size",) * 2, **variant):
    """Masks, sample weights, regularizers, sparse gradients, and metrics of each output."""
    with way.scope():
        inputs = {
            "ids": keras.Input((3,), dtype="int64", name="ids"),
            "numbers": keras.Input((4,), name="numbers"),
        }
        table = layers.Embedding(20_000, 4, mask_zero=True, trainable=variant.get("sparse", True))
        tokens = table(inputs["ids"])
        hidden = layers.Dense(5, "tanh", kernel_regularizer="l2", activity_regularizer="l1")
        joined = ops.concatenate([hidden(inputs["numbers"]), ops.sum(tokens, 1)], 1)
        outputs = {
            "each": layers.Dense(1, name="each")(tokens),
            "kind": layers.Dense(3, "softmax", name="kind")(joined),
        }
        model = keras.Model(inputs, outputs)
        losses = {
            "each": keras.losses.MeanSquaredError(reduction=reductions[1]),
            "kind": keras.losses.SparseCategoricalCrossentropy(reduction=reductions[0]),
        }
        model.compile(
            optimizer(),
            losses,
            loss_weights={"each": 0.3, "kind": 1.0},
            metrics={"kind": ["accuracy"]},
            weighted_metrics={"each": [keras.metrics.RootMeanSquaredError()]},
            jit_compile=variant.get("jit", False),
        )
    examples = slices(X, Y, WEIGHTS)
    data = way.own(examples) if variant.get("own") else examples.batch(BATCH)
    slower = keras.callbacks.LearningRateScheduler(lambda epoch, rate: rate * 0.9)
    return way.fit(model, data, epochs=2, validation_data=data, callbacks=[slower])


def options(way):
    # A large epsilon makes the step depend on the gradient's scale, which Adam otherwise hides.
    optimizer = functools.partial(
        GenericAdam,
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
    )
    return two_outputs(way, optimizer)


def own_data(way, jit=False):
    optimizer = functools.partial(GenericAdam, 0.1, epsilon=0.1)
    return two_outputs(way, optimizer, ("mean_with_sample_weight", "sum"), own=True, jit=jit)


def stock(way):
    with way.scope():
        summing = keras.optimizers.SGD(0.1, 0.9, clipvalue=0.1, gradient_accumulation_steps=2)
        models = [dense(3), dense(3)]
        models[0].compile(summing, "mse")
        models[1].compile(keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(0.1)), "mse")
    return [way.fit(model, slices(NUMBERS, PIXELS).batch(BATCH)) for model in models]


def arrays(way):
    with way.scope():
        inputs = [keras.Input((4,)), keras.Input((3,))]
        model = keras.Model(inputs, layers.Dense(3, "softmax")(ops.concatenate(inputs, 1)))
        optimizer = keras.optimizers.Adam(0.1, epsilon=0.1, global_clipnorm=0.5, use_ema=True)
        model.compile(optimizer, "sparse_categorical_crossentropy", metrics=["accuracy"])
    x, split = [NUMBERS, PIXELS], dict(validation_split=0.2, validation_freq=2)
    fitting = dict(batch_size=7, shuffle="batch", class_weight={0: 3.0, 1: 1.0, 2: 0.5})
    return way.fit(model, (x, KINDS), initial_epoch=1, epochs=4, **split, **fitting) | {
        "evaluated": way.call("evaluate", model, (x, KINDS), batch_size=9, return_dict=True),
        "predicted": way.call("predict", model, x, batch_size=9),
    }


class Batches(keras.utils.PyDataset):
    """It changes after each epoch. Its second batch is empty."""

    def __init__(self):
        super().__init__()
        self.shift = 0

    def __len__(self):
        return 4

    def __getitem__(self, index):
        start, stop = [(0, 9), (9, 9), (9, 10), (10, 25)][index]
        return NUMBERS[start:stop] + self.shift, PIXELS[start:stop]

    def on_epoch_end(self):
        self.shift += 0.25


class WithoutEmptyBatch(Batches):
    def __len__(self):
        return 3

    def __getitem__(self, index):
        return super().__getitem__([0, 2, 3][index])


def py_dataset(way):
    with way.scope():
        metrics = [keras.metrics.AUC(name="auc"), keras.metrics.R2Score(name="r2")]
        model = dense(3, "sigmoid", loss="mse", metrics=metrics)
    make = Batches if way.strategy else WithoutEmptyBatch
    result = way.fit(model, make(), epochs=2, shuffle=False)
    return result | {"predicted": way.call("predict", model, make())}


class Task(keras.Model):
    """Like a KerasHub task, it preprocesses its data in its own `fit` and `evaluate`."""

    def fit(self, x, validation_data=None, **options):
        if validation_data is not None:
            validation_data = self.preprocessed(validation_data)
        return super().fit(self.preprocessed(x), validation_data=validation_data, **options)

    def evaluate(self, x, **options):
        return super().evaluate(x if "return_dict" in options else self.preprocessed(x), **options)

    def preprocessed(self, dataset):
        return dataset.map(lambda x, y: (x / 255, y))


def preprocessing(way):
    with way.scope():
        x = keras.Input((4,))
        model = Task(x, layers.Dense(3, "softmax")(x))
        model.compile(keras.optimizers.SGD(0.1), "sparse_categorical_crossentropy")
    examples = slices(255 * NUMBERS, KINDS)
    weights = dict(class_weight={0: 3.0, 1: 1.0, 2: 0.5}, validation_data=examples.batch(BATCH))
    return way.fit(model, way.own(examples), **weights)


def unreduced(way):
    with way.scope():
        models = [dense(3), AsInTheGuide([keras.Input((4,)), layers.Dense(3)])]
        for model in models:
            model.compile("sgd", keras.losses.Huber(reduction=None))
    return [way.fit(model, slices(NUMBERS, PIXELS).batch(BATCH)) for model in models]


def masked_mean(y_true, y_pred):
    return ops.sum(y_true * (y_true - y_pred) ** 2) / ops.maximum(ops.sum(y_true), 1)


def whole_batch_losses(way):
    with way.scope():
        x = keras.Input((4,))
        model = keras.Model(x, [layers.Dense(3, "sigmoid", name=name)(x) for name in "ab"])
        model.compile(keras.optimizers.SGD(1.0), ["dice", masked_mean])
    return way.fit(model, (NUMBERS, [PIXELS, PIXELS]), batch_size=BATCH, shuffle=False)


def in_batch_softmax(y_true, y_pred):
    scores = ops.matmul(y_pred[:, :2], ops.transpose(y_pred[:, 2:]))
    return ops.logsumexp(scores, 1) - ops.sum(y_pred[:, :2] * y_pred[:, 2:], 1)


def without_padding(y_true, y_pred):
    mask = ops.cast(y_true != 2, "float32")
    each = keras.losses.sparse_categorical_crossentropy(y_true, y_pred, from_logits=True)
    return each * mask / ops.maximum(ops.mean(mask), 1e-3)


class ErrorsPerBatch(keras.Metric):
    def __init__(self):
        super().__init__(name="errors")
        self.total, self.batches = (self.add_variable((), "zeros") for _ in range(2))

    def update_state(self, y_true, y_pred, sample_weight=None):
        self.total.assign_add(ops.sum(ops.abs(y_pred)))
        self.batches.assign_add(1)

    def result(self):
        return self.total / self.batches


def spread(y_true, y_pred):
    return ops.sqrt(ops.mean(y_pred**2))


def coupled(way):
    """Losses with a value for each example that depends on the others, and metrics of a batch."""
    with way.scope():
        x = keras.Input((4,))
        model = keras.Model(x, [layers.Dense(4, name=name)(x) for name in "abc"])
        losses = [keras.losses.Circle(gamma=2.0), in_batch_softmax, without_padding]
        model.compile(
            keras.optimizers.SGD(0.1), losses, metrics=[[], [], [ErrorsPerBatch(), spread]]
        )
    return way.fit(model, slices(NUMBERS, (KINDS,) * 3).batch(BATCH))


class Positions(keras.Model):
    """Looks rows up for each example, once for the batch, or both, and some of them twice."""

    def __init__(self):
        super().__init__()
        self.places, self.both = layers.Embedding(4, 1), layers.Embedding(4, 1)

    def call(self, ids):
        places = ops.arange(ops.shape(ids)[1])
        tiled = ops.broadcast_to(places, ops.shape(ids))
        shared = self.places(places) + self.both(places // 2) + self.both(ops.array([1]))
        return (shared + self.both(ids) + self.both(tiled))[..., 0]


def positions(way):
    with way.scope():
        model = Positions()
        model(X["ids"][:1] % 4)
        model.compile(keras.optimizers.Adam(0.01), "mse")
    data = slices(X["ids"] % 4, PIXELS).padded_batch(BATCH, ([None], [None]))
    return way.fit(model, data)


class LikeCudnn(layers.LSTM):
    def call(self, sequences, initial_state=None, mask=None, training=False):
        tf.debugging.Assert(tf.reduce_all(tf.reduce_any(mask, 1)), ["wholly masked"])
        return super().call(sequences, initial_state, mask, training)


def masked_lstm(way):
    with way.scope():
        table, lstm = layers.Embedding(4, 2, mask_zero=True), LikeCudnn(3, unroll=True)
        lstm.supports_masking = True
        model = keras.Sequential([keras.Input((2,), dtype="int64"), table, lstm])
        model.compile(keras.optimizers.SGD(0.1), "mse")
    return way.fit(model, way.own(slices(np.stack([KINDS + 1, KINDS], 1), PIXELS)))


Pair = collections.namedtuple("Pair", "first second")


class LooksAtTypes(keras.Sequential):
    """Its step asks what its objects are, and reduces losses and metrics itself."""

    def train_step(self, data):
        x, y = data
        optimizer, (each, contrastive) = self.pair.first, self.criteria
        assert type(self.pair.second) is keras.optimizers.SGD
        assert isinstance(self.criteria.first, keras.losses.Huber)
        with tf.GradientTape() as tape:
            predicted = self(x)
            coupled = contrastive(y, predicted)
            loss = tf.reduce_mean(each(y, predicted[:, :3])) + coupled
            if isinstance(optimizer, keras.optimizers.LossScaleOptimizer):
                loss = optimizer.scale_loss(loss)
        optimizer.apply(tape.gradient(loss, self.trainable_weights), self.trainable_weights)
        self.per_batch.update_state(tf.reduce_sum(abs(predicted)))
        self.of_means.update_state(tf.reduce_mean(abs(predicted)) + coupled)
        return {"per_batch": self.per_batch.result(), "of_means": self.of_means.result()}


class InBatchSoftmax(keras.Loss):
    def __init__(self, temperature):
        super().__init__(reduction="sum")
        self.temperature = temperature

    def call(self, y_true, y_pred):
        return in_batch_softmax(y_true, y_pred * ops.exp(self.temperature)) / 10


def own_objects(way):
    with way.scope():
        model = LooksAtTypes([keras.Input((4,)), layers.Dense(4)])
        scaling = keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(0.1))
        model.pair = Pair(scaling, keras.optimizers.SGD())
        model.criteria = Pair(
            keras.losses.Huber(reduction=None), InBatchSoftmax(model.layers[0].bias)
        )
        model.per_batch = keras.metrics.Mean(name="per_batch")
        model.of_means = keras.metrics.Sum(name="of_means")
        model.compile()
    return way.fit(model, slices(NUMBERS, PIXELS).batch(BATCH))


class Gan(keras.Model):
    """Not built until its first step. With `in_turn`, the generator meets the updated critic."""

    def __init__(self, in_turn):
        super().__init__()
        self.generator, self.critic = layers.Dense(3, "tanh"), layers.Dense(1)
        self.in_turn, self.tracker = in_turn, keras.metrics.Mean(name="critic_loss")
        self.accuracy = keras.metrics.BinaryAccuracy(threshold=0.0)
        self.bce = keras.losses.BinaryCrossentropy(from_logits=True)
        self.optimizers = {"critic": keras.optimizers.SGD(0.5, clipnorm=0.1)}
        self.generator_optimizer = GenericAdam(0.1, epsilon=0.1)
        self.compile()

    def train_step(self, data):
        noise, real = data
        with tf.GradientTape() as tape:
            scores = self.critic(tf.concat([self.generator(noise), real], 0))
            labels = tf.concat([0 * real[:, :1], 0 * real[:, :1] + 1], 0)
            critic_loss = self.bce(labels, scores)
        weights = self.critic.trainable_weights
        critic_gradients = zip(tape.gradient(critic_loss, weights), weights)
        if self.in_turn:
            self.optimizers["critic"].apply_gradients(critic_gradients)
            self.critic.kernel.assign(ops.clip(self.critic.kernel, -0.5, 0.5))
        with tf.GradientTape() as tape:
            loss = -tf.reduce_mean(self.critic(self.generator(noise)))
        weights = self.generator.trainable_weights
        self.generator_optimizer.apply(tape.gradient(loss, weights), weights)
        if not self.in_turn:
            self.optimizers["critic"].apply_gradients(critic_gradients)
        self.tracker.update_state(critic_loss)
        self.accuracy.update_state(labels, scores)
        return {"critic_loss": self.tracker.result(), "right": self.accuracy.result(), "raw": loss}


def gan(way, in_turn=True):
    with way.scope():
        model = Gan(in_turn)
    return way.fit(model, slices(NUMBERS[:35], PIXELS[:35]).batch(BATCH), epochs=2)


class AsInTheGuide(keras.Sequential):
    @tf.function
    def train_step(self, data):
        x, y = data
        with tf.GradientTape() as tape:
            predicted = self(x)
            loss = self.compute_loss(y=y, y_pred=predicted)
        weights = self.trainable_variables
        self.optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights))
        for metric in self.metrics:
            metric.update_state(*([loss] if metric.name == "loss" else [y, predicted]))
        return {metric.name: metric.result() for metric in self.metrics}


def custom_step(way):
    with way.scope():
        model = AsInTheGuide([keras.Input((4,)), layers.Dense(3)])
        model.compile("sgd", "mse", metrics=["mae"])
    return way.fit(model, slices(NUMBERS, PIXELS).batch(BATCH))


def synchronized(way):
    with way.scope():
        norm = layers.BatchNormalization(synchronized=True, momentum=0.5)
        model = keras.Sequential([keras.Input((4,)), layers.Dense(3, "tanh"), norm])
        model.compile(keras.optimizers.SGD(0.1), "mse")
    return way.fit(model, slices(NUMBERS[:31], PIXELS[:31]).batch(15))


def strings(way):
    with way.scope():
        text = keras.Input((), dtype="string")
        words = layers.TextVectorization(vocabulary=["a", "b"], output_mode="count")(text)
        model = keras.Model(text, layers.Dense(1)(words))
        model.compile(keras.optimizers.SGD(0.1), "mse")
    # What the chief sends grows, and shrinks again.
    data = slices(["a", "b", "c", "a b a b a b a b a", "b"], np.arange(5.0)).batch(2)
    return way.fit(model, data)


CASES = {
    case.__name__: case
    for case in (options, own_data, stock, arrays, py_dataset, preprocessing, whole_batch_losses)
} | {"custom_step": custom_step, "two_optimizers": functools.partial(gan, in_turn=False)}
# In clusters, only a slow test runs these.
SUBTLE = {case.__name__: case for case in (own_objects, coupled, unreduced, positions, masked_lstm)}
# A parameter server refuses these, or has no copy of a lookup table on its workers.
AMONG_WORKERS = {"gan": gan, "synchronized": synchronized, "strings": strings}


@functools.cache
def expected(name):
    return (CASES | SUBTLE | AMONG_WORKERS)[name](Way())


def assert_equal(actual, expected):
    tf.nest.assert_same_structure(actual, expected, check_types=False)
    for (path, e), a in zip(keras.tree.flatten_with_path(expected), keras.tree.flatten(actual)):
        np.testing.assert_allclose(a, e, 1e-5, 1e-5, err_msg=str(path), equal_nan=False)


def random_layers(way):
    """Batch statistics, and how many workers' dropout masks kept each unit, after 3 rounds."""
    with way.scope():
        norm, scale = layers.BatchNormalization(momentum=0.5), layers.Dense(1, use_bias=False)
        x = keras.Input((64,))
        model = keras.Model(x, scale(layers.Dropout(0.5, noise_shape=(1, 64))(x) + 0 * norm(x)))
        model.compile(keras.optimizers.SGD(1.0), lambda y, predicted: predicted)
    kernels = [scale.kernel.numpy()]
    record = keras.callbacks.LambdaCallback(
        on_epoch_end=lambda *_: kernels.append(scale.kernel.numpy())
    )
    data = tf.data.Dataset.from_tensors((tf.ones((6, 64)), tf.zeros((6, 1))))
    way.fit(model, data, epochs=3, callbacks=[record])
    return {"mean": norm.moving_mean.numpy(), "kept": -np.diff(kernels, axis=0)}


def assert_random_layers(result):
    np.testing.assert_allclose(result["mean"], 1 - 0.5**3, rtol=1e-6)
    first, second, _ = np.round(result["kept"], 3)
    # With one mask for all workers, each unit's gradient would be 0 or 2.
    assert len(np.unique(abs(first))) > 2 and (first != second).any()


def bfloat16(way):
    """Each row and the bias get the gradient 1/4 and 1, which bfloat16 holds exactly."""
    with way.scope():
        table = layers.Embedding(6, 1, "zeros", dtype="bfloat16")
        shift = layers.Dense(1, kernel_initializer="ones", dtype="bfloat16")
        model = keras.Sequential([keras.Input((), dtype="int32"), table, shift])
        model.compile(keras.optimizers.SGD(1.0), lambda y, predicted: predicted)
    way.fit(model, slices(np.arange(4), np.zeros(4)).batch(4))
    return [*table.embeddings.numpy().astype("f")[:, 0], float(shift.bias.numpy()[0])]


def assert_bfloat16(result):
    assert result == [-0.25] * 4 + [0, 0, -1]


def refusal(case, way):
    try:
        case(way)
    except ValueError as error:
        return str(error)


def loopback_bytes(call):
    def sent():
        lines = pathlib.Path("/proc/net/dev").read_text().splitlines()
        return next(int(line.split()[1]) for line in lines if "lo:" in line)

    before = sent()
    call()
    return sent() - before


def bytes_for_4_mb(way):
    with way.scope():
        model = dense(1, loss="mse")
    data = tf.data.Dataset.from_tensors((tf.ones((200_000, 4)), tf.ones(200_000))).repeat(3)
    return loopback_bytes(lambda: way.fit(model, data)) / 3


def one_worker_stops(way):
    with way.scope():
        model = dense(3, loss="mse")

    def stop(batch, logs):
        model.stop_training = batch == 1 and not distribute.is_chief()

    callbacks = [keras.callbacks.LambdaCallback(on_train_batch_end=stop)]
    epochs = way.fit(model, (NUMBERS, PIXELS), epochs=3, batch_size=4, callbacks=callbacks)[
        "epochs"
    ]
    return epochs, int(model.optimizer.iterations.numpy())


def no_rows_in_an_own_loop(way):
    with way.scope():
        table, optimizer = keras.Variable(np.ones((5, 2), "f")), GenericAdam()
        optimizer.build([table])

    def step():
        rows = tf.IndexedSlices(tf.zeros((0, 2)), tf.zeros(0, tf.int32), tf.constant([5, 2]))
        optimizer.apply([rows], [table])

    tf.function(lambda: way.strategy.run(step))()
    return int(optimizer.iterations.numpy()), table.numpy().tolist()


def bytes_with_a_table(way):
    with way.scope():
        model = keras.Sequential([keras.Input((), dtype="int32"), layers.Embedding(10**5, 64)])
        model.compile(GenericAdam(), "mse")
    data = tf.data.Dataset.from_tensors((tf.range(8), tf.ones((8, 64)))).repeat(3)
    return loopback_bytes(lambda: distribute.fit(model, data, verbose=0))


def bytes_with_a_kernel(way):
    """As a multiple of: the kernel to 4 replicas, and a gradient from each of 2 workers."""
    with way.scope():
        model = dense(250_000)
        model.compile(GenericAdam(), "mse")
    data = tf.data.Dataset.from_tensors((tf.ones((3, 4)), tf.ones((3, 1)))).repeat(4)
    return loopback_bytes(lambda: distribute.fit(model, data, verbose=0)) / (4 * (4 + 2) * 5e6)


class Placed(layers.Layer):
    devices = set()

    def call(self, x):
        y = tf.identity(x)
        self.devices.add(y.device)
        return y


def as_with_gpus(way):
    """Where workers have several GPUs, TensorFlow makes variables of another class."""
    return mock.patch.object(way.strategy.extended, "_num_gpus_per_worker", 2)


def placement(way):
    with as_with_gpus(way), way.scope():
        model = keras.Sequential([keras.Input((4,)), Placed(), layers.Dense(3)])
        model.compile("sgd", "mse")
    way.fit(model, slices(NUMBERS, PIXELS).batch(BATCH))
    return type(model.weights[0].value).__name__, Placed.devices


def assert_every_device_is_used(result):
    kind, devices = result
    assert kind == "AggregatingVariable"
    assert devices >= {
        f"/job:worker/replica:0/task:{i}/device:CPU:{j}" for i in (0, 1) for j in (0, 1)
    }


def partitioned(way):
    resolver = tf.distribute.cluster_resolver.TFConfigClusterResolver()
    partitioner = tf.distribute.experimental.partitioners.FixedShardsPartitioner(2)
    stock(Way(tf.distribute.ParameterServerStrategy(resolver, partitioner)))


def in_a_cluster():
    if '"ps"' in os.environ["TF_CONFIG"]:
        # Two logical CPUs stand in for each worker's GPUs.
        two = tf.compat.v1.ConfigProto(device_count={"CPU": 2})
        tf.distribute.Server = functools.partial(tf.distribute.Server, config=two)
    return Way(distribute.get_strategy())


if __name__ == "__main__":
    way = in_a_cluster()
    with warnings.catch_warnings(record=True) as caught:
        results = {name: case(way) for name, case in CASES.items()}
    results["warnings"] = [str(warning.message) for warning in caught]
    more = [random_layers, bfloat16]
    if isinstance(way.strategy, tf.distribute.ParameterServerStrategy):
        more += [bytes_with_a_table, bytes_with_a_kernel, placement]
        refused = [gan, synchronized, partitioned]
    else:
        more += [*AMONG_WORKERS.values(), bytes_for_4_mb, one_worker_stops, no_rows_in_an_own_loop]
        refused = []
    results |= {case.__name__: case(way) for case in more}
    results |= {case.__name__: refusal(case, way) for case in refused}
    name = "chief" if distribute.is_chief() else "other"
    pathlib.Path(sys.argv[1], name).write_bytes(pickle.dumps(results))
