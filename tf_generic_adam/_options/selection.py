"""Which variables have their own learning rate, and which have no weight decay."""

import re
import warnings
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple, TypedDict

import numpy as np

from tf_generic_adam import _checks
from tf_generic_adam._options import values
from tf_generic_adam._types import Variable
from tf_generic_adam._variables import path_of


class Positions(TypedDict):
    """What was selected in a list of variables of these shapes."""

    shapes: list[list[int]]
    excluded: list[bool]
    matches: dict[str, list[bool]]


class SelectionConfig(TypedDict):
    names: list[str]
    paths: list[str]
    record: Positions | None


class _Choice(NamedTuple):
    """What was selected for one variable."""

    variable: Variable
    excluded: bool
    matches: dict[str, bool]


class Selection:
    """Resolves patterns and exclusions to a factor and a decay flag for each variable.

    Keras numbers layers afresh in each copy of a model. So the config also records the
    positions that were selected, and they prevail for variables of the same shapes.
    """

    def __init__(self) -> None:
        self._excluded_names: list[str] = []
        self._excluded_variables: list[Variable] = []
        self._excluded_paths: list[str] = []
        self._saved_positions: Positions | None = None
        self._choices: list[_Choice] = []
        self.rate_factors = self.decay_factors = np.ones(0)

    def exclude(self, var_list: Sequence[Variable] | None, var_names: Sequence[str] | None) -> None:
        if isinstance(var_names, str):
            _checks.refuse("var_names", var_names, f"a list, such as [{var_names!r}]")
        names = [values.pattern("var_names", name) for name in var_names or ()]
        variables = [] if var_list is None else list(var_list)
        if not all(hasattr(variable, "assign") for variable in variables):
            _checks.refuse("var_list", var_list, "a list of variables. Names go in `var_names`")
        self._excluded_names += names
        self._excluded_variables += variables

    def exclude_by_position(self, variables: Sequence[Variable], excluded: list[bool]) -> None:
        """Excludes in whatever variables of these shapes come to be built."""
        self._saved_positions = Positions(shapes=_shapes(variables), excluded=excluded, matches={})

    def resolve(
        self,
        variables: Sequence[Variable],
        multipliers: Mapping[str, float],
        key: Callable[[Variable], Hashable],
    ) -> None:
        """Selects among `variables`. Those that it has seen before keep what they had."""
        saved = self._saved_positions
        fitting = saved if saved and saved["shapes"] == _shapes(variables) else None
        paths = [path_of(variable) for variable in variables]
        matches = self._matches(multipliers, paths, fitting)

        excluded = np.array(fitting["excluded"] if fitting else self._by_saved_path(paths), bool)
        keys = {key(variable) for variable in self._excluded_variables}
        excluded |= np.array([key(variable) in keys for variable in variables], bool)
        unmatched = []
        for name in self._excluded_names:
            by_name = _search(name, [variable.name for variable in variables])
            found = by_name if any(by_name) else _search(name, paths)
            excluded |= np.array(found, bool)
            # A loaded config has had its warning, and knows its exclusions by position.
            if not (any(found) or saved or self._choices):
                unmatched.append(name)
        if unmatched:
            warnings.warn(
                f"`exclude_from_weight_decay` was given {unmatched}, which no trainable variable's "
                f"name or path matches. Patterns are case-sensitive. The paths are {_some(paths)}",
                stacklevel=4,
            )

        known = {key(choice.variable): choice for choice in self._choices}
        self._choices = [
            known.get(key(variable))
            or _Choice(variable, bool(excluded[i]), {p: found[i] for p, found in matches.items()})
            for i, variable in enumerate(variables)
        ]
        self.decay_factors = np.array([float(not choice.excluded) for choice in self._choices])
        self.rate_factors = np.array(
            [
                next((factor for p, factor in multipliers.items() if choice.matches[p]), 1.0)
                for choice in self._choices
            ]
        )

    def _matches(
        self, patterns: Iterable[str], paths: list[str], fitting: Positions | None
    ) -> dict[str, list[bool]]:
        """For each multiplier's pattern, which of the variables it selects."""
        known = fitting["matches"] if fitting else {}
        matches = {p: known[p] if p in known else _search(p, paths) for p in patterns}
        # A later `build`, or a loaded config, has had its warning.
        unmatched = [p for p, found in matches.items() if not (any(found) or p in known)]
        if unmatched and not self._choices:
            warnings.warn(
                f"`learning_rate_multipliers` has {unmatched}, which no trainable variable's path "
                "matches. For frozen layers that is as it should be: the factor applies once they "
                f"are unfrozen. The paths are {_some(paths)}",
                stacklevel=6,
            )
        return matches

    def _by_saved_path(self, paths: list[str]) -> list[bool]:
        # A loaded model may add or lack the outer model's name in front.
        def same(a: str, b: str) -> bool:
            return f"/{a}".endswith(f"/{b}") or f"/{b}".endswith(f"/{a}")

        found = [[same(path, saved) for saved in self._excluded_paths] for path in paths]
        lost = [p for i, p in enumerate(self._excluded_paths) if not any(row[i] for row in found)]
        if lost and not self._choices:
            warnings.warn(
                f"No trainable variable has the paths {lost}, which were excluded from weight "
                "decay. If they have new names, call `exclude_from_weight_decay` again.",
                stacklevel=5,
            )
        return [any(row) for row in found]

    def get_config(self) -> SelectionConfig | None:
        paths = self._excluded_paths + [path_of(v) for v in self._excluded_variables]
        positions = self._saved_positions
        if self._choices:
            # A loaded model builds its optimizer on the variables that are trainable now.
            kept = [choice for choice in self._choices if choice.variable.trainable]
            positions = Positions(
                shapes=_shapes([choice.variable for choice in kept]),
                excluded=[choice.excluded for choice in kept],
                matches={p: [c.matches[p] for c in kept] for p in self._choices[0].matches},
            )
        selects = positions is not None and (any(positions["excluded"]) or positions["matches"])
        if not (selects or paths or self._excluded_names):
            return None
        return SelectionConfig(names=list(self._excluded_names), paths=paths, record=positions)

    def set_config(self, config: SelectionConfig) -> None:
        self._excluded_names, self._excluded_paths = list(config["names"]), list(config["paths"])
        self._saved_positions = config["record"]


def _search(pattern: str, texts: Sequence[str]) -> list[bool]:
    return [re.search(pattern, text) is not None for text in texts]


def _some(paths: list[str]) -> list[str]:
    return paths if len(paths) <= 10 else [*paths[:5], "…", *paths[-5:]]


def _shapes(variables: Sequence[Variable]) -> list[list[int]]:
    return [list(variable.shape) for variable in variables]
