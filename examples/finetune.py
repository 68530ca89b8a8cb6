"""Fine-tunes a pretrained language model on a text file. Run it again to resume.

It needs the `hub` extra: `make finetune ARGS=--train_file=book.txt`.
"""

from common import export, pretrained, text  # isort: skip

import json
import pathlib
import re
import sys
import zlib

import keras
import keras_hub
from absl import app, flags

from tf_generic_adam import GenericAdam, distribute, presets
from tf_generic_adam.distribute._checkpoint.run_config import changed

MODEL = flags.DEFINE_string("model", pretrained.DEFAULT, "A KerasHub preset, or a model's folder.")
OUTPUT_DIR = flags.DEFINE_string("output_dir", "results/finetune", "Gets checkpoints and `model`.")
EPOCHS = flags.DEFINE_integer("epochs", 3, "A checkpoint follows each.", lower_bound=1)
STEPS = flags.DEFINE_integer("steps_per_epoch", 20, "Updates in an epoch.", lower_bound=1)
BATCH_SIZE = flags.DEFINE_integer("batch_size", 2, "Sequences for each update.", lower_bound=1)
LENGTH = flags.DEFINE_integer("length", 64, "Tokens in a sequence.", lower_bound=2)
RATE = flags.DEFINE_float("learning_rate", None, "5e-5, or 1e-3 with LoRA.", lower_bound=0)
WARMUP_STEPS = flags.DEFINE_integer("warmup_steps", 10, "The rate rises so long.", lower_bound=0)
LAYER_DECAY = flags.DEFINE_float(
    "layer_decay", 0.9, "Each layer's rate, as a fraction of the next one's.", 0, 1
)
STATE_DTYPE = flags.DEFINE_enum(
    "state_dtype", "int8", ["int8", "bfloat16", "float32"], "Storage of the moments."
)
DTYPE = flags.DEFINE_enum(
    "dtype",
    "float32",
    ["float32", "mixed_bfloat16", "bfloat16"],
    "The last needs least memory.",
)
LORA_RANK = flags.DEFINE_integer("lora_rank", None, "Train LoRA adapters instead.", lower_bound=1)
PROMPT = flags.DEFINE_string("prompt", "The", "What the tuned model is asked to continue.")
SEED = flags.DEFINE_integer("seed", 0, "Seeds the shuffling and the dropout.", lower_bound=0)

# A run that is resumed must keep these, and its text.
KEPT = [
    MODEL,
    STEPS,
    BATCH_SIZE,
    LENGTH,
    RATE,
    WARMUP_STEPS,
    LAYER_DECAY,
    STATE_DTYPE,
    DTYPE,
    LORA_RANK,
    SEED,
]


def check_same_run(folder: pathlib.Path) -> None:
    """Exits if the run in `folder` had other flags or another text.

    `distribute.fit` compares the model and the optimizer in the same way, but cannot see the data.
    """
    checksum = zlib.crc32("".join(text.lines(text.TRAIN_FILE.value)).encode())
    now = {flag.name: flag.value for flag in KEPT} | {"train_file": f"a text with CRC {checksum}"}
    record = folder / "flags.json"
    if record.exists() and any(folder.glob("checkpoints/ckpt-*")):
        saved = json.loads(record.read_text(encoding="utf-8"))
        for name in changed(now, saved):
            sys.exit(
                f"The run in {folder} has {saved[name]} as --{name}, not {now[name]}. Pass the "
                "same to resume it, or another --output_dir to start a new run."
            )
    elif distribute.is_chief():
        folder.mkdir(parents=True, exist_ok=True)
        record.write_text(json.dumps(now, indent=2), encoding="utf-8")


def make_optimizer(backbone: keras_hub.models.Backbone) -> GenericAdam:
    # From the top down, each layer learns more slowly. LoRA leaves the embeddings frozen.
    patterns = [f"{re.escape(layer.name)}/" for layer in reversed(backbone.transformer_layers)]
    patterns += [] if LORA_RANK.value else ["embedding"]
    usual_rate = 1e-3 if LORA_RANK.value else 5e-5
    optimizer = presets.convergent_adam(
        usual_rate if RATE.value is None else RATE.value,
        warmup_steps=WARMUP_STEPS.value,
        weight_decay=0.01,
        global_clipnorm=1.0,
        state_dtype=STATE_DTYPE.value,
        learning_rate_multipliers={name: LAYER_DECAY.value**i for i, name in enumerate(patterns)},
    )
    # Biases, and the parameters of normalization layers.
    optimizer.exclude_from_weight_decay(var_names=["bias|gamma|beta|scale"])
    return optimizer


def main(argv: list[str]) -> None:
    folder = pathlib.Path(OUTPUT_DIR.value).expanduser()
    strategy = distribute.get_strategy()
    check_same_run(folder)
    keras.utils.set_random_seed(SEED.value)
    with strategy.scope():
        model = pretrained.load(MODEL.value, DTYPE.value)
    train, held_out = pretrained.windows(model, text.TRAIN_FILE.value, LENGTH.value)
    preprocessor = model.preprocessor
    with strategy.scope():
        if LORA_RANK.value:
            model.backbone.enable_lora(LORA_RANK.value)
        pretrained.compile_for_windows(model, make_optimizer(model.backbone))

    # `load_model` gives a KerasHub task a new optimizer, and Keras' files merge LoRA's adapters.
    # So the way to resume is to make the same model again, and to restore a checkpoint into it.
    distribute.fit(
        model,
        train.shuffle(train.cardinality(), SEED.value).repeat().batch(BATCH_SIZE.value),
        epochs=EPOCHS.value,
        steps_per_epoch=STEPS.value,
        validation_data=held_out.take(16).batch(BATCH_SIZE.value),
        checkpoint_dir=folder / "checkpoints",
    )

    model.preprocessor, preprocessor.sequence_length = preprocessor, LENGTH.value
    if distribute.is_chief():
        model.save_to_preset(str(folder / "model"))
        print(f"Saved {folder / 'model'}, which `--model` and `from_preset` take.")
    export.if_asked(model, [PROMPT.value])
    print(model.generate(PROMPT.value))


if __name__ == "__main__":
    app.run(main)
