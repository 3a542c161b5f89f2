"""Translates the forms in which Keras, torch and DeepSpeed write an optimizer's options into ours."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ..errors import shown
from ..options.names import spellings, squeezed
from ..rule import Rule
from .spelling import Pairs, Refusals, read_flag, read_number

#: Keys that choose among a framework's implementations, and do not change its result.
_WITHOUT_EFFECT = ("foreach", "fused", "capturable", "jit_compile", "is_legacy_optimizer", "set_grad_none")
#: Keys that may stand in a configuration while they are off, and why they cannot be on.
_ONLY_IF_OFF = {
    "differentiable": "autograd cannot see into a fused step",
    "ema_overwrite_frequency": "the average is never copied into the weights",
    "gradient_accumulation_steps": "gradients are not accumulated here",
}
#: Keys that Keras's `get_config()` always writes. One or two may only be borrowed names.
_KERAS = ("name", "use_ema", "ema_momentum", "global_clipnorm", "ema_overwrite_frequency", "loss_scale_factor")
#: What Keras saves beside "class_name" and "config", to find the class and to build it.
_KERAS_RECORD = ("class_name", "config", "module", "registered_name", "build_config", "shared_object_id")
#: Where DeepSpeed's own classes have other defaults than ours. Its other types are torch's.
_DEEPSPEED: dict[str, dict[str, Any]] = {
    "Lion": {"lr": 1e-3, "betas": (0.9, 0.999), "weight_decay": 0},
    "Muon": {"lr": 0.02, "weight_decay": 0},
}


class _Items:
    """A configuration's items, from which a translation removes another framework's keys, but never the rule's own."""

    def __init__(self, rule: Rule, pairs: Pairs) -> None:
        self.items, self._ours = list(pairs), spellings(["lr", *rule.all_options], rule.aliases)

    def has(self, name: str) -> bool:
        return any(squeezed(key) == squeezed(name) for key, _ in self.items)

    def has_foreign(self, name: str) -> bool:
        return squeezed(name) not in self._ours and self.has(name)

    def take(self, name: str, default: Any = None) -> Any:
        """Remove a foreign key and return its value. Only its exact spelling tells `clipnorm` from our `clip_norm`."""
        for at, (key, value) in enumerate(self.items):
            if key == name == "clipnorm" or (squeezed(key) == squeezed(name) and self.has_foreign(name)):
                del self.items[at]
                return value
        return default

    def suggest(self, **options: Any) -> None:
        """Add a framework's defaults, for the options that the configuration leaves out."""
        stated = {self._ours.get(squeezed(key)) for key, _ in self.items}
        self.items += [(name, value) for name, value in options.items() if name not in stated]


def with_type(mapping: Mapping[Any, Any]) -> Mapping[Any, Any]:
    """Turn an optimizer that Keras has saved into its options and a "type". Any other mapping stays as it is."""
    if not (isinstance(kind := mapping.get("class_name"), str) and isinstance(mapping.get("config"), Mapping)):
        return mapping
    added = {key: value for key, value in mapping.items() if key not in _KERAS_RECORD}
    # Keras 2.11 wrote "Custom>Adam" for its own class. The keys after the type mark the options as Keras's.
    marks = {"type": kind.removeprefix("Custom>"), "name": kind, "use_ema": False, "global_clipnorm": None}
    return {**marks, **mapping["config"], **added}


def translated(rule: Rule, pairs: Pairs, refusals: Refusals) -> Pairs:
    """Translate a configuration into keys that `from_config` knows. What has no counterpart joins `refusals`."""
    given = _Items(rule, pairs)
    if any(squeezed(key) == "params" and isinstance(value, Mapping) for key, value in given.items):
        with refusals.gathered():
            _from_deepspeed(rule, given)
    is_keras_2 = given.has_foreign("name") and given.has_foreign("decay")
    if is_keras_2 or sum(map(given.has_foreign, _KERAS)) > 2:
        with refusals.gathered():
            _from_keras(rule, given)
    for name in _WITHOUT_EFFECT:
        given.take(name)
    for name, reason in _ONLY_IF_OFF.items():
        if squeezed(value := given.take(name)) not in ("none", "null", "~", "false", "no", "off", "0"):
            refusals.append(ValueError(f"{name}: expected it to be off, since {reason}; found {shown(value)}"))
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
    if given.has_foreign("decay"):
        _from_keras_2(rule, given)
    if "keras" not in rule.conventions and not given.has("convention"):
        raise ValueError(
            f"convention: Keras's {rule.name} is not among the conventions, and its formula may differ from ours; "
            "add convention: None to use ours with these options"
        )
    given.suggest(convention="keras")


def _from_keras_2(rule: Rule, given: _Items) -> None:
    """Translate Keras 2's classes that have `decay`. They add ε outside the root, except in RMSprop with momentum."""
    if decay := read_number("decay", given.take("decay")):
        raise ValueError(
            f"decay: expected 0, found {shown(decay)}. For Keras 2's falling rate, pass the schedule "
            "lambda i: lr / (1 + decay * i) as lr"
        )
    has_momentum = any(read_number("momentum", value) for key, value in given.items if squeezed(key) == "momentum")
    if rule.type in ("Adagrad", "RMSprop") and not has_momentum:
        given.suggest(eps_in_sqrt=False)


def _from_deepspeed(rule: Rule, given: _Items) -> None:
    """Translate DeepSpeed's block. By default its Adam decouples the decay, and its own kernels have none."""
    given.items += given.take("params").items()
    if rule.type in ("Adam", "AdamW"):
        mode, torchs = given.take("adam_w_mode", True), given.take("torch_adam", False)
        decoupled = read_flag("adam_w_mode", mode) or rule.type == "AdamW"
        decay = 0.01 if decoupled and read_flag("torch_adam", torchs) else 0
        given.suggest(decoupled_weight_decay=decoupled, weight_decay=decay)
    elif rule.type == "Muon":
        # These go to the Adam that it runs on other parameters, or only choose how the same iteration is computed.
        given.items = [x for x in given.items if squeezed(x[0]) not in ("adamlr", "betas", "eps", "nsmethod")]
        if (lr := given.take("muon_lr")) is not None:
            given.items = [*(item for item in given.items if squeezed(item[0]) != "lr"), ("lr", lr)]
    elif rule.type == "LAMB":
        raise ValueError(
            "params: DeepSpeed's Lamb clamps its trust ratio, unlike ours; to use ours, put the options beside type"
        )
    given.suggest(**_DEEPSPEED.get(rule.type, {}))
