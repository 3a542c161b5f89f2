"""Standard problems for full-batch solvers, with and without bounds.

The solver's constants were chosen on `TUNING` and problems like them. `HELD_OUT` shows whether the result carries
over. If one of those leads to a change of the solver, move it to `TUNING` and add a new one.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np

#: Gives the loss and the gradient at a vector.
Function: TypeAlias = Callable[[Any], tuple[Any, Any]]
Random: TypeAlias = np.random.Generator


class Problem(NamedTuple):
    function: Function
    start: Any
    bounds: tuple[Any, Any] | None = None


def _small(loss: Callable[[Any], Any], start: Any, rng: Random, bounds: Any = None) -> Problem:
    """Differentiate by complex steps, which is exact. `loss` takes points as columns. The start moves by about 1%."""

    def function(x: Any) -> tuple[Any, Any]:
        values = loss(x[:, None] + 1e-100j * np.eye(len(x)))
        return values[0].real, values.imag * 1e100

    return Problem(function, np.array(start, float) * rng.normal(1, 0.01, len(start)), bounds)


def _in_a_random_box(loss: Callable[[Any], Any], start: Any, rng: Random) -> Problem:
    size = len(start)
    high = np.where(rng.random(size) < 0.5, rng.uniform(0.3, 1.2, size), 5)
    low = np.where(rng.random(size) < 0.3, rng.uniform(-1, 0.25, size), -5)
    return _small(loss, start, rng, (low, high))


def _rosenbrock(x: Any) -> Any:
    return (100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2).sum(0)


def _powell(x: Any) -> Any:
    a, b, c, d = (x[k::4] for k in range(4))
    return ((a + 10 * b) ** 2 + 5 * (c - d) ** 2 + (b - 2 * c) ** 4 + 10 * (a - d) ** 4).sum(0)


def _wood(x: Any) -> Any:
    a, b, c, d = x
    valleys = 100 * (b - a**2) ** 2 + (1 - a) ** 2 + 90 * (d - c**2) ** 2 + (1 - c) ** 2
    return valleys + 10 * (b + d - 2) ** 2 + 0.1 * (b - d) ** 2


def _beale(x: Any) -> Any:
    return sum((c - x[0] * (1 - x[1] ** k)) ** 2 for k, c in enumerate((1.5, 2.25, 2.625), 1))


def _trigonometric(x: Any) -> Any:
    k = np.arange(1, len(x) + 1)[:, None]
    return ((len(x) - np.cos(x).sum(0) + k * (1 - np.cos(x)) - np.sin(x)) ** 2).sum(0)


def _broyden(x: Any) -> Any:
    padded = np.pad(x, ((1, 1), (0, 0)))
    return (((3 - 2 * x) * x - padded[:-2] - 2 * padded[2:] + 1) ** 2).sum(0)


def _dixon_price(x: Any) -> Any:
    return (x[0] - 1) ** 2 + (np.arange(2, len(x) + 1)[:, None] * (2 * x[1:] ** 2 - x[:-1]) ** 2).sum(0)


def _penalty(x: Any) -> Any:
    return 1e-5 * ((x - 1) ** 2).sum(0) + ((x**2).sum(0) - 0.25) ** 2


def _box(x: Any) -> Any:
    t = 0.1 * np.arange(1, 11)[:, None]
    return ((np.exp(-t * x[0]) - np.exp(-t * x[1]) - x[2] * (np.exp(-t) - np.exp(-10 * t))) ** 2).sum(0)


def _decays(x: Any) -> Any:
    t = np.linspace(0, 4, 30)[:, None]
    return ((x[0] * np.exp(-t * x[1]) + x[2] * np.exp(-t * x[3]) - 2 * np.exp(-t / 2) - 3 * np.exp(-5 * t)) ** 2).sum(0)


def _quadratic(hessian: Any, linear: Any) -> Function:
    def function(x: Any) -> tuple[Any, Any]:
        product = hessian @ x
        return x @ (product / 2 - linear), product - linear

    return function


def quadratic(rng: Random, condition: float, bounds: Any = None) -> Problem:
    axes = np.linalg.qr(rng.normal(size=(200, 200)))[0]
    hessian = axes * np.geomspace(1, condition, 200) @ axes.T
    return Problem(_quadratic(hessian, hessian @ rng.normal(size=200)), np.zeros(200), bounds)


def least_squares(rng: Random, rows: int, bounds: Any) -> Problem:
    matrix = rng.random((rows, 200)) * np.geomspace(0.1, 1, 200)
    data = matrix @ rng.normal(size=200).clip(0) + rng.normal(0, 0.1, rows)
    return Problem(_quadratic(matrix.T @ matrix, matrix.T @ data), np.zeros(200), bounds)


def logistic(rng: Random, bounds: Any = None) -> Problem:
    features = rng.normal(size=(500, 100)) * np.geomspace(0.1, 5, 100) + 0.3
    signed = features * np.sign(features @ rng.normal(size=100) + rng.normal(0, 5, 500))[:, None]

    def function(x: Any) -> tuple[Any, Any]:
        losses = np.logaddexp(0, -signed @ x)
        return losses.sum() + x @ x / 20, np.expm1(-losses) @ signed + x / 10

    return Problem(function, np.zeros(100), bounds)


def _scene(rng: Random, size: int) -> Any:
    return np.kron(rng.random((size // 4, size // 4)) > 0.6, np.ones((4, 4)))


def _blur(size: int, width: float) -> Any:
    weights = np.exp(-((np.arange(size)[:, None] - np.arange(size)) ** 2) / (2 * width**2))
    return weights / weights.sum(1).max()


def deblurring(rng: Random, bounds: Any = None) -> Problem:
    blur = _blur(48, 2)
    data = blur @ _scene(rng, 48) @ blur + rng.normal(0, 0.01, (48, 48))

    def function(x: Any) -> tuple[Any, Any]:
        misfit = blur @ x.reshape(48, 48) @ blur - data
        return (misfit**2).sum() / 2 + 1e-4 * x @ x / 2, (blur @ misfit @ blur).ravel() + 1e-4 * x

    return Problem(function, data.ravel(), bounds)


def _on_a_grid(size: int, density: Callable[[Any], tuple[Any, Any]], load: Any) -> Function:
    """Sum a function of the squared slope, which gives its derivative too, over a grid whose edge is 0."""

    def function(x: Any) -> tuple[Any, Any]:
        u = np.pad(x.reshape(size, size), 1)
        down, across = u[1:, :-1] - u[:-1, :-1], u[:-1, 1:] - u[:-1, :-1]
        energy, weight = density(down**2 + across**2)
        grad = -2 * (np.diff(weight * down, axis=0)[:, 1:] + np.diff(weight * across, axis=1)[1:])
        return energy.sum() - load @ x, grad.ravel() - load

    return function


def torsion(rng: Random) -> Problem:
    edge = np.minimum(np.arange(1, 41), np.arange(40, 0, -1)) / 41
    distance, load = np.minimum.outer(edge, edge).ravel(), np.full(1600, rng.uniform(5, 10) / 41**2)
    return Problem(_on_a_grid(40, lambda square: (square / 2, 0.5), load), np.zeros(1600), (-distance, distance))


def bearing(rng: Random) -> Problem:
    angle, eccentricity = np.linspace(0, 2 * np.pi, 41)[:, None], rng.uniform(0.1, 0.6)
    stiffness, load = (1 + eccentricity * np.cos(angle)) ** 3, np.repeat(np.sin(angle[1:]), 40) * eccentricity / 40
    return Problem(_on_a_grid(40, lambda square: (stiffness * square, stiffness), load), np.zeros(1600), (0, None))


def minimal_surface(rng: Random, obstacle: bool) -> Problem:
    def area(square: Any) -> tuple[Any, Any]:
        root = np.sqrt(1 + square)
        return root, 0.5 / root

    low = np.pad(3 * _scene(rng, 16), 8).ravel()
    return Problem(_on_a_grid(32, area, rng.normal(0, 0.1, 1024)), low, (low, None) if obstacle else None)


def factorization(rng: Random) -> Problem:
    data = rng.random((30, 4)) ** 3 @ rng.random((4, 30)) ** 3 + 0.02 * rng.random((30, 30))

    def function(x: Any) -> tuple[Any, Any]:
        left, right = x.reshape(2, 30, 4)
        misfit = left @ right.T - data
        return (misfit**2).sum() / 2, np.append(misfit @ right, misfit.T @ left)

    return Problem(function, rng.random(240), (0, None))


def photon_counts(rng: Random) -> Problem:
    blur = _blur(32, 1.2)
    counts = rng.poisson(blur @ (50 * _scene(rng, 32)) @ blur + 1)

    def function(x: Any) -> tuple[Any, Any]:
        mean = blur @ x.reshape(32, 32) @ blur + 1
        return (mean - counts * np.log(mean)).sum(), (blur @ (1 - counts / mean) @ blur).ravel()

    return Problem(function, np.full(1024, 10.0), (0, None))


def support_vectors(rng: Random) -> Problem:
    points = rng.normal(size=(300, 5))
    labels = np.sign(points[:, 0] * points[:, 1] + rng.normal(0, 0.3, 300))
    kernel = np.exp(-((points[:, None] - points) ** 2).sum(2) / 5)
    return Problem(_quadratic(kernel * np.outer(labels, labels), np.ones(300)), np.zeros(300), (0, 10))


def split_lasso(rng: Random) -> Problem:
    matrix = rng.normal(size=(100, 200))
    data = matrix[:, :15] @ rng.normal(size=15) + rng.normal(0, 0.1, 100)
    both = np.hstack([matrix, -matrix])
    return Problem(_quadratic(both.T @ both, both.T @ data - 2), np.zeros(400), (0, None))


def phase_retrieval(rng: Random) -> Problem:
    matrix = rng.normal(size=(600, 128)).view(complex)
    intensities = abs(matrix @ rng.normal(size=128).view(complex)) ** 2

    def function(x: Any) -> tuple[Any, Any]:
        field = matrix @ x.view(complex)
        misfit = abs(field) ** 2 - intensities
        return misfit @ misfit / 4, (matrix.conj().T @ (misfit * field)).view(float)

    return Problem(function, rng.normal(size=128))


TUNING: dict[str, Callable[[Random], Problem]] = {
    "Rosenbrock": partial(_small, _rosenbrock, [-1.2, 1]),
    "Rosenbrock, chain of 30": partial(_small, _rosenbrock, [-1.2, 1] * 15),
    "Powell's singular, 40": partial(_small, _powell, [3, -1, 0, 1] * 10),
    "Beale": partial(_small, _beale, [1, 1]),
    "trigonometric, 50": partial(_small, _trigonometric, [0.02] * 50),
    "quadratic, condition 1e4": partial(quadratic, condition=1e4),
    "logistic regression": logistic,
    "deblurring": deblurring,
    "Rosenbrock, x₀ ≤ 0.5": partial(_small, _rosenbrock, [-1.2, 1], bounds=(None, np.array([0.5, np.inf]))),
    "Rosenbrock, chain of 30 in a box": partial(_small, _rosenbrock, [-1.2, 1] * 15, bounds=(-1.5, 0.8)),
    "Powell's singular, x ≥ 0.1": partial(_small, _powell, [3, 1, 0.5, 1] * 10, bounds=(0.1, None)),
    "quadratic in a box": partial(quadratic, condition=1e4, bounds=(-1, 1)),
    "non-negative least squares": partial(least_squares, rows=300, bounds=(0, None)),
    "deblurring in a box": partial(deblurring, bounds=(0, 1)),
    "elastic-plastic torsion": torsion,
    "non-negative factorization": factorization,
    "Wood in a box": partial(_small, _wood, [-3, -1, -3, -1], bounds=(-4, 0.9)),
    "Wood in a random box": partial(_in_a_random_box, _wood, [-3, -1, -3, -1]),
    "Rosenbrock, chain of 6 in a random box": partial(_in_a_random_box, _rosenbrock, [-1.2, 1] * 3),
}
HELD_OUT: dict[str, Callable[[Random], Problem]] = {
    "Wood": partial(_small, _wood, [-3, -1, -3, -1]),
    "Box's three": partial(_small, _box, [0, 10, 20]),
    "Broyden's tridiagonal, 100": partial(_small, _broyden, [-1] * 100),
    "Dixon-Price, 50": partial(_small, _dixon_price, [2] * 50),
    "penalty I, 10": partial(_small, _penalty, range(1, 11)),
    "minimal surface": partial(minimal_surface, obstacle=False),
    "phase retrieval": phase_retrieval,
    "Broyden's tridiagonal in a box": partial(_small, _broyden, [-1] * 100, bounds=(-0.65, 0)),
    "Box's three in a box": partial(_small, _box, [0, 10, 20], bounds=(0, np.array([5.0, 8, 30]))),
    "penalty I, x ≥ 0.2": partial(_small, _penalty, range(1, 11), bounds=(np.array([0.2, -5] * 5), None)),
    "trigonometric in a box": partial(_small, _trigonometric, [0.02] * 50, bounds=(0, 0.025)),
    "two decays": partial(_small, _decays, [1, 1, 1, 3], bounds=(0, 4)),
    "Dixon-Price, x ≥ 0.6": partial(_small, _dixon_price, [2] * 50, bounds=(0.6, None)),
    "logistic regression in a box": partial(logistic, bounds=(-0.3, 0.3)),
    "minimal surface over an obstacle": partial(minimal_surface, obstacle=True),
    "journal bearing": bearing,
    "photon counts": photon_counts,
    "support vectors": support_vectors,
    "lasso, split by sign": split_lasso,
}
