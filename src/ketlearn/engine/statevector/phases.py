"""A run of Z and ZZ rotations in one sweep, with no trigonometry inside.

The phase of basis state x is c * prod(l_j ** x_j) * prod(q_jm ** (x_j x_m)). Setting one more bit
multiplies c by that bit's l, and each lower bit's l by its q, so the phases follow by doubling.
"""

from ketlearn.arrays import Floats, Integers
from ketlearn.engine.statevector.tape import BLOCK_QUBITS
from ketlearn.runtime.jit import jit_internal
from ketlearn.runtime.simd import broadcast_scalar, conj, load_complex, popcount, store_vector

_LOW_BITS = 4
# Scratch layout, in complex vectors. A frame is (l_0, ..., l_(n-1), c); there is one for each count of set bits.
_FRAME = BLOCK_QUBITS + 1
_FRAMES = BLOCK_QUBITS * BLOCK_QUBITS
_LOW_QUADRATIC = _FRAMES + _FRAME * _FRAME
_LOW_LINEAR = _LOW_QUADRATIC + (1 << _LOW_BITS)
PHASE_SCRATCH = _LOW_LINEAR + (1 << _LOW_BITS)

Block = Floats


@jit_internal
def _accumulate_quadratic_form(
    scratch: Block, n_local: int, high_bits: int, terms: Integers, phasors: Block, inverse: int
) -> None:
    """Write to `scratch` the product of the Z and ZZ rotations `terms`, as the coefficients of a phase polynomial.

    Basis state x of the `n_local` low qubits gains the phase factor c * prod(l_j ** x_j) * prod(q_jm ** (x_j x_m)).
    `scratch` receives q, l and c. The other qubits have the values `high_bits`. `inverse` inverts the rotations.
    """
    one = broadcast_scalar(1 + 0j)
    for j in range(n_local):
        store_vector(scratch, _FRAMES + j, one)
        for m in range(j):
            store_vector(scratch, j * BLOCK_QUBITS + m, one)
    constant = one
    for offset in range(0, len(terms), 3):
        top, low = terms[offset], terms[offset + 1]
        rotation = load_complex(phasors, terms[offset + 2])
        flipped = inverse
        for _ in range(2):
            if top >= n_local:
                flipped ^= high_bits >> top & 1
                top, low = low, -1
        if flipped:
            rotation = conj(rotation)
        constant *= conj(rotation)
        rotation *= rotation
        if top >= 0:
            store_vector(scratch, _FRAMES + top, load_complex(scratch, _FRAMES + top) * rotation)
        if low >= 0:
            store_vector(scratch, _FRAMES + low, load_complex(scratch, _FRAMES + low) * rotation)
            pair = top * BLOCK_QUBITS + low
            store_vector(scratch, pair, load_complex(scratch, pair) * conj(rotation * rotation))
    store_vector(scratch, _FRAMES + BLOCK_QUBITS, constant)


@jit_internal
def apply_phases(
    state: Block, size: int, high_bits: int, terms: Integers, phasors: Block, inverse: int, scratch: Block
) -> None:
    """Apply Z and ZZ rotations, or their inverses if `inverse`, in place to `state`, a block of `size` amplitudes.

    `terms` is a flat array of (bit, lower bit or -1, index in `phasors`). `scratch` has PHASE_SCRATCH complex vectors.
    """
    n_local = popcount(size - 1)
    n_low = min(n_local, _LOW_BITS)
    _accumulate_quadratic_form(scratch, n_local, high_bits, terms, phasors, inverse)

    store_vector(scratch, _LOW_QUADRATIC, broadcast_scalar(1 + 0j))
    for j in range(n_low):
        for i in range(1 << j):
            phase = load_complex(scratch, _LOW_QUADRATIC + i)
            for m in range(j):
                if i >> m & 1:
                    phase *= load_complex(scratch, j * BLOCK_QUBITS + m)
            store_vector(scratch, _LOW_QUADRATIC + (1 << j) + i, phase)

    for upper in range(size >> n_low):
        frame = _FRAMES + _FRAME * popcount(upper)
        if upper:  # One bit more than the last number that had a frame of one bit fewer.
            j = n_low + popcount((upper & -upper) - 1)
            parent = frame - _FRAME
            store_vector(
                scratch,
                frame + BLOCK_QUBITS,
                load_complex(scratch, parent + BLOCK_QUBITS) * load_complex(scratch, parent + j),
            )
            for m in range(j):
                store_vector(
                    scratch, frame + m, load_complex(scratch, parent + m) * load_complex(scratch, j * BLOCK_QUBITS + m)
                )
        start = upper << n_low
        phase = load_complex(scratch, frame + BLOCK_QUBITS)
        store_vector(scratch, _LOW_LINEAR, phase)
        store_vector(state, start, load_complex(state, start) * phase)
        for j in range(n_low):
            linear = load_complex(scratch, frame + j)
            for i in range(1 << j, 2 << j):
                phase = load_complex(scratch, _LOW_LINEAR + i - (1 << j)) * linear
                store_vector(scratch, _LOW_LINEAR + i, phase)
                store_vector(
                    state,
                    start + i,
                    load_complex(state, start + i) * (phase * load_complex(scratch, _LOW_QUADRATIC + i)),
                )
