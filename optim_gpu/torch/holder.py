"""What a torch optimizer holds: `param_groups`, whose options it checks and offers as attributes, and `state`."""

from __future__ import annotations

import threading
import weakref
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from numbers import Real
from typing import TYPE_CHECKING, Any, ClassVar

import torch
from torch import Tensor

from ..engine.parameters import held_by_state
from ..errors import AveragedError, FixedOptionError
from ..interface import OptimizerBase, check_assignable
from ..options import DEFAULT, SHARED, Key, Option
from ..options.checks import non_negative
from ..options.names import no_option
from ..plan.pieces import check_matrices
from ..plan.settings import settle
from ..rule import Rule, check_rule
from ..rule.signatures import add_torch_constructor
from .entries import Param
from .global_state import first_numbers
from .options import IMPLEMENTATIONS, WHOLE, GroupValues, by_keys, checked, dicts_in, keys_of, read, storable
from .records import Records
from .tracking import WatchedState
from .wrappers import zero_under_construction

if TYPE_CHECKING:
    from .engines import Engines


class Holder(torch.optim.Optimizer, OptimizerBase):  # type: ignore[misc]
    """The base of `FusedOptimizer`'s other parts, which edit, save and step what this one holds."""

    _rule: ClassVar[Rule]
    _names: dict[str, str]  #: our options by their keys in a group
    _attribute_names: ClassVar[tuple[str, ...]]
    _held: ClassVar[dict[str, Option]]  #: the options that give state its meaning, such as `lr_in_momentum`
    #: The arguments after `lr` that are always among `defaults`, in torch's order. Those after "*" are keyword-only.
    _arguments: ClassVar[str] = ""
    _own_defaults: ClassVar[dict[str, Any]] = {}  #: what `defaults` has beside or in place of the rule's
    _aliases: ClassVar[tuple[str, ...]] = ()  #: those of the rule's that the constructor takes
    #: The options beside `lr` that torch checks only in the constructor, and that a scheduler may take below 0.
    _signed: ClassVar[tuple[str, ...]] = ("weight_decay",)
    _process_groups: ClassVar[tuple[str, ...]]  #: the arguments that take one
    _takes_other_attributes = True  # Trainers put their own on an optimizer.

    state: defaultdict[Tensor, Any]
    _engines: Engines | None  #: what the last step has cached of the groups and the state
    #: Whether the constructor has checked the groups. Lightning's wrapper derives from the class and passes on what it
    #: lacks, so this has no default.
    _built: bool
    _averaging = False  #: whether the weights hold their average
    _in_backward = False  #: whether it is within `step_in_backward`
    _in_combined = False
    _ns_group: Any = None  #: A copy has none, and gets the same results by itself.
    _zero_ref: weakref.ref[Any] | None = None  #: the ZeroRedundancyOptimizer that made it
    #: Whether a number under a group's "lr_mult" is our option, or the caller's own. None until one of them is said.
    _owns_lr_mult: bool | None = None
    #: By the ids of a group and of its first parameter, since either may be replaced: the group, and the values of
    #: `_held` that its state was made under.
    _made_under: dict[int, tuple[object, dict[str, Any]]]

    def __init_subclass__(cls, rule: Rule | None = None, renamed: Mapping[str, str] = {}, **more: Any) -> None:
        """`renamed` has our options by torch's names, where those differ."""
        super().__init_subclass__(**more)
        if rule is not None:
            check_rule(rule)
            ours = ("lr", "grad_scale", "skip_nonfinite", "differentiable", *rule.all_options)
            cls._rule = rule.signed(*cls._signed)
            cls._names = {name: name for name in ours if name not in renamed.values()} | dict(renamed)
            divides_matrices = rule.transform and "ns_group" not in cls._names
            cls._process_groups = ("process_group", "ns_group") if divides_matrices else ("process_group",)
            # `grad_scale` is the attribute that GradScaler sets.
            cls._attribute_names = (*(x for x in cls._names if x != "grad_scale"), "backend", *cls._process_groups)
            cls._held = {name: option for name, option in rule.all_options.items() if option.shapes_state}
            add_torch_constructor(cls, Holder, torch)

    def __init__(
        self,
        params: Any,
        lr: float | Tensor = DEFAULT,
        *,
        backend: str | None = None,
        process_group: Any = None,
        **options: Any,
    ) -> None:
        if not hasattr(self, "_rule"):
            raise TypeError(f"{type(self).__name__} has no rule; use a class such as AdamW, or derive one with rule=")
        if zero := zero_under_construction():
            self._zero_ref, process_group = weakref.ref(zero), process_group or zero.process_group
        SHARED["backend"].check("backend", backend)
        if "ns_group" in self._process_groups:
            self._ns_group = options.pop("ns_group", None)
        _check_process_groups(process_group, self._ns_group)
        self._backend, self._process_group, self._built = backend, process_group, False
        factor = options.get("lr_mult")
        is_one = type(factor) in (int, float) and factor == 1
        if "lr_mult" in options:
            self._settle_lr_mult(ours=factor is not None)
        if factor is None or is_one:
            options.pop("lr_mult", None)
        super().__init__(params, self._with_defaults({"lr": lr, **options}))
        # Where 1 only claims the groups' own key, it adds that to no other group, which their checkpoints would lack.
        if is_one and not any(map(has_factor, self.param_groups)):
            for group in (self.defaults, *self.param_groups):
                group.setdefault("lr_mult", factor)
        self._check_no_factor()
        first = first_numbers(self._check(self.param_groups)[0].settings)
        for group in self.param_groups:
            group.update(first | group)
        for name, value in read(self._rule, self.defaults, self._names).items():
            if name in ("lr", *self._signed) and isinstance(value, int | float):
                non_negative(name, value)
        self._adopt_state(self.state)

    def _with_defaults(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """Make `defaults`. Options that torch lacks are there only if they were given, so that the keys are torch's."""
        rule, names = self._rule, self._names
        for key in given.keys() - names.keys() - {*IMPLEMENTATIONS}:
            raise TypeError(no_option(type(self).__name__, key, names, {ours: key for key, ours in names.items()}))
        # A scheduler that cycles momentum looks for its key.
        cycled = [name for name in ("weight_decay", "betas", "momentum") if name in names]
        chosen = {key: storable(rule, key, value) for key, value in given.items() if value is not DEFAULT}
        usual = {key: self._option_in(chosen, key) for key in (*cycled, *given)}
        return usual | self._own_defaults | chosen

    def _adopt_state(self, entries: Mapping[Tensor, Any]) -> None:
        """Take these entries as the state, made under the options as they are now."""
        self._built, self._lock = True, threading.RLock()
        self._records: Records = vars(self).get("_records") or Records(self._rule)
        self.state = WatchedState.of(entries, self._drop_engines)
        self._note_held_options()
        if self._rule.global_states:
            self._records.global_state.first = first_numbers(self._check(self.param_groups)[0].settings)
            self._records.global_state.note_sizes(self.state)
        for tensor in self._tensors():
            self._records.resizing.note(tensor, entries.get(tensor, {}))

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "state" and value is not vars(self).get("state"):
            self._drop_engines()
        self._assign(name, value)

    def _drop_engines(self) -> None:
        self._engines = None

    def _tensors(self) -> list[Tensor]:
        return [tensor for group in self.param_groups for tensor in group["params"]]

    def _params(self, groups: Sequence[Mapping[str, Any]], values: Sequence[GroupValues]) -> list[Param]:
        """Join each tensor of these groups with its entry in `state`, and with its group's checked options."""
        places = [(number, tensor) for number, group in enumerate(groups) for tensor in group["params"]]
        return [
            Param(key, number, tensor, self.state.get(tensor, {}), values[number].settings, self._records)
            for key, (number, tensor) in zip(keys_of(groups), places, strict=True)
        ]

    def _current_params(self) -> list[Param]:
        self._take_in_place_edits()
        return self._params(self.param_groups, self._check(self.param_groups))

    def _take_in_place_edits(self) -> None:
        """Apply what was written into a `state_dict`, as torch.distributed.checkpoint does when it loads."""
        if self._records.in_place.take_edits():
            self._drop_engines()
            self._records.global_state.refresh(self.param_groups)
            if self._records.in_place.was_torchs:  # Its run had the defaults of the options that torch lacks.
                self._made_under = {id(group): (group, {}) for group in self.param_groups}
                self._check_held_options()

    def _check_not_averaged(self, call: str) -> None:
        if self._averaging:
            raise AveragedError.of(call)
        self._check_not_in_backward(call)

    def _check_not_in_backward(self, call: str) -> None:
        if self._in_backward:
            raise RuntimeError(f"{call}: expected it outside the block of step_in_backward, which is a step under way")

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self._check_not_in_backward("add_param_group")
        super().add_param_group(param_group)
        try:
            group = self.param_groups[-1]
            group.update({key: storable(self._rule, key, group[key]) for key in group.keys() & self._names.keys()})
            if self._built:
                self._check_last_group()
                group.update({each.name: self.param_groups[0].get(each.name) for each in self._rule.global_states})
                for tensor in group["params"]:
                    self._records.resizing.note(tensor, {})
        except Exception:
            self.param_groups.pop()
            raise

    def _check_last_group(self) -> None:
        """Check a new group beside the first alone, unless keys or the global norm are concerned. A step checks all."""
        first, last = self.param_groups[0], self.param_groups[-1]
        if has_factor(last):
            self._check_no_factor()
        has_factors = "lr_mult" in first | last or dicts_in(first) or dicts_in(last)
        if not has_factors and first.get("clip_scope", "global") == "global":
            with suppress(TypeError, ValueError):  # The whole check gives a refusal the right numbers.
                self._check([first, last])
                return
        self._check(self.param_groups)

    def _check(self, groups: list[dict[str, Any]]) -> list[GroupValues]:
        """Check some groups' tensors and options."""
        keys, seen = keys_of(groups), dict[int, Key]()
        for key, tensor in zip(keys, (tensor for group in groups for tensor in group["params"]), strict=True):
            if (first := seen.setdefault(id(tensor), key)) != key:
                raise ValueError(f"parameter {key!r}: expected each tensor once, found parameter {first!r} again")
            self._check_param(tensor, f"parameter {key!r}")
        values = self._checked_options([read(self._rule, group, self._names) for group in groups], keys)
        if self._rule.transform:
            placed = [(x, own.settings) for group, own in zip(groups, values, strict=True) for x in group["params"]]
            for key, (tensor, settings) in zip(keys, placed, strict=True):
                check_matrices(self._rule, settings.switches, tensor.shape, f"parameter {key!r}")
        return values

    def _check_param(self, param: Tensor, label: str) -> None:
        """Refuse what one of torch's classes refuses in its constructor, and not only at a step."""

    def _checked_options(self, given: list[dict[str, Any]], keys: list[Key]) -> list[GroupValues]:
        """Check each group's options, as `read` gave them."""
        try:
            given = by_keys(given, self.param_groups, self._rule)
            return checked(self._rule, given, keys, self._process_group is not None)
        except (TypeError, ValueError) as error:
            for theirs, ours in self._names.items():  # The caller knows an option by torch's name.
                error.args = (str(error).replace(f" {ours}: ", f" {theirs}: "),)
            raise

    def _settle_lr_mult(self, ours: bool) -> None:
        self._owns_lr_mult = ours
        if not ours:
            self._names = {key: name for key, name in self._names.items() if key != "lr_mult"}

    def _check_no_factor(self) -> None:
        """Refuse a factor if nobody has said whose key `lr_mult` is. mmengine and Megatron multiply it into `lr`."""
        for number, group in enumerate(self.param_groups):
            if self._owns_lr_mult is None and has_factor(group):
                raise ValueError(
                    f"param_groups[{number}]: lr_mult: found {group['lr_mult']!r}, which may be in the group's lr "
                    "already. Pass the constructor lr_mult=None to leave that key alone, or lr_mult=1 to multiply lr "
                    "by it"
                )

    def _note_held_options(self) -> None:
        self._made_under = {}
        for group in self.param_groups:
            noted = group, {name: self._option_in(group, name) for name in self._held}
            self._made_under.update(dict.fromkeys(map(id, (group, *group["params"][:1])), noted))

    def _check_held_options(self) -> None:
        """Refuse a new value for an option in `_held` where a step has made the state, and record the others."""
        for number, group in enumerate(self.param_groups):
            keys = [key for key in map(id, (group, *group["params"][:1])) if key in self._made_under]
            if keys:
                _, earlier = self._made_under[keys[0]]
                self._check_same_meaning(earlier, group, self.state, group["params"], number, loaded=False)
        self._note_held_options()

    def _check_same_meaning(
        self, earlier: Mapping[str, Any], group: Mapping[str, Any], state: Any, keys: Any, number: int, loaded: bool
    ) -> None:
        """Refuse the entries with these keys, made under the `earlier` options, if the group would misread them."""
        for name, option in self._held.items():
            if option.free_under and self._option_in(group, option.free_under):
                continue
            old, new = self._option_in(earlier, name), self._option_in(group, name)
            entries = (state.get(key) or {} for key in keys)
            if old != new and any(option.shapes_state in entry and entry.get("step", 1) for entry in entries):
                raise held_by_state(self._rule, name, old, new, f"param_groups[{number}]", loaded)

    def _option_names(self) -> tuple[str, ...]:
        return self._attribute_names if getattr(self, "_built", False) else ()

    def _option(self, name: str) -> Any:
        if name in ("backend", *self._process_groups):
            return getattr(self, f"_{name}")
        return self._option_in(self.param_groups[0], name)

    def _option_in(self, group: Mapping[str, Any], name: str) -> Any:
        """A group's option or its default, or None for a key that is left to the caller."""
        if name not in self._names:
            return None
        if name in group:
            return group[name]
        settings = settle(self._rule, {"convention": group.get("convention")})
        return settings.default_lr if name == "lr" else getattr(settings.options, self._names[name], False)

    def _shared_options(self) -> dict[str, Any]:
        """The options that a `Combined` has for all its optimizers. One that is off is None."""
        first = self.param_groups[0]
        limit = first.get("clip_norm") if first.get("clip_scope", "global") == "global" else None
        skips = first.get("skip_nonfinite") or None
        return {"clip_norm": limit, "skip_nonfinite": skips, "grad_scale": first.get("grad_scale")}

    def _set_option(self, name: str, value: Any) -> None:
        self._check_assignment(name, value)
        self._put_option(name, value)

    def _check_assignment(self, name: str, value: Any) -> None:
        if name == "convention" or name not in self._names:  # A convention's defaults are in the groups by now.
            raise FixedOptionError.of(name)
        check_assignable(name, value, [self._option_in(group, name) for group in self.param_groups])
        self._check([group | {name: storable(self._rule, name, value)} for group in self.param_groups])

    def _put_option(self, name: str, value: Any) -> None:
        """Write a checked option into every group."""
        edit = {name: storable(self._rule, name, value)}
        for group in self.param_groups:
            group.update(edit)
        if name == "lr_mult":
            self._settle_lr_mult(ours=True)
        if name in (*WHOLE, "clip_norm", "clip_scope"):  # Later groups must agree.
            self.defaults.update(edit)
        if any(each.start == name for each in self._rule.global_states):
            self._records.global_state.follow_options(self.param_groups, self._check(self.param_groups)[0].settings)


def _check_process_groups(process_group: Any, ns_group: Any) -> None:
    ranks = []
    for name, group in {"process_group": process_group, "ns_group": ns_group}.items():
        if group is not None and not isinstance(group, torch.distributed.ProcessGroup):
            raise TypeError(f"{name}: expected a ProcessGroup or None, found {type(group).__name__}")
        if process_group is not None and ns_group is not None:
            ranks.append({*torch.distributed.get_process_group_ranks(group)})
    if ranks and len(both := ranks[0] & ranks[1]) > 1:
        raise ValueError(
            f"ns_group: expected ranks that step the same parameters, but {sorted(both)} each have their own, as "
            "process_group or ZeroRedundancyOptimizer says. They divide the work already"
        )


def has_factor(group: Mapping[str, Any]) -> bool:
    """Whether a group's `lr_mult` is a number other than 1."""
    return isinstance(group.get("lr_mult"), Real) and group["lr_mult"] != 1
