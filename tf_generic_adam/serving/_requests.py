"""Chooses the requests that an export is checked on."""

import itertools
from collections.abc import Callable, Iterable, Iterator

import keras
import numpy as np
import tensorflow as tf

from tf_generic_adam import _checks
from tf_generic_adam.serving._parts import parts_of
from tf_generic_adam.serving._signature import NamedArrays, Signature

# Returns the model's own answer to a batch.
Ask = Callable[[NamedArrays], NamedArrays]

_MADE_UP_LENGTHS = (8, 96)
_OTHER_LENGTHS: tuple[Callable[[int], int], ...] = (
    lambda n: n // 2,
    lambda n: n * 2,
    lambda n: n + 1,
    lambda n: n - 1,
)


def choose(signature: Signature, batch: NamedArrays | None, ask: Ask) -> list[NamedArrays]:
    """The requests to check: a batch, and the same at another batch size and another length.

    Either of the last two is left out if that size is fixed, or if the model takes no other.
    """
    try:
        first = _first_usable(_made_up(signature) if batch is None else [batch], ask)
    except Exception as error:
        which = "a made-up batch" if batch is None else "`warmup_inputs`"
        raise ValueError(
            f"The export cannot be checked, since the model has no answer to {which}. Pass a real "
            f"batch as `warmup_inputs`. Cause: {error}"
        ) from error
    requests = [first]
    more_rows = [_resized(first, signature, slice(1), lambda n: n + 1)]
    other_lengths = (_resized(first, signature, slice(1, None), new) for new in _OTHER_LENGTHS)
    for candidates in (more_rows, other_lengths):
        try:
            requests.append(_first_usable(filter(None, candidates), ask))
        except Exception:
            continue  # No size is free, or the model itself takes no other.
    return requests


def _first_usable(batches: Iterable[NamedArrays], ask: Ask) -> NamedArrays:
    """The first batch that the model answers with numbers. If none, raises the first error."""
    faults: list[Exception] = []
    for batch in batches:
        try:
            _require_numbers(ask(batch))
            return batch
        except Exception as error:  # The model's own code may raise anything.
            faults.append(error)
    raise faults[0] if faults else LookupError("There is no batch to try.")


def _require_numbers(answer: NamedArrays) -> None:
    """Raises for an answer so empty that a wrong export would give it too."""
    if not any(output.size for output in answer.values()):
        raise ValueError("Every output is empty.")
    for name, output in answer.items():
        if output.dtype.kind == "f" and output.size and not np.isfinite(output).any():
            raise ValueError(f"The output '{name}' holds only NaN or infinity.")


def _resized(
    batch: NamedArrays, signature: Signature, axes: slice, new_size: Callable[[int], int]
) -> NamedArrays | None:
    """Cuts or repeats the batch along those `axes` that are free. None if that changes nothing."""
    resized = dict(batch)
    for name, array in batch.items():
        shape = signature.specs[name].shape
        for axis in range(array.ndim)[axes]:
            if (shape.rank is None or shape[axis] is None) and array.shape[axis]:
                places = np.arange(max(new_size(array.shape[axis]), 1))
                resized[name] = resized[name].take(places, axis, mode="wrap")
    return resized if any(resized[name].shape != batch[name].shape for name in batch) else None


def _made_up(signature: Signature) -> Iterator[NamedArrays]:
    """Batches that most models accept, those first that are likeliest to show a wrong export."""
    for spec in signature.specs.values():
        if spec.shape.rank is None:
            _checks.refuse("warmup_inputs", None, f"given, since '{spec.name}' has no known rank")
    random, words = np.random.default_rng(0), _words(signature.model)
    # In a model with an embedding, even a float input may be an id. The id 0 is tried last,
    # since it may be padding, and a fully masked batch checks nothing.
    tables = [layer.input_dim for layer in parts_of(signature.model, keras.layers.Embedding)]
    ids, fractions = (1, min([*tables, 100]) if tables else 2), (0, 1)
    ranges = [(ids, ids if tables else fractions), ((0, 2), fractions), (fractions, fractions)]

    def array(spec: tf.TensorSpec, length: int, low: int, high: int) -> np.ndarray:
        shape = [n if n is not None else length if i else 2 for i, n in enumerate(spec.shape)]
        if spec.dtype == tf.string:
            return np.asarray(random.choice(words, shape), object)
        return np.asarray(random.uniform(low, high, shape)).astype(spec.dtype.as_numpy_dtype)

    for (integers, floats), length in itertools.product(ranges, _MADE_UP_LENGTHS):
        yield {
            name: array(spec, length, *(floats if spec.dtype.is_floating else integers))
            for name, spec in signature.specs.items()
        }


def _words(model: keras.Model) -> np.ndarray:
    """Words that the model knows, so that its tables are checked too."""
    lookups = parts_of(model, keras.layers.StringLookup)
    known = [str(word) for layer in lookups for word in layer.get_vocabulary(False)[:100]]
    return np.array([word.encode() for word in known or ["a", "the end", "one of two"]], object)
