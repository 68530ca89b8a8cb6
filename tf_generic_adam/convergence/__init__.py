"""Checks the sufficient condition for convergence of "Towards Practical Adam"."""

from tf_generic_adam.convergence._conditions import Condition, Status
from tf_generic_adam.convergence._report import (
    MAX_STEPS,
    Horizon,
    Report,
    Verdict,
    check_convergence,
)

__all__ = ["MAX_STEPS", "Condition", "Horizon", "Report", "Status", "Verdict", "check_convergence"]
