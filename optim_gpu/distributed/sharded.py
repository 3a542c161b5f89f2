"""The optimizer that MPI ranks share."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import numpy as np

from ..arrays.descriptors import HOST, Array, c_order, copy_beside, is_aligned, is_array
from ..engine.by_key import LABELS
from ..engine.groups import Group, as_given
from ..engine.parameters import Grads, Params, split_groups
from ..engine.state import ParamState
from ..errors import errors_naming
from ..optimizer import Optimizer, engine_of
from ..options.attributes import assigned, ordinary_attribute
from ..options.checks import Rate, flag
from ..options.table import Key, Schedule
from ..saving import file
from ..saving.restore import restore
from ..saving.snapshot import snapshot
from ..signals import Uninterrupted
from . import checkpoint
from .checkpoint import Divided
from .exchange import Exchange
from .partition import Piece, divide, paired
from .ranks import Ranks, is_cuda_aware


class Sharded:
    """An optimizer whose state is divided among MPI ranks, each of which holds all the weights.

    Every rank must make it, and call its methods, in the same order. An error on one rank is raised on all.

    Parameters
    ----------
    optimizer
        A class such as `og.AdamW`.
    params
        As that class takes them, with the same shapes and values on every rank.
    comm
        An mpi4py communicator. The default is `MPI.COMM_WORLD`.
    grads
        Fixed gradient buffers, for ``step()`` without arguments.
    cuda_aware
        Whether MPI can take GPU memory. By default it is asked. Otherwise arrays pass through pinned memory.
    **options
        Those of the class.
    """

    def __init__(
        self,
        optimizer: type[Optimizer],
        params: Params,
        comm: Any = None,
        *,
        grads: Grads | None = None,
        cuda_aware: bool | None = None,
        **options: Any,
    ) -> None:
        self._ranks = ranks = Ranks(comm)
        self._pieces: list[list[Piece]] = [[] for _ in range(ranks.count)]
        self._divided: dict[Key, Divided] = {}
        self._copies: list[tuple[Array, Array]] = []  #: weights that are not in C order, and their piece
        with ranks.together():
            if not (isinstance(optimizer, type) and issubclass(optimizer, Optimizer)):
                raise TypeError(f"optimizer: expected a class such as og.AdamW, found {optimizer!r}")
            groups = split_groups(params)
            #: It takes no step, and so no memory. It checks the whole arrays, and zeroes them.
            self._whole = optimizer(groups, grads=grads, **options | {"grad_scale": None})
            if not self._whole.state:
                raise ValueError("params: expected at least one array in Sharded, found none")
            if (rule := engine_of(self._whole).rule).takes_matrices:
                raise ValueError(
                    f"optimizer: Sharded cuts arrays anywhere, and {rule.name} needs whole rows or matrices"
                )
            on_gpu = engine_of(self._whole).backend.device != HOST
            ranks.cuda_aware = on_gpu and is_cuda_aware() if cuda_aware is None else flag("cuda_aware", cuda_aware)
            self._agree_on_arrays()
            self._own = optimizer(self._divide(groups), **options)
            self._connect()

    def _agree_on_arrays(self) -> None:
        params = engine_of(self._whole).params
        for key, layout, address in zip(params.keys, params.arrays.layouts, params.arrays.addresses, strict=True):
            if layout and layout[3] != HOST and not is_aligned(address, layout[1], layout[2].itemsize):
                raise ValueError(f"parameter {key!r}: expected an array that is aligned to its dtype, found another")
        arrays = zip(params.keys, params.arrays.owners, strict=True)
        facts = [
            ("optimizer", params.common.rule.type),
            ("the groups' sizes", [len(each.keys) for each in params.groups]),
        ]
        facts += [(f"parameter {at}", (key, each.shape, each.dtype.name)) for at, (key, each) in enumerate(arrays)]
        self._ranks.agree([*facts, *_options(self._whole)])

    def _divide(self, groups: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
        """The last groups of the whole optimizer, with this rank's pieces for parameters."""
        params = engine_of(self._whole).params
        added, weights = params.groups[-len(groups) :], params.arrays.owners
        sizes = {params.positions[key]: weights[params.positions[key]].size for each in added for key in each.keys}
        kinds = [_kind(each, weights[params.positions[key]]) for each in added for key in each.keys]
        runs = {at: [(0, 0)] * self._ranks.count for at in sizes}
        for rank, pieces in enumerate(divide(sizes, kinds, self._ranks.count, len(params.groups) - len(added))):
            self._pieces[rank] += pieces
            for at, start, stop in pieces:
                runs[at][rank] = start, stop
        self._divided |= {params.keys[at]: Divided(weights[at].shape, runs[at]) for at in sizes}
        return [
            {**given, "params": as_given(each.keys, [self._piece(key) for key in each.keys])}
            for given, each in zip(groups, added, strict=True)
        ]

    def _piece(self, key: Key) -> Array:
        params, backend = engine_of(self._whole).params, engine_of(self._whole).backend
        array, (start, stop) = params.arrays.owners[params.positions[key]], self._divided[key].runs[self._ranks.own]
        if array.flags.c_contiguous:
            return array.reshape(-1)[start:stop]
        with backend.active():
            (piece,) = backend.allocate([c_order((stop - start,), array.dtype, backend.device)], 0)
            self._copies += paired(array, start, piece)
        return piece

    def _connect(self) -> None:
        state, layouts = engine_of(self._own).state, [*filter(None, engine_of(self._whole).params.arrays.layouts)]
        state.combine = self._ranks.combine
        state.first_indices = {at: start for at, start, _ in self._pieces[self._ranks.own]}
        with state.backend.active():
            self._exchange = Exchange(self._ranks, state.backend, self._pieces, layouts)
        self._ranks.agree(_options(self._own))

    def step(self, grads: Grads | None = None) -> None:
        """Take one step with the average of all ranks' gradients, and leave all with the same weights.

        A parameter's gradient may be None only on every rank at once.
        """
        with Uninterrupted():
            self._step(grads)

    def _step(self, grads: Grads | None) -> None:
        engine, backend = engine_of(self._own), engine_of(self._own).backend
        weights = engine_of(self._whole).params.arrays.owners
        with self._ranks.together(), backend.active():
            engine.refresh(scheduled=True)
            zeroed = engine.written
            given = engine_of(self._whole).checked(engine_of(self._whole).in_order(grads), zeroed)
            for at in given.selections:
                key = engine.params.keys[at]
                raise ValueError(
                    f"gradient of parameter {key!r}: expected a dense one, since Sharded cannot divide Rows or Masked"
                )
            absent = [key for key, grad in zip(engine.params.keys, given.owners, strict=True) if grad is None]
            self._ranks.agree([("the parameters without a gradient", absent), *_options(self._own)])

            self._exchange.average(given.owners)
            for source, piece in self._copies:
                piece[...] = source
            pairs = zip(given.owners, self._exchange.averaged, strict=True)
            engine.step([None if grad is None else piece for grad, piece in pairs])
            for target, piece in self._copies:
                target[...] = piece
            if any(zeroed):
                self._whole.zero_grad([grad if on else None for grad, on in zip(given.owners, zeroed, strict=True)])
        with backend.active():
            self._exchange.gather(weights)

    def zero_grad(self, grads: Grads | None = None) -> None:
        """Zero this rank's gradients, or else the bound ones. It needs no other rank."""
        self._whole.zero_grad(grads)

    def add_param_group(self, group: Mapping[str, Any], *, grads: Grads | None = None) -> None:
        """Add parameters, as `Optimizer.add_param_group` does."""
        before, ranks = self._whole, self._ranks
        try:
            with ranks.together():
                self._whole = self._with_own_options(before)
                self._whole.add_param_group(group, grads=grads)
                self._agree_on_arrays()
        except Exception:
            self._whole = before
            raise
        with ranks.together():
            self._own.add_param_group(*self._divide([group]))
            self._connect()

    def _with_own_options(self, whole: Optimizer) -> Optimizer:
        """Edits and checkpoints reach only the optimizer that steps."""
        engine_of(self._own).refresh()
        own, engine = engine_of(self._own).params, engine_of(whole)
        pairs = zip(own.groups, engine.params.groups, strict=True)
        groups = [group.remaking() | {"params": arrays.arrays()} for group, arrays in pairs]
        return type(whole)(groups, grads=engine.bound, **own.defaults | {"backend": whole.backend})

    def full_precision(self, key: Key, name: str | None = None) -> Array:
        """As `Optimizer.full_precision`: the whole array, on every rank."""
        backend, rule = engine_of(self._own).backend, engine_of(self._own).rule
        with self._ranks.together(), backend.active():
            for source, piece in self._copies:
                piece[...] = source
            own = self._own.full_precision(key, name)
            self._ranks.agree([("the array", (key, name))])
            divided = self._divided[key] if name is None else self._divided[key].of_state(rule, name)
            return (
                copy_beside(own, checkpoint.joined(self._ranks, backend.download(own), divided, None))
                if divided
                else own
            )

    def state_dict(self) -> dict[str, Any]:
        """A plain optimizer's `state_dict`, whole on every rank. `save` needs that much memory on one rank only."""
        with self._ranks.together():
            return self._joined(None)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Rank 0 writes the file that a plain optimizer would."""
        with self._ranks.together():
            saved = self._joined(0)
            if self._ranks.own == 0:
                file.write(path, saved)

    def _joined(self, root: int | None) -> dict[str, Any]:
        saved = snapshot(engine_of(self._own), copy=False)
        checkpoint.join(saved, engine_of(self._own).rule, self._divided, self._ranks, root)
        return saved

    def load_state_dict(self, state_dict: Mapping[str, Any], *, options: bool = True) -> None:
        """Load the state of a plain optimizer, or of any number of ranks. Each rank passes all of it."""
        with self._ranks.together():
            self._restore(state_dict, "state_dict", options)

    def load(self, path: str | os.PathLike[str], *, options: bool = True) -> None:
        """As `load_state_dict`, from a file that every rank can read."""
        with self._ranks.together(), file.opened(path) as saved:
            self._restore(saved, os.fspath(path), options)

    def _restore(self, saved: Mapping[str, Any], source: str, options: bool) -> None:
        with errors_naming(source):
            own = checkpoint.own_pieces(saved, engine_of(self._own).rule, self._divided, self._ranks.own)

        def agree() -> None:
            steps = [(f"step of parameter {key!r}", own["state"][key]["step"]) for key in self._divided]
            self._ranks.agree([("the checkpoint's calls", own["calls"]), *steps])

        restore(engine_of(self._own), own, source, options, agree)

    def config(self) -> dict[str, Any]:
        """As `Optimizer.config`."""
        return self._own.config()

    @property
    def param_groups(self) -> tuple[dict[str, Any], ...]:
        """The groups, which every rank must edit alike. Their `"params"` are this rank's pieces."""
        return self._own.param_groups

    @property
    def state(self) -> Mapping[Key, ParamState]:
        """This rank's pieces of the state, which are 1-d and may be empty."""
        return self._own.state

    @property
    def lr(self) -> Rate:
        return self._own.lr

    @lr.setter
    def lr(self, lr: Rate | Schedule) -> None:
        with self._ranks.together():
            self._own.lr = lr

    @property
    def grad_norm(self) -> Array | None:
        """The norm of the averaged gradients, on every rank."""
        return self._own.grad_norm

    @property
    def skipped(self) -> Array | None:
        return self._own.skipped

    @property
    def backend(self) -> str:
        return self._own.backend

    def _option_names(self) -> tuple[str, ...]:
        return engine_of(self._own).rule.attribute_names if "_exchange" in vars(self) else ()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._own, name) if name in self._option_names() else ordinary_attribute(super(), name)

    def __setattr__(self, name: str, value: Any) -> None:
        if not assigned(self, name, value, self._set_option, strict=True):
            super().__setattr__(name, value)

    def _set_option(self, name: str, value: Any) -> None:
        with self._ranks.together():
            setattr(self._own, name, value)

    def __repr__(self) -> str:
        return f"<Sharded: rank {self._ranks.own} of {self._ranks.count}, {self._own!r}>"

    def __reduce__(self) -> NoReturn:
        raise TypeError("Sharded cannot be copied or pickled by one rank; use state_dict or save")


def _kind(group: Group, weights: Array) -> object:
    settings = group.settings
    return weights.dtype, settings.switches.states, settings.options.rounding, settings.options.state_dtype


def _options(optimizer: Optimizer) -> list[tuple[str, Any]]:
    """The values that the next step uses. One on a GPU is not read."""

    def plain(number: Any) -> object:
        return "a GPU array" if is_array(number) and not isinstance(number, np.ndarray) else float(np.ravel(number)[0])

    params = engine_of(optimizer).params
    facts = [
        ("skip_nonfinite", params.common.switches.skip_nonfinite),
        ("grad_scale", plain(engine_of(optimizer).state.grad_scale)),
    ]
    for number, group in enumerate(params.groups):
        options = {**vars(group.options), "lr": plain(group.options.lr)}
        if group.own.arrays:
            raise ValueError(
                f"{LABELS[next(iter(group.own.arrays))[0]]}: expected numbers, since Sharded cannot divide an array"
            )
        if "lr_mult" in group.watched:
            options["lr_mult"] = [group.own.factors.get(key, 1.0) for key in group.keys]
        if group.own.limits:
            options["bounds"] = [group.own.limits.get(key) for key in group.keys]
        facts += [(f"{name} of param_groups[{number}]", value) for name, value in options.items()]
    return facts
