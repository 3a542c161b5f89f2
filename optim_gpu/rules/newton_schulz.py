"""Muon's transform: the Newton-Schulz iteration on a stack of matrices, and its tables of coefficients."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal, TypeAlias

from ..options import Option, no_numbers
from ..options.checks import finite, items_of, one_of, several
from ..products import dtype_name, multiply

#: An iteration maps each singular value s to as + bs³ + cs⁵.
Triple: TypeAlias = tuple[float, ...]
Coefficients: TypeAlias = str | Triple | tuple[Triple, ...]

TABLES: dict[str, tuple[Triple, ...]] = {
    "jordan": ((3.4445, -4.775, 2.0315),),
    "you": (
        (4.0848, -6.8946, 2.927),
        (3.9505, -6.3029, 2.6377),
        (3.7418, -5.5913, 2.3037),
        (2.8769, -3.1427, 1.2046),
        (2.8366, -3.0525, 1.2012),
    ),
    "polar_express": (  # Amsel et al., 2025, who first divide the matrix by 1.02
        (8.156554525 / 1.02, -22.483292926 / 1.02**3, 15.878769915 / 1.02**5),
        (4.042929935, -2.808917466, 0.500017845),
        (3.891667802, -2.772484153, 0.506064818),
        (3.285753658, -2.368129493, 0.464490242),
        (2.346541326, -1.709782838, 0.423235512),
    ),
}


def _check_coefficients(name: str, value: Any) -> Coefficients:
    if isinstance(value, str):
        return str(one_of(*TABLES)(name, value))
    rows = value.tolist() if getattr(value, "ndim", None) == 2 else items_of(value)
    if rows and items_of(rows[0]) is not None:
        return tuple(several([finite] * 3, f"{name}[{at}]", row) for at, row in enumerate(rows))
    return several([finite] * 3, name, value)


COEFFICIENTS = Option(TABLES["jordan"][0], _check_coefficients, no_numbers, kind=Sequence[Any] | Literal[tuple(TABLES)])


def orthogonalise(stack: Any, coefficients: Coefficients, steps: float) -> Any:
    """Overwrite a stack of matrices, each of norm at most 1, with the iteration's results."""
    table: Any = TABLES[coefficients] if isinstance(coefficients, str) else coefficients
    table = table if isinstance(table[0], tuple) else (table,)
    triples = [table[min(at, len(table) - 1)] for at in range(int(steps))]
    short, long = sorted(stack.shape[1:])
    # The Gram form takes fewer operations on long matrices. In bfloat16 its error would be up to three times torch's.
    if 2 * long > 3 * short and dtype_name(stack) != "bfloat16":
        # Rounding errors in the Gram matrix grow with each iteration, most of all in the first. So it is made afresh.
        runs = [triples[:2], *(triples[at : at + 3] for at in range(2, len(triples), 3))]
    else:
        runs = [[each] for each in triples]
    x = stack
    for number, run in enumerate(filter(None, runs), 1):
        x = _iterated(x, run, stack if number == len(runs) and x is not stack else None)
    return x


def _iterated(x: Any, triples: list[Triple], out: Any) -> Any:
    """Take some iterations from one Gram matrix, which has the short side."""
    tall, flipped = x.shape[1] > x.shape[2], x.swapaxes(1, 2)
    factors = (flipped, x) if tall else (x, flipped)
    if len(triples) == 1:
        ((a, b, c),) = triples
        z, added = _polynomial(multiply(*factors), b, c), x
    else:
        z, added, a = _gram_form(factors, triples), None, 0
    return multiply(x, z.swapaxes(1, 2), 1, added, a, out) if tall else multiply(z, x, 1, added, a, out)


def _polynomial(gram: Any, b: float, c: float) -> Any:
    return multiply(gram, gram, c, gram, b)


def _gram_form(factors: tuple[Any, Any], triples: list[Triple]) -> Any:
    """Return Q, such that QX is the result. It follows the Gram matrix R = XXᵀ through the iterations, and not X."""
    r, q = multiply(*factors), None
    for number, (a, b, c) in enumerate(triples, 1):
        z = _polynomial(r, b, c)
        if number < len(triples):
            r = multiply(r, z, 1, r, a)
            r = multiply(z, r, 1, r, a)
        if q is None:
            q = z
            q.reshape(len(q), -1)[:, :: q.shape[1] + 1] += a  # its diagonal
        else:
            q = multiply(q, z, 1, q, a)
        del z
    return q
