"""Products of stacks of matrices, by the library that the stacks belong to: NumPy, CuPy or torch."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np

#: cudaDataType for each dtype, and cublasComputeType_t for the type that it is summed in.
_CUDA_TYPES = {"float32": (0, 68), "float64": (1, 70), "float16": (2, 68), "bfloat16": (14, 68)}


def batched_product(left: Any, right: Any, alpha: float = 1, added: Any = None, beta: float = 1) -> Any:
    """Return ``alpha * left @ right + beta * added`` for stacks of matrices, such as a `Transform` gets.

    They are 3-d arrays of NumPy, CuPy or torch, with one real dtype.

    16-bit stacks are summed in float32 and rounded once. On a GPU they take the tensor cores, which CuPy's own ``@``
    does not do for stacks.

    Examples
    --------
    >>> import numpy as np, optim_gpu as og
    >>> x = np.ones((1, 2, 3), "float16")
    >>> og.batched_product(x, x.swapaxes(1, 2), alpha=0.5)[0, 0]
    array([1.5, 1.5], dtype=float16)
    """
    stacks = [left, right] if added is None else [left, right, added]
    kinds = [f"{type(each).__name__} of {getattr(each, 'dtype', 'no dtype')}" for each in stacks]
    if len({*kinds}) > 1 or dtype_name(left) not in _CUDA_TYPES:
        raise TypeError(f"expected stacks of one library and one real dtype, found {', '.join(kinds)}")
    shapes = [tuple(each.shape) for each in stacks]
    count, rows, inner, columns = (*shapes[0], shapes[1][-1]) if left.ndim == right.ndim == 3 else (0, 0, 0, 0)
    if shapes != [(count, rows, inner), (count, inner, columns), (count, rows, columns)][: len(stacks)]:
        raise ValueError(f"expected stacks of shapes (b, m, k), (b, k, n) and (b, m, n), found {shapes}")
    return multiply(left, right, alpha, added, beta)


def dtype_name(stack: Any) -> str:
    return str(getattr(stack, "dtype", None)).removeprefix("torch.")


def multiply(left: Any, right: Any, alpha: float = 1, added: Any = None, beta: float = 1, out: Any = None) -> Any:
    """`batched_product` without its checks. `out` is in C order, and overlaps none of the others."""
    shape = (*left.shape[:2], right.shape[2])
    if isinstance(left, np.ndarray):
        return _in_numpy(left, right, alpha, added, beta, np.empty(shape, left.dtype) if out is None else out)
    is_tensor = hasattr(left, "baddbmm")
    if out is None:
        out = left.new_empty(shape) if is_tensor else sys.modules["cupy"].empty(shape, left.dtype)
    if added is not None:
        out[...] = added
    return (_in_torch if is_tensor else _in_cublas)(left, right, alpha, 0 if added is None else beta, out)


def _in_numpy(left: Any, right: Any, alpha: float, added: Any, beta: float, out: Any) -> Any:
    wide = np.float64 if out.itemsize == 8 else np.float32  # BLAS has no product in 16 bits.
    product = np.matmul(left, right, dtype=wide, out=out if out.dtype == wide else None)
    if alpha != 1:
        product *= alpha
    if added is not None:
        product += np.multiply(added, beta, dtype=wide)
    if product is not out:
        out[...] = product
    return out


def _in_torch(left: Any, right: Any, alpha: float, beta: float, out: Any) -> Any:
    # Without 16-bit instructions, torch's own products take ten times as long as in float32.
    if out.is_cpu and out.itemsize == 2 and sys.modules["torch"].backends.cpu.get_cpu_capability() == "AVX2":
        return out.copy_(out.float().baddbmm_(left.float(), right.float(), beta=beta, alpha=alpha))
    return out.baddbmm_(left, right, beta=beta, alpha=alpha)


def _in_cublas(left: Any, right: Any, alpha: float, beta: float, out: Any) -> Any:
    """cuBLAS has its matrices by columns, and so works out the transposed product."""
    import cupy
    from cupy_backends.cuda.libs import cublas

    if not out.size:
        return out
    (count, rows, columns), (kind, compute) = out.shape, _CUDA_TYPES[out.dtype.name]
    factors = np.array([alpha, beta], np.float64 if out.itemsize == 8 else np.float32)
    stacks = [x if x.swapaxes(1, 2).flags.c_contiguous else cupy.ascontiguousarray(x) for x in (right, left)]
    transposed = [int(not each.flags.c_contiguous) for each in stacks]

    def described(stack: Any) -> tuple[int, ...]:
        leading = stack.shape[2 if stack.flags.c_contiguous else 1]
        return stack.data.ptr, kind, max(leading, 1), stack.size // count

    cublas.gemmStridedBatchedEx(
        out.device.cublas_handle,
        *(*transposed, columns, rows, left.shape[2]),
        *(factors[:1].ctypes.data, *described(stacks[0]), *described(stacks[1])),
        *(factors[1:].ctypes.data, *described(out)),
        *(count, compute, cublas.CUBLAS_GEMM_DEFAULT),
    )
    return out
