"""Many Pauli strings in one sweep: phases, expectation values and observables.

Over a chunk of vectors, a sum of Z strings is the Walsh-Hadamard transform of its coefficients, and the strings'
expectation values are entries of the transform of the probabilities. So a string costs one addition for each chunk.
"""

from ketlearn.arrays import Integers
from ketlearn.engine.statevector.clifford_frame.tape import CHUNK_BITS
from ketlearn.engine.statevector.clifford_frame.traversal import (
    Reals,
    RowBuffers,
    get_traversal_step,
    load_flipped,
    load_signs,
)
from ketlearn.runtime.function_pointers import disable_loop_unrolling
from ketlearn.runtime.jit import jit_internal
from ketlearn.runtime.simd import (
    broadcast_like,
    conj,
    count_lane_bits,
    flip_lanes,
    get_imag,
    get_real,
    load_complex,
    load_real,
    store_vector,
    sum_lanes,
)
from ketlearn.runtime.trig import compute_cycle_phasor

_CHUNK_SIZE = 1 << CHUNK_BITS
# The scratch holds a real chunk, and then a complex one or a real vector for each term.
_PHASOR_OFFSET = _CHUNK_SIZE // 2


@jit_internal
def _apply_walsh_transform(chunk: Reals) -> None:
    """Apply the unnormalised Walsh-Hadamard transform to the first `_CHUNK_SIZE` real vectors of `chunk`, in place."""
    disable_loop_unrolling()
    for level in range(0, CHUNK_BITS, 2):
        for k in range(_CHUNK_SIZE // 4):
            i, stride = k + 3 * (k >> level << level), 1 << level
            a, b = load_real(chunk, i), load_real(chunk, i + stride)
            c, d = load_real(chunk, i + 2 * stride), load_real(chunk, i + 3 * stride)
            store_vector(chunk, i, (a + b) + (c + d))
            store_vector(chunk, i + stride, (a - b) + (c - d))
            store_vector(chunk, i + 2 * stride, (a + b) - (c + d))
            store_vector(chunk, i + 3 * stride, (a - b) - (c - d))


@jit_internal
def _evaluate_z_sum(index: int, instruction: Integers, buffers: RowBuffers) -> None:
    """Fill `buffers.scratch` with the sum of the Z strings of `instruction`, on the chunk that starts at amplitude
    `index`.
    """
    disable_loop_unrolling()
    chunk, terms = buffers.scratch, buffers.operands[instruction[3] :]
    for i in range(_CHUNK_SIZE):
        store_vector(chunk, i, broadcast_like(0.0, chunk))
    for k in range(instruction[4]):
        mask = terms[2 * k]
        i = mask >> count_lane_bits(chunk) & _CHUNK_SIZE - 1
        store_vector(
            chunk, i, load_real(chunk, i) + load_signs(buffers.signs, mask, index) * buffers.scalars[terms[2 * k + 1]]
        )
    _apply_walsh_transform(chunk)


@jit_internal
def apply_phases(state: Reals, vector_index: int, high_bits: int, instruction: Integers, buffers: RowBuffers) -> None:
    """Run a PHASES instruction: multiply one cache-sized block of `state` by exp(2 pi i S), for a sum S of Z strings.

    S repeats from chunk to chunk within each period of the traversal, so it is evaluated once for each period.
    """
    disable_loop_unrolling()
    size, traversal, period, scratch = instruction[1], instruction[2], instruction[5], buffers.scratch
    high_bits |= vector_index << count_lane_bits(state)
    for chunk_start in range(0, size, period):
        _evaluate_z_sum(high_bits | chunk_start << count_lane_bits(state), instruction, buffers)
        for i in range(_CHUNK_SIZE):
            store_vector(scratch, _PHASOR_OFFSET + i, compute_cycle_phasor(load_real(scratch, i)))
        for position in range(chunk_start, chunk_start + period):
            store_vector(
                state,
                vector_index,
                load_complex(state, vector_index)
                * load_complex(scratch, _PHASOR_OFFSET + (position & _CHUNK_SIZE - 1)),
            )
            vector_index ^= get_traversal_step(buffers.operands, traversal, position)


@jit_internal
def accumulate_expectations(
    state: Reals, vector_index: int, high_bits: int, instruction: Integers, buffers: RowBuffers
) -> None:
    """Run a MEASURE instruction: add the real or imaginary part of <X^x_mask Z^mask> to each term's result."""
    disable_loop_unrolling()
    size, x_mask, terms, is_imaginary, scratch = (
        instruction[1],
        instruction[2],
        buffers.operands[instruction[3] :],
        instruction[5],
        buffers.scratch,
    )
    for k in range(instruction[4]):
        store_vector(scratch, _CHUNK_SIZE + k, broadcast_like(0.0, state))
    for chunk_start in range(vector_index, vector_index + size, _CHUNK_SIZE):
        for i in range(_CHUNK_SIZE):
            product = conj(load_flipped(state, chunk_start + i, x_mask)) * load_complex(state, chunk_start + i)
            store_vector(scratch, i, get_imag(product) if is_imaginary else get_real(product))
        _apply_walsh_transform(scratch)
        for k in range(instruction[4]):
            mask = terms[2 * k]
            entry = load_real(scratch, mask >> count_lane_bits(state) & _CHUNK_SIZE - 1)
            entry *= load_signs(buffers.signs, mask, high_bits | chunk_start << count_lane_bits(state))
            store_vector(scratch, _CHUNK_SIZE + k, load_real(scratch, _CHUNK_SIZE + k) + entry)
    for k in range(instruction[4]):
        buffers.results[terms[2 * k + 1]] += sum_lanes(load_real(scratch, _CHUNK_SIZE + k))


@jit_internal
def apply_observable(
    state: Reals, vector_index: int, high_bits: int, instruction: Integers, buffers: RowBuffers
) -> None:
    """Run an OBSERVE instruction: set the costate (the adjoint vector) to a sum of Pauli strings times the state, or
    add that product to the costate.

    The instruction's X mask includes the bit that selects the costate.
    """
    disable_loop_unrolling()
    size, x_mask, option, scratch = instruction[1], instruction[2], instruction[5], buffers.scratch
    for chunk_start in range(vector_index, vector_index + size, _CHUNK_SIZE):
        _evaluate_z_sum(high_bits | chunk_start << count_lane_bits(state), instruction, buffers)
        for i in range(_CHUNK_SIZE):
            image = flip_lanes(load_complex(state, chunk_start + i) * load_real(scratch, i), x_mask)
            if option & 1:
                image *= 1j
            target = (chunk_start + i) ^ x_mask >> count_lane_bits(state)
            store_vector(state, target, image + load_complex(state, target) if option & 2 else image)
