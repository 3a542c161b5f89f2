"""The base of the torch optimizers. `param_groups` and `state` are the truth, and an engine is a cache of them."""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor

from .. import backends
from ..backends.numpy_formats import join
from ..dtypes import computed
from ..naming import suggestion
from ..options import DEFAULT, SHARED, Key
from ..rule import REMAINDER, Rule, check_rule
from ..settings import settle
from . import shards
from .choices import SWITCHES, Choices, check_factors_are_named, read, spellings
from .run import Run
from .state import Held, conformed, state_view
from .tensors import numpy_dtype, torch_dtype, view


class _Loaded:
    """Carries a parameter's state past torch's casts, which would give it all the parameter's dtype."""

    def __init__(self, entry: dict[str, Any]) -> None:
        self.entry = entry


class Optimizer(torch.optim.Optimizer):  # type: ignore[misc]
    """What the torch optimizers share. For a rule of your own, derive a class with ``rule=``.

    They take torch's arguments, and the options that `optim_gpu.Optimizer` lists. Schedules are left to
    `torch.optim.lr_scheduler`, and loss scalers to `torch.amp.GradScaler`.

    Other Parameters
    ----------------
    foreach, fused, capturable
        Accepted, and without effect.
    differentiable
        Must be False.
    process_group
        Ranks that each hold other parameters of one model, as under ZeroRedundancyOptimizer. They then share the
        global norm and the decision to skip.
    """

    _rule: ClassVar[Rule]
    _names: ClassVar[dict[str, str]]  #: our options by their keys in a group
    #: State whose mere presence tells torch's class that a step was taken, which a skipped one was not.
    _begun_by_a_step: ClassVar[tuple[str, ...]] = ()
    _step_supports_amp_scaling = True
    _run: Run | None
    _given: object  #: the options that `_run` has taken
    _sizes: list[int]  #: and its groups' lengths

    def __init_subclass__(cls, rule: Rule | None = None, renamed: Mapping[str, str] = {}, **more: Any) -> None:
        super().__init_subclass__(**more)
        if rule is not None:
            check_rule(rule)
            cls._rule, cls._names = rule, spellings(rule, renamed)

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
        backends.check_name(backend)
        if process_group is not None and not isinstance(process_group, torch.distributed.ProcessGroup):
            raise TypeError(f"process_group: expected a ProcessGroup or None, found {type(process_group).__name__}")
        self._backend, self._process_group, self._built = backend, process_group, False
        self._run, self._lock = None, threading.RLock()
        super().__init__(params, self._with_defaults({"lr": lr, **options}))
        self._check(self.param_groups)
        self._built = True

    def _with_defaults(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """Options that torch lacks stand in a group only if they were given, so that its keys are torch's."""
        rule, names = self._rule, self._names
        for key in given.keys() - names.keys() - {*SWITCHES}:
            spelled = next((theirs for theirs, ours in names.items() if ours == key), key)
            raise TypeError(f"{type(self).__name__} has no option {key!r}{suggestion(spelled, names)}")
        settings = settle(rule, {"convention": given.get("convention")})
        usual = {"lr": settings.default_lr, **vars(settings.options)}
        # A scheduler that cycles momentum looks for its key.
        cycled = [name for name in ("weight_decay", "betas", "momentum") if name in names]
        shown = dict.fromkeys(cycled, DEFAULT) | dict(given)
        defaults = {key: usual[names[key]] if value is DEFAULT else value for key, value in shown.items()}
        if not isinstance(defaults.get("state_dtype"), str | torch.dtype | None):  # torch.load would refuse it.
            defaults["state_dtype"] = SHARED["state_dtype"].check("state_dtype", defaults["state_dtype"])
        return defaults

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Take one step, after calling `closure` if there is one, and return what that returned."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        with self._lock, torch.no_grad():
            self._step()
        return loss

    def _step(self) -> None:
        groups = self.param_groups
        params = [param for group in groups for param in group["params"]]
        grads = [param.grad for param in params]
        # GradScaler sets these two attributes for the length of a step.
        outer_scale, veto = vars(self).get("grad_scale"), vars(self).get("found_inf")
        given = [read(group, self._names) for group in groups], outer_scale is not None or veto is not None
        sizes = [len(group["params"]) for group in groups]
        run = self._run if self._run and sizes == self._sizes and self._run.fits(params, grads, self.state) else None
        self._run = None  # An error or Ctrl-C may leave it with views of tensors that are gone.
        if run is None or given != self._given:
            keys = run.keys if run else _keys(groups)
            choices = self._choices(given[0], keys)
            choices = choices._replace(whole=choices.whole._replace(scaled=choices.whole.scaled or given[1]))
            if run and choices.frame == run.choices.frame:
                run.edit(choices)
            else:
                run = Run(self._held(groups, self.state), self.state, choices, self._backend, self._process_group)
            self._given, self._sizes = given, sizes
        scale = 1 if run.choices.grad_scale is None else groups[0]["grad_scale"]
        run.step(grads, groups, scale if outer_scale is None else outer_scale * scale, veto)
        self._run = run

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        try:
            if self._built:
                self._check(self.param_groups)
        except Exception:
            self.param_groups.pop()
            raise

    def _check(self, groups: list[dict[str, Any]]) -> Choices:
        keys, seen = _keys(groups), dict[int, Key]()
        for key, param in zip(keys, (param for group in groups for param in group["params"]), strict=True):
            if (first := seen.setdefault(id(param), key)) != key:
                raise ValueError(f"parameter {key!r}: expected each tensor once, found parameter {first!r} again")
        return self._choices([read(group, self._names) for group in groups], keys)

    def _choices(self, given: list[dict[str, Any]], keys: list[Key]) -> Choices:
        if self._process_group is not None:
            check_factors_are_named(given)
        try:
            return Choices.of(self._rule, given, keys)
        except (TypeError, ValueError) as error:
            for theirs, ours in self._names.items():  # The caller knows an option by torch's name.
                error.args = (str(error).replace(f" {ours}: ", f" {theirs}: "),)
            raise

    @staticmethod
    def _held(groups: list[dict[str, Any]], state: Mapping[Tensor, Any]) -> list[Held]:
        places = [(number, param) for number, group in enumerate(groups) for param in group["params"]]
        return [Held(key, *place, state.get(place[1], {})) for key, place in zip(_keys(groups), places, strict=True)]

    @property
    def grad_norm(self) -> Tensor | None:
        """The norm of the last step's gradients, unscaled and before clipping: a 0-d float64 tensor.

        The next step overwrites it. It is None unless that step had gradients, and `clip_norm` or `skip_nonfinite`.
        """
        part = self._run and self._run.reporting
        return part.store.grad_norm if part else None

    @property
    def skipped(self) -> Tensor | None:
        """Whether the last step was skipped: a 0-d bool tensor, and otherwise like `grad_norm`."""
        part = self._run and self._run.reporting
        return part.store.skipped if part else None

    def full_precision(self, param: Tensor) -> Tensor:
        """A copy of a parameter in the precision of its steps, with what compensated rounding has kept."""
        if not any(param is each for group in self.param_groups for each in group["params"]):
            raise ValueError(f"param: expected one of this optimizer's tensors, found another {type(param).__name__}")
        weights, remainder = (shards.local(x) for x in (param.detach(), self.state.get(param, {}).get(REMAINDER)))
        if remainder is None or weights.element_size() != 2:
            return param.detach().to(torch_dtype(computed(numpy_dtype(param.dtype))), copy=True)
        weights_here, remainder_here = (each.cpu().contiguous() for each in (weights, remainder))
        joined = torch.from_numpy(join(view(weights_here).ravel(), state_view(REMAINDER, remainder_here).ravel()))
        return shards.shard_of(joined.view(weights.shape).to(weights.device), param)

    def state_dict(self) -> dict[str, Any]:
        """As torch's own. The counts are copies, in the form that torch's optimizers load."""
        with self.register_state_dict_post_hook(_with_plain_counts, prepend=True):
            saved: dict[str, Any] = super().state_dict()
        return saved

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Take up a copy of ours or of torch's. Options that it lacks stay. If it does not fit, nothing changes."""
        with self.register_load_state_dict_pre_hook(Optimizer._checked), torch.no_grad():
            super().load_state_dict(state_dict)

    def _checked(self, saved: dict[str, Any]) -> dict[str, Any]:
        live, listed = self.param_groups, saved["param_groups"]
        if [len(group["params"]) for group in listed] != [len(group["params"]) for group in live]:
            return saved  # which torch refuses
        groups = [self._merged(*pair) for pair in zip(listed, live, strict=True)]
        as_live = [group | {"params": own["params"]} for group, own in zip(groups, live, strict=True)]
        settled, state = self._check(as_live).settled, dict(saved["state"])
        numbers = (number for group in listed for number in group["params"])
        for number, held in zip(numbers, self._held(as_live, {}), strict=True):
            if entry := state.get(number):
                own = self.state.get(held.param, {})
                state[number] = _Loaded(conformed(self._rule, settled[held.group], held._replace(entry=entry), own))
        return {**saved, "state": state, "param_groups": groups}

    def _merged(self, saved: Mapping[str, Any], live: Mapping[str, Any]) -> dict[str, Any]:
        known = {*self._names, *SWITCHES, "param_names"}
        return {key: value for key, value in live.items() if key in known} | dict(saved)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_backend": self._backend, "_process_group": self._process_group}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """`load_state_dict` ends here too."""
        super().__setstate__(state)
        self._built, self._run, self._lock = True, None, threading.RLock()
        for param, entry in self.state.items():
            if isinstance(entry, _Loaded):
                self.state[param] = entry.entry


def _keys(groups: list[dict[str, Any]]) -> list[Key]:
    """The parameters' names if each has its own, else their positions."""
    count = sum(len(group["params"]) for group in groups)
    names = [name for group in groups for name in group.get("param_names", ())]
    return names if len(names) == len({*names}) == count else [*range(count)]


def _with_plain_counts(optimizer: Optimizer, saved: dict[str, Any]) -> None:
    state = saved["state"] = dict(saved["state"])
    for number, entry in state.items():
        if isinstance(entry, dict) and "step" in entry:
            count = int(entry["step"])
            dtype = torch.float32 if count <= 2**24 else torch.float64
            state[number] = entry | {"step": torch.tensor(count, dtype=dtype, device="cpu")}
            for name in () if count else entry.keys() & optimizer._begun_by_a_step:
                del state[number][name]
