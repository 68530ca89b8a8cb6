"""The four parts of the paper's sufficient condition, and those for a fixed horizon."""

import dataclasses
import enum
import math

import numpy as np

from tf_generic_adam.convergence._sequences import Sequence
from tf_generic_adam.schedules import BetaSchedule


class Status(enum.StrEnum):
    HOLDS = "holds"
    FAILS = "fails"
    UNKNOWN = "unknown"


@dataclasses.dataclass(frozen=True)
class Condition:
    """One condition: whether it holds, why, and the smallest change that would make it hold."""

    statement: str
    status: Status
    reason: str
    remedy: str | None = None

    def __str__(self) -> str:
        change = f"\n    Change: {self.remedy}." if self.remedy else ""
        return f"{self.statement}: {self.status}\n    {self.reason}.{change}"


Finding = tuple[Status, str, str | None]
_SAMPLED = "No sampled step refutes it, but samples cannot prove it for all t"


def _holds(reason: str) -> Finding:
    return Status.HOLDS, reason, None


def _first(t: np.ndarray, wrong: np.ndarray) -> tuple[int, int] | None:
    """The first t at which `wrong` is set, and its position."""
    positions = np.flatnonzero(wrong)
    return (int(t[positions[0]]), int(positions[0])) if positions.size else None


def _at_most(a: float, b: float) -> bool:
    return a <= b or math.isclose(a, b, rel_tol=1e-12)


class Theorem:
    def __init__(self, alpha: Sequence, beta: Sequence, theta: Sequence, last: int | None) -> None:
        self.alpha, self.beta, self.theta = alpha, beta, theta
        # α ≍ t^−s and 1 − θ ≍ t^−r.
        self.s, self.r = alpha.form.power, theta.complement_power
        self._last = last

    def _steps(self, sequence: Sequence) -> np.ndarray:
        """Steps that may refute. Where the form is known, its corners suffice."""
        form = sequence.form
        corners = [int(corner) + shift for corner in (0, *form.corners) for shift in (1, 2, 3)]
        if form.power is not None:
            return np.unique(corners)
        last = self._last or 10**6
        spread = [*range(1, min(last, 1000) + 1), *np.geomspace(1, last, 500).round().astype(int)]
        return np.unique(spread + corners * bool(form.corners))

    def conditions(self) -> tuple[Condition, ...]:
        return (
            Condition("0 ≤ β_t ≤ β < 1", *self._momentum()),
            Condition("0 < θ_t < 1, and θ_t never falls", *self._second_moment()),
            Condition("χ_t = α_t/√(1 − θ_t) is almost non-increasing", *self._step_ratio()),
            Condition("Σ α_t·√(1 − θ_t) / (T·α_T) → 0", *self._average()),
        )

    def _momentum(self) -> Finding:
        remedy, top = "use a constant such as beta_1=0.9", self.beta.form.top
        complement = self.beta.complements(t := self._steps(self.beta))
        if bad := _first(t, ~((complement > 0) & (complement <= 1))):
            return Status.FAILS, f"At t = {bad[0]}, β_t = {1 - complement[bad[1]]:g}", remedy
        if top is None:
            return Status.UNKNOWN, _SAMPLED, remedy
        return _holds(f"β_t ≤ {top:g}") if top < 1 else (Status.FAILS, "β_t tends to 1", remedy)

    def _second_moment(self) -> Finding:
        form, remedy = self.theta.form, f"use {self._good_theta()}"
        complement = self.theta.complements(t := self._steps(self.theta))
        if bad := _first(
            t, ~((complement > 0) & ((complement < 1) | ((complement == 1) & (t == 1))))
        ):
            return Status.FAILS, f"At t = {bad[0]}, θ_t = {1 - complement[bad[1]]:g}", remedy
        if form.never_falls:
            return _holds("θ_t is constant" if form.constant else "θ_t rises (θ_1 may be 0)")
        # Smaller wobbles are float32 rounding.
        noise = 1e-6 * complement[1:] if isinstance(self.theta.setting, BetaSchedule) else 2.0**-23
        if bad := _first(t[1:], complement[1:] > np.minimum.accumulate(complement)[:-1] + noise):
            return Status.FAILS, f"By t = {bad[0]}, θ_t has fallen", remedy
        if form.top is not None:
            return Status.FAILS, "θ_t falls", remedy
        return Status.UNKNOWN, _SAMPLED, remedy

    def _step_ratio(self) -> Finding:
        r, s = self.r, self.s
        alpha = self.alpha.values(t := self._steps(self.alpha))
        if bad := _first(t, ~(alpha > 0)):
            reason = f"At t = {bad[0]}, α_t = {alpha[bad[1]]:g}, and χ_t must stay above 0"
            return Status.FAILS, reason, "let the learning rate start and end above 0"
        if s == -math.inf:
            return Status.FAILS, "α_t grows geometrically", f"use {self._good_alpha()}"
        if r is None or s is None:
            return Status.UNKNOWN, _SAMPLED, self._known_forms()
        if s == math.inf:
            return _holds("α_t falls geometrically")
        powers = f"With s = {s:g} and r = {r:g}, χ_t is of the order t^(r/2 − s)"
        if _at_most(r, 2 * s):
            return _holds(f"{powers}, and r ≤ 2s")
        options = [f"lower r to {2 * s:g}, with {self._good_theta()}"] * (s > 0)
        options += [f"raise s to {r / 2:g}, with {self._good_alpha()}"] * (r < 2)
        return Status.FAILS, f"{powers}, which grows", ", or ".join(options) or self._known_forms()

    def _average(self) -> Finding:
        r, s = self.r, self.s
        if s is not None and s >= 1:
            reason = "α_t falls like 1/t or faster, so T·α_T does not grow"
            return Status.FAILS, reason, f"use {self._good_alpha()}"
        if r == 0:
            reason = "θ_t stays away from 1, so this and condition 3 cannot both hold"
            alpha_too = "" if s and s > 0 else f" and {self._good_alpha()}"
            by_hand = f"{self._good_theta()}{alpha_too}"
            return Status.FAILS, reason, f"use {by_hand}, or presets.convergent_adam"
        if r is None or s is None or s < 0:
            return Status.UNKNOWN, _SAMPLED, self._known_forms()
        return _holds(f"r = {r:g} > 0 and s = {s:g} < 1")

    def _good_theta(self) -> str:
        """The nearest θ that suits α: it keeps its first value."""
        s = self.s if self.s and 0 < self.s < 1 else 0.5
        first = float(self.theta.complements(np.ones(1))[0])
        scale = first if 0 < first <= 1 else 1
        return f"beta_2=PowerBeta({scale:.6g}, power={2 * s if self.r else min(2 * s, 0.5):g})"

    def _good_alpha(self) -> str:
        s = self.r / 2 if self.r and self.r < 2 else 0.5
        first = self.alpha.values(np.ones(1))[0] or 1e-3
        return f"learning_rate=InversePowerDecay({first:.6g}, power={s:g})"

    def _known_forms(self) -> str:
        return "use InversePowerDecay and PowerBeta with 0 < r ≤ 2s < 2, as presets.adaema does"

    def rate(self) -> str:
        """How the expected gradient norm falls, if the first three conditions hold."""
        r, s = self.r, self.s
        assert r is not None and s is not None
        if r == 0 or s >= 1:
            return "O(1)"
        if math.isclose(r / 2 + s, 1, rel_tol=1e-12):
            return f"O(√(log T / T^{1 - s:g}))"
        return f"O(T^-{r / 4 if r / 2 + s < 1 else (1 - s) / 2:g})"


def fixed_horizon(
    alpha: np.ndarray, beta: np.ndarray, complement: np.ndarray
) -> tuple[Condition, ...]:
    """The conditions on all of a run's α, β and 1 − θ."""

    def judge(statement: str, holds: bool, reason: str, remedy: str) -> Condition:
        return Condition(statement, *(_holds(reason) if holds else (Status.FAILS, reason, remedy)))

    steps, least, top = len(alpha), 1 - complement.max(), beta.max()
    steady = bool(np.ptp(alpha) == 0 == np.ptp(complement) and alpha[0] > 0 and complement[0] > 0)
    form = f"α = {alpha[0] * steps**0.5:.4g}/√T and θ = 1 − {complement[0] * steps:.4g}/T"
    return (
        judge(
            "α = η/√T and θ = 1 − theta/T",
            steady,
            form if steady else "α_t and 1 − θ_t are not both positive constants",
            f"use presets.fixed_horizon(η, total_steps={steps})",
        ),
        judge("θ_t ≥ ¼", least >= 0.25, f"The least θ_t is {least:.6g}", "raise beta_2 to 0.25"),
        judge(
            "β² < θ_t",
            top**2 < least,
            f"β² is {top**2:.6g} and the least θ_t is {least:.6g}",
            f"raise beta_2 above {top**2:.6g}, or lower beta_1 below √θ",
        ),
    )
