"""Edits between steps: `replace`, `reset` and the average in place of the weights. The engine's module does them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..engine import editing
from ..engine.per_parameter import PerParameter
from ..plan.checks import check_state_dtype
from ..plan.settings import Settings
from ..rule.parts import AVERAGE, REMAINDER, SCALES
from . import shards, wrappers
from .counts import HostCounts
from .entries import Param
from .global_state import first_numbers
from .holder import Holder
from .memory import entry_of
from .options import dicts_in, rekeyed
from .tensors import check_readable, check_steppable, device_number, layout_of, on_stream, tensor_over, view


class Editing(Holder):
    """The methods of `FusedOptimizer` that read or change weights and state between steps."""

    def replace(self, param: Tensor, new: Tensor, rows: Any = None) -> None:
        """Put another tensor in a parameter's place, with state for its rows as in `optim_gpu.Optimizer.replace`."""
        with self._editing("replace", param) as (old,):
            if new is not param and any(new is each for each in self._tensors()):
                raise ValueError("new: expected each tensor once, found one of this optimizer's other parameters")
            _check_new(old, new)
            group = self.param_groups[old.group]
            _carry_over(old, new, rows, group)
            group["params"][[each is param for each in group["params"]].index(True)] = new
            if self.state.pop(param, None):
                self.state[new] = old.entry
            for options in (self.defaults, *self.param_groups):
                if any(param in by_key for by_key in dicts_in(options, self._rule)):
                    options.update(rekeyed(options, lambda key: new if key is param else key, self._rule))

    def reset(self, param: Tensor | None = None, rows: Any = None) -> None:
        """Return state to its starting values, as in `optim_gpu.Optimizer.reset`."""
        if param is None and rows is not None:
            raise ValueError("param: expected the parameter that the rows belong to, found None")
        with self._editing("reset", param) as chosen:
            for each in chosen:
                _restart(each, rows)
            if rows is None:
                self._records.graphs.restart({id(each.tensor) for each in chosen})
            if param is None and chosen:
                shared = self._records.global_state
                shared.first = first_numbers(chosen[0].settings)
                shared.write(self.param_groups, shared.first)

    def release_graphs(self) -> None:
        """Declare that the CUDA graphs captured so far will not be replayed again, and free what they read.

        A new graph can be captured after an ordinary step. Synchronizes with the GPU if there was a graph.
        """
        with self._lock:
            records, entries = self._records, list(self.state.values())
            if not records.graphs:
                return
            records.graphs.wait()
            records.copies.unmoved(entries, HostCounts.of(entries))  # This notes which copies the replays have moved.
            records.graphs.clear()
            records.global_state.refresh(self.param_groups)
            self._drop_engines()

    @contextmanager
    def _editing(self, call: str, param: Tensor | None) -> Iterator[list[Param]]:
        """A block that changes the state of one parameter, or with None of all. The next step makes new engines."""
        self._check_not_averaged(call)
        groups, shared = self.param_groups, self._records.global_state
        with self._lock, torch.no_grad():
            if param is not None:
                self._check_is_ours(param)
            chosen = [each for each in self._current_params() if param is None or each.tensor is param]
            self._drop_engines()
            self._records.count_copies.end_loan()
            if param is not None:
                shared.follow_sizes(groups, self.state)
            with editing.keeping_proportions(self._rule, self._total_magnitude, partial(shared.scale, groups)):
                yield chosen
                shared.note_sizes(self.state)

    def _total_magnitude(self, name: str) -> float:
        """Σ|x| of some state, over all parameters and their shards."""
        total = 0.0
        for param, entry in self.state.items():
            if isinstance(entry.get(name), Tensor):
                values = shards.local(self._decoded(param, name))
                own = (torch.view_as_real(values) if values.is_complex() else values).abs().sum(dtype=torch.float64)
                total += float(shards.add_up(own.reshape(1), shards.sharded_over(param)))
        return total

    def _check_is_ours(self, param: Tensor) -> None:
        if not any(param is each for each in self._tensors()):
            raise ValueError(f"param: expected one of this optimizer's tensors, found another {type(param).__name__}")

    def full_precision(self, param: Tensor, name: str | None = None) -> Tensor:
        """Return a copy of a parameter's master weights: float32 for 16-bit weights, with their remainder added.

        With `name`, return that state instead, decoded if it is int8.
        """
        self._check_is_ours(param)
        return self._decoded(param, name)

    def _decoded(self, param: Tensor, name: str | None) -> Any:
        entry = self.state.get(param, {})
        weights, remainder = shards.local(param.detach()), shards.local(entry.get(REMAINDER))
        # A remainder counts only while it fits the weights.
        fits = remainder is not None and remainder.shape[: weights.ndim] == weights.shape
        with_remainder = fits and weights.element_size() == 2 and not self._averaging
        if name is None:
            check_readable(weights, "param")
            if with_remainder:
                check_readable(remainder, "the parameter's remainder")
        elif isinstance(entry.get(name), Tensor):
            check_readable(shards.local(entry[name]), name)
        with on_stream(device_number(weights)), torch.no_grad():
            return entry_of(self._rule, param, entry).full_precision(name, with_remainder)

    @contextmanager
    def averaged(self, model: torch.nn.Module | None = None) -> Iterator[None]:
        """A context in which the weights hold their average, as in `optim_gpu.Optimizer.averaged`.

        Sharded weights need their `model`, so that FSDP gathers them anew. Under ZeRO, all ranks must enter it.
        """
        editing.check_has_average([self._rule], self.param_groups)
        with self._averaged(model):
            yield

    @contextmanager
    def _averaged(self, model: torch.nn.Module | None) -> Iterator[None]:
        """As `averaged`, but weights without an average stay as they are."""
        self._check_not_averaged("averaged")
        wrappers.check_model("averaged", model, self._tensors())
        having = self._with_an_average(self._current_params(), use_ema=True)
        chosen = [(each.for_engine(), each.settings.options) for each in having]
        with editing.averaged(chosen, partial(self._swapping_weights, model)):
            try:
                self._averaging = True
                yield
            finally:
                del self._averaging

    def _swapping_weights(self, model: torch.nn.Module | None) -> AbstractContextManager[None]:
        return wrappers.swapping_weights(model, self._zero_ref and self._zero_ref())

    def _with_an_average(self, params: Sequence[Param], use_ema: bool) -> list[Param]:
        """Find the parameters whose average a step has begun. That of any other is its weights."""
        for each in params:
            each.follow_resizing()
        entries, copies = [each.entry for each in params], self._records.copies
        counts, found = HostCounts.of(entries), []
        for each, unmoved in zip(params, copies.unmoved(entries, counts), strict=True):
            if each.entry and counts[each.entry.get("step", 1)] and not unmoved:
                copies.settle(each.tensor, each.entry)
                if _has_average(each, by_ema=use_ema and each.settings.options.ema_decay is not None):
                    found.append(each)
        return found


def _carry_over(old: Param, new: Tensor, rows: Any, group: dict[str, Any]) -> None:
    """Fit a parameter's entry, and the tensors among its group's options, to some rows of it in `new`."""
    shape, records, options = tuple(old.tensor.shape), old.records, dict[str, Any]()
    with on_stream(device_number(new)):
        if rows is not None:
            rows = editing.checked_rows(_as_array(rows), shape, view(new), sources=True)
            for each in PerParameter.among(group, old.settings.rule):
                options |= each.after_rows([old.tensor, old.key], group["params"], shape, tensor_over(rows), _detached)
        old.conform(HostCounts([]))
        note = records.copies.note_of(old.entry)
        entry, mask = editing.replaced(old.for_engine(), old.settings, new, rows, _as_array(note.fresh_rows))
        fresh_rows = None if mask is None else tensor_over(mask)
    if rows is None and new.shape != shape:
        # A step would take optional state for begun, since the count stays. So it is left to make that anew.
        for name in (state.name for state in old.settings.rule.all_states if state.needed_by):
            entry.state.pop(name, None)
            entry.state.pop(name + SCALES, None)
        fresh_rows = torch.ones(len(new), dtype=torch.bool, device=new.device) if new.ndim else None

    # Nothing has changed so far, and nothing takes memory from here on.
    group.update(options)
    old.entry.clear()
    old.entry.update(entry.state)
    records.resizing.note(new, old.entry)
    records.copies.note(old.entry, note, fresh_rows=fresh_rows)


def _check_new(old: Param, new: Tensor) -> None:
    label = f"the new {old.label}"
    if not isinstance(new, Tensor):
        raise TypeError(f"{label}: expected a tensor, found {type(new).__name__}")
    _check_whole(old.tensor, "replace", old.label)
    _check_whole(new, "replace", label)
    if not (new.is_leaf or new.retains_grad):
        raise ValueError(f"{label}: expected a leaf tensor, found the result of an operation; wrap it in nn.Parameter")
    if new.device != old.tensor.device:
        raise ValueError(f"{label}: expected a tensor on {old.tensor.device}, found one on {new.device}")
    editing.check_replacement(old.settings, layout_of(old.tensor), layout_of(new), label)
    if state_dtype := old.settings.switches.state_dtype:
        check_state_dtype(state_dtype, [layout_of(new)], [label].__getitem__)


def _restart(param: Param, rows: Any) -> None:
    """Restart a parameter's state or some rows of it, in place, so that a CUDA graph or a `state_dict` follows."""
    records = param.records
    if rows is not None:
        _check_whole(param.tensor, "reset with rows", param.label)
        with on_stream(device_number(param.tensor)):
            param.conform(HostCounts([]))
            earlier = _as_array(records.copies.note_of(param.entry).fresh_rows)
            mask = tensor_over(editing.restart_rows(param.for_engine(), param.settings, _as_array(rows), earlier))
        records.copies.note(param.entry, fresh_rows=None if records.graphs else mask)
    elif param.entry:
        param.conform(HostCounts([]))
        param.for_engine().restart(param.settings)
        if "step" in param.entry:
            records.count_copies.write(param.entry["step"], 0)
        records.copies.note(param.entry, whole=True, counts=None, fresh_rows=None)


def _check_whole(tensor: Tensor, call: str, label: str) -> None:
    if shards.is_distributed(tensor) or shards.is_flattened(tensor):
        raise ValueError(f"{call}: expected a whole tensor as {label}, found a shard, whose rows lie on several ranks")
    check_steppable(tensor, label)


def _as_array(rows: Any) -> Any:
    return view(rows.contiguous(), keep=True) if isinstance(rows, Tensor) else rows


def _detached(array: Any) -> Tensor | None:
    return array.detach() if isinstance(array, Tensor) else None


def _has_average(param: Param, by_ema: bool) -> bool:
    """Whether a parameter has an EMA, or else the state for its rule's own average. Raise if that cannot be read."""
    rule = param.settings.rule
    names = {AVERAGE.name} if by_ema else rule.copies - {AVERAGE.name}
    if not (by_ema or rule.average) or not param.entry.keys() >= names:
        return False
    check_readable(shards.local(param.tensor.detach()), "a parameter")
    for average in map(param.entry.__getitem__, names):
        check_readable(shards.local(average), "the average")
        if average.shape != param.tensor.shape:
            raise ValueError(f"the average: expected shape {tuple(param.tensor.shape)}, found {tuple(average.shape)}")
    return True


def enter_eval_mode(params: Sequence[Param]) -> None:
    """Put Schedule-Free's average into the weights, and keep a copy of those."""
    for each in params:  # A group that the rule refuses leaves all as they are.
        _own_average(each.settings, 0, {"z": 0})
    for each in params:
        each.records.training_weights[each.tensor] = weights = each.tensor.detach().clone()
        each.tensor.detach().copy_(_own_average(each.settings, weights, each.entry))


def leave_eval_mode(params: Sequence[Param]) -> None:
    """Restore each weight from its copy if it still holds the average, and otherwise by inverting the formula."""
    for each in params:
        average, z, copy = each.tensor.detach(), each.entry["z"], each.records.training_weights.get(each.tensor)
        weights = z + (average - z) * each.settings.options.betas[0]
        if copy is not None and copy.shape == average.shape:
            copy = copy.to(average)
            weights = torch.where(_own_average(each.settings, copy, each.entry).to(average) == average, copy, weights)
        average.copy_(weights)


def _own_average(settings: Settings, weights: Any, state: Mapping[str, Any]) -> Any:
    assert settings.rule.average
    return settings.rule.average(settings.options, weights, state)
