"""What a backend provides. It runs plans on one device, and knows no particular rule."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from ..arrays.descriptors import Addresses, Array, Descriptors, Layout, c_order, describe, named, packed, unpacked
from ..errors import BuildError
from ..plan import Plan, Slot, Variant
from ..plan.operands import GRAD, UPDATE
from ..plan.passes import SumKind
from ..plan.settings import StepValues, Values
from ..rule import Options, Rule
from ..signals import Uninterrupted

#: Takes one step on all of a plan's arrays, given their addresses too. It ignores any array that the plan lacks.
Call: TypeAlias = Callable[[Sequence[Array], Addresses, StepValues], None]

#: The columns of the int64 counts, which have a row for each parameter: Count in kernels/tables.cuh.
STEPS, USED = range(2)
#: The bits of the second column: which state a step has written, and whether one could move the weights.
RULE_STATE_USED, AVERAGE_USED, MOVED = 1, 2, 4
#: A loss scale's range: the normal numbers of float32, as in kernels/verdict.cuh.
LEAST_SCALE, MOST_SCALE = float(np.finfo(np.float32).tiny), float(np.finfo(np.float32).max)


class Scaling(NamedTuple):
    """A loss scaler's arrays and settings: LossScaler in kernels/verdict.cuh."""

    scale: Array
    streak: Array  #: the steps since the scale last changed or a step was skipped
    growth: float
    backoff: float
    interval: int


#: A table of float64 sums on the program's device, to which other devices' or ranks' may be added in stream order.
Pause: TypeAlias = tuple[SumKind, Array]
#: The pause at which the steps wait for the rule's transform. `Transforming` does not pass it on.
FOR_TRANSFORM: Pause = SumKind("none", False), None


class Bookkeeping(NamedTuple):
    """What a step records beside weights and state. A stateless call records nothing."""

    counts: Array | None = None
    skip_nonfinite: bool = False
    grad_norm: Array | None = None
    skipped: Array | None = None
    scaling: Scaling | None = None
    found_inf: Array | None = None  #: a 0-d float32 that skips a conditioned step unless it is 0
    combined: bool = False  #: whether other sums are added to the step's own, at its pauses
    #: For each parameter, the CountPlaces of kernels/tables.cuh: where the caller keeps its count.
    count_places: Array | None = None
    global_state: Array | None = None  #: a float64 for each of the rule's states that the whole optimizer shares
    #: Gives an array as one of the library that a rule's transform is to work with.
    convert: Callable[[Array], Any] = lambda array: array


def used_bits(variant: Variant) -> int:
    """Return the bits that a step of this variant sets in the counts' second column, at any learning rate."""
    roles = {variant.operands[k].role for k in variant.present}
    if variant.stage == "Following":
        return AVERAGE_USED * ("average" in roles)
    needs_no_rate = variant.rule.lr == 0
    return RULE_STATE_USED * ("state" in roles) | AVERAGE_USED * ("average" in roles) | MOVED * needs_no_rate


_sound: set[tuple[object, Variant]] = set()


def check_users_rule(plan: Plan, groups: Sequence[Options], check: Callable[[Variant, Options], None]) -> None:
    """Run a backend's check once for each variant, with the options of its first step and before that writes."""
    if plan.rule.source.built_in:
        return
    for variant, slots in plan.batches.items():
        if (check, variant) not in _sound and variant.present != [GRAD]:
            check(variant, groups[Slot(*slots[0]).group])
            _sound.add((check, variant))


def unset_field_error(rule: Rule) -> BuildError:
    return BuildError(f"the rule {rule.name} reads a field of its struct that prepare() has not set")


def in_every_part(value: float, dtype: np.dtype[Any]) -> complex:
    return complex(value, value) if dtype.kind == "c" else value


class Program(ABC):
    """A plan bound to its weights, state and bookkeeping."""

    def run(self, grads: Descriptors, values: Values) -> None:
        """Run the plan's passes on every array that has a gradient. Call it inside `Backend.active`."""
        list(self.start(grads, values))

    @abstractmethod
    def start(self, grads: Descriptors, values: Values) -> Iterator[Pause]:
        """Build what the passes need, and return an iterator that runs them. It pauses to combine and to transform."""

    def rebind(self, targets: Descriptors) -> None:
        """Switch to weights and state that have the same layouts, at other addresses."""
        self._targets = targets

    def record(self, grads: Descriptors, values: Values) -> None:
        """Capture a step in a CUDA graph that carries these gradients' addresses and these values itself."""
        raise NotImplementedError


class Backend(ABC):
    name: str
    by_address = False  #: whether its programs reach host arrays by address, and so must learn if one moves

    def __init__(self, device: int) -> None:
        self.device = device

    @abstractmethod
    def active(self, capturable: bool = False) -> AbstractContextManager[object]:
        """Return the context in which to give the device work. During a capture it raises, unless `capturable`."""

    def capturing(self) -> bool:
        """Whether work is being recorded into a graph."""
        return False

    def wait(self) -> None:  # noqa: B027
        """Return when the device has done all of its work. A host's is done when the call returns."""

    @abstractmethod
    def allocate(self, layouts: Sequence[Layout], value: float, beside: Iterable[int] = ()) -> list[Array]:
        """Make gapless arrays that are filled with a value, in both parts of a complex number.

        `beside` may give for each the address of the weights that it will be stepped with.
        """

    def aligned(self, array: Array) -> Array:
        """Return the array, or a copy if it is too misaligned for NumPy's or CuPy's own operations."""
        return array

    def copy(self, target: Array, source: Array) -> None:
        target[...] = source

    def download(self, array: Array) -> Array:
        """Return a gapless array's values on the host and in C order. That may be the array itself."""
        return np.asarray(array, order="C")

    def upload(self, array: Array, values: Array) -> None:
        """Write host values into a gapless array. Neither this nor `download` takes memory on the device."""
        array[...] = values

    @abstractmethod
    def coalesce(self, indices: Array, values: Array, dtype: np.dtype[Any]) -> tuple[Array, Array, tuple[int, int]]:
        """Sum the rows that share an index. Return indices, rows of `dtype`, and the range of the indices.

        They may include -1, for rows that are to be passed over. Without repeats, they may be the given arrays.
        """

    def load(self, plan: Plan, targets: Descriptors, bookkeeping: Bookkeeping) -> Program:
        """Bind every operand but the gradients. Without counts, the values' `step` is used."""
        if "transform" in plan.passes:
            return Transforming(self, plan, targets, bookkeeping)
        return self.program(plan, targets, bookkeeping)

    @abstractmethod
    def program(self, plan: Plan, targets: Descriptors, bookkeeping: Bookkeeping) -> Program:
        """Make the backend's own program, which leaves any transform to its caller."""

    def get_ready_to_record(self) -> None:  # noqa: B027
        """Load what `Program.record` needs, which cannot be done during a capture."""

    def stateless(self, plan: Plan) -> Call:
        """Return a function that steps any arrays of the plan's layouts, and keeps none of them."""
        return partial(self._load_and_run, plan)

    def _load_and_run(self, plan: Plan, arrays: Sequence[Array], addresses: Addresses, values: StepValues) -> None:
        planned: list[Any] = [*plan.grads, *plan.targets]
        owners = [array if layout else None for array, layout in zip(arrays, planned, strict=True)]
        layouts = [None if array is None else layout for array, layout in zip(arrays, planned, strict=True)]
        grads, targets = Descriptors(owners, layouts, unpacked(packed(addresses))).split(plan.params)
        with self.active(), Uninterrupted():
            self.load(plan, targets, Bookkeeping()).run(grads, Values.of(values))

    def new(self, shape: tuple[int, ...], dtype: str, value: float = 0) -> Array:
        """Allocate one small array in C order."""
        return self.allocate([c_order(shape, named(dtype), self.device)], value)[0]


_MOST_AT_ONCE = 1 << 27  #: elements, which bounds the memory of the transform's temporaries


class Transforming(Program):
    """Runs a rule's transform between a program's passes. "apply" leaves each step in a stack of like matrices."""

    def __init__(self, backend: Backend, plan: Plan, targets: Descriptors, bookkeeping: Bookkeeping) -> None:
        assert plan.rule.transform
        alike: defaultdict[Layout, list[tuple[int, int]]] = defaultdict(list)
        for variant, slots in plan.batches.items():
            for param, group in slots[:, :2].tolist():
                shape, _, _, device = plan.weights(param)
                alike[c_order(shape, named(variant.operands[UPDATE].dtype or ""), device)].append((param, group))
        stacks = backend.allocate([c_order((len(each), *x.shape), x.dtype, x.device) for x, each in alike.items()], 0)
        updates: list[Array] = [None] * plan.params
        for stack, members in zip(stacks, alike.values(), strict=True):
            for (param, _), matrix in zip(members, stack, strict=True):
                updates[param] = matrix
        self._name, self._transform = plan.rule.name, plan.rule.transform
        self._updates, self._tried = describe(updates, str, lambda _: True), False
        #: Each stack, as an array of the library whose products the transform uses, and its matrices' groups.
        self._stacks = [
            (bookkeeping.convert(stack), [group for _, group in members])
            for stack, members in zip(stacks, alike.values(), strict=True)
            if stack.size
        ]
        self._program = backend.program(plan, self._with_updates(targets), bookkeeping)

    def _with_updates(self, targets: Descriptors) -> Descriptors:
        """Return a step's targets, with the stacks' matrices as their UPDATE operands."""
        count = len(self._updates.layouts)
        return targets.split(count)[0].followed_by(self._updates).followed_by(targets.after(2 * count))

    def rebind(self, targets: Descriptors) -> None:
        self._program.rebind(self._with_updates(targets))

    def start(self, grads: Descriptors, values: Values) -> Iterator[Pause]:
        options = [[getattr(group, name) for name in self._transform.options] for group in values.groups]
        if not self._tried:  # on a small matrix, so that a missing library or a wrong shape shows before any write
            for stack, groups in self._stacks:
                corner = stack[:1, :2, :3]
                corner[...] = 0
                corner[0, 0, 0] = corner[0, -1, -1] = 1  # It has full rank, so that it can be inverted or factored.
                self._transformed(corner, options[groups[0]])
            self._tried = True
        return self._with_transform(self._program.start(grads, values), options)

    def _with_transform(self, pauses: Iterator[Pause], options: list[list[Any]]) -> Iterator[Pause]:
        """Transform all matrices at their pause. Neighbours in a stack share a call if their groups' options agree."""
        for pause in pauses:
            if pause is not FOR_TRANSFORM:
                yield pause
                continue
            for stack, groups in self._stacks:
                first, most = 0, max(_MOST_AT_ONCE // (stack.shape[1] * stack.shape[2]), 1)
                for shared, run in groupby(options[group] for group in groups):
                    end = first + len([*run])
                    for some in (stack[at : min(at + most, end)] for at in range(first, end, most)):
                        some[...] = self._transformed(some, shared)
                    first = end

    def _transformed(self, stack: Any, options: list[Any]) -> Any:
        result = self._transform.function(stack, *options)
        if (found := getattr(result, "shape", type(result).__name__)) != stack.shape:
            raise ValueError(f"transform of {self._name}: expected it to keep the shape {stack.shape}, found {found}")
        return result
