"""The base of the stateful optimizers."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

from . import backends
from .arrays import Array
from .checks import check_rate
from .engine import Engine
from .groups import Group, check_factors
from .options import Key, Rate
from .parameters import Grads, Parameters, Params, split_groups
from .rule import Rule
from .state import ParamState, StateStore


class Optimizer:
    """What `SGD`, `Adam` and the other classes share. Make one of those, not this.

    An optimizer updates the arrays that it was given, in place. It is not safe to call one
    optimizer from two threads at once.
    """

    def __init__(self, rule: Rule, params: Params, grads: Grads | None, options: Mapping[str, Any]) -> None:
        self._defaults = dict(options)
        backend = self._defaults.pop("backend", None)
        parameters = Parameters(rule).extended(split_groups(params), self._defaults)
        if isinstance(by_name := self._defaults.get("lr_mult"), Mapping):
            self._defaults["lr_mult"] = check_factors(by_name, parameters.keys, "this optimizer")
        # Later groups inherit the defaults, so they must be valid even if no group uses them yet.
        Group(rule, 0, {}, self._defaults, {}, set()).refresh(parameters.device)
        state = StateStore(rule, backends.choose(backend, parameters.device))
        self._take(parameters, state, None if grads is None else parameters.in_order(grads))

    def step(self, grads: Grads | None = None) -> None:
        """Take one step.

        Parameters
        ----------
        grads
            An array, a sequence in the parameters' order, or a dict by key. None, or a key left
            out, skips that parameter. Without this argument the bound gradients are used.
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
        if engine.bound is not None and grads is None:
            raise ValueError("grads: expected the new group's buffers, since the optimizer is bound; found None")
        if engine.bound is None and grads is not None:
            raise ValueError("grads: expected None, since the optimizer was made without grads=")
        engine.refresh()
        parameters = engine.params.extended([group], self._defaults)
        bound = None if engine.bound is None else [*engine.bound, *parameters.in_order(grads, len(engine.bound))]
        self._take(parameters, engine.state, bound)

    @property
    def param_groups(self) -> tuple[dict[str, Any], ...]:
        """Each group's `"params"` and options. Edits are checked and applied at the next step."""
        return self._views

    @property
    def state(self) -> Mapping[Key, ParamState]:
        """By each parameter's key: its live state arrays by name, and its count under `"step"`."""
        return self._engine.state

    @property
    def lr(self) -> Rate:
        """The first group's next rate, before `lr_mult`. Setting it sets every group's."""
        return self._views[0]["lr"]

    @lr.setter
    def lr(self, lr: Rate) -> None:
        lr = check_rate(lr, self._engine.params.device)
        for view in self._views:
            view["lr"] = lr

    @property
    def backend(self) -> str:
        """`"cuda"` or `"numpy"`."""
        return self._engine.state.backend.name

    def __repr__(self) -> str:
        counts = f"{len(self._engine.params.keys)} parameters in {len(self._views)} groups"
        return f"<{type(self).__name__}: {counts}, backend {self.backend!r}>"

    def __getstate__(self) -> NoReturn:
        # A copy would inherit tables of addresses, and so step the original's arrays.
        raise TypeError(f"{type(self).__name__} cannot be copied or pickled")

    def _take(self, parameters: Parameters, state: StateStore, bound: Sequence[Array] | None) -> None:
        self._engine = Engine(parameters, state, bound)
        self._views = tuple(group.view for group in parameters.groups)
        state.positions = parameters.positions

    def _in_order(self, grads: Grads | None) -> Sequence[Array] | None:
        if grads is not None:
            return self._engine.params.in_order(grads)
        if self._engine.bound is None:
            raise TypeError("grads: expected gradients, since the optimizer was made without grads=; found None")
        return None
