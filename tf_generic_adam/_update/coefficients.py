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
from tf_generic_adam.schedules import BetaSchedule

# Their arguments are checked, so their values need not be.
_ALWAYS_IN_RANGE = (schedules.InversePowerDecay, schedules.PowerBeta, schedules.GeometricBeta)


class RangeCheck(NamedTuple):
    """Whether a schedule's value lies in its setting's range, and what to say if it does not."""

    holds: Tensor
    message: str
    value: Tensor


def range_checks(settings: Settings, now: Hyperparameters, rate: Tensor | None) -> list[RangeCheck]:
    """One for each setting that follows a schedule or a function whose values are not known."""

    def beta(name: str, complement: Tensor) -> RangeCheck:
        message = f"The schedule for `{name}` has left [0, 1). Received 1 - {name}:"
        return RangeCheck((complement > 0.0) & (complement <= 1.0), message, complement)

    def rate_or_decay(name: str, value: Tensor) -> RangeCheck:
        message = f"The schedule for `{name}` has left [0, inf). Received {name}:"
        # A cosine may end a rounding error below 0.
        return RangeCheck((value >= -1e-9) & xp.isfinite(value), message, value)

    checks = []
    for name, value, check in [
        ("learning_rate", rate, rate_or_decay),
        ("beta_1", now.one_minus_beta_1, beta),
        ("beta_2", now.one_minus_beta_2, beta),
        ("weight_decay", now.weight_decay, rate_or_decay),
    ]:
        setting = getattr(settings, name)
        is_ours = type(setting) in _ALWAYS_IN_RANGE
        # A rate's schedule may still be out of range as a beta.
        is_safe = is_ours and (check is rate_or_decay or isinstance(setting, BetaSchedule))
        if value is not None and callable(setting) and not is_safe:
            checks.append(check(name, value))
    return checks


def raise_if_stuck(state: OptimizerState) -> None:
    """Raises the error that a compiled step could not.

    It has dropped the update instead. That does not advance the schedules, so the step still
    shows the cause.
    """
    options, runtime = state.options, state.runtime
    if not (dropped := int(runtime.read(state.skipped_updates))):
        return
    step = runtime.read(state.iterations)
    now, rate = hyperparameters_at(step, options, runtime), rate_at(step, options, runtime)
    for check in range_checks(options.settings, now, rate):
        if not check.holds:
            raise ValueError(
                f"{check.message} {float(check.value)} at step {int(step)}. {dropped} "
                "updates were dropped, so the weights are finite. Keep the schedule in range."
            )


def hyperparameters_at(step: Tensor, options: Options, runtime: Runtime) -> Hyperparameters:
    """The hyperparameters of an update, with each schedule's value in its place."""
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
        return precise(rate(step))
    return precise(rate() if callable(rate) else runtime.read(rate))


def log_betas(now: Hyperparameters) -> Tensor:
    """log β and log θ."""
    return _log(xp.stack([now.one_minus_beta_1, now.one_minus_beta_2]))


def coefficients(
    step: Tensor, rate: Tensor, now: Hyperparameters, log_products: Tensor, options: Options
) -> Coefficients:
    """The rule's coefficients. `log_products` has Σ log β and Σ log θ, with this update's."""
    settings, selection = options.settings, options.selection
    if not settings.bias_correction:
        log_products = xp.zeros_like(log_products) + LOG_ZERO
    biases = -xp.expm1(log_products)
    bias_1, root_of_bias_2 = biases[:, 0], xp.sqrt(biases[:, 1])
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
