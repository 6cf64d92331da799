"""The steps of an adjoint gradient, on a block whose lower half is the state and upper half the costate.

The costate is the observable times the state. One extra qubit selects between them, so the ordinary gates undo both at
once. Where a rotation about P acts, the derivative by its angle is Im <costate| P |state>.
"""

import numpy as np

from ketlearn.arrays import Floats, Integers
from ketlearn.engine.statevector.gates import POWERS_OF_I, Block, get_parity_sign, insert_zero_bit
from ketlearn.engine.statevector.su2 import backpropagate_rotation
from ketlearn.runtime.jit import jit_entry_point, jit_internal
from ketlearn.runtime.simd import (
    Vector,
    broadcast_scalar,
    conj,
    get_imag,
    get_real,
    load_complex,
    load_real,
    popcount,
    store_vector,
)


@jit_internal
def add_result(results: Block, index: int, value: Vector) -> None:
    """Add the real vector `value` to vector `index` of `results`."""
    store_vector(results, index, load_real(results, index) + value)


@jit_internal
def apply_observable(
    state: Block, state_size: int, x_mask: int, z_masks: Integers, coefficients: Block, accumulate: int
) -> Vector:
    """Set the costate (the adjoint vector) to O |state>, or add that if `accumulate`, and return the expectation value
    of O.

    O is the sum over k of coefficients[k] X^x_mask Z^z_masks[k]. The costate follows the `state_size` amplitudes.
    """
    total = broadcast_scalar(0j)
    for i in range(state_size):
        coefficient = broadcast_scalar(0j)
        for k in range(len(z_masks)):
            coefficient += load_complex(coefficients, k) * get_parity_sign(i & z_masks[k])
        image = coefficient * load_complex(state, i)
        total += conj(load_complex(state, i ^ x_mask)) * image
        target = state_size + (i ^ x_mask)
        store_vector(state, target, image + load_complex(state, target) if accumulate else image)
    return get_real(total)


@jit_internal
def compute_rotation_derivative(state: Block, state_size: int, high_bits: int, x_mask: int, z_mask: int) -> Vector:
    """Return Im <costate| P |state>, the derivative by the angle of a rotation about the Pauli string P.

    P has the masks `x_mask` and `z_mask`. The costate, which is the observable times the state, follows the
    `state_size` amplitudes in `state`. `high_bits` holds the index bits that are fixed in this block.
    """
    total = broadcast_scalar(0j)
    for i in range(state_size):
        total += conj(load_complex(state, state_size + (i ^ x_mask))) * (
            load_complex(state, i) * get_parity_sign((i | high_bits) & z_mask)
        )
    return get_imag(total * POWERS_OF_I[popcount(x_mask & z_mask) & 3])


@jit_internal
def differentiate_one_qubit_gate(
    state: Block, state_size: int, target: int, a: Vector, b: Vector, undo: int
) -> tuple[Vector, ...]:
    """Return the derivatives by X, Y and Z rotations on the qubit with the mask `target`.

    If `undo`, also apply the inverse of the SU(2) matrix with first column (a, b) to the state and the costate.
    """
    x = y = z = broadcast_scalar(0.0)
    for k in range(state_size >> 1):
        i = insert_zero_bit(k, target)
        zero, one = load_complex(state, i), load_complex(state, i + target)
        left, right = load_complex(state, state_size + i), load_complex(state, state_size + i + target)
        x += get_imag(conj(left) * one + conj(right) * zero)
        y += get_real(conj(right) * zero - conj(left) * one)
        z += get_imag(conj(left) * zero - conj(right) * one)
        if undo:
            store_vector(state, i, conj(a) * zero + conj(b) * one)
            store_vector(state, i + target, a * one - b * zero)
            store_vector(state, state_size + i, conj(a) * left + conj(b) * right)
            store_vector(state, state_size + i + target, a * right - b * left)
    return x, y, z


@jit_internal
def add_factor_derivatives(
    derivatives: tuple[Vector, ...], factors: Integers, result_indices: Integers, phasors: Block, results: Block
) -> None:
    """Propagate the X, Y and Z `derivatives` back through the rotations `factors` of a one-qubit matrix.

    The derivative by factor f's angle is added to vector `result_indices[f]` of `results`, unless that index is -1.
    """
    x, y, z = derivatives
    for f in range(len(factors) - 1, -1, -1):
        rotation = load_complex(phasors, factors[f, 1])
        derivative, x, y, z = backpropagate_rotation(
            factors[f, 0], get_real(rotation * rotation), get_imag(rotation * rotation), x, y, z
        )
        if result_indices[f] >= 0:
            add_result(results, result_indices[f], derivative)


@jit_entry_point
def apply_chain_rule(results: Floats, sources: Integers, factors: Floats, targets: Integers, n_targets: int) -> Floats:
    """Return a (rows, n_targets) array in which `results[row, sources[k]] * factors[k, row]` is added to column
    `targets[k]`.

    If `factors` has one column, it applies to every row.
    """
    out = np.zeros((len(results), n_targets))
    for row in range(len(results)):
        column = min(row, factors.shape[1] - 1)
        for k in range(len(sources)):
            out[row, targets[k]] += results[row, sources[k]] * factors[k, column]
    return out
