"""The steps of an export: trace, save, make servable, check, publish."""

import os
import pathlib

import keras

from tf_generic_adam import _checks
from tf_generic_adam._saving.finite import first_nonfinite
from tf_generic_adam._saving.paths import checked_folder, is_url
from tf_generic_adam.distribute import is_chief
from tf_generic_adam.serving import _check, _graph, _parts, _requests, _saved_model, _versions
from tf_generic_adam.serving._arguments import Nest, arguments_of
from tf_generic_adam.serving._scratch import scratch_folder
from tf_generic_adam.serving._signature import NamedArrays, Signature


def export(
    model: keras.Model,
    base_dir: str | os.PathLike[str],
    warmup_inputs: Nest = None,
    input_signature: Nest = None,
) -> pathlib.Path | str | None:
    """Writes `model`, with its present weights, as the next version under `base_dir`.

    The export is first run in another process, as a stock TF Serving would run it. Unless it
    answers as the model does, this raises and nothing is published.

    >>> import tempfile
    >>> model = keras.Sequential([keras.Input((3,), name="x"), keras.layers.Dense(1, name="y")])
    >>> with tempfile.TemporaryDirectory() as base_dir:
    ...     export(model, base_dir).name
    '1'

    Args:
        model: A built Keras model, trained under any strategy.
        base_dir: A folder, or a URL such as `gs://bucket/model`. TF Serving may be watching it.
        warmup_inputs: One batch, as given to `model(...)`, or to `predict` for a KerasHub task. It
            becomes TF Serving's warm-up request, which needs the `serving` extra, and the export
            is checked on it.
        input_signature: As for `model.export`: a list with the `tf.TensorSpec`s of each argument.
            A size of None is free. A subclassed model needs this or `warmup_inputs`.

    Returns:
        The version's folder: a path, or a string for a URL. A multi-worker run's other workers
        write nothing, and get None.
    """
    if not isinstance(model, keras.Model) or not model.built:
        _checks.refuse(
            "model", model, "a built Keras model. Call it on a batch, or train it, first"
        )
    base = checked_folder("base_dir", base_dir)
    if not is_url(base):
        # The server is given the absolute path, so that must pass too.
        checked_folder("base_dir", os.path.abspath(base))
    if not is_chief():
        return None
    if broken := first_nonfinite(model.weights):
        raise ValueError(
            f"The weight '{broken}' holds NaN or infinity, so nothing was exported. "
            "Go back to an earlier checkpoint, and consider `skip_nonfinite=True`."
        )
    signature = Signature(model, arguments_of(model, warmup_inputs, input_signature))
    batch = None if warmup_inputs is None else signature.named(warmup_inputs)
    with scratch_folder() as scratch:
        (folder := scratch / "model").mkdir()
        if batch is not None:
            _saved_model.write_warmup(batch, os.path.basename(os.path.abspath(base)), folder)
        with _parts.without_cudnn(model):
            _write_checked(signature, batch, folder)
        version = _versions.publish(folder, base)
    return version if is_url(version) else pathlib.Path(version)


def _write_checked(signature: Signature, batch: NamedArrays | None, folder: pathlib.Path) -> None:
    """Writes the SavedModel into `folder`, and raises unless it answers as the model does."""
    module = _saved_model.trace(signature)
    _saved_model.save(module, folder)
    operations = _graph.make_servable(folder, signature.specs)
    reference = _check.Reference(signature, module.weights)
    requests = _requests.choose(signature, batch, lambda request: reference.answers([request])[0])
    _check.check(folder, operations, reference, requests)
