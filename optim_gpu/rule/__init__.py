"""What a rule declares. Built-in rules and the user's own are declared alike."""

from .declaration import Rule, check_rule
from .parts import AVERAGE, REMAINDER, SCALES, Options, State, Sums, Tick, Transform

__all__ = ["AVERAGE", "REMAINDER", "SCALES", "Options", "Rule", "State", "Sums", "Tick", "Transform", "check_rule"]
