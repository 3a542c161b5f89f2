"""The base of the stateful optimizers."""

from __future__ import annotations

import inspect
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, ClassVar, NoReturn

from . import backends
from .arrays.descriptors import HOST, Array, describe_one, is_array
from .engine import averaging, changing
from .engine.assignment import assign, check_assignable, option
from .engine.edits import Edits
from .engine.engine import Engine
from .engine.parameters import Grads, Parameters, Params, check_keyed, split_groups
from .engine.state import ParamState, StateStore, when_made
from .errors import shown
from .options.attributes import assigned, ordinary_attribute
from .options.checks import Rate, flag
from .options.table import DEFAULT, SHARED, Key, Schedule, documentation
from .plan.settings import common_settings
from .rule import Rule, check_rule
from .rule.signatures import add_array_constructor
from .saving import file
from .saving.config import configuration
from .saving.restore import restore
from .saving.snapshot import snapshot
from .scaler import LossScaler

#: Each rule's class by its type. Of two with one name, the later stands.
CLASSES: dict[str, type[Optimizer]] = {}
_MADE_ANEW = ("_backend_asked", "_state", "_engine")


class Optimizer:
    """The base class of `SGD`, `Adam` and the other optimizers. For a rule of your own, derive one with ``rule=``.

    An optimizer updates the arrays that it was given, in place. Threads that step, save, load
    or assign options take turns.

    Every option is an attribute too. Reading it gives the first group's, and setting it sets every group's.
    Where the groups differ, setting it raises: edit `param_groups` then.

    Parameters
    ----------
    params
        An array, arrays in an iterable or a dict, which may be nested, (name, array) pairs, or a list of groups.
        With ``[]``, groups are added later by `add_param_group`.
    lr
        The learning rate: a number, a schedule, or a one-element array on the parameters' device.
    grads
        Fixed gradient buffers, for ``step()`` without arguments.
    """

    __doc__ = f"{inspect.cleandoc(__doc__ or '')}\n\n{documentation()}"
    _rule: ClassVar[Rule]
    _backend_asked: str | None
    _reordered = False  #: by `from_config`

    def __init_subclass__(cls, rule: Rule | None = None, **more: Any) -> None:
        super().__init_subclass__(**more)
        if rule is not None:
            check_rule(rule)
            cls._rule, CLASSES[rule.type] = rule, cls
            add_array_constructor(cls, Params, Grads, LossScaler)

    def __init__(
        self, params: Params, lr: Rate | Schedule = DEFAULT, *, grads: Grads | None = None, **options: Any
    ) -> None:
        if not hasattr(self, "_rule"):
            raise TypeError(f"{type(self).__name__} has no rule; use a class such as og.Adam, or derive one with rule=")
        defaults = {name: value for name, value in {"lr": lr, **options}.items() if value is not DEFAULT}
        self._backend_asked, scale = defaults.pop("backend", None), defaults.pop("grad_scale", None)
        skips = flag("skip_nonfinite", defaults.pop("skip_nonfinite", False)) or isinstance(scale, LossScaler)
        common, arrays = common_settings(self._rule, defaults, scale, skips), filter(is_array, (lr, scale))
        device = next((describe_one(array, "lr")[1][3] for array in arrays), HOST)
        parameters = Parameters(common, split_groups(params), defaults, Edits(self._rule.held_by), device)
        self._start(parameters, grads, scale, None)

    def _start(self, parameters: Parameters, grads: Grads | None, scale: Any, earlier: StateStore | None) -> None:
        """The first array tells the device. Until there is one, a backend only stands in."""
        if parameters.keys or parameters.device != HOST:
            backend = backends.choose(self._backend_asked, parameters.device, self._rule)
        else:
            SHARED["backend"].check("backend", self._backend_asked)
            backend = backends.for_copies(HOST)
        state = StateStore(self._rule, backend, scale, earlier)
        self._engine, self._state = (
            Engine(parameters, state, None if grads is None else parameters.in_order(grads)),
            state,
        )
        if state.scaler and state.scaling:
            state.scaler._attach(state.backend, state.scaling)

    def step(self, grads: Grads | None = None) -> None:
        """Take one step.

        Parameters
        ----------
        grads
            An array, a sequence in the parameters' order, or a dict by key. None, or a key left
            out, skips that parameter, and `Rows` or `Masked` steps only a part of it. Without
            this argument the bound gradients are used.
        """
        self._engine.step(self._in_order(grads))

    def zero_grad(self, grads: Grads | None = None) -> None:
        """Zero the given gradients, or else the bound ones.

        The option ``zero_grad=True`` does so within the step, which is cheaper.
        """
        self._engine.zero(self._in_order(grads))

    def add_param_group(self, group: Mapping[str, Any], *, grads: Grads | None = None) -> None:
        """Add parameters.

        Parameters
        ----------
        group
            ``{"params": ..., **options}``. Options left out are those given to the constructor.
        grads
            The group's gradient buffers. Required if the optimizer has bound gradients, else refused.
        """
        engine = self._engine
        engine.params.edits.check()
        if engine.bound is not None and grads is None:
            raise ValueError("grads: expected the new group's buffers, since the optimizer is bound; found None")
        if engine.bound is None and grads is not None:
            raise ValueError("grads: expected None, since the optimizer was made without grads=")
        if engine.params.keys:
            with self._state.lock:
                return engine.add(group, grads)
        engine.refresh()
        with engine.params.adding([group]):
            self._start(engine.params, grads, engine.grad_scale, engine.state)

    def replace(self, key: Key, new: Array, rows: Any = None, *, grad: Any = None) -> None:
        """Put another array in a parameter's place, as when points are pruned or split. The step count stays.

        Parameters
        ----------
        key
            The parameter's name or position.
        new
            The array that is stepped from now on.
        rows
            For each row of `new`, the old row whose state it takes, or -1 for starting state. Rows may repeat,
            and a boolean mask keeps its rows.
            Without `rows`, the state is kept if the shape is the same, and starts afresh otherwise.
        grad
            The new gradient buffer, if the optimizer has bound gradients.

        Examples
        --------
        >>> import numpy as np, optim_gpu as og
        >>> opt = og.SGD({"x": (x := np.zeros(3))}, momentum=0.9)
        >>> opt.step(np.array([1.0, 2.0, 3.0]))
        >>> opt.replace("x", x[[2, 2, 0]], rows=[2, -1, 0])
        >>> opt.state["x"]["momentum_buffer"]
        array([3., 0., 1.])
        """
        changing.replace(self._engine, key, new, rows, grad)

    def reset(self, key: Key | None = None, rows: Any = None) -> None:
        """Return state to its starting values: all of it, one parameter's, or that of some of its rows.

        Without `rows`, the step count returns to 0 too. `rows` is integers, or a boolean mask.
        """
        changing.reset(self._engine, key, rows)

    @contextmanager
    def averaged(self) -> Iterator[None]:
        """Within ``with opt.averaged():``, the weights hold their average, and a step or a checkpoint is refused.

        That is the EMA of `ema_decay`, or else the rule's own, as in `ASGD` and `ScheduleFreeAdamW`. Afterwards
        the weights are restored to the bit, also after an exception. That takes a copy of them meanwhile.
        """
        averaging.check_averaging([self._rule], averaging.has_ema(self._engine))
        with averaging.averaged(self._engine):
            yield

    def full_precision(self, key: Key, name: str | None = None) -> Array:
        """Return a copy of a parameter's master weights: float32 for 16-bit weights, with their remainder added.

        With `name`, return that state instead, decoded if it is int8. Synchronizes with the GPU.
        """
        at = changing.position_of(self._engine, key)
        if name is not None:
            made = [each.name for each in self._rule.all_states if each.name in self._state[key]]
            if name not in made:
                raise ValueError(f"name: expected one of {made}, found {shown(name)}; {when_made(name)}")
        with self._state.lock:
            weights = self._engine.params.arrays.owners[at]
            return self._state.full_precision(at, weights, name, with_remainder=not self._engine.averaging)

    def config(self) -> dict[str, Any]:
        """The rule's name under `"type"`, and every option, as plain JSON that `from_config` takes.

        A learning rate or scale that is an array is given by its value. A schedule must be one of `og.schedules`.
        """
        with self._state.lock:
            return configuration(self._engine)

    def state_dict(self) -> dict[str, Any]:
        """The state as NumPy copies, with the counts, the loss scale and the options. It holds no weights."""
        return snapshot(self._engine, copy=True)

    def load_state_dict(
        self, state_dict: Mapping[str, Any], *, options: bool = True, strict: bool = True
    ) -> list[Key] | None:
        """Restore what `state_dict` returned. If it does not fit, raise ValueError and change nothing.

        State is copied into the arrays that exist, and reset where the checkpoint has none. A
        schedule stays, and an `lr` or scale that is an array is written in place.

        The saved options replace this optimizer's, with a warning if you chose others. With
        ``options=False`` they are ignored, and the state is converted to this optimizer's formats. State that
        would mean something else under this optimizer's options, as with another `lr_in_momentum`, is refused.

        With ``strict=False``, the parameters whose key and shape match are loaded, and saved ones that this
        optimizer lacks are ignored. The rest is reset, and a list of its keys is returned.
        """
        with self._state.lock:
            return restore(self._engine, state_dict, "state_dict", options, strict=strict)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write `state_dict` as a safetensors file. A save that fails leaves an earlier file whole."""
        with self._state.lock:
            file.write(path, snapshot(self._engine, copy=False))

    def load(self, path: str | os.PathLike[str], *, options: bool = True, strict: bool = True) -> list[Key] | None:
        """Restore a file that `save` wrote, as `load_state_dict` would."""
        with self._state.lock, file.opened(path) as saved:
            return restore(self._engine, saved, os.fspath(path), options, strict=strict)

    @property
    def param_groups(self) -> tuple[dict[str, Any], ...]:
        """Each group's `"params"` and options. Edits are checked and applied at the next step."""
        return self._engine.params.views

    @property
    def state(self) -> Mapping[Key, ParamState]:
        """By each parameter's key: its live state arrays by name, and its count under `"step"`."""
        return self._state

    @property
    def lr(self) -> Rate:
        """The first group's next learning rate, before `lr_mult`. Setting it sets all groups', and ends a schedule."""
        return option(self._engine, "lr")

    @lr.setter
    def lr(self, lr: Rate | Schedule) -> None:
        self._set_option("lr", lr)

    @property
    def grad_norm(self) -> Array | None:
        """The norm of the last step's gradients, unscaled and before clipping.

        A 0-d float64 array on the parameters' device, which keeps its value. Reading this does not synchronize.
        It is None unless `clip_norm` or `skip_nonfinite` is on.
        """
        return self._state.copy_of(self._state.outcome[0]) if self._engine.measured else None

    @property
    def skipped(self) -> Array | None:
        """Whether the last step was skipped: a 0-d bool array, and otherwise like `grad_norm`."""
        return self._state.copy_of(self._state.outcome[1]) if self._engine.measured else None

    @property
    def backend(self) -> str:
        """`"cuda"`, `"native"` or `"numpy"`."""
        return (not self._state and self._backend_asked) or self._state.backend.name

    def __repr__(self) -> str:
        counts = f"{len(self._engine.params.keys)} parameters in {len(self._engine.params.groups)} groups"
        return f"<{type(self).__name__}: {counts}, backend {self.backend!r}>"

    def __copy__(self) -> NoReturn:
        raise TypeError(f"{type(self).__name__} cannot be copied without its weights; use copy.deepcopy")

    def __getstate__(self) -> dict[str, Any]:
        """The constructor's arguments and a checkpoint, since the engine's tables hold these arrays' addresses."""
        engine = self._engine
        saved = snapshot(engine, copy=True)  # Another thread may step before pickle has read it.
        return {
            "params": [group.remaking() | {"params": group.arrays()} for group in engine.params.groups],
            "grads": engine.bound,
            "options": engine.params.defaults | {"backend": self._backend_asked, "grad_scale": engine.grad_scale},
            "checkpoint": saved,
            "attributes": {name: value for name, value in vars(self).items() if name not in _MADE_ANEW},
        }

    def __setstate__(self, pickled: Mapping[str, Any]) -> None:
        # The first release pickled assignments to options as plain attributes, which would now hide the options.
        stale = self._rule.attribute_names if type(self).__module__.startswith("optim_gpu.") else ()
        vars(self).update({name: value for name, value in pickled["attributes"].items() if name not in stale})
        for options in (*pickled["params"], pickled["options"]):
            _admit_schedules(self._rule, options)
        Optimizer.__init__(self, pickled["params"], **pickled["options"])
        self._engine.bound = pickled["grads"]  # The next step checks them, so the state opens even if it refuses one.
        restore(self._engine, pickled["checkpoint"], "pickle")

    def _option_names(self) -> tuple[str, ...]:
        return self._rule.attribute_names if "_engine" in vars(self) else ()

    def __getattr__(self, name: str) -> Any:
        return option(self._engine, name) if name in self._option_names() else ordinary_attribute(super(), name)

    def __setattr__(self, name: str, value: Any) -> None:
        if not assigned(self, name, value, self._set_option, strict=True):
            super().__setattr__(name, value)

    def _set_option(self, name: str, value: Any) -> None:
        with self._state.lock:
            check_assignable([self._engine], name, value)
            assign(self._engine, name, value)

    def __dir__(self) -> list[str]:
        return sorted({*super().__dir__(), *self._option_names()})

    def _in_order(self, grads: Grads | None) -> Sequence[Array] | None:
        if self._reordered:
            check_keyed(grads)
        return self._engine.in_order(grads)


def _admit_schedules(rule: Rule, options: dict[str, Any]) -> None:
    """Earlier pickles may have a schedule of which Rprop used only the start, or one that FTRL now needs a flag for."""
    for name in [name for name, value in options.items() if callable(value)]:
        if name in ("lr", "lr_mult") and name not in rule.schedulable:
            options[name] = options[name](0)
        elif name in rule.all_options and (flag := rule.all_options[name].free_under):
            options[flag] = True


def engine_of(optimizer: Optimizer) -> Engine:
    """For the layers above."""
    return optimizer._engine
