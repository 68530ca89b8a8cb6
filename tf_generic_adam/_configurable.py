"""Holds the optimizer's settings, so that a change either takes effect or raises."""

from collections.abc import Sequence
from typing import Any, Self

import keras
import numpy as np

from tf_generic_adam import _checks, _settings
from tf_generic_adam._backend import backend
from tf_generic_adam._keras_private import OptimizerBase
from tf_generic_adam._selection import Selection
from tf_generic_adam._settings import CHECKS, CLIPS, FIXED_BY_BUILD, LIVE, SCHEDULED
from tf_generic_adam._types import Variable
from tf_generic_adam._variables import to_array


class Configurable(OptimizerBase):
    """The part of `GenericAdam` that holds settings."""

    def __init__(self, learning_rate: Any, own: dict[str, Any], **kwargs: Any) -> None:
        runtime = backend.Runtime()
        with runtime.outside_trace():
            super().__init__(**kwargs)
            for name, value in own.items():
                setattr(self, name, value)
            self._runtime = runtime
            self._selection = Selection()
            # Whether a compiled training step has taken the settings in as constants.
            self._traced = False
            self._constructed = {name: getattr(self, name) for name in LIVE}
            self._set_rate_source(_settings.learning_rate(learning_rate))
            self._live_numbers = self._add_number("settings", _settings.live_numbers(self))

    def _add_number(self, name: str, value: Any) -> Variable:
        variable = self.add_variable(np.shape(value), dtype=backend.widest_float(), name=name)
        self._runtime.initialize(variable, value)
        return variable

    def __setattr__(self, name: str, value: Any) -> None:
        constructed = "_live_numbers" in vars(self)
        if name in CHECKS:
            value = CHECKS[name](name, value)
            if constructed and value != getattr(self, name):
                self._check_change(name, getattr(self, name), value)
        super().__setattr__(name, value)
        if name in LIVE and constructed:
            self._write_live_numbers()

    def _check_change(self, name: str, old: Any, new: Any) -> None:
        if name in CLIPS and new and any(getattr(self, clip) for clip in CLIPS if clip != name):
            _checks.refuse(name, new, f"None while another of {CLIPS} is set")
        if name in FIXED_BY_BUILD and self.built:
            since = "the optimizer is built"
        elif self._traced and not (name in LIVE and type(old) is type(new) is float):
            since = "a compiled training step uses the optimizer"
        else:
            return
        raise ValueError(
            f"`{name}` cannot change this way once {since}. Received: {name}={new!r}. Pass it to "
            f"a new optimizer. Only a number for {('learning_rate', *LIVE)} can always be "
            "replaced by another number."
        )

    def _changed(self) -> list[str]:
        """The live numbers that were assigned after construction."""
        values = {name: getattr(self, name) for name in LIVE}
        return [n for n, v in values.items() if type(v) is float and v != self._constructed[n]]

    def _write_live_numbers(self) -> None:
        self._runtime.initialize(self._live_numbers, _settings.live_numbers(self))

    @property
    def learning_rate(self) -> Any:
        """The rate of the next update: its variable, or the value of its schedule."""
        return super().learning_rate

    @learning_rate.setter
    def learning_rate(self, value: Any) -> None:
        if not self._runtime.is_traced(value):
            value = _settings.learning_rate(value)
        source = self._rate_source
        if callable(value):
            if value is not source:
                self._check_change("learning_rate", source, value)
                self._set_rate_source(value)
        elif isinstance(source, keras.Variable):
            source.assign(value)
        else:
            raise TypeError(
                "This optimizer follows a `LearningRateSchedule`, so its learning rate is not "
                f"settable. Received: learning_rate={value!r}. Construct it with a number."
            )

    def _set_rate_source(self, rate: Any) -> None:
        self._rate_source = rate if callable(rate) else self._add_number("learning_rate", rate)

    def exclude_from_weight_decay(
        self, var_list: Sequence[Variable] | None = None, var_names: Sequence[str] | None = None
    ) -> None:
        """Exempts variables, and those whose name matches one of `var_names`, from decay.

        Calls add up, and are saved with the optimizer. They must precede `build`.
        """
        if self.built:
            raise ValueError(
                "`exclude_from_weight_decay()` can only be configured before the optimizer is "
                "built. Call it before the first update, or on a new optimizer."
            )
        if isinstance(var_names, str):
            _checks.refuse("var_names", var_names, f"a list, such as [{var_names!r}]")
        names = [_settings.pattern("var_names", name) for name in var_names or ()]
        variables = [] if var_list is None else list(var_list)
        if not all(hasattr(variable, "assign") for variable in variables):
            _checks.refuse("var_list", var_list, "a list of variables. Names go in `var_names`")
        self._selection.excluded_names += names
        self._selection.excluded_variables += variables

    def _plain_config(self) -> dict[str, Any]:
        """The config, with schedules as objects."""
        rate = self._rate_source
        rate = rate if callable(rate) else float(to_array(rate))
        config = {"name": self.name, "learning_rate": rate}
        config |= {name: getattr(self, name) for name in CHECKS}
        if self.learning_rate_multipliers is not None:
            config["learning_rate_multipliers"] = dict(self.learning_rate_multipliers)
        if selection := self._selection.get_config():
            config["selection"] = selection
        return config

    def get_config(self) -> dict[str, Any]:
        config = self._plain_config()
        for name in SCHEDULED:
            if callable(config[name]):
                config[name] = keras.saving.serialize_keras_object(config[name])
        return config

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> Self:
        config = dict(config)
        selection = config.pop("selection", None)
        for name in SCHEDULED:
            if isinstance(config.get(name), dict):
                config[name] = keras.saving.deserialize_keras_object(config[name], custom_objects)
        optimizer = cls(**config)
        if selection:
            optimizer._selection.set_config(selection)
        return optimizer
