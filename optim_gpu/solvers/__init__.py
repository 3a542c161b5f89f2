"""Full-batch solvers, which decide themselves how far to step and when to stop."""

from .lbfgs import LBFGS
from .loop import Result, minimize

__all__ = ["LBFGS", "Result", "minimize"]
