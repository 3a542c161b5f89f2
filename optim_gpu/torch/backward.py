"""`step_in_backward`: hooks that gather gradients as they become final, and have them stepped and freed in buckets."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from types import TracebackType
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.optim import optimizer as torchs

from ..errors import errors_naming
from ..options.checks import check_count
from ..signals import Uninterrupted
from . import shards
from .buckets import Buckets, Place
from .device import DeviceEngine, StepInputs
from .wrappers import has_its_own_step

if TYPE_CHECKING:
    from .optimizer import FusedOptimizer

BUCKET_BYTES = 32 << 20
_hooked: set[int] = set()  #: the ids of the parameters in all open blocks


@dataclass(eq=False)
class _Member:
    """One optimizer's step under way."""

    optimizer: FusedOptimizer
    buckets: Buckets
    given: StepInputs


@dataclass(eq=False)
class _Waiting:
    """Final gradients that are to be stepped together: those of one bucket, or those that have none yet."""

    member: _Member
    bucket: DeviceEngine | None
    places: list[Place] = field(default_factory=list)
    streams: list[Any] = field(default_factory=list)  #: where each gradient was made, on a GPU
    size: int = 0  #: in bytes


class StepInBackward:
    """The block, for an optimizer or for a `Combined` and its members."""

    def __init__(
        self, owner: torch.optim.Optimizer, members: Callable[[], Sequence[FusedOptimizer]], bucket_bytes: int
    ) -> None:
        """`members` gives the optimizers that step, once the block is entered."""
        self._owner, self._find_members = owner, members
        self._bucket_bytes = check_count("bucket_bytes", bucket_bytes, 0)
        self._lock = threading.Lock()  # Each GPU has its own thread for the backward pass.

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __enter__(self) -> None:
        members = self._find_members()
        self._optimizers = [*dict.fromkeys([self._owner, *members])]
        for each in members:
            each._check_may_step(is_alone=each is self._owner)
        with errors_naming("step_in_backward"):
            for each in self._optimizers:
                _check_can_step_in_parts(each)
        hooks = [(self._owner, hook) for hook in torchs._global_optimizer_pre_hooks.values()]
        _call(hooks + [(each, hook) for each in self._optimizers for hook in each._optimizer_step_pre_hooks.values()])

        self._waiting: dict[object, _Waiting] = {}  #: by their bucket, or else by their member
        self._waiting_bytes, self._final, self._stepped = 0, set[Place](), set[Place]()
        self._streams: set[Any] = set()  #: those on which it has stepped
        with ExitStack() as cleanup, torch.no_grad():
            self._members = [self._begin(each, cleanup) for each in members]
            self._cleanup = cleanup.pop_all()

    def _begin(self, optimizer: FusedOptimizer, cleanup: ExitStack) -> _Member:
        if getattr(optimizer._engines, "bucket_bytes", None) != self._bucket_bytes:
            optimizer._drop_engines()
        member = _Member(optimizer, *optimizer._begin_step(None, Buckets))
        member.buckets.bucket_bytes, optimizer._in_backward = self._bucket_bytes, True
        cleanup.callback(delattr, optimizer, "_in_backward")
        ids = {id(place.tensor) for place in member.buckets.places}
        if not _hooked.isdisjoint(ids):
            raise RuntimeError("step_in_backward: expected each parameter in one open block, found one in two")
        _hooked.update(ids)
        cleanup.callback(_hooked.difference_update, ids)
        # DDP, FSDP1 and others average gradients after the hooks, and leave no mark on their parameters.
        has_ranks = torch.distributed.is_available() and torch.distributed.is_initialized()
        for place in member.buckets.places:
            param = place.tensor
            if param.requires_grad and param.is_leaf and (place.is_reduced_early or not has_ranks):
                cleanup.callback(param.register_post_accumulate_grad_hook(partial(self._take, member, place)).remove)
        return member

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __exit__(self, kind: object, error: BaseException | None, trace: TracebackType | None) -> None:
        try:
            with self._cleanup:
                if error is None:
                    self._step_the_rest()
        except BaseException as own:
            error = own
            raise
        finally:
            for stream in self._streams:
                if (current := torch.cuda.current_stream(stream.device)) != stream:
                    current.wait_stream(stream)
            if error is not None:
                error.add_note(self._progress())
        if error is None:
            for member in self._members:
                member.optimizer._end_step(member.buckets)
            for each in self._optimizers:
                each._opt_called = True  # A scheduler warns without it.
            inside_out = [*self._optimizers[1:], self._owner]
            hooks = [(each, hook) for each in inside_out for hook in each._optimizer_step_post_hooks.values()]
            _call(hooks + [(self._owner, hook) for hook in torchs._global_optimizer_post_hooks.values()])

    def _progress(self) -> str:
        if not self._stepped:
            return "step_in_backward has changed no parameter. Their gradients so far are in .grad."
        count = sum(len(member.buckets.places) for member in self._members)
        return f"step_in_backward has already stepped {len(self._stepped)} of {count} parameters, and no others."

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _take(self, member: _Member, place: Place, param: Tensor) -> None:
        """Add a final gradient to its bucket. Step that once it is whole, or the fullest once all take too much."""
        if param.grad is None:
            return
        with self._lock:
            if place in self._final:
                raise _second_gradient(place)
            self._final.add(place)
            if not place.is_reduced_early and _is_read_elsewhere(param):
                return
            waiting = self._add(member, place)
            if waiting.bucket and len(waiting.places) == len(member.buckets.members[waiting.bucket]):
                self._step(waiting)
            while self._waiting and self._waiting_bytes >= self._bucket_bytes:
                self._step(max(self._waiting.values(), key=lambda each: each.size))

    def _add(self, member: _Member, place: Place) -> _Waiting:
        if (waiting := self._waiting.get(place.bucket or member)) is None:
            waiting = self._waiting[place.bucket or member] = _Waiting(member, place.bucket)
        waiting.places.append(place)
        waiting.streams.append(torch.cuda.current_stream(place.tensor.device) if place.tensor.is_cuda else None)
        waiting.size += place.size
        self._waiting_bytes += place.size
        return waiting

    def _step_the_rest(self) -> None:
        """Step every gradient that is left, also one from before the block or without a hook."""
        self._waiting.clear()
        for member in self._members:
            for place in member.buckets.places:
                if place.tensor.grad is not None and place in self._stepped:
                    raise _second_gradient(place)
                if place.tensor.grad is not None:
                    self._add(member, place)
                elif place in self._final and place not in self._stepped:
                    raise RuntimeError(
                        f"step_in_backward: the gradient of {place.label} was dropped before its step. The block "
                        "stands in for zero_grad too, so leave that out"
                    )
        for waiting in [*self._waiting.values()]:
            self._step(waiting)

    def _step(self, waiting: _Waiting) -> None:
        member = waiting.member
        if not self._stepped:
            member.buckets.check_no_grad_scaler()
        for stream in {*waiting.streams} - {None}:
            self._streams.add(current := torch.cuda.current_stream(stream.device))
            if current != stream:
                current.wait_stream(stream)
                made_there = [
                    place for place, own in zip(waiting.places, waiting.streams, strict=True) if own == stream
                ]
                for grad in (shards.local(place.tensor.grad) for place in made_there):
                    (grad._values() if grad.is_sparse else grad).record_stream(current)
        with Uninterrupted(), torch.no_grad():
            member.buckets.step_some(member.optimizer, waiting.places, member.given)
            self._stepped.update(waiting.places)
            for place in waiting.places:
                place.tensor.grad = None
        del self._waiting[waiting.bucket or member]
        self._waiting_bytes -= waiting.size


def _call(hooks: list[tuple[torch.optim.Optimizer, Any]]) -> None:
    """Call step hooks as for a step without arguments."""
    for optimizer, hook in hooks:
        hook(optimizer, (optimizer,), {})


def _second_gradient(place: Place) -> RuntimeError:
    return RuntimeError(
        f"step_in_backward: {place.label} got a second gradient. Run earlier backward passes before the block, and "
        "checkpoint shared weights with use_reentrant=False"
    )


def _is_read_elsewhere(param: Tensor) -> bool:
    """Whether another tensor has its memory, such as a ``param.data`` that the backward pass may still need."""
    storage = shards.local(param).untyped_storage()
    return bool(torch._C._storage_Use_Count(storage._cdata) > 2)  # The parameter and `storage` itself are two.


def _check_can_step_in_parts(optimizer: Any) -> None:
    """Refuse what needs all gradients before any is stepped."""
    if has_its_own_step(optimizer):
        raise TypeError(f"expected no step() of its own in {type(optimizer).__name__}, since that would not be called")
    if not hasattr(optimizer, "_rule"):
        return
    rule, shared = optimizer._rule, optimizer._shared_options()
    if rule.sums and rule.sums.over == "all":
        raise ValueError(f"{rule.name} needs all gradients before it can step one")
    if shared["clip_norm"] is not None:
        raise ValueError("clip_norm needs all gradients before one is stepped; use clip_scope='array' or clip_value")
    if shared["skip_nonfinite"]:
        raise ValueError("skip_nonfinite needs all gradients before one is stepped")
    if optimizer._zero_ref:
        raise ValueError("expected no optimizer of ZeroRedundancyOptimizer, whose own step sends the new weights")
    trained = (param for param in optimizer._tensors() if param.requires_grad)
    if any(torch.float16 in (param.dtype, getattr(param, "grad_dtype", None)) for param in trained):
        raise ValueError("float16 gradients need a loss scale, which must see them all before one is stepped")
