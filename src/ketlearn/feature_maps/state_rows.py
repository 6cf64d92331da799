"""Pack quantum states into rows of real numbers, the form in which estimators validate, split and store data.

The last entry of a packed row is a tag that encodes the state's representation and its number of qubits. No amplitude
can equal a tag, so packing is idempotent.
"""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ketlearn.arrays import Floats, Mask
from ketlearn.circuits.batches import DensityBatch, ShadowBatch, StateBatch

# Each representation is identified by the number of dimensions of the user's array.
_VECTORS, _MATRICES, _SHADOWS = 2, 3, 4
_TAG_STEP = 1 << 20
# Large enough for states that were stored in single precision.
_TOLERANCE = 1e-5


def _count_qubits(dimension: int) -> int:
    """Return log2(`dimension`). Raise ValueError unless `dimension` is a power of 2 and at least 2."""
    if dimension < 2 or dimension & (dimension - 1):
        raise ValueError(
            f"A state's dimension must be 2, 4, 8 and so on, not {dimension}. AmplitudeMap pads other rows with zeros."
        )
    return dimension.bit_length() - 1


def _check_each_row(is_valid: Mask, message: str) -> None:
    """Raise ValueError with `message`, prefixed by the index of the first row for which `is_valid` is False."""
    if not is_valid.all():
        raise ValueError(f"Row {is_valid.argmin()} {message}")


def _pack_vectors(states: NDArray[Any]) -> tuple[Floats, int]:
    """Validate and renormalise state vectors. Return interleaved real and imaginary parts, and the qubit count."""
    n_qubits = _count_qubits(states.shape[1])
    vectors = np.ascontiguousarray(states, complex).view(float)
    norms = np.sqrt(np.vecdot(vectors, vectors))
    _check_each_row(
        np.abs(norms - 1) < _TOLERANCE, "is no state vector, since its norm is not 1. Divide it by its norm."
    )
    return vectors / norms[:, None], n_qubits


def _pack_matrices(states: NDArray[Any]) -> tuple[Floats, int]:
    """Validate and renormalise density matrices. Return one row of 4**n_qubits floats for each, and the qubit count."""
    if states.shape[1] != states.shape[2]:
        raise ValueError(f"Density matrices must be square, not of the shape {states.shape[1:]}.")
    n_qubits = _count_qubits(states.shape[1])
    matrices = states.astype(complex)
    hermitian_errors = np.abs(matrices - matrices.conj().mT).max(axis=(1, 2))
    traces = np.trace(matrices, axis1=1, axis2=2).real
    _check_each_row(hermitian_errors < _TOLERANCE, "is no density matrix, since it is not Hermitian.")
    _check_each_row(np.abs(traces - 1) < _TOLERANCE, "is no density matrix, since its trace is not 1.")
    _check_each_row(
        np.linalg.eigvalsh(matrices)[:, 0] > -_TOLERANCE, "is no density matrix: it has a negative eigenvalue."
    )
    # The real part is symmetric and the imaginary part antisymmetric, so both can be recovered from their sum.
    return (matrices.real + matrices.imag).reshape(len(states), -1) / traces[:, None], n_qubits


def _pack_shadows(states: NDArray[Any]) -> tuple[Floats, int]:
    """Validate classical shadows (outcomes of random Pauli measurements), and flatten each shadow to a row.

    `states` has shape (n_rows, 2, n_snapshots, n_qubits): the measured bits, then the bases. Return the rows,
    whose entries are `bit + 2 * basis`, and the qubit count. Raise ValueError for another shape, or an invalid bit
    or basis.
    """
    if states.shape[1] != 2 or not (np.isin(states[:, 0], (0, 1)).all() and np.isin(states[:, 1], (0, 1, 2)).all()):
        raise ValueError(
            "Classical shadows must have the shape (rows, 2, snapshots, qubits): first the measured bits, 0 or 1, and "
            "then the bases, with 0, 1 and 2 for X, Y and Z."
        )
    return (states[:, 0] + 2.0 * states[:, 1]).real.reshape(len(states), -1), states.shape[3]


def _is_packed(rows: NDArray[Any]) -> bool:
    """Return whether `rows` holds quantum states that `pack_states` has already flattened to real numbers.

    Such rows all end with the same tag, which encodes a representation and a qubit count that match the row length.
    """
    if rows.ndim != 2 or rows.dtype.kind != "f" or (rows[:, -1] != rows[0, -1]).any():
        return False
    representation, n_qubits = divmod(float(rows[0, -1]), _TAG_STEP)
    width = rows.shape[1] - 1
    if representation == _SHADOWS:
        return n_qubits > 0 and width % n_qubits == 0
    expected_log_width = n_qubits + 1 if representation == _VECTORS else 2 * n_qubits
    return representation in (_VECTORS, _MATRICES) and np.log2(max(width, 1)) == expected_log_width


def pack_states(X: ArrayLike) -> Floats:
    """Flatten each state vector, density matrix or classical shadow in `X` to one row of real numbers.

    The last entry of each row is a tag that encodes the representation and the qubit count. Rows that are already
    packed are returned unchanged. Raise ValueError if `X` does not hold valid quantum states.
    """
    states = np.asarray(X)
    packers = {_VECTORS: _pack_vectors, _MATRICES: _pack_matrices, _SHADOWS: _pack_shadows}
    if states.ndim not in packers or not states.size or states.dtype.kind not in "biufc":
        raise ValueError(
            "StateMap takes numbers: state vectors of shape (rows, 2**n), density matrices of shape (rows, 2**n, 2**n) "
            f"or classical shadows of shape (rows, 2, snapshots, n). X has the shape {states.shape} and holds "
            f"{states.dtype}."
        )
    if not np.isfinite(states).all():
        raise ValueError("The states hold NaN or infinity.")
    if _is_packed(states):
        return states
    table, n_qubits = packers[states.ndim](states)
    return np.column_stack([table, np.full(len(table), float(states.ndim * _TAG_STEP + n_qubits))])


def unpack_states(rows: Floats) -> StateBatch | DensityBatch | ShadowBatch:
    """Return the state vectors, density matrices or classical shadows that `pack_states` flattened to `rows`."""
    representation, n_qubits = divmod(int(rows[0, -1]), _TAG_STEP)
    table = rows[:, :-1]
    if representation == _VECTORS:
        vectors = np.array(table, float, order="C").view(complex)
        return StateBatch(vectors if vectors.imag.any() else vectors.real.copy(), 1)
    if representation == _MATRICES:
        sums = table.reshape(len(rows), 2**n_qubits, -1)
        return DensityBatch((sums + sums.mT) / 2 + 0.5j * (sums - sums.mT))
    return ShadowBatch(table.reshape(len(rows), -1, n_qubits).astype(np.uint8))
