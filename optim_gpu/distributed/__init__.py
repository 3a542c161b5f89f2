"""An optimizer whose state is divided among MPI ranks. It needs the extra ``mpi``."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any, NoReturn

import numpy as np

from ..arrays.descriptors import Array, copy_beside, is_array
from ..arrays.layouts import HOST, c_order, is_aligned
from ..backends.base import STEPS
from ..engine.parameters import Group
from ..engine.per_parameter import LABELS
from ..frontend import Controller
from ..frontend.keys import Grads, Params, as_given, split_groups
from ..frontend.state import reset_state
from ..interface import refused
from ..optimizer import ArrayOptimizer, Optimizer
from ..options import Key
from ..options.checks import flag
from ..saving import snapshot
from ..saving.restore import Restoring
from ..signals import Uninterrupted
from . import checkpoint
from .checkpoint import Divided
from .exchange import Exchange, Piece, divide, paired
from .ranks import Ranks, is_cuda_aware

__all__ = ["Sharded"]


class Sharded(ArrayOptimizer):
    """An optimizer whose state is divided among MPI ranks, each of which holds all the weights.

    Every rank must make it, and call its methods, in the same order. An error on one rank is raised on all.
    `zero_grad` and `config` need no other rank. `state` and the groups' ``"params"`` are this rank's 1-d pieces.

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

    Notes
    -----
    It refuses `replace`, `Rows`, `Masked`, arrays as `lr_mult` or in `bounds`, copying and pickling. Call it from one
    thread. For `load`, every rank must be able to read the file, and `state_dict` gathers the whole state on every
    rank.

    If ranks differ in their shapes, options or None gradients, all raise before anything is written. The weights'
    values, and an `lr` or `grad_scale` that is a GPU array, are not compared. Only a failure within the step, such as a
    lack of memory, can leave some ranks' pieces stepped. Open MPI 5, MPICH and Cray's MPI say whether they are
    CUDA-aware.

    With N ranks and P parameters, let w be the bytes of a weight, and g those of a summed gradient: 4, or 8 for
    float64. Each rank then has:

    - about 1/N of the state, since cuts fall on multiples of 16 elements;
    - P·g/N bytes of averaged gradients, and a copy of its piece of any weights that are not in C order;
    - a buffer of at most 16 MiB, and at most twice that in pinned memory. Each array is copied into and out of it on
      its own, which on a GPU is a launch each way;
    - P·(g + w)·(N − 1)/N bytes to send in a step, where an all-reduce would send 2·P·g·(N − 1)/N;
    - a collective for each 16 MiB of gradients and of weights, and two small ones. A norm adds two more, and so do the
      sums of LAMB, LARS and Prodigy.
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
            #: It takes no step, and so no memory. It checks the whole arrays, and zeroes their gradients.
            self._unsharded = optimizer(groups, grads=grads, **options | {"grad_scale": None})
            if not self._whole.groups.params.keys:
                raise ValueError("params: expected at least one array in Sharded, found none")
            if (rule := self._whole.rule).takes_matrices:
                raise ValueError(
                    f"optimizer: Sharded cuts arrays anywhere, and {rule.name} needs whole rows or matrices"
                )
            if rule.proximal:
                raise ValueError(f"optimizer: Sharded only adds up over ranks, and {rule.name} needs a maximum")
            self._backend = self._whole.engine.backend
            on_gpu = self._backend.device != HOST
            ranks.cuda_aware = on_gpu and is_cuda_aware() if cuda_aware is None else flag("cuda_aware", cuda_aware)
            self._agree_on_arrays()
            self._local = optimizer(self._divide(groups), **options)  #: It steps this rank's pieces.
            self._controller = self._local._controller
            self._connect()

    lr, backend = Optimizer.lr, Optimizer.backend

    @property
    def _whole(self) -> Controller:
        return self._unsharded._controller

    @property
    def _weights(self) -> Sequence[Array]:
        return self._whole.groups.params.arrays.owners

    def _agree_on_arrays(self) -> None:
        params = self._whole.groups.params
        for at, (layout, address) in enumerate(zip(params.arrays.layouts, params.arrays.addresses, strict=True)):
            if layout and layout.device != HOST and not is_aligned(address, layout.strides, layout.dtype.itemsize):
                raise ValueError(f"{params.label(at)}: expected an array that is aligned to its dtype, found another")
        facts = [("optimizer", params.rule.type), ("the groups' sizes", [len(each.keys) for each in params.groups])]
        facts += [(f"parameter {at}", (params.keys[at], x.shape, x.dtype.name)) for at, x in enumerate(self._weights)]
        self._ranks.agree([*facts, *_options(self._whole)])

    def _divide(self, groups: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
        """Divide the last groups of the whole optimizer. Return them with this rank's pieces for parameters."""
        params, weights = self._whole.groups.params, self._weights
        added = params.groups[-len(groups) :]
        sizes = {at: weights[at].size for each in added for at in each.positions}
        kinds = [_kind(each, weights[at]) for each in added for at in each.positions]
        runs = {at: [(0, 0)] * self._ranks.count for at in sizes}
        for rank, pieces in enumerate(divide(sizes, kinds, self._ranks.count, len(params.groups) - len(added))):
            self._pieces[rank] += pieces
            for at, start, stop in pieces:
                runs[at][rank] = start, stop
        self._divided |= {params.keys[at]: Divided(weights[at].shape, runs[at]) for at in sizes}
        pieces_of = {at: self._piece(weights[at], *runs[at][self._ranks.own]) for at in sizes}
        return [
            {**given, "params": as_given(each.keys, map(pieces_of.get, each.positions))}
            for given, each in zip(groups, added, strict=True)
        ]

    def _piece(self, array: Array, start: int, stop: int) -> Array:
        if array.flags.c_contiguous:
            return array.reshape(-1)[start:stop]
        with self._backend.active():
            (piece,) = self._backend.allocate([c_order((stop - start,), array.dtype, self._backend.device)], 0)
            self._copies += paired(array, start, piece)
        return piece

    def _connect(self) -> None:
        engine, layouts = self._controller.engine, [*filter(None, self._whole.groups.params.arrays.layouts)]
        engine.combined, engine.join_shards = True, self._ranks.combine
        engine.state.first_indices = {at: start for at, start, _ in self._pieces[self._ranks.own]}
        with self._backend.active():
            self._exchange = Exchange(self._ranks, self._backend, self._pieces, layouts)
        self._ranks.agree(_options(self._controller))

    def _take_pieces(self) -> None:
        """Bring the pieces that are copies up to date with their weights."""
        for source, piece in self._copies:
            piece[...] = source

    def _publish_pieces(self) -> None:
        """Give every rank's weights the values of all ranks' pieces."""
        with self._backend.active():
            for target, piece in self._copies:
                target[...] = piece
            self._exchange.gather(self._weights)

    def step(self, grads: Grads | None = None) -> None:
        """Take one step with the average of all ranks' gradients, and leave all with the same weights.

        A parameter's gradient may be None only on every rank at once.
        """
        own, params = self._controller, self._controller.groups.params
        with Uninterrupted():
            with self._ranks.together(), self._backend.active():
                own.take_edits()
                own.follow_schedules()
                zeroed = own.engine.cache.zeroed
                given = self._whole.engine.checked_gradients(self._whole.in_order(grads), zeroed)
                for at in given.selections:
                    reason = "since Sharded cannot divide Rows or Masked"
                    raise ValueError(f"gradient of {params.label(at)}: expected a dense one, {reason}")
                absent = [key for key, grad in zip(params.keys, given.owners, strict=True) if grad is None]
                self._ranks.agree([("the parameters without a gradient", absent), *_options(own)])

                self._exchange.average(given.owners)
                self._take_pieces()
                pairs = zip(given.owners, self._exchange.averaged, strict=True)
                own.step([None if grad is None else piece for grad, piece in pairs])
                if any(zeroed):
                    self._whole.zero([x if on else None for x, on in zip(given.owners, zeroed, strict=True)])
            self._publish_pieces()

    def zero_grad(self, grads: Grads | None = None) -> None:
        """Zero this rank's gradients, or else the bound ones. It needs no other rank."""
        self._whole.zero(self._whole.in_order(grads))

    def add_param_group(self, group: Mapping[str, Any], *, grads: Grads | None = None) -> None:
        """Add parameters, as `Optimizer.add_param_group` does."""
        before = self._unsharded
        try:
            with self._ranks.together():
                self._unsharded = self._unsharded_with_own_options()
                self._unsharded.add_param_group(group, grads=grads)
                self._agree_on_arrays()
        except Exception:
            self._unsharded = before
            raise
        with self._ranks.together():
            self._local.add_param_group(*self._divide([group]))
            self._connect()

    def _unsharded_with_own_options(self) -> Optimizer:
        """Make the whole optimizer again, since edits and checkpoints reach only the one that steps."""
        self._controller.take_edits()
        pairs = zip(self._controller.groups, self._whole.groups, strict=True)
        groups = [own.own_options() | {"params": whole.arrays()} for own, whole in pairs]
        options = self._controller.groups.defaults | {"backend": self._local.backend}
        return type(self._unsharded)(groups, grads=self._whole.engine.bound, **options)

    replace = refused("its state is cut without regard to rows; make a new one, and load with strict=False")
    release_graphs = refused("its steps cannot be captured in a CUDA graph")

    def reset(self, key: Key | None = None, rows: Any = None) -> None:
        """Return all state, or one parameter's, to its starting values. It takes no `rows`."""
        with self._ranks.together(), self._backend.active():
            if rows is not None:
                raise ValueError("rows: expected None, since Sharded cuts its state without regard to rows")
            self._ranks.agree([("the parameter to reset", key)])
            self._take_pieces()
            reset_state(self._controller, key, None, self._ranks.add_up)

    @contextmanager
    def averaged(self) -> Iterator[None]:
        """Put the whole average into every rank's weights, as `Optimizer.averaged` does. All ranks must enter it."""
        with self._ranks.together(), self._backend.active():
            self._take_pieces()
        with ExitStack() as stack:
            stack.callback(self._publish_pieces)  # once the pieces are restored
            with self._ranks.together():
                stack.enter_context(self._local.averaged())
            self._publish_pieces()
            yield

    def full_precision(self, key: Key, name: str | None = None) -> Array:
        """Return a copy of a parameter's master weights or state, whole on every rank."""
        with self._ranks.together(), self._backend.active():
            self._take_pieces()
            own = self._local.full_precision(key, name)
            self._ranks.agree([("the array", (key, name))])
            divided = self._divided[key] if name is None else self._divided[key].of_state(self._controller.rule, name)
            if not divided:
                return own
            return copy_beside(own, checkpoint.joined(self._ranks, self._backend.download(own), divided, None))

    def config(self) -> dict[str, Any]:
        """The options as plain JSON, as `Optimizer.config` gives them."""
        return self._local.config()

    def _exclusively(self) -> AbstractContextManager[object]:
        return self._ranks.together()

    def _snapshot(self, for_a_file: bool) -> dict[str, Any] | None:
        """It is a plain optimizer's. Only rank 0 gathers one for a file."""
        saved = snapshot(self._controller, copy=False)
        checkpoint.join(saved, self._controller.rule, self._divided, self._ranks, 0 if for_a_file else None)
        return None if for_a_file and self._ranks.own else saved

    def _restore(self, saved: Mapping[str, Any], source: str, options: bool, strict: bool) -> list[Key] | None:
        """Each rank reads the checkpoint of a plain optimizer, or of any number of ranks, and takes its pieces."""
        cut = partial(checkpoint.own_pieces, rule=self._controller.rule, params=self._divided, rank=self._ranks.own)
        checked = Restoring(self._controller, saved, source, options, strict, self._weights, cut)
        steps = zip(self._divided, checked.state.counts[:, STEPS].tolist(), strict=True)
        facts = [(f"step of parameter {key!r}", step) for key, step in steps]
        self._ranks.agree([("the checkpoint's calls", checked.state.calls), *facts])
        with self._backend.active():
            self._take_pieces()
        return checked.write()

    def __repr__(self) -> str:
        return f"<Sharded: rank {self._ranks.own} of {self._ranks.count}, {self._local!r}>"

    def __reduce__(self) -> NoReturn:
        raise TypeError("Sharded cannot be copied or pickled by one rank; use state_dict or save")

    __copy__ = __reduce__


def _kind(group: Group, weights: Array) -> object:
    settings = group.settings
    return weights.dtype, settings.switches.states, settings.options.rounding, settings.options.state_dtype


def _options(controller: Controller) -> list[tuple[str, Any]]:
    """The values that the next step uses, for the ranks to compare. One on a GPU is not read."""

    def plain(number: Any) -> object:
        return "a GPU array" if is_array(number) and not isinstance(number, np.ndarray) else float(np.ravel(number)[0])

    params = controller.groups.params
    facts = [("skip_nonfinite", controller.skip_nonfinite), ("grad_scale", plain(params.grad_scale))]
    for number, group in enumerate(params.groups):
        options = {**vars(group.options), "lr": plain(group.options.lr)}
        for operand, _ in group.by_key.arrays:
            raise ValueError(f"{LABELS[operand]}: expected numbers, since Sharded cannot divide an array")
        if "lr_mult" in group.varying:
            options["lr_mult"] = [group.by_key.factors.get(key, 1.0) for key in group.keys]
        if group.by_key.limits:
            options["bounds"] = [group.by_key.limits.get(key) for key in group.keys]
        facts += [(f"{name} of param_groups[{number}]", value) for name, value in options.items()]
    return facts
