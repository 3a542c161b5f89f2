"""What a backend provides. It runs plans on one device, and knows no particular rule."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from functools import cache, partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from ..arrays.descriptors import Addresses, Array, Descriptors, packed, unpacked
from ..arrays.dtypes import named
from ..arrays.layouts import Layout, c_order
from ..errors import BuildError
from ..plan import Plan, Slot, Variant
from ..plan.operands import GRAD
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


class Turn(NamedTuple):
    """What a step means for one parameter, whatever the rule: Turn in kernels/tables.cuh."""

    lr: float = 0
    step: float = 0
    factor: float = 1
    first: bool = False
    first_average: bool = False
    unmoved: bool = False
    skipped: bool = False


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
    turns: Array | None = None  #: with a transform: each parameter's `Turn` as float64s, for its matrices' programs
    handed: Array | None = None  #: with a transform: for each matrix, what the rule's `adapt` was given before it


@cache
def used_bits(variant: Variant) -> int:
    """Return the bits that a step of this variant sets in the counts' second column, at any learning rate."""
    roles = {variant.operands[k].role for k in variant.present}
    if variant.stage == "Following":
        return AVERAGE_USED * ("average" in roles)
    needs_no_rate, has_state = variant.rule.lr == 0, "state" in roles or bool(variant.rule.factored)
    return RULE_STATE_USED * has_state | AVERAGE_USED * ("average" in roles) | MOVED * needs_no_rate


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
        """Build what the passes need, and return an iterator that runs them. It pauses at sums to combine."""

    def rebind(self, targets: Descriptors) -> None:
        """Switch to weights and state that have the same layouts, at other addresses."""
        self._targets = targets

    def lags(self, values: Values) -> bool:
        """Whether a run would first upload these values, which a CUDA graph cannot capture."""
        return False

    def record(self, grads: Descriptors, values: Values) -> Iterator[Pause]:
        """Start a step that a CUDA graph captures, and that carries these addresses and these values itself."""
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

    def scratch(self, size: int) -> Array:
        """Return so many bytes, with any values, for use within one step."""
        return np.empty(size, np.uint8)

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
        if plan.only_counts:
            from .transforming import Transforming

            return Transforming(self, plan, targets, bookkeeping)
        return self.program(plan, targets, bookkeeping)

    @abstractmethod
    def program(self, plan: Plan, targets: Descriptors, bookkeeping: Bookkeeping) -> Program:
        """Make the backend's own program, which runs the plan's passes and no more."""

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
