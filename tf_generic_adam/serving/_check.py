"""Compares an export, run as the server would run it, with the model."""

import math
import os
import pathlib
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Sequence

import keras
import numpy as np
import tensorflow as tf

from tf_generic_adam.serving import _session
from tf_generic_adam.serving._parts import parts_of
from tf_generic_adam.serving._signature import Batch, Signature

_SERVER_ENVIRONMENT = {
    "CUDA_VISIBLE_DEVICES": "-1",
    # oneDNN's kernels take more than TensorFlow's own, and a server may not have them.
    "TF_ENABLE_ONEDNN_OPTS": "0",
    "TF_XLA_FLAGS": "",
    "TF_CPP_MIN_LOG_LEVEL": "2",
    "PYTHONIOENCODING": "utf-8",
}
_RANDOM_OPERATIONS = ("Random", "TruncatedNormal", "ParameterizedTruncatedNormal", "Multinomial")


class Reference:
    """The model's own answers."""

    def __init__(self, signature: Signature, variables: Sequence[tf.Variable]) -> None:
        self.signature = signature
        self._state = [variable for variable in variables if not variable.trainable]

    def answers(self, requests: Sequence[Batch]) -> list[Batch]:
        """Seeds and other state move on from one request to the next, and are then put back."""
        before = [tf.identity(variable) for variable in self._state]
        try:
            return [self._answer(request) for request in requests]
        finally:
            for variable, value in zip(self._state, before, strict=True):
                variable.assign(value)

    def _answer(self, request: Batch) -> Batch:
        specs = self.signature.specs.items()
        outputs = self.signature.call(*(tf.constant(request[n], spec.dtype) for n, spec in specs))
        return _arrays({name: output.numpy() for name, output in outputs.items()})


def check(
    folder: pathlib.Path, operations: set[str], reference: Reference, requests: list[Batch]
) -> None:
    """Raises unless the SavedModel in `folder`, made of `operations`, answers as the model does."""
    served, expected = answers_of_export(folder, requests), reference.answers(requests)
    tolerance = _tolerance(reference.signature.model)
    unrepeatable: set[str] = set()
    if any(operation.startswith(_RANDOM_OPERATIONS) for operation in operations):
        # `tf.random` keeps a state that no other process shares.
        for _ in range(3):
            for one, other in zip(expected, reference.answers(requests), strict=True):
                unrepeatable |= {name for name in one if not _agree(one[name], other[name], 0)}
    for request, ours, theirs in zip(requests, served, expected, strict=True):
        for name in theirs:
            if not _agree(
                ours[name], theirs[name], math.inf if name in unrepeatable else tolerance
            ):
                shapes = {key: array.shape for key, array in request.items()}
                raise RuntimeError(
                    f"The export's output '{name}' differs from the model's on inputs of the "
                    f"shapes {shapes}, so nothing was published. Does the model depend on Python "
                    "state, or read a free size from `x.shape` and not `keras.ops.shape(x)`?"
                )


def answers_of_export(folder: pathlib.Path, requests: list[Batch]) -> list[Batch]:
    """Runs a SavedModel in another process, on the CPU, without Keras or this package."""
    environment = os.environ | _SERVER_ENVIRONMENT | {"PYTHONPATH": os.pathsep.join(sys.path)}
    with tempfile.TemporaryDirectory() as scratch:
        requests_file, answers_file = (pathlib.Path(scratch, name) for name in ("in", "out"))
        requests_file.write_bytes(pickle.dumps(requests))
        arguments = [folder, requests_file, answers_file, *_text_libraries()]
        result = subprocess.run(
            [sys.executable, "-P", _session.__file__, *map(str, arguments)],
            env=environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            encoding="utf-8",
            errors="replace",
        )
        if result.returncode:
            cause = (
                result.stdout[-2000:] or f"Exit code {result.returncode}. {result.stderr[-2000:]}"
            )
            raise RuntimeError(
                "The export fails as a stock TF Serving would run it, on a CPU and without XLA or "
                f"Python, so nothing was published. Cause: {cause.strip()}"
            )
        return [_arrays(answer) for answer in pickle.loads(answers_file.read_bytes())]


def _arrays(outputs: dict[str, object]) -> Batch:
    return {name: np.asarray(output) for name, output in outputs.items()}


def _text_libraries() -> list[pathlib.Path]:
    """TF Serving is built with TensorFlow Text's operations, which KerasHub's tokenizers use."""
    text = sys.modules.get("tensorflow_text")
    return [] if text is None else sorted(pathlib.Path(text.__path__[0]).glob("python/ops/*.so"))


def _tolerance(model: keras.Model) -> float:
    """A graph may fuse operations that run apart in eager mode, and so round otherwise."""
    layers = parts_of(model, keras.Layer)
    narrow = any("16" in str(layer.compute_dtype) or layer.quantization_mode for layer in layers)
    # A GPU multiplies float32 with the 10-bit fractions of float16.
    on_gpu = tf.config.list_logical_devices("GPU")
    narrow_gpu = on_gpu and tf.config.experimental.tensor_float_32_execution_enabled()
    return 5e-2 if narrow or narrow_gpu else 1e-3


def _agree(ours: np.ndarray, theirs: np.ndarray, tolerance: float) -> bool:
    if ours.shape != theirs.shape:
        return False
    if theirs.dtype.kind not in "fc":
        # Rounding may settle a tie, as in an argmax, the other way.
        return bool(np.sum(ours != theirs) <= min(tolerance, 1) * theirs.size)
    finite = np.isfinite(theirs)
    if not np.array_equal(ours[~finite], theirs[~finite], equal_nan=True):
        return False
    size = np.abs(theirs[finite]).max(initial=1e-3)
    return bool((np.abs(ours[finite] - theirs[finite]) <= size * tolerance).all())
