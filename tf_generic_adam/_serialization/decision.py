"""Decides whether loading resumes the saved run, or starts a new one from its weights."""

import enum
from typing import NamedTuple

from tf_generic_adam._serialization import rates
from tf_generic_adam._serialization.saved import Header
from tf_generic_adam._state.optimizer_state import OptimizerState


class Action(enum.Enum):
    RESUME = enum.auto()
    NEW_RUN = enum.auto()


class Decision(NamedTuple):
    action: Action
    warning: str | None = None


def decide(header: Header, state: OptimizerState) -> Decision:
    saved, ours = header.scalars, rates.record(state.options.settings.learning_rate)
    if saved.first_rates is None or saved.learning_rate is None:
        theirs = saved.learning_rate
        if isinstance(ours, float) and isinstance(theirs, float) and not rates.same(ours, theirs):
            return Decision(
                Action.RESUME,
                f"Optimizer '{state.name}' resumes the saved run, which changes its learning "
                f"rate from {ours:.7g} to {theirs:.7g}. To start a new run from these weights, "
                "call `optimizer.reset()`.",
            )
        return Decision(Action.RESUME)
    if any(rates.same(ours, rate) for rate in [*saved.first_rates, saved.learning_rate]):
        return Decision(Action.RESUME)
    if header.weights is None:
        return Decision(Action.NEW_RUN)
    old, new = rates.describe(saved.first_rates[0]), rates.describe(ours)
    return Decision(
        Action.NEW_RUN,
        f"Skipping the saved state for optimizer '{state.name}': that run had learning_rate={old} "
        f"and this one has {new}, so it starts afresh from the loaded weights. To keep the moments "
        "and the step, construct the optimizer with the old rate, load, and then assign "
        "`optimizer.learning_rate`.",
    )
