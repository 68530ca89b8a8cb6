"""What makes a run the same run: its model, and the settings of its optimizers."""

import inspect
from typing import Any, TypeAlias

import keras

from tf_generic_adam._compat.distribute import layers_of
from tf_generic_adam.distribute._step.proxies import optimizers_of

# A description of each setting, and its value in JSON's types.
Settings: TypeAlias = dict[str, Any]

# Keras makes these up afresh for each object, or they change with its release.
_INCIDENTAL = ("name", "seed", "shared_object_id", "module", "registered_name")


def settings_of(model: keras.Model) -> Settings:
    optimizers, layers = optimizers_of(model), layers_of(model)[1:]
    described: Settings = {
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
        described |= _optimizer_settings(optimizer, f"optimizer {i}" if i else "the optimizer")
    return described


def check_same(given: Settings, first: Settings, latest: Settings, folder: str) -> None:
    """Callbacks change settings, so each may have its value from the run's start or its end."""
    differences = [
        f"{name} is {value!r}, not {first[name]!r}"
        for name, value in given.items()
        if name in first and value not in (first[name], latest.get(name, first[name]))
    ]
    if differences:
        raise ValueError(
            f"{folder} holds another run: here {'; '.join(differences[:5])}. Use that run's "
            "settings, or another `checkpoint_dir`."
        )


def _name_of(loss: Any) -> str:
    if isinstance(loss, str):
        return loss
    return str(loss.__name__ if inspect.isfunction(loss) else type(loss).__name__)


def _optimizer_settings(optimizer: keras.Optimizer, label: str) -> Settings:
    settings: Settings = {label: type(optimizer).__name__}
    for key, value in _config_of(optimizer).items():
        if key == "inner_optimizer":
            settings |= _optimizer_settings(optimizer.inner_optimizer, f"the inner of {label}")
        else:
            settings[f"`{key}` of {label}"] = value
    return settings


def _config_of(optimizer: keras.Optimizer) -> dict[str, Any]:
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
