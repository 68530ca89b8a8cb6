"""The paper's comparison of θ schedules: LeNet on MNIST, or ResNet-18 on CIFAR-100."""

from common import data, export, models, optimizers, results  # isort: skip

import keras
import tensorflow as tf
from absl import app, flags

MODEL = flags.DEFINE_enum("model", "lenet", ["lenet", "resnet18"], "ResNet-18 augments its data.")
OPTIMIZERS = optimizers.define_flag(optimizers.BY_SCHEDULE)
EPOCHS = flags.DEFINE_integer("epochs", 3, "Passes over the training images.", lower_bound=1)
BATCH_SIZE = flags.DEFINE_integer("batch_size", 128, "Images for each update.", lower_bound=1)
LIMIT = flags.DEFINE_integer(
    "limit", None, "Use only this many images of each split.", lower_bound=1
)
PANELS = {"loss": "training loss", "val_loss": "test loss", "val_error": "test error"}


def augment(image: tf.Tensor, seed: tf.Tensor) -> tf.Tensor:
    """Pads by 4, crops at random, and mirrors half of the time."""
    crop_seed, flip_seed = tf.unstack(tf.random.split(seed, 2))
    padded = tf.pad(image, [[4, 4], [4, 4], [0, 0]])
    cropped = tf.image.stateless_random_crop(padded, image.shape, crop_seed)
    return tf.image.stateless_random_flip_left_right(cropped, flip_seed)


def training_batches(images: data.Images, seed: int) -> tf.data.Dataset:
    examples = data.shuffled(images.train, seed, LIMIT.value)
    if MODEL.value == "resnet18":
        seeds = tf.data.Dataset.random(seed, rerandomize_each_iteration=True).batch(2)
        examples = tf.data.Dataset.zip(examples, seeds).map(lambda e, s: (augment(e[0], s), e[1]))
    return examples.batch(BATCH_SIZE.value).prefetch(2)


def main(argv: list[str]) -> None:
    images, found = data.load(), results.Results(MODEL.value)
    test = tuple(array[: LIMIT.value] for array in images.test)
    for name in OPTIMIZERS.value:
        for seed in results.seeds():
            keras.utils.set_random_seed(seed)
            model = getattr(models, MODEL.value)(images.shape, images.classes)
            models.compile_classifier(model, optimizers.BY_SCHEDULE[name]())
            history = model.fit(
                training_batches(images, seed),
                epochs=EPOCHS.value,
                validation_data=test,
                validation_batch_size=500,
                shuffle=False,
                verbose=2,
            ).history
            history["val_error"] = [1 - accuracy for accuracy in history["val_accuracy"]]
            for key, panel in PANELS.items():
                found.add(panel, name, seed, range(1, EPOCHS.value + 1), history[key])
    found.write("epoch", yscale="log")
    export.if_asked(model, test[0][:1])


if __name__ == "__main__":
    app.run(main)
