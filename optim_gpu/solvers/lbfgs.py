"""The L-BFGS class: its options and its methods."""

from __future__ import annotations

import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from types import MappingProxyType
from typing import Any, Literal

import numpy as np

from ..arrays.descriptors import Array, describe_one, is_array
from ..arrays.layouts import HOST, device_name
from ..errors import CaptureError, FixedOptionError, errors_naming
from ..frontend.keys import Grads, Params, as_given, keyed_arrays, split_groups
from ..interface import refused
from ..optimizer import ArrayOptimizer
from ..options import SHARED, Key
from ..options.checks import RATE_TYPES, below_one, check_count, check_one_element, flag, within
from ..options.names import no_option
from ..signals import Uninterrupted
from . import checkpoint
from .compiled import MOST_PAIRS, passes_for
from .search import NUMBERS
from .space import Space

_OPTIONS = ("history_size", "tol", "bounds")
_FOREIGN = {"lr", *SHARED} - {"bounds", "backend"}
_NOT_HERE = "LBFGS refuses it, since its line search needs the loss, gradients and steps to agree"
_real_number = within("a real number, or an array of one", lambda _: True)


class LBFGS(ArrayOptimizer):
    """Limited-memory BFGS with bounds, for a smooth loss over a full batch (Byrd, Lu, Nocedal and Zhu, 1995).

    One step is one evaluation: it takes the loss and gradients at the current weights, and writes the next point to
    evaluate, which may be a trial of the line search. Every decision is made on the weights' device, so a step never
    synchronizes. It keeps ``2 * history_size + 2`` arrays of the weights' size. Its options are fixed at construction.

    Parameters
    ----------
    params
        float32, float64 or complex arrays, in any collection that `Optimizer` takes. A group may have its own `bounds`.
    history_size
        How many pairs of a step and its change of gradient model the curvature, up to 100.
    tol
        The run has `converged` when `residual` has fallen to `tol` times the first one.
    bounds
        ``(low, high)`` for real weights. Either may be None, a number, an array, or a dict of those by key. The
        constructor and `reset` copy the arrays, and project the weights onto the bounds.
    grads
        Fixed gradient buffers, for ``step(loss=loss)`` and for CUDA graphs.
    backend
        By default it follows the arrays.

    Examples
    --------
    >>> import numpy as np, optim_gpu as og
    >>> opt = og.LBFGS(x := np.zeros(2), bounds=(None, 2))
    >>> while not opt.done:
    ...     opt.step(2 * (x - [1, 3]), loss=np.sum((x - [1, 3]) ** 2))
    >>> x.round(5), bool(opt.converged)
    (array([1., 2.]), True)
    """

    add_param_group = refused("its pairs span all parameters; make a new LBFGS")
    replace = refused("its pairs span all parameters; make a new LBFGS")
    release_graphs = refused("a graph locks nothing in it, and takes no memory of its own")
    averaged = refused("it keeps no average")
    full_precision = refused("it takes no 16-bit weights")
    config = refused("from_config makes only rules that step without a loss")

    def __init__(
        self,
        params: Params,
        *,
        history_size: int = 10,
        tol: float = 1e-6,
        bounds: Any = None,
        grads: Grads | None = None,
        backend: Literal["cuda", "native", "numpy"] | None = None,
        **others: Any,
    ) -> None:
        history_size, tol = check_count("history_size", history_size, 1, MOST_PAIRS), below_one("tol", tol)
        self._options = {"history_size": history_size, "tol": tol, "bounds": bounds}
        _refuse(others, "LBFGS", _OPTIONS)
        named: list[tuple[Key, Array]] = []
        self._groups = []
        for group in split_groups(params):
            arrays = keyed_arrays(group, len(named))
            _refuse(group, "a group of LBFGS", ("params", "bounds"))
            named += arrays.items()
            self._groups.append({"keys": [*arrays], "bounds": group.get("bounds", bounds)})
        self._space, self._lock, self._backend = Space(named), threading.RLock(), backend
        self._grads = None if grads is None else self._space.checked(grads)[len(named) :]
        with self._space.memory.active():
            checked_bounds = self._space.read_bounds(self._groups, bounds)
            self._passes = passes_for(backend, self._space, history_size, tol, checked_bounds)
        self._restart()

    def step(self, grads: Grads | None = None, *, loss: float | Array) -> None:
        """Take the loss and gradients at the current weights, and move to the next point. Once `done`, do nothing.

        Parameters
        ----------
        grads
            One for each parameter, as for `Optimizer.step`. Without this argument the bound gradients are used.
            That of a complex array is ∂loss/∂real + i·∂loss/∂imag, as in torch.
        loss
            A number, or a one-element array. NaN or inf, here or in a gradient, shortens the step.
        """
        space, loss = self._space, self._checked_loss(loss)
        with self._lock, space.memory.active(capturable=True):
            if space.memory.capturing() and (grads is not None or not is_array(loss)):
                raise CaptureError("a step can be captured only with bound gradients, and a loss that is on the GPU")
            arrays = space.checked(self._given_or_bound(grads))
            with Uninterrupted():
                staged = space.staged(arrays)
                self._passes.step(staged, loss, grads is None)
                space.write_back(staged)

    def finish(self) -> None:
        """Put the last accepted point in place of a trial. Later steps go on with the search. It synchronizes."""
        with self._exclusively(), Uninterrupted():
            staged = self._space.staged(self._space.checked(None))
            self._passes.step(staged, None, False)
            self._space.write_back(staged)

    def reset(self) -> None:
        """Start again from the current weights, as is needed after any change to the loss. Graphs stay valid."""
        with self._exclusively():
            self._passes.put_bounds(self._space.read_bounds(self._groups, self.bounds))
            self._restart()

    def zero_grad(self, grads: Grads | None = None) -> None:
        """Zero the given gradients, or else the bound ones."""
        with self._lock, self._space.memory.active(capturable=True):
            for grad in self._space.checked(self._given_or_bound(grads), written=True)[len(self._space.keys) :]:
                grad[...] = 0

    @property
    def done(self) -> Array:
        """Whether the run has converged or can make no progress. A 0-d array, like `converged`, `residual` and `loss`.

        Each is a copy on the weights' device. Reading it does not synchronize, but taking its value does.
        """
        return self._number("done", bool)

    @property
    def converged(self) -> Array:
        """Whether `residual` has fallen to `tol` times the first one."""
        return self._number("converged", bool)

    @property
    def residual(self) -> Array:
        """The largest magnitude in the projected gradient at the last accepted point. NaN before the first step."""
        return self._number("residual")

    @property
    def loss(self) -> Array:
        """The loss at the last accepted point. NaN before the first step."""
        return self._number("loss")

    @property
    def backend(self) -> str:
        """`"cuda"`, `"native"` or `"numpy"`."""
        return self._passes.name

    @property
    def param_groups(self) -> tuple[Any, ...]:
        """Each group's `"params"` and options, which are read-only."""
        weights = dict(zip(self._space.keys, self._space.weights.owners, strict=True))
        groups = ((as_given(each["keys"], map(weights.get, each["keys"])), each["bounds"]) for each in self._groups)
        return tuple(MappingProxyType(self._options | {"params": x, "bounds": bounds}) for x, bounds in groups)

    @property
    def state(self) -> Mapping[Key, Any]:
        """By each parameter's key, `"step"`: the number of evaluations that the run has used. It synchronizes."""
        return dict.fromkeys(self._space.keys, MappingProxyType({"step": int(self._number("steps"))}))

    def _number(self, name: str, dtype: type = float) -> Array:
        with self._lock, self._space.memory.active():
            return self._passes.record[NUMBERS.index(name), ...].astype(dtype)

    def _given_or_bound(self, grads: Grads | None) -> Grads:
        if grads is None and self._grads is None:
            raise TypeError("grads: expected gradients, since none were bound with grads= in the constructor")
        return self._grads if grads is None else grads

    def _checked_loss(self, loss: Any) -> float | Array:
        if not is_array(loss):
            return _real_number("loss", loss)
        array, layout, _ = describe_one(loss, "loss")
        check_one_element("loss", layout, RATE_TYPES)
        if layout.device not in (HOST, self._space.device):
            expected = f"a number or an array on {device_name(self._space.device)}"
            raise ValueError(f"loss: expected {expected}, found one on {device_name(layout.device)}")
        return array.item() if layout.device == HOST else array

    def _restart(self) -> None:
        start = np.zeros(1, self._passes.layout)
        start["loss"] = start["residual"] = np.nan
        with self._exclusively():
            self._space.memory.upload(self._passes.record, start.view(np.float64))
            self.finish()
            if self._grads is not None:
                self._passes.bind(self._space.staged(self._space.checked(self._grads)))

    @contextmanager
    def _exclusively(self) -> Iterator[None]:
        with self._lock, self._space.memory.active():
            self._space.memory.wait()  # on both sides, since steps may run on other streams
            yield
            self._space.memory.wait()

    def _snapshot(self, for_a_file: bool) -> dict[str, Any]:
        return checkpoint.snapshot(self._passes)

    def _restore(self, saved: Mapping[str, Any], source: str, options: bool, strict: bool) -> None:
        if not flag("strict", strict):
            raise ValueError("strict: expected True, since the pairs of LBFGS span all parameters")
        with errors_naming(source):
            checkpoint.restore(self._passes, saved, flag("options", options))

    def _outcome(self, at: int) -> None:
        """Nothing is clipped or skipped, so `grad_norm` and `skipped` are None."""

    def _option_names(self) -> Sequence[str]:
        return _OPTIONS if "_options" in vars(self) else ()

    def _option(self, name: str) -> Any:
        return self._options[name]

    def _set_option(self, name: str, value: Any) -> None:
        raise FixedOptionError.of(name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _FOREIGN:
            raise AttributeError(f"{name}: {_NOT_HERE}")
        super().__setattr__(name, value)

    def __repr__(self) -> str:
        return f"<{type(self).__name__}: {len(self._space.keys)} parameters, backend {self.backend!r}>"

    def __getstate__(self) -> dict[str, Any]:
        """The constructor's arguments and a checkpoint, since the tables hold these arrays' addresses."""
        groups = [{name: group[name] for name in ("params", "bounds")} for group in self.param_groups]
        arguments = self._options | {"params": groups, "grads": self._grads, "backend": self._backend}
        attributes = {name: value for name, value in vars(self).items() if name not in ("_space", "_lock", "_passes")}
        return {"arguments": arguments, "checkpoint": self.state_dict(), "attributes": attributes}

    def __setstate__(self, pickled: Mapping[str, Any]) -> None:
        vars(self).update(pickled["attributes"])
        LBFGS.__init__(self, **pickled["arguments"])
        self.load_state_dict(pickled["checkpoint"])


def _refuse(names: Iterable[str], owner: str, known: Sequence[str]) -> None:
    """Raise if any of these options is not known."""
    for name in names:
        if name not in known:
            raise TypeError(f"{name}: {_NOT_HERE}" if name in _FOREIGN else no_option(owner, name, known))
