"""Turns the four idx files of MNIST or Fashion-MNIST into a TFDS folder for `--dataset`."""

import common  # noqa: F401  # isort: skip

import gzip
import math
import pathlib
import shutil
import sys
import tempfile
import zlib

import numpy as np
import tensorflow as tf
import tensorflow_datasets as tfds
from absl import app, flags

IDX_DIR = flags.DEFINE_string("idx_dir", None, "Holds the files, gzipped or not.", required=True)
OUTPUT_DIR = flags.DEFINE_string("output_dir", None, "The folder to create.", required=True)
TRAIN_SIZE = flags.DEFINE_integer("train_size", None, "Keep only the first ones.", lower_bound=1)
TEST_SIZE = flags.DEFINE_integer("test_size", None, "Keep only the first ones.", lower_bound=1)


def read_idx(pattern: str, rank: int) -> np.ndarray:
    paths = sorted(p for p in pathlib.Path(IDX_DIR.value).expanduser().glob(pattern) if p.is_file())
    if not paths:
        sys.exit(f"--idx_dir={IDX_DIR.value} has no file named {pattern}.")
    raw = paths[0].read_bytes()
    try:
        # Browsers unpack a download and keep its name, so the content decides.
        raw = gzip.decompress(raw) if raw[:2] == b"\x1f\x8b" else raw
    except (EOFError, OSError, zlib.error) as error:
        sys.exit(f"{paths[0]} is damaged: {error}. Download it again.")
    start = 4 + 4 * rank
    shape = [int.from_bytes(raw[i : i + 4]) for i in range(4, start, 4)]
    if raw[:4] != bytes([0, 0, 8, rank]) or len(raw) != start + math.prod(shape):
        sys.exit(f"{paths[0]} is not a whole idx file of bytes with {rank} dimensions.")
    return np.frombuffer(raw, np.uint8, offset=start).reshape(shape)


def main(argv: list[str]) -> None:
    output = pathlib.Path(OUTPUT_DIR.value).expanduser()
    if output.exists():
        sys.exit(f"--output_dir={output} exists already. Remove it or choose another.")
    splits, classes = {}, 0
    for split, prefix, size in (("train", "train", TRAIN_SIZE), ("test", "t10k", TEST_SIZE)):
        images, labels = read_idx(f"{prefix}-images*", 3), read_idx(f"{prefix}-labels*", 1)
        if len(images) != len(labels):
            sys.exit(f"The {split} files have {len(images)} images but {len(labels)} labels.")
        classes = max(classes, int(labels.max()) + 1)
        examples = {"image": images[: size.value, ..., None], "label": labels[: size.value]}
        splits[split] = tf.data.Dataset.from_tensor_slices(examples)
    features = {
        "image": tfds.features.Image(shape=(*images.shape[1:], 1)),
        "label": tfds.features.ClassLabel(num_classes=classes),
    }
    with tempfile.TemporaryDirectory() as scratch:
        builder = tfds.dataset_builders.store_as_tfds_dataset(
            "images",
            "1.0.0",
            tfds.features.FeaturesDict(features),
            splits,
            data_dir=scratch,
            download_config=tfds.download.DownloadConfig(try_download_gcs=False),
        )
        shutil.move(builder.data_dir, output)
    print(f"Wrote {output}. Train on it with --dataset={output}")


if __name__ == "__main__":
    app.run(main)
