"""Everything in an update that does not vary within a variable, computed once for all blocks."""

from typing import NamedTuple

from tf_generic_adam import schedules
from tf_generic_adam._backend import precise, xp
from tf_generic_adam._backend.runtime import Runtime
from tf_generic_adam._options.options import Hyperparameters, Options
from tf_generic_adam._options.settings import Settings
from tf_generic_adam._options.values import is_schedule
from tf_generic_adam._state.optimizer_state import OptimizerState
from tf_generic_adam._state.slot_variables import LOG_ZERO
from tf_generic_adam._types import Tensor
from tf_generic_adam._update.rule import Coefficients

# Their arguments are checked, so their values need not be.
_ALWAYS_IN_RANGE = (schedules.PowerBeta, schedules.GeometricBeta)


class BetaCheck(NamedTuple):
    name: str
    one_minus_beta: Tensor

    @property
    def holds(self) -> Tensor:
        return (self.one_minus_beta > 0.0) & (self.one_minus_beta <= 1.0)

    @property
    def message(self) -> str:
        return f"The schedule for `{self.name}` has left [0, 1). Received 1 - {self.name}:"


def beta_checks(settings: Settings, now: Hyperparameters) -> list[BetaCheck]:
    betas = [
        (settings.beta_1, BetaCheck("beta_1", now.one_minus_beta_1)),
        (settings.beta_2, BetaCheck("beta_2", now.one_minus_beta_2)),
    ]
    return [x for beta, x in betas if is_schedule(beta) and type(beta) not in _ALWAYS_IN_RANGE]


def raise_if_stuck(state: OptimizerState) -> None:
    """A dropped update does not advance the schedules, so the step still shows the cause."""
    step = state.runtime.read(state.iterations)
    now = numbers_at(step, state.options, state.runtime)
    for check in beta_checks(state.options.settings, now):
        if not check.holds and (dropped := int(state.runtime.read(state.skipped_updates))):
            raise ValueError(
                f"{check.message} {float(check.one_minus_beta)} at step {int(step)}. {dropped} "
                "updates were dropped, so the weights are finite. Keep the schedule in range."
            )


def numbers_at(step: Tensor, options: Options, runtime: Runtime) -> Hyperparameters:
    """The live numbers, with each schedule's value in its place."""
    settings, now = options.settings, options.read(runtime)
    if is_schedule(settings.beta_1):
        now = now._replace(one_minus_beta_1=schedules.complement_of(settings.beta_1, step))
    if is_schedule(settings.beta_2):
        now = now._replace(one_minus_beta_2=schedules.complement_of(settings.beta_2, step))
    if is_schedule(settings.weight_decay):
        now = now._replace(weight_decay=precise(settings.weight_decay(step)))
    return now


def rate_at(step: Tensor, options: Options, runtime: Runtime) -> Tensor:
    rate = options.rate_source
    if is_schedule(rate):
        return rate(step)
    return rate() if callable(rate) else runtime.read(rate)


def log_betas(now: Hyperparameters) -> Tensor:
    return _log(xp.stack([now.one_minus_beta_1, now.one_minus_beta_2]))


def coefficients(
    step: Tensor, rate: Tensor, now: Hyperparameters, log_products: Tensor, options: Options
) -> Coefficients:
    """`log_products` has Σ log β and Σ log θ for each variable, this update's included."""
    settings, selection = options.settings, options.selection
    if not settings.bias_correction:
        log_products = xp.zeros_like(log_products) + LOG_ZERO
    biases = -xp.expm1(log_products)
    bias_1, root_of_bias_2, rate = biases[:, 0], xp.sqrt(biases[:, 1]), precise(rate)
    if settings.learning_rate_multipliers:
        rate = rate * precise(selection.rate_factors)

    decay = lookahead = None
    if settings.weight_decay is not None:
        decay = rate * now.weight_decay * precise(selection.decay_factors)
    if settings.nesterov:
        one_minus_next = now.one_minus_beta_1
        if is_schedule(settings.beta_1):
            one_minus_next = xp.clip(schedules.complement_of(settings.beta_1, step + 1), 0.0, 1.0)
        next_bias = -xp.expm1(log_products[:, 0] + _log(one_minus_next))
        lookahead = bias_1 * (1.0 - one_minus_next) / next_bias
    return Coefficients(
        one_minus_beta_1=now.one_minus_beta_1,
        one_minus_beta_2=now.one_minus_beta_2,
        step_size=rate * root_of_bias_2 / bias_1,
        epsilon=now.epsilon * root_of_bias_2,
        decay=decay,
        lookahead=lookahead,
    )


def _log(one_minus_beta: Tensor) -> Tensor:
    return xp.clip(xp.log1p(-one_minus_beta), LOG_ZERO, 0.0)
