"""The optimizers of "Towards Practical Adam", as settings of `GenericAdam`.

All but `convergent_adam` have the paper's form: `epsilon=0`, no bias correction and v_0 = 1e-8.
`learning_rate` is the paper's η. Other keywords go to `GenericAdam` and override the preset's.
"""

from typing import Any

from tf_generic_adam import _checks
from tf_generic_adam.optimizer import GenericAdam
from tf_generic_adam.schedules import GeometricBeta, InversePowerDecay, PowerBeta

__all__ = [
    "adaema",
    "adagrad",
    "adamnc",
    "amsgrad",
    "convergent_adam",
    "fixed_horizon",
    "generic_adam",
    "rmsprop",
]

_PAPER_FORM: dict[str, Any] = {
    "epsilon": 0.0,
    "bias_correction": False,
    "initial_accumulator_value": 1e-8,
}


def _decaying(learning_rate: float, power: float, settings: dict[str, Any]) -> GenericAdam:
    rate = InversePowerDecay(_checks.number("learning_rate", learning_rate), power)
    return GenericAdam(rate, **(_PAPER_FORM | settings))


def convergent_adam(
    learning_rate: float = 1e-3, decay_after: int = 1000, warmup_steps: int = 0, **kwargs: Any
) -> GenericAdam:
    """Adam for K = `decay_after` updates. Then α = η·√(K/t) and θ = 1 − 0.001·K/t.

    It keeps `GenericAdam`'s epsilon and bias correction, and meets the paper's condition.

    >>> float(convergent_adam(0.5, decay_after=100, warmup_steps=4).learning_rate)
    0.125
    """
    rate = _checks.number("learning_rate", learning_rate)
    steps = _checks.integer("decay_after", decay_after, 1)
    alpha = InversePowerDecay(rate, 0.5, steps, warmup_steps)
    settings: dict[str, Any] = {"beta_2": PowerBeta(0.001 * steps, 1, steps)} | kwargs
    return GenericAdam(alpha, **settings)


def generic_adam(
    learning_rate: float = 1e-3, r: float = 0.5, s: float = 0.5, **kwargs: Any
) -> GenericAdam:
    """α = η/t^s, β = 0.9, θ = 1 − (0.001 + 0.999·min(r, 1))/t^r.

    >>> generic_adam(0.001, r=0.75).beta_2.power
    0.75
    """
    r, s = _checks.number("r", r), _checks.number("s", s)
    theta = PowerBeta(0.001 + 0.999 * min(r, 1), r)
    return _decaying(learning_rate, s, {"beta_2": theta} | kwargs)


def adaema(learning_rate: float = 1e-3, **kwargs: Any) -> GenericAdam:
    """α = η/√t, β = 0.9, θ = 1 − 1/t.

    >>> adaema(0.01, clipnorm=1.0).clipnorm
    1.0
    """
    return _decaying(learning_rate, 0.5, {"beta_2": PowerBeta()} | kwargs)


def adagrad(learning_rate: float = 1e-3, **kwargs: Any) -> GenericAdam:
    """α = η/√t, β = 0, θ = 1 − 1/t, which is the step η·g/√Σg².

    >>> adagrad(0.01).beta_1
    0.0
    """
    return adaema(learning_rate, **({"beta_1": 0.0} | kwargs))


def adamnc(learning_rate: float = 1e-3, decay: float = 0.99, **kwargs: Any) -> GenericAdam:
    """α = η/√t, β = 0.9·decay^t, θ = 1 − 1/t.

    >>> adamnc(0.01, decay=0.999).beta_1.decay
    0.999
    """
    return adaema(learning_rate, **({"beta_1": GeometricBeta(0.9, decay)} | kwargs))


def rmsprop(learning_rate: float = 1e-3, scale: float = 0.9, **kwargs: Any) -> GenericAdam:
    """α = η/√t, β = 0, θ = 1 − scale/t.

    >>> float(rmsprop(0.01, scale=0.5).beta_2(0))
    0.5
    """
    return adagrad(learning_rate, **({"beta_2": PowerBeta(scale)} | kwargs))


def amsgrad(learning_rate: float = 1e-3, **kwargs: Any) -> GenericAdam:
    """α = η/√t, β = 0.9, θ = 0.999, dividing by the running maximum of v.

    >>> amsgrad(0.01).amsgrad
    True
    """
    return _decaying(learning_rate, 0.5, {"amsgrad": True} | kwargs)


def fixed_horizon(
    learning_rate: float, total_steps: int, theta: float = 1.0, **kwargs: Any
) -> GenericAdam:
    """α = η/√T, β = 0.9, θ = 1 − theta/T, for a run of T = `total_steps` updates.

    The paper needs θ ≥ ¼ and β² < θ, so a horizon that is too short is refused.

    >>> fixed_horizon(0.5, total_steps=100).beta_2
    0.99
    """
    rate = _checks.number("learning_rate", learning_rate)
    steps, theta = _checks.integer("total_steps", total_steps, 1), _checks.positive("theta", theta)
    beta = kwargs.get("beta_1", 0.9)
    beta = _checks.number("beta_1", beta(0) if isinstance(beta, GeometricBeta) else beta, high=1)
    if 1 - theta / steps < 0.25 or 1 - theta / steps <= beta**2:
        least = theta / (1 - max(0.25, beta**2))
        why = f"so that θ = 1 − theta/total_steps is at least ¼ and above beta_1² ({theta=})"
        _checks.refuse("total_steps", total_steps, f"above {least:.4g}, {why}")
    settings: dict[str, Any] = _PAPER_FORM | {"beta_2": 1 - theta / steps} | kwargs
    return GenericAdam(rate / steps**0.5, **settings)
