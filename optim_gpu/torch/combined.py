"""Several torch optimizers that step as one."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..engine.editing import check_has_average
from ..errors import errors_naming
from ..interface import COMBINED_OPTIONS, OptimizerBase, check_assignable, check_member_agrees, refused
from ..signals import Uninterrupted
from .backward import BUCKET_BYTES, StepInBackward
from .engines import Engines, measure_and_write
from .joined import JoinedGroups, JoinedStates, assign_groups, owner_of
from .optimizer import FusedOptimizer, evaluate
from .tensors import check_apart
from .wrappers import FusedUnscaling, has_its_own_step


def _setter(name: str) -> Callable[[Combined, Any], None]:
    return lambda combined, value: combined._set_option(name, value)


class Combined(torch.optim.Optimizer, OptimizerBase):  # type: ignore[misc]
    """One `torch.optim.Optimizer` whose `param_groups` are those of several, such as `Muon` and `AdamW`.

    They share one gradient norm, one decision to skip, one loss scale and one `state_dict`, which has torch's usual
    form. So a scheduler, GradScaler or a trainer takes it like any optimizer.

    Parameters
    ----------
    *optimizers
        Optimizers of `optim_gpu.torch` with different parameters.
    clip_norm, skip_nonfinite, grad_scale
        As for every `optim_gpu.Optimizer`. Give them here, and not to the optimizers. Those then cannot step alone.

    Notes
    -----
    Options other than `grad_scale` are attributes. Reading one gives the first optimizer's that has it, and setting it
    sets all of theirs, or raises if they differ in it. For one optimizer's, go through `optimizers`.

    `OneCycleLR` and `CyclicLR` need ``cycle_momentum=False``, unless all the rules have `betas` or all have `momentum`.
    Add a group to one of `optimizers`. Existing groups may be assigned or removed in this class's `param_groups`.

    Each optimizer's step hooks run, its post-step hooks after all weights have moved. A subclass's own `step` is called
    too. Global hooks run for the `Combined`, and for such a subclass.
    """

    _step_supports_amp_scaling = FusedUnscaling()
    _takes_other_attributes = True
    config, save, load = FusedOptimizer.config, FusedOptimizer.save, FusedOptimizer.load
    add_param_group = refused("it cannot tell the group's rule; call it on one of its optimizers")

    def __init__(
        self,
        *optimizers: FusedOptimizer,
        clip_norm: float | None = None,
        skip_nonfinite: bool = False,
        grad_scale: float | Tensor | None = None,
    ) -> None:
        if not optimizers or not all(isinstance(each, FusedOptimizer) for each in optimizers):
            found = ", ".join(f"{type(each).__module__}.{type(each).__name__}" for each in optimizers) or "none"
            raise TypeError(f"optimizers: expected one or more of optim_gpu.torch, each an argument; found {found}")
        if any(each._process_group is not optimizers[0]._process_group for each in optimizers):
            raise ValueError("process_group: expected the same in all the optimizers, found different ones")
        self.optimizers = optimizers
        shared = dict(zip(COMBINED_OPTIONS, (clip_norm, skip_nonfinite, grad_scale), strict=True))
        self._check_params()
        for number, each in enumerate(optimizers):
            if not each._in_combined:  # Otherwise it has these from an earlier Combined.
                for name, own in each._shared_options().items():
                    check_member_agrees(name, float(own) if type(own) is int else own, shared[name], number)
        edited = {name: self._check_assignment(name, value) for name, value in shared.items()}
        for name, value in shared.items():
            for each in edited[name]:
                each._put_option(name, value)
        self.__setstate__({})

    def _check_params(self) -> None:
        params = [id(param) for each in self.optimizers for param in each._tensors()]
        if len({*params}) < len(params):
            raise ValueError("optimizers: expected each parameter in one of them, found one in two")
        numbered = enumerate(self.optimizers)
        check_apart([(f"a parameter of optimizers[{n}]", param) for n, each in numbered for param in each._tensors()])
        self._checked_params = params

    def _option_names(self) -> Sequence[str]:
        is_built = hasattr(self, "_checked_params")
        return [name for each in self.optimizers for name in each._option_names()] if is_built else ()

    def _option(self, name: str) -> Any:
        return getattr(self._having(name)[0], name)

    # As properties, these two also reach the optimizers from a subclass's constructor.
    clip_norm = property(lambda self: self.optimizers[0]._shared_options()["clip_norm"], _setter("clip_norm"))
    skip_nonfinite = property(
        lambda self: bool(self.optimizers[0]._shared_options()["skip_nonfinite"]), _setter("skip_nonfinite")
    )

    def _having(self, name: str) -> list[FusedOptimizer]:
        return [each for each in self.optimizers if name in each._option_names()]

    def _set_option(self, name: str, value: Any) -> None:
        """Set an option in all the optimizers that have it, or in none."""
        for each in self._check_assignment(name, value):
            each._put_option(name, value)

    def _check_assignment(self, name: str, value: Any) -> list[FusedOptimizer]:
        """Check a new value for an option, and return the optimizers that are to take it."""
        if name not in COMBINED_OPTIONS:
            edited = self._having(name)
            check_assignable(name, value, [x._option_in(group, name) for x in edited for group in x.param_groups])
        elif value is None or value is False:  # Where it is off already, the groups get no key for it.
            edited = [each for each in self.optimizers if each._shared_options()[name] is not None]
        elif name == "clip_norm" and any(group.get("clip_scope") == "array" for group in self.param_groups):
            raise ValueError("clip_norm: expected None beside clip_scope='array', which one of the optimizers has")
        else:
            edited = list(self.optimizers)
        for each in edited:
            each._check_assignment(name, value)
        return edited

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        return JoinedGroups(self.optimizers)

    @param_groups.setter
    def param_groups(self, groups: list[dict[str, Any]]) -> None:
        assign_groups(self.optimizers, list(groups))

    @property
    def state(self) -> MutableMapping[Tensor, Any]:
        return JoinedStates(self.optimizers)

    @state.setter
    def state(self, entries: Mapping[Tensor, Any]) -> None:
        parts: list[Any] = entries.parts if isinstance(entries, JoinedStates) else self._divided(entries)
        for each, part in zip(self.optimizers, parts, strict=True):
            each.state = part

    def _divided(self, by_param: Mapping[Tensor, Any]) -> list[defaultdict[Tensor, Any]]:
        """Each optimizer's share."""
        parts: list[defaultdict[Tensor, Any]] = [defaultdict(dict) for _ in self.optimizers]
        for param, value in by_param.items():
            parts[self.optimizers.index(owner_of(self.optimizers, param))][param] = value
        return parts

    @property
    def grad_norm(self) -> Tensor | None:
        """The norm of all gradients, as in `FusedOptimizer.grad_norm`."""
        return self._outcome("grad_norm")

    @property
    def skipped(self) -> Tensor | None:
        """Whether the last step was skipped, as in `FusedOptimizer.skipped`."""
        return self._outcome("skipped")

    def _outcome(self, name: str) -> Tensor | None:
        shared = self.optimizers[0]._shared_options()
        if shared["clip_norm"] is None and not shared["skip_nonfinite"]:
            return None
        found = (getattr(each, name) for each in self.optimizers)
        return next((each for each in found if each is not None), None)

    def _await_grad_scaler(self) -> None:
        for each in self.optimizers:
            each._await_grad_scaler()

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def step(self, closure: Callable[[], Any] | None = None, *, masks: Mapping[Tensor, Tensor] | None = None) -> Any:
        """Take one step with all the optimizers, as `FusedOptimizer.step` does."""
        loss = evaluate(closure)
        self._check_agreement()
        waiting = zip(self.optimizers, map(dict, self._divided(masks or {})), strict=True)
        post_hooks: list[Callable[[], None]] = []
        with Uninterrupted(), ExitStack() as stack:
            for each in self.optimizers:
                stack.enter_context(each._lock)
                for name in vars(self).keys() & {"grad_scale", "found_inf"}:  # GradScaler sets these for one step.
                    stack.callback(each.__dict__.pop, name, None)
                    each.__dict__[name] = vars(self)[name]
            _step_members(waiting, [], post_hooks)
        for hook in post_hooks:
            hook()
        return loss

    _our_step = staticmethod(step)

    def step_in_backward(self, bucket_bytes: int = BUCKET_BYTES) -> AbstractContextManager[None]:
        """Return a block that steps during a backward pass, as `FusedOptimizer.step_in_backward` does."""
        return StepInBackward(self, self._agreeing_optimizers, bucket_bytes)

    def _agreeing_optimizers(self) -> Sequence[FusedOptimizer]:
        self._check_agreement()
        return self.optimizers

    def _check_agreement(self) -> None:
        """Check that the optimizers still share their options, since anyone may have edited their groups."""
        if [id(param) for each in self.optimizers for param in each._tensors()] != self._checked_params:
            self._check_params()
        first, *others = (each._shared_options() for each in self.optimizers)
        for name, own in (item for options in others for item in options.items()):
            if own is not first[name] and (own is None or first[name] is None or own != first[name]):
                raise ValueError(f"{name}: expected {first[name]!r} in all the optimizers of a Combined, found {own!r}")
        for each in self.optimizers:
            if not each._in_combined:
                each._in_combined, each._engines = True, None

    def replace(self, param: Tensor, new: Tensor, rows: Any = None) -> None:
        """Put another tensor in a parameter's place, as `FusedOptimizer.replace` does."""
        owner_of(self.optimizers, param).replace(param, new, rows)

    def reset(self, param: Tensor | None = None, rows: Any = None) -> None:
        """Return state to its starting values, as `FusedOptimizer.reset` does."""
        for each in self.optimizers if param is None else [owner_of(self.optimizers, param)]:
            each.reset(param, rows)

    def release_graphs(self) -> None:
        """Declare earlier CUDA graphs dead in all the optimizers, as `FusedOptimizer.release_graphs` does."""
        for each in self.optimizers:
            each.release_graphs()

    def full_precision(self, param: Tensor, name: str | None = None) -> Tensor:
        """Return a copy of master weights or of state, as `FusedOptimizer.full_precision` does."""
        return owner_of(self.optimizers, param).full_precision(param, name)

    @contextmanager
    def averaged(self, model: torch.nn.Module | None = None) -> Iterator[None]:
        """Put the weights' average in their place, as `FusedOptimizer.averaged` does. Those without one stay."""
        check_has_average([each._rule for each in self.optimizers], self.param_groups)
        with ExitStack() as stack:
            for each in self.optimizers:
                stack.enter_context(each._averaged(model))
            yield

    def train(self, model: torch.nn.Module | None = None) -> None:
        """Call `train` on the optimizers that have two modes, such as `ScheduleFreeAdamW`."""
        self._change_mode("train", model)

    def eval(self, model: torch.nn.Module | None = None) -> None:
        """Call `eval` on the optimizers that have two modes."""
        self._change_mode("eval", model)

    def _change_mode(self, call: str, model: torch.nn.Module | None) -> None:
        for each in self.optimizers:
            if change := getattr(each, call, None):
                change() if model is None else change(model)

    def state_dict(self) -> dict[str, Any]:
        """The optimizers' `state_dict`s as one, with the parameters numbered through all of them."""
        for hook in self._optimizer_state_dict_pre_hooks.values():
            hook(self)
        saved = self._joined_state_dict()
        for hook in self._optimizer_state_dict_post_hooks.values():
            saved = hook(self, saved) or saved
        return saved

    def _joined_state_dict(self) -> dict[str, Any]:
        saved: dict[str, Any] = {"state": {}, "param_groups": []}
        for own in (each.state_dict() for each in self.optimizers):
            first = sum(len(group["params"]) for group in saved["param_groups"])
            saved["state"] |= {first + number: entry for number, entry in own["state"].items()}
            for group in own["param_groups"]:  # In place, as `InPlaceLoads` needs.
                group["params"][:] = [first + number for number in group["params"]]
            saved["param_groups"] += own["param_groups"]
        return saved

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load what `state_dict` returned. If it does not fit one of the optimizers, none changes."""
        saved = dict(state_dict)
        for hook in self._optimizer_load_state_dict_pre_hooks.values():
            saved = hook(self, saved) or saved
        sizes = [[len(group["params"]) for group in groups] for groups in (self.param_groups, saved["param_groups"])]
        if sizes[0] != sizes[1]:
            raise ValueError(f"param_groups: expected groups of {sizes[0]} parameters, found {sizes[1]}")
        self._load(saved)
        for hook in self._optimizer_load_state_dict_post_hooks.values():
            hook(self)

    def _load(self, saved: Mapping[str, Any]) -> None:
        listed, parts = iter(saved["param_groups"]), []
        for number, each in enumerate(self.optimizers):
            groups = [next(listed) for _ in each.param_groups]
            keys = (key for group in groups for key in group["params"] if key in saved["state"])
            parts.append({"state": {key: saved["state"][key] for key in keys}, "param_groups": groups})
            with errors_naming(f"optimizers[{number}]"), torch.no_grad():
                each._check_not_averaged("load")
                each._imported(parts[-1])
        for each, part in zip(self.optimizers, parts, strict=True):
            each.load_state_dict(part)

    def __getstate__(self) -> dict[str, Any]:
        return {"optimizers": self.optimizers}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Make the hooks, and as `defaults` the options that all have, since a scheduler cycles one of those."""
        first, *others = optimizers = state.get("optimizers") or self.optimizers
        defaults = {name: x for name, x in first.defaults.items() if all(name in each.defaults for each in others)}
        defaults["fused"] = any(each.defaults.get("fused") for each in optimizers)
        super().__setstate__({**state, "defaults": defaults})
        self._process_group = first._process_group
        self._check_params()
        self._check_agreement()


def _step_members(
    waiting: Iterator[tuple[FusedOptimizer, dict[Tensor, Tensor]]],
    checked: list[tuple[FusedOptimizer, Engines]],
    post_hooks: list[Callable[[], None]],
) -> None:
    """Check the steps of the `waiting` optimizers, with their masks, and then write them with the `checked` ones.

    A subclass may edit gradients before ``super().step()`` and weights after it, so all that is left happens there.
    """

    def check(optimizer: FusedOptimizer, masks: Mapping[Tensor, Tensor] | None) -> None:
        optimizer._check_not_averaged("step")
        with torch.no_grad():
            engines, given = optimizer._begin_step(masks)
            engines.check(given)
        checked.append((optimizer, engines))

    def check_and_go_on(optimizer: FusedOptimizer, masks: Mapping[Tensor, Tensor] | None) -> None:
        check(optimizer, masks)
        _step_members(waiting, checked, post_hooks)

    for optimizer, masks in waiting:
        args: tuple[Any, ...] = (optimizer,)
        kwargs: dict[str, Any] = {"masks": masks} if masks else {}
        if has_its_own_step(optimizer):
            optimizer._rest_of_combined_step = partial(check_and_go_on, optimizer)
            try:
                optimizer.step(**kwargs)
            finally:
                del optimizer._rest_of_combined_step
            continue
        optimizer._opt_called = True  # A scheduler warns without it.
        for hook in optimizer._optimizer_step_pre_hooks.values():
            args, kwargs = hook(optimizer, args, kwargs) or (args, kwargs)
        evaluate(args[1] if len(args) > 1 else kwargs.get("closure"))  # which a hook may have added
        check(optimizer, kwargs.get("masks"))
        post_hooks += [partial(hook, optimizer, args, kwargs) for hook in optimizer._optimizer_step_post_hooks.values()]
    written = checked.copy()
    checked.clear()  # A caller further out has nothing left to write.
    with torch.no_grad():
        measure_and_write([engines for _, engines in written])
        for optimizer, engines in written:
            optimizer._end_step(engines)
