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
from tf_generic_adam.serving._signature import NamedArrays, Signature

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
    """Computes the answers that an export should give, with the Keras model itself."""

    def __init__(self, signature: Signature, variables: Sequence[tf.Variable]) -> None:
        self.signature = signature
        self._state = [variable for variable in variables if not variable.trainable]

    def answers(self, requests: Sequence[NamedArrays]) -> list[NamedArrays]:
        """The model's answer to each request, in turn.

        As on the server, seeds and other state move on with each. They are put back at the end.
        """
        before = [tf.identity(variable) for variable in self._state]
        try:
            return [self._answer(request) for request in requests]
        finally:
            for variable, value in zip(self._state, before, strict=True):
                variable.assign(value)

    def _answer(self, request: NamedArrays) -> NamedArrays:
        specs = self.signature.specs.items()
        outputs = self.signature.call(*(tf.constant(request[n], spec.dtype) for n, spec in specs))
        return _arrays({name: output.numpy() for name, output in outputs.items()})


def check(
    folder: pathlib.Path, operations: set[str], reference: Reference, requests: list[NamedArrays]
) -> None:
    """Raises unless the SavedModel in `folder`, made of `operations`, answers as the model does."""
    served, expected = answers_of_export(folder, requests), reference.answers(requests)
    tolerance = _tolerance(reference.signature.model)
    unrepeatable: set[str] = set()
    if any(operation.startswith(_RANDOM_OPERATIONS) for operation in operations):
        # No other process can repeat what `tf.random` draws. An output that changes from one
        # call to the next is therefore compared only in its shape and in being finite.
        for _ in range(3):
            for one, other in zip(expected, reference.answers(requests), strict=True):
                unrepeatable |= {name for name in one if not _agree(one[name], other[name], 0)}
    for request, actual, wanted in zip(requests, served, expected, strict=True):
        for name in wanted:
            if not _agree(
                actual[name], wanted[name], math.inf if name in unrepeatable else tolerance
            ):
                shapes = {key: array.shape for key, array in request.items()}
                raise RuntimeError(
                    f"The export's output '{name}' differs from the model's on inputs of the "
                    f"shapes {shapes}, so nothing was published. Does the model depend on Python "
                    "state, or read a free size from `x.shape` and not `keras.ops.shape(x)`?"
                )


def answers_of_export(folder: pathlib.Path, requests: list[NamedArrays]) -> list[NamedArrays]:
    """Runs a SavedModel in another process, on the CPU, without Keras or this package.

    The requests and answers pass through files beside `folder`.
    """
    environment = os.environ | _SERVER_ENVIRONMENT | {"PYTHONPATH": os.pathsep.join(sys.path)}
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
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


def _arrays(outputs: dict[str, object]) -> NamedArrays:
    return {name: np.asarray(output) for name, output in outputs.items()}


def _text_libraries() -> list[pathlib.Path]:
    """The libraries of TensorFlow Text's operations, if it is in use.

    KerasHub's tokenizers need them, and TF Serving is built with them.
    """
    text = sys.modules.get("tensorflow_text")
    return [] if text is None else sorted(pathlib.Path(text.__path__[0]).glob("python/ops/*.so"))


def _tolerance(model: keras.Model) -> float:
    """By how much the export may differ from the model, relative to an output's size.

    A graph may fuse operations that run apart in eager mode, and so round otherwise.
    """
    layers = parts_of(model, keras.Layer)
    narrow = any("16" in str(layer.compute_dtype) or layer.quantization_mode for layer in layers)
    # A GPU multiplies float32 with the 10-bit fractions of float16.
    on_gpu = tf.config.list_logical_devices("GPU")
    narrow_gpu = on_gpu and tf.config.experimental.tensor_float_32_execution_enabled()
    return 5e-2 if narrow or narrow_gpu else 1e-3


def _agree(actual: np.ndarray, wanted: np.ndarray, tolerance: float) -> bool:
    """Whether two outputs differ by at most `tolerance`: in size, or for integers in number."""
    if actual.shape != wanted.shape:
        return False
    if wanted.dtype.kind not in "fc":
        # Rounding may settle a tie, as in an argmax, the other way.
        return bool(np.sum(actual != wanted) <= min(tolerance, 1) * wanted.size)
    finite = np.isfinite(wanted)
    if not np.array_equal(actual[~finite], wanted[~finite], equal_nan=True):
        return False
    size = np.abs(wanted[finite]).max(initial=1e-3)
    return bool((np.abs(actual[finite] - wanted[finite]) <= size * tolerance).all())
