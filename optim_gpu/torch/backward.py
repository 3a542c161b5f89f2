"""`step_in_backward`: hooks that gather gradients as they become final, and have them stepped and freed in buckets."""

from __future__ import annotations

import gc
import math
import threading
from collections.abc import Callable, Sequence
from contextlib import ExitStack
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
from .buckets import Buckets
from .device import DeviceEngine
from .options import keys_of
from .wrappers import has_its_own_step

if TYPE_CHECKING:
    from .optimizer import FusedOptimizer

BUCKET_BYTES = 32 << 20


class StepInBackward:
    """The block, for an optimizer or for a `Combined` and its members."""

    def __init__(
        self, owner: torch.optim.Optimizer, members: Callable[[], Sequence[FusedOptimizer]], bucket_bytes: int
    ) -> None:
        """`members` gives the optimizers that step, once the block is entered."""
        self._owner, self._members = owner, members
        self._bucket_bytes = check_count("bucket_bytes", bucket_bytes, 0)
        self._lock = threading.Lock()  # Each GPU has its own thread for the backward pass.

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __enter__(self) -> None:
        members = self._members()
        self._optimizers = [*dict.fromkeys([self._owner, *members])]
        for each in members:
            each._check_may_step(is_alone=each is self._owner)
        with errors_naming("step_in_backward"):
            for each in self._optimizers:
                _check_can_step_in_parts(each)
        hooks = [(self._owner, hook) for hook in torchs._global_optimizer_pre_hooks.values()]
        hooks += [(each, hook) for each in self._optimizers for hook in each._optimizer_step_pre_hooks.values()]
        _call(hooks)
        #: The gradients that are final and not yet stepped, by optimizer and bucket, each with its stream.
        self._waiting: dict[tuple[_Member, DeviceEngine | None], dict[Tensor, Any]] = {}
        self._waiting_bytes, self._stepped = 0, set[Tensor]()
        self._streams: set[Any] = set()  #: those on which it has stepped
        with ExitStack() as cleanup, torch.no_grad():
            self._parts = [_Member(each, self._bucket_bytes) for each in members]
            for part in self._parts:
                part.optimizer._in_backward = True
                cleanup.callback(delattr, part.optimizer, "_in_backward")
                for param in filter(_is_final_at_its_hook, part.optimizer._tensors()):
                    cleanup.enter_context(param.register_post_accumulate_grad_hook(partial(self._take, part)))
            self._cleanup = cleanup.pop_all()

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
            for part in self._parts:
                part.optimizer._end_step(part.buckets)
            for each in self._optimizers:
                each._opt_called = True  # A scheduler warns without it.
            inside_out = [*self._optimizers[1:], self._owner]
            hooks = [(each, hook) for each in inside_out for hook in each._optimizer_step_post_hooks.values()]
            _call(hooks + [(self._owner, hook) for hook in torchs._global_optimizer_post_hooks.values()])

    def _progress(self) -> str:
        if not self._stepped:
            return "step_in_backward has changed no parameter. Their gradients so far are in .grad."
        count = sum(len(part.optimizer._tensors()) for part in self._parts)
        return f"step_in_backward has already stepped {len(self._stepped)} of {count} parameters, and no others."

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _take(self, part: _Member, param: Tensor) -> None:
        """Add a final gradient to its bucket. Step that once it is whole, or the fullest once all take too much."""
        if param.grad is None:
            return
        with self._lock, torch.no_grad():
            if param in self._stepped:
                raise RuntimeError(
                    f"step_in_backward: {part.label(param)} got a second gradient after its step. Run earlier backward "
                    "passes before the block, and checkpoint shared weights with use_reentrant=False"
                )
            key = part, part.buckets.bucket_of(param)
            waiting = self._waiting.setdefault(key, {})
            self._waiting_bytes += 0 if param in waiting else _bytes_of(param)
            waiting[param] = _current_stream(param)
            if key[1] and len(waiting) == len(part.buckets.members[key[1]]):
                self._step(key)
            while self._waiting and self._waiting_bytes >= self._bucket_bytes:
                self._step(max(self._waiting, key=lambda each: sum(map(_bytes_of, self._waiting[each]))))

    def _step_the_rest(self) -> None:
        """Step every gradient that is left, also one from before the block or without a hook."""
        self._waiting.clear()
        for part in self._parts:
            for param in [each for each in part.optimizer._tensors() if each.grad is not None]:
                if param in self._stepped:
                    raise RuntimeError(f"step_in_backward: {part.label(param)} got a second gradient after its step")
                self._waiting.setdefault((part, part.buckets.bucket_of(param)), {})[param] = _current_stream(param)
        with torch.no_grad():
            for key in [*self._waiting]:
                self._step(key)

    def _step(self, key: tuple[_Member, DeviceEngine | None]) -> None:
        (part, bucket), waiting = key, self._waiting.pop(key)
        if bucket is None and not self._stepped:
            _check_no_grad_scaler()
        for stream in {*waiting.values()} - {None}:
            self._streams.add(current := torch.cuda.current_stream(stream.device))
            if current != stream:
                current.wait_stream(stream)
                for grad in (shards.local(param.grad) for param, own in waiting.items() if own == stream):
                    (grad._values() if grad.is_sparse else grad).record_stream(current)
        with Uninterrupted():
            part.buckets.step_some(part.optimizer, [*waiting], part.given)
            self._stepped.update(waiting)
            for param in waiting:
                param.grad = None
        self._waiting_bytes -= sum(map(_bytes_of, waiting))


class _Member:
    """One optimizer's step under way."""

    def __init__(self, optimizer: FusedOptimizer, bucket_bytes: int) -> None:
        if getattr(optimizer._engines, "bucket_bytes", None) != bucket_bytes:
            optimizer._drop_engines()
        self.optimizer = optimizer
        self.buckets, self.given = optimizer._begin_step(None, Buckets)
        self.buckets.bucket_bytes = bucket_bytes

    def label(self, param: Tensor) -> str:
        keys = dict(zip(self.optimizer._tensors(), keys_of(self.optimizer.param_groups), strict=True))
        return f"parameter {keys[param]!r}"


def _call(hooks: list[tuple[torch.optim.Optimizer, Any]]) -> None:
    """Call step hooks as for a step without arguments."""
    for optimizer, hook in hooks:
        hook(optimizer, (optimizer,), {})


def _bytes_of(param: Tensor) -> int:
    """The size of its gradient. That of a shard is the mean over the ranks, which must all decide alike."""
    ranks = math.prod(param.device_mesh.size(axis) for axis, _ in shards.sharded_axes(param))
    return int(param.numel() * param.element_size() // ranks)


def _current_stream(param: Tensor) -> Any:
    return torch.cuda.current_stream(param.device) if param.is_cuda else None


def _is_final_at_its_hook(param: Tensor) -> bool:
    """Whether a hook gets its gradient as a step is to take it. The others wait for the end of the block."""
    if not (param.requires_grad and param.is_leaf):
        return False
    if shards.is_distributed(
        param
    ):  # FSDP2 calls the hook after its reduction, but may be uploading offloaded weights.
        return bool(shards.local(param).device.type == param.device_mesh.device_type)
    # DDP, FSDP1 and others average gradients later, and leave no mark on their parameters.
    return not (torch.distributed.is_available() and torch.distributed.is_initialized())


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


def _check_no_grad_scaler() -> None:
    """Refuse a GradScaler that is in use. Nothing leads from a gradient to its scale, so this searches the heap."""
    kinds = [torch.amp.GradScaler]
    for kind in kinds:
        kinds += kind.__subclasses__()

    def is_in_use() -> bool:
        return any(type(x) in kinds and x.is_enabled() and x._scale is not None for x in gc.get_referrers(*kinds))

    if not is_in_use():
        return
    gc.collect()  # It may be left over from an earlier run.
    if is_in_use():
        raise RuntimeError(
            "step_in_backward: an enabled GradScaler has scaled a loss, and must see all gradients before one is "
            "stepped. Train in bfloat16 or float32, and delete the scaler or make it with enabled=False"
        )
