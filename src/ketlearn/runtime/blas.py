"""Inner products of matrix rows through BLAS.

SciPy's wrappers hold the GIL and copy strided operands, and NumPy has no `herk`, so the routines are
called through the pointers that SciPy publishes.
"""

import ctypes
from functools import cache
from typing import Any

import numpy as np
import scipy
from numba.extending import get_cython_function_address
from numpy.typing import NDArray

_PREFIXES = {np.dtype(np.float64): "d", np.dtype(np.complex64): "c", np.dtype(np.complex128): "z"}
# The width of the integers that `scipy.linalg.cython_blas` takes depends on how SciPy was built.
_IS_ILP64 = scipy.show_config(mode="dicts")["Build Dependencies"]["blas"]["cython blas ilp64"]
_BLAS_INTEGER = ctypes.c_int64 if _IS_ILP64 else ctypes.c_int32


@cache
def _load_routine(name: str, n_arguments: int) -> Any:
    """Return a ctypes function for the BLAS routine `name`, which takes `n_arguments` pointers."""
    address = get_cython_function_address("scipy.linalg.cython_blas", name)
    return ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * n_arguments)(address)


def _to_pointer(argument: Any) -> Any:
    """Return a pointer to an integer, a bytes flag or an array's data, as Fortran routines take them."""
    if isinstance(argument, int):
        return ctypes.byref(_BLAS_INTEGER(argument))
    return argument if isinstance(argument, bytes) else argument.ctypes.data


def _call_routine(name: str, *arguments: Any) -> None:
    """Call the BLAS routine `name` without the GIL, passing each of `arguments` by reference."""
    _load_routine(name, len(arguments))(*map(_to_pointer, arguments))


def _get_matrix_arguments(array: NDArray[Any]) -> tuple[NDArray[Any], int]:
    """Return `array` and its leading dimension, the two arguments by which BLAS takes a matrix."""
    return array, max(array.strides[0] // array.itemsize, array.shape[1])


def multiply_rows(left: NDArray[Any], right: NDArray[Any] | None, out: NDArray[Any], add: bool = False) -> None:
    """Write `left @ conj(right).T` to `out`, or add it to `out` if `add` is true.

    If `right` is None, compute only the upper triangle of `left @ conj(left).T`. The three arrays have one dtype
    (float64, complex64 or complex128), and each row is contiguous.
    """
    prefix, is_complex = _PREFIXES[left.dtype], left.dtype.kind == "c"
    adjoint = b"C" if is_complex else b"T"
    one, beta = np.ones(1, left.dtype), np.full(1, add, left.dtype)
    n_rows, n_columns = left.shape
    if right is None:
        name = prefix + ("herk" if is_complex else "syrk")
        _call_routine(
            name, b"L", adjoint, n_rows, n_columns, one, *_get_matrix_arguments(left), beta, *_get_matrix_arguments(out)
        )
    else:
        sizes = (len(right), n_rows, n_columns)
        _call_routine(
            prefix + "gemm",
            adjoint,
            b"N",
            *sizes,
            one,
            *_get_matrix_arguments(right),
            *_get_matrix_arguments(left),
            beta,
            *_get_matrix_arguments(out),
        )
