"""Which variables have their own learning rate, and which have no weight decay."""

import re
import warnings
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from tf_generic_adam._types import Variable
from tf_generic_adam._variables import path_of


class Selection:
    """Resolves patterns and exclusions to a factor and a decay flag for each variable.

    Keras numbers layers afresh in each copy of a model. So the config also records the
    positions that were selected, and they prevail for variables of the same shapes.
    """

    def __init__(self) -> None:
        self.excluded_names: list[str] = []
        self.excluded_variables: list[Variable] = []
        self.excluded_paths: list[str] = []
        # {"shapes": [...], "excluded": [...], "matches": {pattern: [...]}}, from a config.
        self.record: dict[str, Any] | None = None
        self.factors = self.decays = np.ones(0)
        self._variables: Sequence[Variable] = ()
        self._matches: dict[str, list[bool]] = {}

    def resolve(
        self,
        variables: Sequence[Variable],
        multipliers: Mapping[str, float] | None,
        key: Callable[[Variable], Hashable],
    ) -> None:
        record = self.record or {"shapes": None, "matches": {}}
        same = record["shapes"] == [list(variable.shape) for variable in variables]
        paths = [path_of(variable) for variable in variables]

        shown = paths if len(paths) <= 10 else [*paths[:5], "…", *paths[-5:]]
        matches = {}
        for pattern in multipliers or {}:
            known = pattern in record["matches"]
            found = [re.search(pattern, path) is not None for path in paths]
            matches[pattern] = record["matches"][pattern] if known and same else found
            if not any(matches[pattern]):
                message = (
                    f"The pattern {pattern!r} in `learning_rate_multipliers` matches no "
                    f"trainable variable. Remove it, or match paths such as {shown}"
                )
                # A saved model must open although its layer has been frozen since.
                if not known:
                    raise ValueError(message)
                warnings.warn(message, stacklevel=4)
        factors = np.ones(len(variables))
        for pattern, factor in reversed(list((multipliers or {}).items())):
            factors[np.array(matches[pattern], bool)] = factor

        keys = {key(variable) for variable in self.excluded_variables}
        excluded = np.array(record["excluded"] if same else self._by_path(paths), bool)
        for i, variable in enumerate(variables):
            by_name = any(re.search(name, variable.name) for name in self.excluded_names)
            excluded[i] |= by_name or key(variable) in keys
        self.factors, self.decays = factors, 1.0 - excluded
        self._variables, self._matches = list(variables), matches

    def _by_path(self, paths: list[str]) -> list[bool]:
        # A loaded model may add or lack the outer model's name in front.
        def same(a: str, b: str) -> bool:
            return f"/{a}".endswith(f"/{b}") or f"/{b}".endswith(f"/{a}")

        found = [[same(path, saved) for saved in self.excluded_paths] for path in paths]
        lost = [p for i, p in enumerate(self.excluded_paths) if not any(row[i] for row in found)]
        if lost:
            warnings.warn(
                f"No trainable variable has the paths {lost}, which were excluded from weight "
                "decay. If they have new names, call `exclude_from_weight_decay` again.",
                stacklevel=5,
            )
        return [any(row) for row in found]

    def remember(self, variables: Sequence[Variable], decays: Sequence[bool]) -> None:
        """Excludes by position, in whatever variables of these shapes come to be built."""
        excluded = [not decay for decay in decays]
        shapes = [list(variable.shape) for variable in variables]
        self.record = {"shapes": shapes, "excluded": excluded, "matches": {}}

    def get_config(self) -> dict[str, Any] | None:
        paths = self.excluded_paths + [path_of(v) for v in self.excluded_variables]
        record = self.record
        if self._variables:
            # A loaded model builds its optimizer on the variables that are trainable now.
            kept = [i for i, variable in enumerate(self._variables) if variable.trainable]
            excluded = [not self.decays[i] for i in kept]
            record = {
                "shapes": [list(self._variables[i].shape) for i in kept],
                "excluded": excluded,
                "matches": {p: [found[i] for i in kept] for p, found in self._matches.items()},
            }
        selects = record is not None and (any(record["excluded"]) or record["matches"])
        if not (selects or paths or self.excluded_names):
            return None
        return {"names": list(self.excluded_names), "paths": paths, "record": record}

    def set_config(self, config: dict[str, Any]) -> None:
        self.excluded_names, self.excluded_paths = list(config["names"]), list(config["paths"])
        self.record = config["record"]
