"""Trains LeNet under whichever strategy it is started in.

python examples/distributed.py --cpu_replicas=2
python -m tf_generic_adam.launch --workers=2 -- examples/distributed.py
python -m tf_generic_adam.launch --workers=2 --ps=1 -- examples/distributed.py

distributed_tfjob.yaml runs it under Kubeflow.
"""

from common import data, export, models  # isort: skip

import keras
import tensorflow as tf
from absl import app, flags

from tf_generic_adam import GenericAdam, distribute

CPU_REPLICAS = flags.DEFINE_integer("cpu_replicas", None, "Mirror over CPUs, not over the GPUs.")
EPOCHS = flags.DEFINE_integer("epochs", 3, "Passes over the training images.", lower_bound=1)
BATCH_SIZE = flags.DEFINE_integer("batch_size", 64, "Of all workers together.", lower_bound=1)
CHECKPOINT_DIR = flags.DEFINE_string("checkpoint_dir", None, "Run again to resume from here.")
SEED = flags.DEFINE_integer("seed", 0, "Seeds the weights and the shuffling.")


def main(argv: list[str]) -> None:
    strategy = distribute.get_strategy(CPU_REPLICAS.value)
    images = data.load()
    keras.utils.set_random_seed(SEED.value)
    with strategy.scope():
        model = models.compile_classifier(models.lenet(images.shape, images.classes), GenericAdam())
    history = distribute.fit(
        model,
        data.shuffled(images.train, SEED.value).batch(BATCH_SIZE.value),
        epochs=EPOCHS.value,
        validation_data=tf.data.Dataset.from_tensor_slices(images.test).batch(500),
        checkpoint_dir=CHECKPOINT_DIR.value,
    )
    export.if_asked(model, images.test[0][:1])
    print(f"test accuracy: {history.history['val_accuracy'][-1]:.4f}")


if __name__ == "__main__":
    app.run(main)
