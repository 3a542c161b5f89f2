"""Converts between `optimizer.state` and a `state_dict`, also one of torch's or of another library's."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from ..formats import decoded, in_other_width, stored_as
from ..interface import refused
from ..plan.operands import operands_of
from ..rule import REMAINDER, SCALES, Rule
from . import shards
from .codes import CODES, add_keys
from .counts import HostCounts, float_for
from .entries import Param
from .holder import Holder, has_factor
from .options import IMPLEMENTATIONS, WHOLE, by_keys, dicts_in, keys_of, rekeyed, with_tensors
from .tensors import is_plain, numpy_dtype, on_host


class _Shielded:
    """Carries a value unchanged through torch's `load_state_dict`.

    That would cast state to the parameter's dtype, and deep-copy an option with the parameters that are its keys.
    """

    def __init__(self, value: Any) -> None:
        self.value = value

    def __deepcopy__(self, memo: object) -> Any:
        return self.value


class Saving(Holder):
    """The methods of `FusedOptimizer` that save, load and pickle it."""

    #: State whose mere presence tells torch's class that a step was taken, which a skipped one was not.
    #: With "step" among it, that is all of the state.
    _begun_by_a_step: ClassVar[tuple[str, ...]] = ()
    _counts_with_ints: ClassVar[bool] = False  #: whether torch's class does, and not with float tensors
    config = refused("a torch optimizer's options stand in its param_groups and defaults")
    save = refused("a torch optimizer is saved with torch.save(opt.state_dict(), path)")
    load = refused("a torch optimizer is loaded with opt.load_state_dict(torch.load(path))")

    def state_dict(self) -> dict[str, Any]:
        """The state and the groups. As in torch, the tensors are the live ones, which later steps change.

        What you write into them reaches the optimizer by its next step, except for adding 1 to a count alone, which is
        what a torch optimizer that has loaded the dict does. It also holds the tensors in `lr_mult` and `bounds`.
        """
        self._check_not_averaged("state_dict")
        with self._lock, self.register_state_dict_post_hook(Saving._export, prepend=True):
            saved: dict[str, Any] = super().state_dict()
        return saved

    def _export(self, saved: dict[str, Any]) -> None:
        """Bring what torch's own `state_dict` has made into a form that other optimizers and checkpointers take."""
        self._take_in_place_edits()
        groups, records, state = self.param_groups, self._records, saved["state"]
        live = records.global_state.unedited(groups[0])
        saved["param_groups"] = [each | live for each in by_keys(saved["param_groups"], groups, self._rule)]
        records.count_copies.end_loan()
        counts = HostCounts.of(state.values())
        for number, (key, tensor) in enumerate(zip(keys_of(groups), self._tensors(), strict=True)):
            if isinstance(entry := state.get(number), dict):
                records.resizing.follow(tensor, entry, f"parameter {key!r}")
                records.copies.settle(tensor, entry)
                state[number] = self._exported_entry(tensor, entry, counts)
        records.in_place.watch(saved["param_groups"], [[self.state.get(x, {}) for x in g["params"]] for g in groups])
        if self._rule.narrowest or any(map(shards.sharded_axes, self._tensors())):
            for number, param in enumerate(self._current_params()):
                add_keys(state.get(number, {}), param.tensor, param.settings, records.unused_scales)
        # A graph's replays must advance the new copies too, and no step may come before them.
        if records.count_copies.has_new:
            records.graphs.place_counts(self.state, records.count_copies)
            if self._engines and not self._engines.follow_count_copies(self):
                self._drop_engines()
            records.count_copies.has_new = False

    def _exported_entry(self, param: Tensor, entry: dict[str, Any], counts: HostCounts) -> dict[str, Any]:
        """An entry as `state_dict` gives it. Its tensors are all live, as torch's are, or else all copies."""
        saved, step = dict(entry), entry.get("step")
        if step is None or (isinstance(step, Tensor) and not is_plain(step)):  # It may be offloaded.
            return saved
        count = int(counts[step])
        unbegun = () if count else saved.keys() & self._begun_by_a_step
        if "step" in unbegun:
            return {}
        elementwise = [name for name in operands_of(self._rule).kept if getattr(saved.get(name), "ndim", 0)]
        dtypes = {saved[name].dtype for name in elementwise}
        for_fsdp1 = shards.is_flattened(param) and (len(dtypes) > 1 or not dtypes.isdisjoint((torch.uint8, torch.int8)))
        if for_fsdp1:
            saved = _in_float32(saved, elementwise, param)
        elif unbegun:
            saved = {name: x.clone() if isinstance(x, Tensor) else x for name, x in saved.items()}
        saved = {name: value for name, value in saved.items() if name not in unbegun}

        if self._counts_with_ints:
            saved["step"] = count
        elif for_fsdp1 or unbegun or not isinstance(step, Tensor):
            saved["step"] = torch.tensor(count, dtype=float_for(count), device="cpu")
        elif not step.is_floating_point():
            saved = self._records.count_copies.with_copy(saved, count, on_host=not self._records.graphs)
        for name in (each.name for each in self._rule.states):
            values = saved.get(name)
            if isinstance(values, Tensor) and not (values.is_floating_point() or values.is_complex()):
                saved[name] = {CODES: values}
        return saved

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load a copy of our `state_dict` or of torch's. Options that it lacks stay. A misfit changes nothing.

        State is converted to the `state_dtype` that results, and is not cast to the parameter's dtype. Extra keys
        beside complete state are kept. Saved parameter names replace the live ones, unless the live `lr_mult` is a
        dict. Live tensors in `lr_mult` and `bounds` stay. A saved group's number under ``"lr_mult"`` applies: if your
        trainer wrote it, pass the constructor ``lr_mult=None``.
        """
        self._check_not_averaged("load")
        with self.register_load_state_dict_pre_hook(Saving._imported), torch.no_grad():
            super().load_state_dict(state_dict)

    def _imported(self, saved: dict[str, Any]) -> dict[str, Any]:
        """Check and convert a `state_dict`, for torch's own `load_state_dict` to put in place."""
        self._take_in_place_edits()
        saved = _in_torchs_form(saved)
        live, listed = self.param_groups, _with_shared_values(saved["param_groups"], self._rule)
        if [len(group["params"]) for group in listed] != [len(group["params"]) for group in live]:
            return saved  # which torch refuses
        groups = _with_fitting_names(list(map(self._merged, listed, live)), listed, live, self._rule)
        as_live = [
            x | with_tensors(own, self._rule) | {"params": own["params"]} for x, own in zip(groups, live, strict=True)
        ]
        params = self._params(as_live, self._check(as_live))
        self._records.global_state.numbers(groups[0])
        for number, (group, merged) in enumerate(zip(listed, groups, strict=True)):
            self._check_same_meaning(group, merged, saved["state"], group["params"], number, loaded=True)
        state = self._imported_state(saved["state"], [key for group in listed for key in group["params"]], params)
        groups = [_with_live_objects(*each, self._rule) for each in zip(groups, listed, live, strict=True)]
        return {**saved, "state": state, "param_groups": groups}

    def _merged(self, saved: Mapping[str, Any], live: Mapping[str, Any]) -> dict[str, Any]:
        """A saved group, with the live group's options where it lacks them."""
        known = {*self._names, *IMPLEMENTATIONS, "param_names"}
        return {key: value for key, value in live.items() if key in known} | dict(saved)

    def _imported_state(self, saved: Mapping[Any, Any], keys: Sequence[Any], params: Sequence[Param]) -> dict[Any, Any]:
        """Check and convert the saved entries, whose `keys` stand for these parameters."""
        state, loaded, steps = dict(saved), [], []
        counts = HostCounts.of([*saved.values(), *(param.entry for param in params)])
        for key, param in zip(keys, params, strict=True):
            if entry := saved.get(key):
                _check_is_of_rule(param, entry)
                param.check_loaded(entry)
                if not (param.tensor.is_meta and any(getattr(each, "is_meta", False) for each in entry.values())):
                    entry = param.converted(entry, counts)
                    self._records.copies.pass_on(param.entry, entry)
                    loaded.append((param.tensor, entry, param.settings))
                    steps.append(counts[saved[key].get("step")] or 0)
                state[key] = _Shielded(entry)
        if all(count <= 1 for count in steps):
            self._records.copies.note_if_unmoved(loaded)
        return state

    def __getstate__(self) -> dict[str, Any]:
        self._check_not_averaged("pickle")
        self._take_in_place_edits()
        for param, entry in self.state.items():
            self._records.copies.settle(param, entry)
        return super().__getstate__() | {  # type: ignore[no-any-return]
            "state": defaultdict(dict, self.state),
            "_backend": self._backend,
            "_process_group": None if self._zero_ref else self._process_group,  # A copy is no part of ZeRO.
            "_owns_lr_mult": self._owns_lr_mult,
            "_notes": self._records.copies.for_a_pickle(self.state),
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Take the groups and the state of a pickle. torch's `load_state_dict` ends here too."""
        super().__setstate__(state)
        if self._owns_lr_mult is False:
            self._settle_lr_mult(ours=False)
        elif any(map(has_factor, self.param_groups)):  # A saved factor keeps its effect.
            self._settle_lr_mult(ours=True)
        self._adopt_state({param: x.value if isinstance(x, _Shielded) else x for param, x in self.state.items()})
        self._records.count_copies.end_loan()
        for entry, (whole, rows) in zip(self.state.values(), self.__dict__.pop("_notes", ()), strict=False):
            self._records.copies.note(entry, whole=whole, fresh_rows=rows)


def _in_float32(entry: Mapping[str, Any], elementwise: Sequence[str], param: Tensor) -> dict[str, Tensor]:
    """Decode some state for FSDP1, which gathers only tensors that have their parameter's shape, and one dtype."""
    saved = {name: x.clone() if isinstance(x, Tensor) and name not in elementwise else x for name, x in entry.items()}
    for name in [name for name in elementwise if not (name.endswith(SCALES) and entry[name].dtype == torch.uint8)]:
        values = on_host(name, entry[name])
        if name != REMAINDER:
            scales = on_host(name + SCALES, saved.pop(name + SCALES)) if name + SCALES in saved else None
            values = decoded(stored_as(values.dtype.name), values, scales)
        elif entry[name].dtype == torch.int8:
            values = in_other_width(values, numpy_dtype(param.dtype))
        saved[name] = torch.from_numpy(values.astype("float32")).to(param.device)
    return saved


def _check_is_of_rule(param: Param, entry: Mapping[str, Any]) -> None:
    """Refuse a saved entry of another rule, since ours would silently start again."""
    rule = param.settings.rule
    switched = zip(rule.states, param.settings.switches.states, strict=False)
    lacking = [x.name for x, on in switched if on and x.is_kept(param.tensor.shape) and x.name not in entry]
    unknown = [name for name, x in entry.items() if name not in ("step", *operands_of(rule).kept) and x is not None]
    if unknown and lacking and entry.get("step", 1) != 0:
        raise ValueError(
            f"state of {param.label}: expected that of {rule.name}, found the unknown {unknown} without {lacking}"
        )


def _with_shared_values(saved: Sequence[Mapping[str, Any]], rule: Rule) -> list[dict[str, Any]]:
    """Give an empty group back the values that all share, which torch.distributed.checkpoint drops."""
    full = next((group for group in saved if group["params"]), {})
    names = [*WHOLE, *(each.name for each in rule.global_states)]
    if full.get("clip_scope", "global") == "global":
        names.append("clip_norm")
    shared = {name: full[name] for name in names if name in full}
    return [dict(group) if group["params"] else shared | dict(group) for group in saved]


def _with_fitting_names(
    merged: list[dict[str, Any]], saved: Sequence[Mapping[str, Any]], live: Sequence[Mapping[str, Any]], rule: Rule
) -> list[dict[str, Any]]:
    """Keep the live parameter names if a live option goes by them, and rename the saved options' keys to fit."""
    if any(dicts_in(group, rule) for group in live):
        for group, own in zip(merged, live, strict=True):
            group.pop("param_names", None)
            group.update({"param_names": own["param_names"]} if "param_names" in own else {})
    renamed = dict(zip(keys_of(saved), keys_of(merged), strict=True))
    for group, own in zip(merged, saved, strict=True):
        group.update(rekeyed(own, lambda key: renamed.get(key, key), rule))
    return merged


def _with_live_objects(
    merged: Mapping[str, Any], saved: Mapping[str, Any], live: Mapping[str, Any], rule: Rule
) -> dict[str, Any]:
    """A group to load, in which what stays is the live object, which the caller may go on editing in place."""
    staying = {key: value for key, value in live.items() if key not in saved and merged.get(key) is value}
    return {**merged, **{key: _Shielded(value) for key, value in (staying | with_tensors(live, rule)).items()}}


def _in_torchs_form(saved: Mapping[str, Any]) -> dict[str, Any]:
    """Translate a copy of a `state_dict` of Apex, optimi, schedulefree or prodigyopt."""
    state, groups = dict(saved["state"]), [dict(group) for group in saved["param_groups"]]
    for group in groups:
        entries = {number: dict(state[number]) for number in group["params"] if state.get(number)}
        if "step" in group:  # Both count a group's steps, and not each parameter's.
            for entry in entries.values():
                entry.setdefault("step", group["step"])
        if group.keys() >= {"beta1", "beta2", "kahan_sum"}:
            _from_optimi(group, list(entries.values()))
        if group.keys() >= {"k", "weight_sum", "lr_max"}:  # schedulefree keeps these for a whole group.
            numbers = {"step": group.pop("k"), **{name: float(group.pop(name)) for name in ("weight_sum", "lr_max")}}
            entries = {number: entry | numbers for number, entry in entries.items()}
        if group.keys() >= {"d0", "use_bias_correction", "decouple"}:
            _from_prodigyopt(group, list(entries.values()))
        state |= entries
    return {**saved, "state": state, "param_groups": groups}


def _from_optimi(group: dict[str, Any], entries: list[dict[str, Any]]) -> None:
    group["betas"] = group.pop("beta1"), group.pop("beta2")
    group["decoupled_weight_decay"] = group.get("decouple_wd", True)
    if group.get("decouple_lr"):  # Its decay then goes by lr / max_lr.
        group.update(decoupled_weight_decay=True, weight_decay=group["weight_decay"] / group["max_lr"])
    for entry in entries:
        if "exp_avg_sq" in entry and "step" in entry:  # Its Adam and RAdam store the moments after bias correction.
            for name, beta in zip(("exp_avg", "exp_avg_sq"), group["betas"], strict=True):
                wide = entry[name].float() if entry[name].element_size() == 2 else entry[name]
                entry[name] = wide * (1 - beta ** int(entry["step"]))


def _from_prodigyopt(group: dict[str, Any], entries: list[dict[str, Any]]) -> None:
    if (stride := group.pop("slice_p", 1)) != 1:
        raise ValueError(f"slice_p: expected a run of prodigyopt with 1, which keeps all of its state; found {stride}")
    group["bias_correction"], group["decoupled_weight_decay"] = group.pop("use_bias_correction"), group.pop("decouple")
    for entry in entries:  # It flattens these two, and keeps a single 0 for weights that start as zeros.
        like = entry["exp_avg_sq"]
        entry |= {name: entry[name].reshape(-1).expand(like.numel()).reshape(like.shape) for name in ("s", "p0")}
        entry.setdefault("exp_avg", like.new_zeros(like.shape))  # It has none at β₁ = 0.
