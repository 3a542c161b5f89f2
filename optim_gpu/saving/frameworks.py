"""Translates the forms in which Keras, torch and DeepSpeed write an optimizer's options into ours."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ..options.naming import spellings, squeezed
from ..rule import Rule
from .spelling import Pairs, Refusals, read_flag, read_number

#: Keys that choose among a framework's implementations, and do not change its result.
_WITHOUT_EFFECT = ("foreach", "fused", "capturable", "jit_compile", "is_legacy_optimizer")
#: Keys that may stand in a configuration while they are off, and why they cannot be on.
_ONLY_IF_OFF = {
    "differentiable": "autograd cannot see into a fused step",
    "ema_overwrite_frequency": "the average is never copied into the weights",
    "gradient_accumulation_steps": "gradients are not accumulated here",
}
#: Keys that Keras's `get_config()` always writes. One or two may only be borrowed names.
_KERAS = ("name", "use_ema", "ema_momentum", "global_clipnorm", "ema_overwrite_frequency", "loss_scale_factor")


class _Items:
    """A configuration's items, from which a translation takes what it understands. A rule's own names are safe."""

    def __init__(self, rule: Rule, pairs: Pairs) -> None:
        self.items, self._ours = list(pairs), spellings(["lr", *rule.all_options], rule.aliases)

    def has(self, name: str) -> bool:
        return any(squeezed(key) == squeezed(name) for key, _ in self.items)

    def has_foreign(self, name: str) -> bool:
        return squeezed(name) not in self._ours and self.has(name)

    def take(self, name: str, default: Any = None) -> Any:
        """Keras's `clipnorm` differs from our `clip_norm` only by the underscore, so it is matched exactly."""
        for at, (key, value) in enumerate(self.items):
            if key == name == "clipnorm" or (squeezed(key) == squeezed(name) and self.has_foreign(name)):
                del self.items[at]
                return value
        return default

    def suggest(self, **options: Any) -> None:
        """A framework's defaults, for the options that the configuration leaves out."""
        self.items += [(name, value) for name, value in options.items() if not self.has(name)]


def translated(rule: Rule, pairs: Pairs, refusals: Refusals) -> Pairs:
    """The same optimizer, in keys that `from_config` knows. What has no counterpart joins `refusals`."""
    given = _Items(rule, pairs)
    if any(squeezed(key) == "params" and isinstance(value, Mapping) for key, value in given.items):
        with refusals.gathered():
            _from_deepspeed(rule, given)
    if sum(map(given.has_foreign, _KERAS)) > 2:
        with refusals.gathered():
            _from_keras(rule, given)
    for name in _WITHOUT_EFFECT:
        given.take(name)
    for name, reason in _ONLY_IF_OFF.items():
        if squeezed(value := given.take(name)) not in ("none", "null", "~", "false", "no", "off", "0"):
            refusals.append(ValueError(f"{name}: expected it to be off, since {reason}; found {value!r}"))
    return given.items


def _from_keras(rule: Rule, given: _Items) -> None:
    given.take("name")
    each, whole, scale = (given.take(name) for name in ("clipnorm", "global_clipnorm", "loss_scale_factor"))
    averaged, decay = given.take("use_ema", False), given.take("ema_momentum", 0.99)
    if read_number("clipnorm", each) is not None:
        given.items += [("clip_norm", each), ("clip_scope", "array")]
    for name, theirs, value in (("clip_norm", "global_clipnorm", whole), ("grad_scale", "loss_scale_factor", scale)):
        if read_number(theirs, value) is not None:
            given.items.append((name, value))
    if read_flag("use_ema", averaged):
        given.items.append(("ema_decay", decay))
    if "keras" not in rule.conventions and not given.has("convention"):
        raise ValueError(
            f"convention: Keras's {rule.name} is not among the conventions, and its formula may differ from ours; "
            "add convention: None to use ours with these options"
        )
    given.suggest(convention="keras")


def _from_deepspeed(rule: Rule, given: _Items) -> None:
    """DeepSpeed's Adam decouples the decay unless told otherwise, and its own kernels have no decay by default."""
    given.items += given.take("params").items()
    if rule.type in ("Adam", "AdamW"):
        mode, torchs = given.take("adam_w_mode", True), given.take("torch_adam", False)
        decoupled = read_flag("adam_w_mode", mode) or rule.type == "AdamW"
        decay = 0.01 if decoupled and read_flag("torch_adam", torchs) else 0
        given.suggest(decoupled_weight_decay=decoupled, weight_decay=decay)
    elif rule.type == "Lion":
        given.suggest(weight_decay=0)
    elif rule.type == "LAMB":
        raise ValueError(
            "params: DeepSpeed's Lamb clamps its trust ratio, unlike ours; to use ours, put the options beside type"
        )
