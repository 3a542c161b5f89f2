"""The base of the optimizer classes for arrays."""

from __future__ import annotations

import inspect
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, ClassVar, NoReturn

from .arrays.descriptors import Array, describe_one, is_array
from .arrays.layouts import HOST
from .engine.editing import check_has_average
from .frontend import Controller
from .frontend.groups import ParamGroups
from .frontend.keys import Grads, Params, split_groups
from .frontend.state import ParamState, States, averaged_weights, copy_of, replace_parameter, reset_state
from .frontend.watched import Edits
from .interface import OptimizerBase, check_assignable
from .options import DEFAULT, Key, Schedule, documentation
from .options.checks import Rate, flag
from .plan.settings import common_settings
from .rule import Rule, check_rule
from .rule.signatures import add_array_constructor
from .saving import configuration, file, snapshot
from .saving.restore import Restoring
from .scaler import LossScaler

#: Each rule's class by its type. Of two with one name, the later stands.
CLASSES: dict[str, type[Optimizer]] = {}


class ArrayOptimizer(OptimizerBase):
    """What `Optimizer`, `Combined` and `Sharded` share. Unless they override it, each acts on their `_controller`."""

    _controller: Controller

    @contextmanager
    def averaged(self) -> Iterator[None]:
        """Within ``with opt.averaged():``, the weights hold their average, and a step or a checkpoint is refused.

        That is the EMA of `ema_decay`, or else the rule's own, as in `ASGD` and `ScheduleFreeAdamW`. Afterwards
        the weights are restored to the bit, also after an exception. That takes a copy of them meanwhile.
        """
        check_has_average([self._controller.rule], self.param_groups)
        with averaged_weights(self._controller):
            yield

    def full_precision(self, key: Key, name: str | None = None) -> Array:
        """Return a copy of a parameter's master weights: float32 for 16-bit weights, with their remainder added.

        With `name`, return that state instead, decoded if it is int8. Synchronizes with the GPU.
        """
        controller, backend = self._controller, self._controller.engine.backend
        entry = controller.engine.state.entries[controller.groups.params.position_of(key)]
        with controller.lock, backend.active():
            backend.wait()  # on both sides, since steps may run on other streams
            copy = entry.full_precision(name, with_remainder=not controller.averaging)
            backend.wait()
        return copy

    def config(self) -> dict[str, Any]:
        """The rule's name under `"type"`, and every option, as plain JSON that `from_config` takes.

        A learning rate or scale that is an array is given by its value. A schedule must be one of `og.schedules`.

        `backend` is left out, and an array as `lr_mult` or in `bounds` is refused.
        """
        with self._controller.lock:
            return configuration(self._controller)

    def state_dict(self) -> dict[str, Any]:
        """The state as NumPy copies, with the counts, the loss scale and the options. It holds no weights."""
        with self._exclusively():
            return self._snapshot(for_a_file=False) or {}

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

        There, each group takes the saved options of its first parameter that matched, if there is one.

        An option that is a schedule, a scaler or an array in only one of the two runs keeps your setting, with a
        warning. A checkpoint with a `LossScaler` needs one here, and sets its scale even with ``options=False``. Saved
        options also apply to groups that you add later. After a CUDA graph was captured, a checkpoint with other
        options is refused.
        """
        with self._exclusively():
            return self._restore(state_dict, "state_dict", options, strict)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write `state_dict` as a safetensors file. A save that fails leaves an earlier file whole.

        It writes a temporary file in the same folder, syncs it to the disk and renames it. A new file gets the
        permissions of the umask, an existing one keeps its own, and a symbolic link is followed.
        """
        with self._exclusively():
            if saved := self._snapshot(for_a_file=True):
                file.write(path, saved)

    def load(self, path: str | os.PathLike[str], *, options: bool = True, strict: bool = True) -> list[Key] | None:
        """Restore a file that `save` wrote, as `load_state_dict` would."""
        with self._exclusively(), file.opened(path) as saved:
            return self._restore(saved, os.fspath(path), options, strict)

    @property
    def param_groups(self) -> tuple[dict[str, Any], ...]:
        """Each group's `"params"` and options. Edits are checked and applied at the next step.

        A bad edit stops every step until it is corrected. A dict given as `lr_mult` is copied, so edit the group's.
        """
        return self._controller.groups.views

    @property
    def state(self) -> Mapping[Key, ParamState]:
        """By each parameter's key: its live state arrays by name, and its count under `"step"`.

        Assigning to ``state[key][name]`` copies your values in, and allocates the state if need be. Counts lie on the
        parameters' device, so reading or assigning one synchronizes.
        """
        return States(self._controller)

    @property
    def grad_norm(self) -> Array | None:
        """The norm of the last step's gradients, unscaled and before clipping.

        A 0-d float64 array on the parameters' device, which keeps its value. Reading this does not synchronize.
        It is None unless `clip_norm` or `skip_nonfinite` is on.
        """
        return self._outcome(0)

    @property
    def skipped(self) -> Array | None:
        """Whether the last step was skipped: a 0-d bool array, and otherwise like `grad_norm`."""
        return self._outcome(1)

    def _outcome(self, at: int) -> Array | None:
        engine = self._controller.engine
        return copy_of(self._controller, engine.state.outcome[at]) if engine.cache.measured else None

    def _exclusively(self) -> AbstractContextManager[object]:
        """A context in which no other thread steps, saves or loads."""
        return self._controller.lock

    def _snapshot(self, for_a_file: bool) -> dict[str, Any] | None:
        """Take a checkpoint. One for a file may have the live arrays, and is None where another rank writes it."""
        return snapshot(self._controller, copy=not for_a_file)

    def _restore(self, saved: Mapping[str, Any], source: str, options: bool, strict: bool) -> list[Key] | None:
        return Restoring(self._controller, saved, source, options, strict).write()

    def _option_names(self) -> Sequence[str]:
        return self._controller.rule.attribute_names if "_controller" in vars(self) else ()

    def _option(self, name: str) -> Any:
        return self._controller.option(name)

    def _set_option(self, name: str, value: Any) -> None:
        with self._exclusively():
            if name not in self._controller.rule.fixed:
                check_assignable(name, value, [group.get(name) for group in self.param_groups])
            self._controller.assign(name, value)

    def __copy__(self) -> NoReturn:
        raise TypeError(f"{type(self).__name__} cannot be copied without its weights; use copy.deepcopy")


class Optimizer(ArrayOptimizer):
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

    Notes
    -----
    - The keys of nested collections are joined into names such as ``"params/dense/1"``. Gradients may be nested alike.
    - State has its parameter's dtype, or float32 for 16-bit weights, and is allocated at the first gradient.
    - `convention`, `rounding`, `state_dtype`, `complex_mode`, `flatten`, `seed`, `backend` and a `LossScaler` are fixed
      at construction. An option under which the state was made, such as `lr_in_momentum`, can change only after
      `reset`.
    - ``opt.zero_grad`` is the method, so edit that option in `param_groups`.
    - `skip_nonfinite` also skips a gradient that overflows its parameter's dtype, or would when it is unscaled. A
      skipped step still allocates the state.
    - An array as `lr_mult` or in `bounds` is fastest with its parameter's shape and layout.
    - On a GPU, threads that share an optimizer must use one stream, or order theirs.
    """

    __doc__ = f"{inspect.cleandoc(__doc__ or '')}\n\n{documentation()}"
    _rule: ClassVar[Rule]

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
        backend, scale = defaults.pop("backend", None), defaults.pop("grad_scale", None)
        skips = flag("skip_nonfinite", defaults.pop("skip_nonfinite", False)) or isinstance(scale, LossScaler)
        common, arrays = common_settings(self._rule, defaults, scale, skips), filter(is_array, (lr, scale))
        device = next((describe_one(array, "lr")[1].device for array in arrays), HOST)
        groups = ParamGroups(common, split_groups(params), defaults, Edits(), device)
        self._controller = Controller(groups, grads, scale, backend)

    def step(self, grads: Grads | None = None) -> None:
        """Take one step.

        Parameters
        ----------
        grads
            An array, a sequence in the parameters' order, or a dict by key. None, or a key left
            out, skips that parameter, and `Rows` or `Masked` steps only a part of it. Without
            this argument the bound gradients are used.
        """
        self._controller.step(self._controller.in_order(grads))

    def zero_grad(self, grads: Grads | None = None) -> None:
        """Zero the given gradients, or else the bound ones.

        The option ``zero_grad=True`` does so within the step, which is cheaper.
        """
        self._controller.zero(self._controller.in_order(grads))

    def add_param_group(self, group: Mapping[str, Any], *, grads: Grads | None = None) -> None:
        """Add parameters.

        Options that were assigned since construction do not reach the new group, unless they belong to the whole
        optimizer or there was no group yet.

        Parameters
        ----------
        group
            ``{"params": ..., **options}``. Options left out are those given to the constructor.
        grads
            The group's gradient buffers. Required if the optimizer has bound gradients, else refused.
        """
        with self._controller.lock:
            self._controller.add_group(group, grads)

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

        Notes
        -----
        `new` may have another layout or precision. Remainders, int8 state and the EMA follow their rows, and a new
        row's EMA starts from its weights at the next step. int8 state whose rows are no multiple of 16 elements passes
        through the host, and is rounded once more.

        The old state is freed when all of the new is there, so nothing changes if memory runs out. On a GPU, checking
        `rows` synchronizes.

        Examples
        --------
        >>> import numpy as np, optim_gpu as og
        >>> opt = og.SGD({"x": (x := np.zeros(3))}, momentum=0.9)
        >>> opt.step(np.array([1.0, 2.0, 3.0]))
        >>> opt.replace("x", x[[2, 2, 0]], rows=[2, -1, 0])
        >>> opt.state["x"]["momentum_buffer"]
        array([3., 0., 1.])
        """
        replace_parameter(self._controller, key, new, rows, grad)

    def reset(self, key: Key | None = None, rows: Any = None) -> None:
        """Return state to its starting values: all of it, one parameter's, or that of some of its rows.

        Without `rows`, the step count returns to 0 too. `rows` is integers, or a boolean mask.

        Schedules keep their position. Under a CUDA graph, an EMA's rows are copied from the weights at once, and not at
        the next step.
        """
        reset_state(self._controller, key, rows)

    def release_graphs(self) -> None:
        """Declare that the CUDA graphs captured so far will not be replayed again, and free what they read.

        Options, groups and parameters can then be edited again, and a new graph can be captured after an ordinary
        step. Weights, state and the schedules' position stay. Synchronizes with the GPU.
        """
        self._controller.release_graphs()

    @property
    def lr(self) -> Rate:
        """The first group's next learning rate, before `lr_mult`. Setting it sets all groups', and ends a schedule."""
        return self._controller.option("lr")

    @lr.setter
    def lr(self, lr: Rate | Schedule) -> None:
        self._set_option("lr", lr)

    @property
    def backend(self) -> str:
        """`"cuda"`, `"native"` or `"numpy"`."""
        controller = self._controller
        return (not controller.groups.params.keys and controller.backend_asked) or controller.engine.backend.name

    def __repr__(self) -> str:
        counts = f"{len(self.state)} parameters in {len(self.param_groups)} groups"
        return f"<{type(self).__name__}: {counts}, backend {self.backend!r}>"

    def __getstate__(self) -> dict[str, Any]:
        """The constructor's arguments and a checkpoint, since the engine's tables hold these arrays' addresses."""
        controller, groups = self._controller, self._controller.groups
        saved = snapshot(controller, copy=True)  # Another thread may step before pickle has read it.
        attributes = {name: value for name, value in vars(self).items() if name != "_controller"}
        return {
            "params": [group.own_options() | {"params": group.arrays()} for group in groups],
            "grads": controller.engine.bound,
            "options": groups.defaults | {"backend": controller.backend_asked, "grad_scale": controller.grad_scale},
            "checkpoint": saved,
            "attributes": attributes | {"_reordered": groups.keys.reordered},
        }

    def __setstate__(self, pickled: Mapping[str, Any]) -> None:
        # The first release pickled assignments to options as plain attributes, which would now hide the options.
        stale = self._rule.attribute_names if type(self).__module__.startswith("optim_gpu.") else ()
        vars(self).update({name: value for name, value in pickled["attributes"].items() if name not in stale})
        for options in (*pickled["params"], pickled["options"]):
            _admit_schedules(self._rule, options)
        Optimizer.__init__(self, pickled["params"], **pickled["options"])
        self._controller.groups.keys.reordered = vars(self).pop("_reordered", False)
        # The next step checks the gradients, so the state opens even if it refuses one.
        self._controller.engine.bound = pickled["grads"]
        self._restore(pickled["checkpoint"], "pickle", options=True, strict=True)


def _admit_schedules(rule: Rule, options: dict[str, Any]) -> None:
    """Make an earlier release's pickled options valid.

    They may have a schedule of which Rprop used only the start, or one that FTRL now needs a flag for.
    """
    for name in [name for name, value in options.items() if callable(value)]:
        if name in ("lr", "lr_mult") and name not in rule.schedulable:
            options[name] = options[name](0)
        elif name in rule.all_options and (flag := rule.all_options[name].free_under):
            options[flag] = True
