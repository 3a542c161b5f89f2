"""Keeps a plan's tables on the device, and launches its passes on them."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator
from functools import partial

import cupy
import numpy as np

from ...arrays.descriptors import Descriptors, packed
from ...errors import CaptureError
from ...plan.passes import GRADIENTS, OWN
from ...plan.values import Values
from ..base import Bookkeeping, Pause, check_users_rule
from ..tables import HEADER, header, selection_rows
from . import kernels
from .device_tables import Tables
from .launches import Launches


class CudaProgram:
    """A plan's tables on the device. A step uploads only the values or addresses that changed."""

    def __init__(self, launches: Launches, targets: Descriptors, bookkeeping: Bookkeeping) -> None:
        self._launches, self._targets, self._bookkeeping = launches, targets, bookkeeping
        self._tables: Tables | None = None
        self._calls: list[Callable[[], object] | Pause] = []
        self._staged: dict[str, object] = {}  #: what each of the changing tables was last written from
        self._numbers: object = None  #: the one-element arrays that the groups point to
        self._latest: list[Values] = []  #: the values of the step that is running, for a transform
        self._recorded = False  #: in a graph, whose replays write the changing tables too

    def rebind(self, targets: Descriptors) -> None:
        self._targets = targets

    def run(self, grads: Descriptors, values: Values) -> None:
        for _ in self.stages(grads, values):
            pass

    def stages(self, grads: Descriptors, values: Values) -> Iterator[Pause]:
        if not self._launches.plan.batches:
            return iter(())
        self._tables = self._tables or self._build(values)
        return self._launch(self._tables, grads, values)

    def _launch(self, tables: Tables, grads: Descriptors, values: Values) -> Iterator[Pause]:
        self._latest[:] = [values]
        self._stage(tables, grads, values)
        tables.upload(stream := cupy.cuda.get_current_stream())
        try:
            for call in self._calls:
                if isinstance(call, tuple):
                    yield call
                else:
                    call()
        finally:
            tables.used_on(stream, (self._bookkeeping, self._numbers))

    def record(self, grads: Descriptors, values: Values) -> None:
        if self._tables is None:
            raise CaptureError.needing_a_warm_up()
        self._recorded = True
        self._stage(self._tables, grads, values)
        self._tables.record()
        for call in filter(callable, self._calls):
            call()

    def _stage(self, tables: Tables, grads: Descriptors, values: Values) -> None:
        staged, params = {} if self._recorded else self._staged, self._launches.plan.params
        if staged.get("by key") is not values.by_key_stamp:
            tables.write("by key", values.by_key or b"")
            staged["by key"] = values.by_key_stamp
        if staged.get("groups") is not values.rows_stamp:
            tables.write("groups", values.rows)
            staged["groups"], self._numbers = (
                values.rows_stamp,
                (values.grad_scale, values.step, *values.arrays.values()),
            )
        if grads.selections and staged.get("selections") is not grads.selections:
            tables.write("selections", selection_rows(grads, self._launches.sparse))
            staged["selections"] = grads.selections
        if staged.get("grads") is not grads.addresses and staged.get("grads") != grads.addresses:
            tables.write("addresses", packed(grads.addresses))
        staged["grads"] = grads.addresses
        if staged.get("weights") is not self._targets:
            tables.write("addresses", packed(self._targets.addresses[:params]), offset=params)
            staged["weights"] = self._targets

    def _build(self, values: Values) -> Tables:
        launches, params = self._launches, self._launches.plan.params
        check_users_rule(launches.plan, values.groups, kernels.check_fields)
        # What changes comes first and side by side, so that no upload covers what kernels have written.
        lengths: dict[Hashable, int] = {
            "by key": len(values.by_key or b"") // 8,
            "groups": len(values.rows) // 8,
            "selections": 4 * len(launches.sparse),
            "addresses": params + len(self._targets.addresses),
            "header": HEADER.size // 8,
        }
        tables = Tables(lengths | {key: words.size for key, words in launches.constants.items()} | launches.scratch)
        tables.write("addresses", packed(self._targets.addresses), offset=params)
        for key, words in launches.constants.items():
            tables.write(key, words)

        made = launches.constants.keys() | launches.scratch.keys()
        sums = [tables.address(key) if key in made else 0 for key in (GRADIENTS, "arrived", OWN, "matrices", "work")]
        by_key = tables.address("by key") if values.by_key else 0
        tables.write("header", header(params, self._bookkeeping, (by_key, tables.address("selections"), *sums)))
        self._calls = [*self._list_calls(tables)]
        return tables

    def _list_calls(self, tables: Tables) -> Iterator[Callable[[], object] | Pause]:
        transform, plan = self._bookkeeping.transform, self._launches.plan
        for (action, sums), launches in self._launches.by_pass.items():
            if sums and action == "combine":
                yield sums, tables.view(sums).view(np.float64).reshape(plan.shape_of(sums))
            if action == "transform" and transform:
                yield partial(_with_latest, transform, self._latest)
            for kernel, keys, threads, numbers in launches:
                yield partial(kernel, *map(tables.view, keys), *numbers, size=threads, block_size=kernels.BLOCK)


def _with_latest(transform: Callable[[Values], None], latest: list[Values]) -> None:
    transform(*latest)
