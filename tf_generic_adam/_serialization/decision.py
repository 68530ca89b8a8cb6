"""Decides whether loading resumes the saved run, or starts a new one from its weights.

An optimizer that is built resumes, as in Keras. For one that is not, the rate that it was
constructed with decides. `docs/state.md` has the table.
"""

import enum
from typing import NamedTuple

from tf_generic_adam._options.values import is_schedule
from tf_generic_adam._serialization import rates
from tf_generic_adam._serialization.saved import Header, Scalars
from tf_generic_adam._state.optimizer_state import OptimizerState

_HOW_TO_RESET = "To start a new run from these weights, call `optimizer.reset()` after loading."


class Action(enum.Enum):
    # Take the saved state.
    RESUME = enum.auto()
    # Reset the optimizer.
    NEW_RUN = enum.auto()
    # Leave the optimizer as it is.
    KEEP = enum.auto()


class Decision(NamedTuple):
    action: Action
    # What to tell the user, in words that follow "Optimizer 'name'".
    warning: str | None = None
    # The rate to resume at, if it is a number.
    learning_rate: float | None = None


def decide(header: Header | None, state: OptimizerState, has_progress: bool) -> Decision:
    """What to do with a file's state. `header` is None if the file has none.

    `has_progress` says whether the optimizer has trained, or has loaded a run already.
    """
    constructed = rates.record(state.options.settings.learning_rate)
    if header and header.weights is not None:
        return _decide_on_run(header.scalars, constructed, state)
    if has_progress:
        return Decision(
            Action.KEEP,
            "keeps its step, its moments and its rate, because the file has no optimizer that "
            "was built. To start afresh from the loaded weights, call `optimizer.reset()`.",
        )
    # The saved optimizer has no moments, but may have been assigned numbers.
    is_same = header and _is_same_rate(constructed, header.scalars)
    return Decision(Action.RESUME if is_same else Action.KEEP)


def _decide_on_run(
    saved: Scalars, constructed: rates.RateRecord, state: OptimizerState
) -> Decision:
    is_built, is_same = state.slot_variables is not None, _is_same_rate(constructed, saved)
    if not (is_built or is_same):
        return Decision(
            Action.NEW_RUN,
            f"starts a new run from the loaded weights, because {_both(saved, constructed)}. To "
            "keep the moments and the step, call `optimizer.build(model.trainable_variables)` "
            "before loading.",
        )

    # The same run goes on at the number that it had reached, as under `ReduceLROnPlateau`.
    number = constructed if isinstance(constructed, float) else None
    if is_same and number is not None and isinstance(saved.learning_rate, float):
        number = saved.learning_rate
    rate = state.options.settings.learning_rate if number is None else number
    step, is_version_1 = saved.iterations, saved.first_rates is None

    if is_version_1 and number is not None and not rates.same(number, constructed):
        warning = (
            f"resumes the saved run, which changes its learning rate from {constructed:.7g} to "
            f"{number:.7g}. {_HOW_TO_RESET}"
        )
    elif not is_same:
        warning = (
            f"resumes the saved moments and step at its own rate: {_both(saved, constructed)}. "
            f"{_HOW_TO_RESET}"
        )
    elif is_built:
        return Decision(Action.RESUME, None, number)
    elif is_schedule(rate) and step:
        warning = (
            f"resumes the saved run after update {step}, where its schedule has the rate "
            f"{rates.value_at(rate, step):.7g}. If that is meant, call "
            f"`optimizer.build(model.trainable_variables)` before loading. {_HOW_TO_RESET}"
        )
    else:
        warning = None

    if rates.is_zero_from(rate, step):
        return Decision(
            Action.NEW_RUN,
            f"starts a new run from the loaded weights, because after the saved run's {step} "
            f"updates its learning rate, {rates.describe(rates.record(rate))}, would stay at 0.",
        )
    return Decision(Action.RESUME, warning, number)


def _is_same_rate(constructed: rates.RateRecord, saved: Scalars) -> bool:
    """Whether it is the saved run's first or latest. Version 1 cannot tell, and counts as so."""
    if saved.first_rates is None:
        return True
    return any(rates.same(constructed, rate) for rate in [*saved.first_rates, saved.learning_rate])


def _both(saved: Scalars, constructed: rates.RateRecord) -> str:
    assert saved.first_rates and saved.learning_rate is not None
    first, latest = saved.first_rates[0], saved.learning_rate
    later = "" if rates.same(first, latest) else f" (later {rates.describe(latest)})"
    return (
        f"the saved run had learning_rate={rates.describe(first)}{later} and this one has "
        f"{rates.describe(constructed)}"
    )
