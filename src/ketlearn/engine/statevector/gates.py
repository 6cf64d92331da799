"""Gates on one block of a state, in place. A block has `size` amplitudes; `high_bits` holds its other index bits."""

import numpy as np

from ketlearn.arrays import Complexes, Floats, Integers
from ketlearn.runtime.function_pointers import disable_loop_unrolling
from ketlearn.runtime.jit import jit_internal
from ketlearn.runtime.simd import (
    Vector,
    broadcast_like,
    broadcast_scalar,
    conj,
    get_imag,
    get_real,
    load_complex,
    make_complex,
    popcount,
    store_vector,
)

Block = Floats
POWERS_OF_I = (1 + 0j, 1j, -1 + 0j, -1j)


@jit_internal
def insert_zero_bit(index: int, bit: int) -> int:
    """Return `index` with a zero inserted at the one-bit mask `bit`: the index-th integer with that bit clear."""
    return index + (index & -bit)


@jit_internal
def get_parity_sign(bits: int) -> float:
    """Return -1.0 if `bits` has an odd number of set bits, and 1.0 otherwise."""
    return 1.0 - 2.0 * (popcount(bits) & 1)


@jit_internal
def prepare_product_state(
    state: Block, size: int, high_bits: int, n_qubits: int, matrices: Block, matrix_indices: Integers
) -> None:
    """Set `state` to a product state, in which qubit k is the first column of matrix `matrix_indices[k]`.

    `state` is a block of `size` amplitudes of a larger state. `high_bits` holds the index bits that are fixed in it.
    """
    n_local = popcount(size - 1)
    common = broadcast_scalar(1 + 0j)
    for bit in range(n_local, n_qubits):
        common *= load_complex(matrices, 2 * matrix_indices[bit] + (high_bits >> bit & 1))
    store_vector(state, 0, common)
    for bit in range(n_local):
        zero, one = load_complex(matrices, 2 * matrix_indices[bit]), load_complex(matrices, 2 * matrix_indices[bit] + 1)
        for i in range(1 << bit):
            amplitude = load_complex(state, i)
            store_vector(state, i, amplitude * zero)
            store_vector(state, i + (1 << bit), amplitude * one)


@jit_internal
def apply_one_qubit_gate(state: Block, size: int, target: int, a: Vector, b: Vector) -> None:
    """Apply the matrix [[a, -conj(b)], [b, conj(a)]] to the qubit with the mask `target`, in place."""
    for k in range(size >> 1):
        i = insert_zero_bit(k, target)
        zero, one = load_complex(state, i), load_complex(state, i + target)
        store_vector(state, i, a * zero - conj(b) * one)
        store_vector(state, i + target, b * zero + conj(a) * one)


@jit_internal
def apply_hadamards(state: Block, size: int, mask: int) -> None:
    """Apply a Hadamard gate to each qubit in `mask`, in place, two qubits at a time."""
    while mask:
        low = mask & -mask
        mask ^= low
        if not mask:
            for k in range(size >> 1):
                i = insert_zero_bit(k, low)
                a, b = load_complex(state, i), load_complex(state, i + low)
                store_vector(state, i, (a + b) * 0.5**0.5)
                store_vector(state, i + low, (a - b) * 0.5**0.5)
            return
        top = mask & -mask
        mask ^= top
        for k in range(size >> 2):
            i = insert_zero_bit(insert_zero_bit(k, low), top)
            a, b = load_complex(state, i) * 0.5, load_complex(state, i + low) * 0.5
            c, d = load_complex(state, i + top) * 0.5, load_complex(state, i + top + low) * 0.5
            store_vector(state, i, (a + b) + (c + d))
            store_vector(state, i + low, (a - b) + (c - d))
            store_vector(state, i + top, (a + b) - (c + d))
            store_vector(state, i + top + low, (a - b) - (c - d))


@jit_internal
def apply_rotation(state: Block, size: int, high_bits: int, x_mask: int, z_mask: int, rotation: Vector) -> None:
    """Apply cos - i sin P to `state` in place, where `rotation` is cos + i sin and P is the Pauli string with these
    masks.
    """
    cosine, sine = get_real(rotation), get_imag(rotation)
    if x_mask == 0:
        for i in range(size):
            store_vector(
                state,
                i,
                load_complex(state, i) * make_complex(cosine, sine * -get_parity_sign((i | high_bits) & z_mask)),
            )
        return
    mixing = sine * POWERS_OF_I[(popcount(x_mask & z_mask) + 3) & 3]
    for k in range(size >> 1):
        i = insert_zero_bit(k, x_mask & -x_mask)
        j = i ^ x_mask
        first, second = load_complex(state, i), load_complex(state, j)
        store_vector(state, i, cosine * first + mixing * (second * get_parity_sign((j | high_bits) & z_mask)))
        store_vector(state, j, cosine * second + mixing * (first * get_parity_sign((i | high_bits) & z_mask)))


@jit_internal
def apply_cx(state: Block, size: int, high_bits: int, control: int, target: int) -> None:
    """Apply a CX gate in place to `state`, a block of `size` amplitudes. `control` and `target` are one-bit masks.

    The control may be one of `high_bits`, the index bits that are fixed in this block.
    """
    if control >= size and not high_bits & control:
        return
    control &= size - 1
    free_mask = (size - 1) & ~(control | target)
    i = 0
    for _ in range(1 << popcount(free_mask)):
        zero, one = load_complex(state, i | control), load_complex(state, i | control | target)
        store_vector(state, i | control, one)
        store_vector(state, i | control | target, zero)
        i = (i - free_mask) & free_mask


@jit_internal
def apply_cz(state: Block, size: int, high_bits: int, mask: int) -> None:
    """Apply a CZ gate on the two qubits in `mask` in place to `state`, a block of `size` amplitudes.

    Either qubit may be one of `high_bits`, the index bits that are fixed in this block.
    """
    if mask & -size & ~high_bits:
        return
    mask &= size - 1
    free_mask = (size - 1) & ~mask
    i = 0
    for _ in range(1 << popcount(free_mask)):
        store_vector(state, i | mask, load_complex(state, i | mask) * -1.0)
        i = (i - free_mask) & free_mask


@jit_internal
def multiply_dense(scratch: Block, count: int, unitary: Complexes) -> None:
    """Multiply the first `count` vectors of `scratch` by the row-major `unitary`, into the next `count` vectors.

    Four rows are computed at a time, to hide the latency.
    """
    disable_loop_unrolling()
    for row in range(0, count, 4):
        a = b = c = d = broadcast_like(0j, scratch)
        for column in range(count):
            amplitude, flat_index = load_complex(scratch, column), row * count + column
            a += amplitude * unitary[np.uint64(flat_index)]
            b += amplitude * unitary[np.uint64(flat_index + count)]
            c += amplitude * unitary[np.uint64(flat_index + 2 * count)]
            d += amplitude * unitary[np.uint64(flat_index + 3 * count)]
        store_vector(scratch, count + row, a)
        store_vector(scratch, count + row + 1, b)
        store_vector(scratch, count + row + 2, c)
        store_vector(scratch, count + row + 3, d)


@jit_internal
def apply_dense(state: Block, size: int, offsets: Integers, unitary: Complexes, scratch: Block) -> None:
    """Apply the row-major `unitary` to `state` in place. `offsets` has the index of each of its basis states."""
    count = len(offsets)
    free_mask = (size - 1) & ~offsets[count - 1]
    i = 0
    for _ in range(size // count):
        for k in range(count):
            store_vector(scratch, k, load_complex(state, i + offsets[k]))
        multiply_dense(scratch, count, unitary)
        for k in range(count):
            store_vector(state, i + offsets[k], load_complex(scratch, count + k))
        i = (i - free_mask) & free_mask


@jit_internal
def compute_pauli_expectation(state: Block, size: int, x_mask: int, z_mask: int) -> Vector:
    """Return the expectation value of the Pauli string with `x_mask` and `z_mask`, for the state in each SIMD lane."""
    total = broadcast_scalar(0j)
    for i in range(size):
        total += conj(load_complex(state, i ^ x_mask)) * (load_complex(state, i) * get_parity_sign(i & z_mask))
    return get_real(total * POWERS_OF_I[popcount(x_mask & z_mask) & 3])
