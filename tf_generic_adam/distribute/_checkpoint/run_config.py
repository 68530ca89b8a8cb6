"""Describes a run's model and optimizers, so that a checkpoint resumes only the same run."""

import inspect
from typing import Any, TypeAlias

import keras

from tf_generic_adam._objects import layers_of, optimizers_of

# A description of each setting, and its value in JSON's types.
RunConfig: TypeAlias = dict[str, object]

# Keras makes these up afresh for each object, or they change with its release.
_INCIDENTAL = ("name", "seed", "shared_object_id", "module", "registered_name")


def config_of(model: keras.Model) -> RunConfig:
    """The model's present config. Checkpoints hold it, so its keys must not change."""
    optimizers, layers = optimizers_of(model), layers_of(model)[1:]
    described: RunConfig = {
        "the number of weights": len(model.weights),
        "the number of layers": len(layers),
        "the number of optimizers": len(optimizers),
        "the loss": ", ".join(map(_name_of, keras.tree.flatten(model.loss))),
    }
    for i, weight in enumerate(model.weights):
        kind = "trainable" if weight.trainable else "frozen"
        described[f"weight {i}"] = f"{kind} {weight.dtype} {tuple(weight.shape)}"
    for i, layer in enumerate(layers):
        described[f"layer {i}"] = type(layer).__name__
        # Its arguments are read from its attributes, since `get_config` may be missing or fail.
        for key in inspect.signature(type(layer).__init__).parameters.keys() - _INCIDENTAL:
            value = vars(layer).get(key)
            if isinstance(value, int | float) or inspect.isfunction(value):
                described[f"`{key}` of layer {i}"] = getattr(value, "__name__", value)
    for i, optimizer in enumerate(optimizers):
        described |= _optimizer_config(optimizer, f"optimizer {i}" if i else "the optimizer")
    return described


def changed(given: RunConfig, first: RunConfig, latest: RunConfig | None = None) -> list[str]:
    """The keys whose `given` value is neither a saved run's `first` nor its `latest`.

    Either will do, since callbacks change settings during a run. A key that was not saved passes.
    """
    latest = first | (latest or {})
    return [
        key
        for key, value in given.items()
        if key in first and value not in (first[key], latest[key])
    ]


def check_same(given: RunConfig, first: RunConfig, latest: RunConfig, folder: str) -> None:
    """Raises unless `given` fits the first or the latest config of the run in `folder`."""
    differences = [
        f"{name} is {given[name]!r}, not {first[name]!r}" for name in changed(given, first, latest)
    ]
    if differences:
        raise ValueError(
            f"{folder} holds another run: here {'; '.join(differences[:5])}. Use that run's "
            "settings, or another `checkpoint_dir`."
        )


def _name_of(loss: object) -> str:
    if isinstance(loss, str):
        return loss
    return str(loss.__name__ if inspect.isfunction(loss) else type(loss).__name__)


def _optimizer_config(optimizer: keras.Optimizer, label: str) -> RunConfig:
    settings: RunConfig = {label: type(optimizer).__name__}
    for key, value in _comparable_config(optimizer).items():
        if key == "inner_optimizer":
            settings |= _optimizer_config(optimizer.inner_optimizer, f"the inner of {label}")
        else:
            settings[f"`{key}` of {label}"] = value
    return settings


def _comparable_config(optimizer: keras.Optimizer) -> dict[str, Any]:
    """The optimizer's `get_config()` in JSON's types, without what differs from run to run."""

    def essential(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: essential(item) for key, item in value.items() if key not in _INCIDENTAL}
        if isinstance(value, list | tuple):
            return [*map(essential, value)]
        return value if isinstance(value, str | int | float | None) else type(value).__name__

    try:
        return dict(essential(optimizer.get_config()))
    except NotImplementedError:
        # A schedule without `get_config` can be trained with, and so must be resumable.
        return {}
