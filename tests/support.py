"""Arrays in every layout, and the one tolerance that comparisons use."""

import gc
import math
from contextlib import contextmanager

import numpy as np

from .model import reals

DTYPES = ["float32", "float64", "complex64", "complex128"]


def ulps(found, expected, dtype):
    """The largest difference, in ulps of the largest value.

    Sums cancel, so a small element carries the rounding errors of the large terms that made it.
    """
    found, expected = reals(found), reals(expected)
    assert found.shape == expected.shape
    if not expected.any():
        return math.inf if found.any() else 0.0
    return np.abs(found - expected).max() / (np.finfo(dtype).eps * np.abs(expected).max())


def budget(steps):
    """The ulps by which two right implementations may part.

    A step rounds at most 16 times on each side. A rounding error is uniform within half an ulp, so
    its deviation is 0.29, and independent ones add as a square root. This allows four deviations.
    """
    return 4 * 0.29 * math.sqrt(2 * 16 * steps)


def assert_close(found, expected, steps=1, dtype=None):
    error = ulps(found, expected, dtype or found.dtype)
    assert error <= budget(steps)


def assert_follows(model, param, state):
    assert_close(param, model.param, model.t)
    assert set(state) - {"step"} == set(model.state)
    for name, expected in model.state.items():
        assert state[name].dtype == ("float64" if name == "mu_product" else param.dtype)
        assert_close(state[name], expected, model.t)


def host(array):
    return np.array(array.get() if hasattr(array, "get") else array)


def normal(rng, shape, dtype="float32"):
    values = rng.standard_normal(shape)
    return np.asarray(values + 1j * rng.standard_normal(shape) if np.dtype(dtype).kind == "c" else values, dtype)


def ones(xp, shape=3, dtype="float32"):
    return xp.asarray(np.ones(shape, dtype))


def view(xp, memory, shape, dtype, offset, strides):
    """Any view of a contiguous array's bytes."""
    if xp is np:
        return np.ndarray(shape, dtype, memory, offset, strides)
    # CuPy checks the strides against memory that begins at the first element, so it is given more.
    roomy = xp.cuda.UnownedMemory(memory.data.ptr, 2 * memory.nbytes + 64, memory, memory.data.device_id)
    forwards = xp.ndarray(shape, dtype, xp.cuda.MemoryPointer(roomy, offset + _lowest(shape, strides)), _abs(strides))
    return forwards[(*(slice(None, None, -1 if stride < 0 else 1) for stride in strides), ...)]


def _lowest(shape, strides):
    return sum((n - 1) * stride for n, stride in zip(shape, strides, strict=True) if stride < 0 and n)


def _abs(strides):
    return tuple(map(abs, strides))


class Placed:
    """Values laid out inside a larger buffer, whose other bytes must stay as they are."""

    def __init__(self, xp, values, order=None, steps=None, offset=0):
        """`order` lists the axes from the outermost, `steps` may be negative, and `offset` is in bytes."""
        order = range(values.ndim) if order is None else order
        steps = steps or [1] * values.ndim
        strides, size = [0] * values.ndim, values.itemsize
        for axis in reversed(order):
            strides[axis] = size * steps[axis]
            size *= max(values.shape[axis], 1) * abs(steps[axis])
        self._where = (values.shape, values.dtype, 16 + offset - _lowest(values.shape, strides), tuple(strides))
        self._before = np.full(size + offset + 32, 0x5A, np.uint8)
        view(np, self._before, *self._where)[...] = values
        self._memory = xp.array(self._before)
        self.array = view(xp, self._memory, *self._where)

    def read(self):
        """The values, after a check that nothing around them changed."""
        after, expected = host(self._memory), self._before.copy()
        values = view(np, after, *self._where).copy()
        view(np, expected, *self._where)[...] = values
        assert (after == expected).all()
        return values


#: For arrays with three axes.
LAYOUTS = {
    "c": {},
    "fortran": {"order": (2, 1, 0)},
    "permuted": {"order": (0, 2, 1)},
    "gaps": {"steps": (2, 1, 3)},
    "reversed": {"steps": (-1, 1, -1)},
    "offset": {"offset": 8},
    "misaligned": {"offset": 1},
}


def everything(opt):
    """An optimizer's weights and checkpoint, in a form that is equal only if every bit is."""

    def frozen(value):
        if isinstance(value, dict):
            return {key: frozen(each) for key, each in value.items()}
        return (value.dtype, value.shape, value.tobytes()) if isinstance(value, np.ndarray) else value

    weights = [frozen(host(param)) for group in opt.param_groups for param in group["params"]]
    return weights, frozen(opt.state_dict())


@contextmanager
def without_collector():
    gc.disable()
    try:
        yield
    finally:
        gc.enable()
