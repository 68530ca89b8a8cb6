"""Adam against `convergent_adam`, at the same learning rate, on one of five problems.

`adam_decay` has the preset's falling rate but a constant θ, so it shows what θ does alone.
With `--dtype`, `adam_int8` and `stock`, it also compares ways to save memory.
"""

from common import classifying, language, optimizers, reddi, results, text  # isort: skip

import functools
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import keras
from absl import app, flags
from common.curves import Run

from tf_generic_adam import GenericAdam, presets

# Trains with an optimizer and a seed, for so many measurements so many updates apart.
Train: TypeAlias = Callable[[keras.Optimizer, int, int, int], Run]


def counterexample(batch_size: int) -> Train:
    return lambda optimizer, seed, points, stride: reddi.run(optimizer, points * stride)


def classifier(name: str, batch_size: int) -> Train:
    return classifying.Classifying(name, batch_size).run


def transformer(batch_size: int) -> Train:
    task = language.Language("small", text.TRAIN_FILE.value)
    return functools.partial(task.run, batch_size=batch_size)


def distilgpt2(batch_size: int) -> Train:
    from common import pretrained  # KerasHub is an extra.

    model = pretrained.load(pretrained.DEFAULT, DTYPE.value)
    train, held_out = pretrained.windows(model, text.TRAIN_FILE.value, length=32)
    start, held_out = model.get_weights(), held_out.take(32).batch(8)

    def run(optimizer: keras.Optimizer, seed: int, points: int, stride: int) -> Run:
        keras.utils.set_random_seed(seed)
        model.set_weights(start)
        pretrained.compile_for_windows(model, optimizer)
        batches = train.shuffle(train.cardinality(), seed).repeat().batch(batch_size)
        history = model.fit(
            batches,
            epochs=points,
            steps_per_epoch=stride,
            validation_data=held_out,
            shuffle=False,
            verbose=2,
        ).history
        updates = range(stride, points * stride + 1, stride)
        return Run(updates, {"held-out loss": history["val_loss"]})

    return run


class Task(NamedTuple):
    title: str
    prepare: Callable[[int], Train]
    # What one would give Adam.
    learning_rate: float
    batch_size: int
    steps: int


TASKS = {
    "counterexample": Task("Counterexample", counterexample, 0.1, 1, 100_000),
    "lenet": Task("LeNet", functools.partial(classifier, "lenet"), 1e-3, 128, 3752),
    "resnet18": Task("ResNet-18", functools.partial(classifier, "resnet18"), 1e-3, 16, 2000),
    "transformer": Task("Transformer-XL", transformer, 1e-3, 16, 4000),
    "distilgpt2": Task("DistilGPT2", distilgpt2, 5e-5, 2, 40),
}
MAKERS: dict[str, Callable[[float, int], keras.Optimizer]] = {
    "adam": lambda rate, k: GenericAdam(rate),
    "convergent_adam": presets.convergent_adam,
    "adam_decay": functools.partial(presets.convergent_adam, beta_2=0.999),
    "adam_int8": lambda rate, k: GenericAdam(rate, state_dtype="int8"),
    "stock": lambda rate, k: keras.optimizers.Adam(rate),
}

TASK = flags.DEFINE_enum("task", "counterexample", list(TASKS), "The problem.")
OPTIMIZERS = optimizers.define_flag(MAKERS, default=["adam", "convergent_adam", "adam_decay"])
DECAY_AFTER = flags.DEFINE_integer("decay_after", 1000, "K.", lower_bound=1)
RATE = flags.DEFINE_float("learning_rate", None, "The default is the task's.", lower_bound=0)
STEPS = flags.DEFINE_integer("steps", None, "Updates. The default is the task's.", lower_bound=1)
DTYPE = flags.DEFINE_enum(
    "dtype", "float32", ["float32", "mixed_bfloat16", "bfloat16"], "The model's dtype policy."
)
POINTS = flags.DEFINE_integer("points", 10, "How often to measure.", lower_bound=1)


def main(argv: list[str]) -> None:
    keras.config.set_dtype_policy(DTYPE.value)
    task, found = TASKS[TASK.value], results.Results(f"compare_{TASK.value}")
    train, stride = task.prepare(task.batch_size), -(-(STEPS.value or task.steps) // POINTS.value)
    for name in OPTIMIZERS.value:
        for seed in results.seeds():
            optimizer = MAKERS[name](RATE.value or task.learning_rate, DECAY_AFTER.value)
            curve = name if DTYPE.value == "float32" else f"{name}, {DTYPE.value}"
            found.add(task.title, curve, seed, train(optimizer, seed, POINTS.value, stride))
    found.write("updates", yscale="log" if TASK.value in classifying.MODELS else "linear")


if __name__ == "__main__":
    app.run(main)
