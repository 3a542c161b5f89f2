"""Row and column state in NumPy: the counterpart of kernels/margins.cuh."""

from __future__ import annotations

import numpy as np

from ...arrays.descriptors import Array, Selection
from ...formats.convert import decoded
from ...plan.matrices import averaged_axes, stack_of
from ...plan.operands import GRAD, PARAM
from ...plan.planner import Variant
from .chunks import valid_rows
from .step import Step


def advance(variant: Variant, step: Step, operands: list[Array], selection: Selection | None) -> None:
    """Give the rule the means of one parameter's terms. Those take the memory of its gradient once more."""
    rule, table, grad = variant.rule, variant.operands, operands[GRAD]
    if selection:
        pieces = valid_rows(selection, grad, operands[PARAM].shape[:1], grad.size)
    else:
        pieces = iter([(None, ..., ...)])
    for _, there, taken in pieces:
        values = np.array(grad[taken], variant.real, order="C")
        flat = values.reshape(-1)
        # Without a decay they are not read.
        weights = read_weights(variant, operands, there).reshape(-1) if step.l2 else flat
        terms = step.formula.margin_term(step.gradient(flat, weights, flat, weights)).reshape(values.shape)
        for per, update in (("row", "update_row"), ("column", "update_column")):
            states = [operands[k] for k in variant.margins if table[k].extent == per]
            if any(each is not None for each in states):
                means = terms.mean(tuple(averaged_axes(rule, per, terms.ndim)), np.float64).astype(variant.real)
                parts = [None if each is None else np.array(each[there]).reshape(-1) for each in states]
                getattr(step.formula, update)(means.reshape(-1), *parts)
                for state, part in zip(states, parts, strict=True):
                    if part is not None:
                        state[there] = part.reshape(state[there].shape)


def read_weights(variant: Variant, operands: list[Array], there: Array) -> Array:
    """A copy, as a step reads them."""
    weights, format, second = operands[PARAM][there], variant.operands[PARAM].format, variant.operands[PARAM].companion
    if format.companion and second:
        return decoded(format, weights, operands[second][there])
    return np.array(weights, variant.real, order="C")


def spread(variant: Variant, operands: list[Array]) -> list[Array]:
    """The operands with margins that have the weights' shape, followed by the row state's mean if the rule asks."""
    shape, found = operands[PARAM].shape, list(operands)
    for k, state in zip(variant.margins, variant.rule.margins, strict=True):
        found[k] = None if operands[k] is None else np.broadcast_to(operands[k], shape)
        if state.with_mean and (operands[k] is None or not stack_of(variant.rule, shape).rows):
            found.append(None)
        elif state.with_mean:
            axes = tuple(averaged_axes(variant.rule, "column", len(shape)))
            found.append(np.broadcast_to(operands[k].mean(axes, np.float64, keepdims=True).astype(variant.real), shape))
    return found
