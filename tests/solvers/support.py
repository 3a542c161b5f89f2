import numpy as np

import optim_gpu as og


def host(array):
    return array.get() if hasattr(array, "get") else np.array(array)


def on_host(xp, function):
    """Evaluate in NumPy, so that a simulated device compiles few kernels."""

    def evaluate(x):
        with np.errstate(all="ignore"):
            loss, grad = function(host(x))
        return loss, xp.asarray(grad)

    return evaluate


def rosenbrock(x):
    valley, grad = x[1:] - x[:-1] ** 2, np.zeros_like(x)
    grad[:-1] = -400 * valley * x[:-1] - 2 * (1 - x[:-1])
    grad[1:] += 200 * valley
    return (100 * valley**2 + (1 - x[:-1]) ** 2).sum(), grad


def chain(size, dtype="float64"):
    """A quadratic whose neighbours are coupled, so that elements keep meeting and leaving bounds of ±0.5."""
    load = np.random.default_rng(size).normal(0, 0.1, size).astype(dtype)

    def function(x):
        product = np.convolve(x, np.array([-1, 2.01, -1], dtype))[1:-1]
        return x @ (product / 2 - load), product - load

    return function


def points(xp, opt, x, function, steps):
    """Take some steps, and return the weights after each."""
    evaluate, found = on_host(xp, function), []
    for _ in range(steps):
        loss, grad = evaluate(x)
        opt.step(grad, loss=loss)
        found.append(host(x))
    return np.array(found)


def solved(xp, backend, function, start, **options):
    x = xp.asarray(np.array(start))
    return og.minimize(on_host(xp, function), x, backend=backend, **options), host(x)
