"""Several optimizers that step as one.

A `Combined` has its *members*, and a *lead*: a hidden SGD over one empty array. The lead keeps what they share, which
is `clip_norm`, the loss scale, the norm and the decision to skip, so kernels advance those as for any optimizer.

1. `_share_options` gives each member the lead's limit and scale for this step.
2. `Controller.check` checks each member's gradients, and returns its `Step`.
3. `step_together` measures all those, has `_add_up` give each the total norm, and writes all. The lead comes last.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from threading import RLock
from typing import Any

from . import backends
from .arrays.descriptors import Array, describe_one, is_array
from .engine.editing import check_has_average
from .engine.stages import Step, Totals, step_together
from .errors import CaptureError, errors_naming, shown
from .frontend import Controller
from .frontend.keys import Grads
from .frontend.members import MemberIndex, Order
from .frontend.state import ParamState, averaged_weights
from .interface import COMBINED_OPTIONS, check_assignable, check_member_agrees, is_same, refused
from .optimizer import ArrayOptimizer, Optimizer
from .options import Key, Schedule
from .options.names import key_hint
from .rules.sgd import SGD
from .saving import COMBINED, VERSION, check_type, field
from .saving.restore import Restoring
from .scaler import LossScaler
from .signals import Uninterrupted


class Combined(ArrayOptimizer):
    """Steps several optimizers as one, such as `Muon` for a model's matrices and `AdamW` for the rest.

    They share one gradient norm, one decision to skip, one loss scale and one checkpoint. A gradient that one of them
    refuses leaves all unchanged. They may be on different devices, and a shared norm or scale then synchronizes those.

    Parameters
    ----------
    *optimizers
        Optimizers with different parameters. Names stay the keys, and positions count through all of them.
    clip_norm, skip_nonfinite, grad_scale
        As for every `Optimizer`. Give them here and not to the optimizers, which then cannot be stepped alone.

    Notes
    -----
    Any other option, such as `lr`, is an attribute too. Reading it gives the first optimizer's that has it, and setting
    it sets all of theirs, or raises if they differ. For one optimizer's, go through `optimizers`.

    To leave an optimizer out of a step, leave out its gradients. A CUDA graph can capture a step on one GPU if it could
    capture each optimizer's.

    Examples
    --------
    >>> import numpy as np, optim_gpu as og
    >>> w, b = np.ones((2, 2)), np.ones(2)
    >>> opt = og.Combined(og.Muon({"w": w}), og.AdamW({"b": b}), clip_norm=1.0)
    >>> opt.step({"w": np.full((2, 2), 2.0), "b": np.array([3.0, 0.0])})
    >>> float(opt.grad_norm)
    5.0
    """

    _order: Order = ()  #: that of the parameters, where it is not the optimizers'

    def __init__(
        self,
        *optimizers: Optimizer,
        clip_norm: float | Schedule | None = None,
        skip_nonfinite: bool = False,
        grad_scale: float | Array | LossScaler | Schedule | None = None,
    ) -> None:
        if not optimizers or not all(isinstance(each, Optimizer) for each in optimizers):
            found = ", ".join(type(each).__name__ for each in optimizers) or "none"
            raise TypeError(f"optimizers: expected one or more such as og.AdamW(...), each an argument; found {found}")
        if len({*map(id, optimizers)}) < len(optimizers):
            raise ValueError("optimizers: expected each once, found one again")
        self._start(optimizers)
        shared = {"clip_norm": clip_norm, "skip_nonfinite": skip_nonfinite or isinstance(grad_scale, LossScaler)}
        for number, member in enumerate(self._members):
            member.groups.edits.check()
            if not member.engine.combined:  # Otherwise it has these from an earlier Combined.
                for name, own in _shared_options(member).items():
                    check_member_agrees(name, own, shared.get(name, grad_scale if type(own) is float else None), number)
        self._check_scopes(clip_norm)
        self._lead = _lead(self._members, clip_norm=clip_norm, skip_nonfinite=skip_nonfinite, grad_scale=grad_scale)
        self._share_options()

    def _start(self, optimizers: Sequence[Optimizer]) -> None:
        self._optimizers, self._lock = tuple(optimizers), RLock()
        self._given: dict[int, dict[str, Any]] = {}  #: by optimizer: the shared options that it last got
        self._index = MemberIndex(self._members, order=self._order)

    @property
    def optimizers(self) -> tuple[Optimizer, ...]:
        return self._optimizers

    @property
    def _controller(self) -> Controller:  # type: ignore[override]
        """The lead's, which has the shared options, the gradient norm and the decision to skip."""
        return self._lead._controller

    @property
    def _members(self) -> list[Controller]:
        return [each._controller for each in self._optimizers]

    def _current_index(self) -> MemberIndex:
        if not self._index.is_current():
            self._index = MemberIndex(self._members, order=self._order)
        return self._index

    def step(self, grads: Grads | None = None) -> None:
        """Take one step, with gradients as for `Optimizer.step`: by name, in all the parameters' order, or bound."""
        members, lead = self._members, self._lead._controller
        capturing = lead.engine.backend.capturing()
        if capturing and (lead.schedules or lead.scale_schedule or len(self._current_index().weights) > 1):
            raise CaptureError(
                "a Combined can be captured in a CUDA graph only on one GPU, and without a schedule for its own options"
            )
        with Uninterrupted(), self._exclusively():  # which also shares the options
            divided = self._divided(grads)
            if capturing:
                _upload_tables(members, lead)  # It refuses now, before any member is locked.
            for member, own in zip(members, divided, strict=True):
                if capturing and own is None:  # A capture locks a member, so all must allow it first.
                    member.check_capturable()
            steps = [_checked(member, divided[number], number) for number, member in enumerate(members)]
            self._index.check_gradients(steps)
            # The lead comes last, since it changes the loss scale. It has a gradient if the others have a norm.
            shares_norm = lead.groups.common.global_clip_norm is not None or lead.skip_nonfinite
            has_norm = shares_norm and any(step.program for step in steps)
            if has_norm or not capturing:
                bound_gradient, no_gradient = None, [None]
                steps.append(_checked(lead, bound_gradient if has_norm else no_gradient, len(members)))
            _upload_tables(members, lead)
            step_together(steps, _add_up if has_norm else None)
            for each in (*members, lead):
                each.count_step(capturing)

    def _divided(self, grads: Grads | None) -> list[Sequence[Array] | None]:
        """Each optimizer's gradients."""
        index = self._current_index()
        if grads is None:
            return [each.in_order(None) if each.groups.params.keys else [] for each in self._members]
        listed = index.keys.in_order(grads)
        return [[listed[at] for at in positions] for positions in index.positions]

    def _check_scopes(self, clip_norm: object) -> None:
        for number, each in enumerate(self._optimizers):
            if clip_norm is not None and any(group.get("clip_scope") == "array" for group in each.param_groups):
                raise ValueError(f"clip_norm: expected None beside clip_scope='array', which optimizers[{number}] has")

    def _share_options(self) -> None:
        """Give the optimizers the next step's norm limit and scale, and make their steps wait for each other's sums."""
        lead = self._controller
        limit, skips, scale = map(lead.option, COMBINED_OPTIONS)
        if isinstance(scale, LossScaler):
            scale = scale.scale
        _make_combined(lead)
        for number, member in enumerate(self._members):
            given = self._given.get(number) if member.engine.combined and member.combined_by is self._lock else None
            _make_combined(member)
            member.combined_by = self._lock
            member.steps_with_others = limit is not None or skips or scale is not None
            is_elsewhere = is_array(scale) and member.engine.backend.device != lead.engine.backend.device
            wanted = limit, skips, scale.item() if is_elsewhere else scale
            for (name, own), new in zip(_shared_options(member).items(), wanted, strict=True):
                if is_same(own, new):
                    continue
                if given and not is_same(own, given[name]):
                    raise ValueError(f"{name}: expected it as an option of Combined, found it in optimizers[{number}]")
                if name == "clip_norm" and own is None:
                    self._check_scopes(new)
                member.assign(name, new)
            self._given[number] = _shared_options(member)

    @contextmanager
    def _exclusively(self) -> Iterator[None]:
        """Keep other threads from stepping any of the optimizers, and bring their shared options up to date."""
        with self._lock, ExitStack() as stack:
            for member in self._members:
                stack.enter_context(member.lock)
            self._share_options()
            yield

    def zero_grad(self, grads: Grads | None = None) -> None:
        """Zero the given gradients, or else the bound ones."""
        for member, own in zip(self._members, self._divided(grads), strict=True):
            member.zero(own)

    add_param_group = refused("it cannot tell the group's rule; call it on one of its optimizers")

    def _owner(self, key: Key) -> tuple[Optimizer, Key]:
        places = self._current_index().places
        if key not in places:
            raise ValueError(f"key: expected a parameter's, found {shown(key)}{key_hint(key, places)}")
        number, own = places[key]
        return self._optimizers[number], own

    def replace(self, key: Key, new: Array, rows: Any = None, *, grad: Any = None) -> None:
        """Put another array in a parameter's place, as `Optimizer.replace` does."""
        owner, own = self._owner(key)
        if is_array(new):
            MemberIndex(self._members, (self._index.places[key][0], own, new))
        owner.replace(own, new, rows, grad=grad)
        self._current_index()  # The old one holds the old weights.

    def reset(self, key: Key | None = None, rows: Any = None) -> None:
        """Return state to its starting values, as `Optimizer.reset` does."""
        for owner, own in [(each, None) for each in self._optimizers] if key is None else [self._owner(key)]:
            owner.reset(own, rows)

    def release_graphs(self) -> None:
        """Declare earlier CUDA graphs dead in all the optimizers, as `Optimizer.release_graphs` does."""
        with self._lock:
            for each in (*self._optimizers, self._lead):
                each.release_graphs()

    def full_precision(self, key: Key, name: str | None = None) -> Array:
        """Return a copy of a parameter's master weights or state, as `Optimizer.full_precision` does."""
        owner, own = self._owner(key)
        return owner.full_precision(own, name)

    @contextmanager
    def averaged(self) -> Iterator[None]:
        """Put the weights' average in their place, as `Optimizer.averaged` does. Those without one stay."""
        check_has_average([member.rule for member in self._members], self.param_groups)
        with ExitStack() as stack:
            for member in self._members:
                stack.enter_context(averaged_weights(member))
            yield

    def config(self) -> dict[str, Any]:
        """The shared options as plain JSON that `from_config` takes, with each optimizer's under ``"optimizers"``.

        Each of those lists its parameters' keys under ``"keys"``.
        """
        with self._exclusively():
            shared, places, members = self._lead.config(), self._current_index().places, []
            for number, each in enumerate(self._optimizers):
                own = {name: x for name, x in each.config().items() if name not in ("skip_nonfinite", "grad_scale")}
                if shared["clip_norm"] is not None:
                    del own["clip_norm"]
                members.append(own | {"keys": [key for key, (owner, _) in places.items() if owner == number]})
            return {"type": COMBINED, **{name: shared[name] for name in COMBINED_OPTIONS}, "optimizers": members}

    def _snapshot(self, for_a_file: bool) -> dict[str, Any]:
        """Each optimizer's checkpoint stands under "optimizers", and the lead's under "joint"."""
        lead, *members = (each._snapshot(for_a_file) for each in (self._lead, *self._optimizers))
        return {"format_version": VERSION, "type": COMBINED, "joint": lead, "optimizers": members}

    def _restore(self, saved: Mapping[str, Any], source: str, options: bool, strict: bool) -> list[Key] | None:
        """Check all the parts, and only then write them."""
        with errors_naming(source):
            check_type(saved, COMBINED)
            if len(listed := field(saved, "optimizers", list)) != len(self._optimizers):
                raise ValueError(f"expected {len(self._optimizers)} optimizers, as in this one; found {len(listed)}")
            joint = field(saved, "joint", dict)
        lead, parts = Restoring(self._controller, joint, source, options, strict), []
        for number, (member, own) in enumerate(zip(self._members, listed, strict=True)):
            parts.append(Restoring(member, own, f"{source}: optimizers[{number}]", options, strict))
        with Uninterrupted():
            reset = [{*(part.write() or ())} for part in parts]
            lead.write()  # last, so that its loss scale stands
            self._given.clear()
            self._share_options()
        places = self._current_index().places
        return None if strict else [key for key, (owner, own) in places.items() if own in reset[owner]]

    @property
    def param_groups(self) -> tuple[dict[str, Any], ...]:
        """The groups of all the optimizers. To add one, call `add_param_group` on its optimizer."""
        return tuple(group for each in self._optimizers for group in each.param_groups)

    @property
    def state(self) -> Mapping[Key, ParamState]:
        """Every parameter's state by its key, as in `Optimizer.state`."""
        return {key: self._optimizers[n].state[own] for key, (n, own) in self._current_index().places.items()}

    def _option_names(self) -> Sequence[str]:
        members = self._members if "_lead" in vars(self) else []
        return [name for each in members for name in (*each.rule.attribute_names, "backend")]

    def _having(self, name: str) -> list[Controller]:
        if name in COMBINED_OPTIONS:
            return [self._controller]
        return [member for member in self._members if name in (*member.rule.attribute_names, "backend")]

    def _option(self, name: str) -> Any:
        if name == "backend":
            return next((each for each in self._optimizers if each.state), self._optimizers[0]).backend
        return self._having(name)[0].option(name)

    def _set_option(self, name: str, value: Any) -> None:
        """A value that one optimizer refuses is taken back from the others."""
        with self._lock:
            members = self._having(name)
            views = [view for each in members if name not in each.rule.fixed for view in each.groups.views]
            check_assignable(name, value, before := [view.get(name) for view in views])
            self._check_scopes(value if name == "clip_norm" else None)
            try:
                for member in members:
                    member.assign(name, self._share_of(member, {name: value})[name])
            except (TypeError, ValueError):
                for view, old in zip(views, before, strict=True):
                    if view.get(name) is not old:
                        view[name] = old
                raise
            self._controller.take_edits()

    def _share_of(self, member: Controller, options: Mapping[str, Any]) -> Mapping[str, Any]:
        """What an optimizer gets of options that are assigned to all."""
        return options

    def __repr__(self) -> str:
        return f"<{type(self).__name__}: {', '.join(map(repr, self._optimizers))}>"

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("_lock", "_given", "_index")}

    def __setstate__(self, pickled: Mapping[str, Any]) -> None:
        vars(self).update(pickled)
        self._start(self._optimizers)
        self._share_options()


def _lead(members: Sequence[Controller], **options: Any) -> Optimizer:
    """Make an optimizer of one empty array, which keeps what the others share: options, loss scale and outcome."""
    backend = next((each for each in members if each.groups.params.keys), members[0]).engine.backend
    if is_array(options["grad_scale"]):
        device = describe_one(options["grad_scale"], "grad_scale")[1].device
        backend = backend if device == backend.device else backends.for_copies(device)
    with backend.active():
        weights, grad = (backend.new((0,), "float32") for _ in range(2))
    return SGD(weights, grads=grad, backend="numpy" if backend.name == "numpy" else None, **options)


def _make_combined(member: Controller) -> None:
    if not member.engine.combined:
        member.groups.edits.check()
        member.engine.combined = True
        member.engine.drop_cache()


def _upload_tables(members: Sequence[Controller], lead: Controller) -> None:
    """If one member follows a table on the GPU, have all count replays, so that their positions stay together."""
    for member in members:
        if member.tables:
            for each in (*members, lead):
                each.upload_tables()
            return


def _shared_options(member: Controller) -> dict[str, Any]:
    values = member.groups.common.global_clip_norm, member.skip_nonfinite, member.grad_scale
    return dict(zip(COMBINED_OPTIONS, values, strict=True))


def _checked(member: Controller, grads: Sequence[Array] | None, number: int) -> Step:
    try:
        with member.engine.backend.active(capturable=grads is None):
            return member.check(grads)
    except (TypeError, ValueError) as error:
        error.add_note(f"This is about optimizers[{number}], which counts its own parameters from 0.")
        raise


def _add_up(totals: Totals) -> None:
    """Give each engine the sum of all totals. On one device that waits for nothing, and else it goes by the host."""
    (first, total), *others = totals
    if all(engine.backend.device == first.backend.device for engine, _ in others):
        with first.stage_context():
            for _, own in others:
                total += own
            for _, own in others:
                own[...] = total
        return
    total = 0
    for engine, own in totals:
        with engine.stage_context():
            total = total + engine.backend.download(own)
    for engine, own in totals:
        with engine.stage_context():
            engine.backend.upload(own, total)
