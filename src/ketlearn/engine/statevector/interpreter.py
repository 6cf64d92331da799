"""Run a tape on rows of angles."""

from itertools import accumulate
from typing import NamedTuple

import numpy as np

from ketlearn.arrays import Complexes, Floats
from ketlearn.engine.statevector.adjoint import (
    add_factor_derivatives,
    add_result,
    apply_observable,
    compute_rotation_derivative,
    differentiate_one_qubit_gate,
)
from ketlearn.engine.statevector.gates import (
    POWERS_OF_I,
    Block,
    apply_cx,
    apply_cz,
    apply_dense,
    apply_hadamards,
    apply_one_qubit_gate,
    apply_rotation,
    compute_pauli_expectation,
    prepare_product_state,
)
from ketlearn.engine.statevector.phases import PHASE_SCRATCH, apply_phases
from ketlearn.engine.statevector.su2 import rotate_column
from ketlearn.engine.statevector.tape import (
    ACCUMULATE,
    BLOCK_QUBITS,
    COSTATE,
    CX,
    CZ,
    DENSE,
    DERIVE_ROTATION,
    DERIVE_SINGLE,
    EXPECT,
    HADAMARDS,
    LOAD,
    OBSERVE,
    PHASES,
    PRODUCT,
    RESTORE,
    ROTATION,
    SAVE,
    SINGLE,
    Tape,
    TapeInputs,
)
from ketlearn.runtime.jit import jit_entry_point, jit_internal
from ketlearn.runtime.simd import (
    LANES,
    Vector,
    allocate_aligned,
    broadcast_scalar,
    conj,
    get_imag,
    get_real,
    load_complex,
    load_real,
    make_complex,
    popcount,
    store_transposed,
    store_vector,
)
from ketlearn.runtime.threads import StopFlag, Workers, get_stop_flag
from ketlearn.runtime.trig import compute_half_angle_phasor

_UPDATES_PER_TASK = 1 << 23
# About 30 ms for one group of rows.
_LONG_CALL_UPDATES = 1 << 24


class _Workspace(NamedTuple):
    """One thread's buffers for running a `Tape`, an encoded circuit, and its stop flag."""

    state: Block
    saved: Block
    block: Block
    results: Block
    phasors: Block
    matrices: Block
    scratch: Block
    stop: StopFlag


def _count_workspace_vectors(tape: Tape) -> tuple[int, ...]:
    """Return the length, in complex SIMD vectors, of each `_Workspace` buffer for the encoded circuit `tape`, in field
    order.
    """
    size = 1 << tape.width
    return (
        size,
        size if tape.has_save else 0,
        1 << BLOCK_QUBITS if tape.width > BLOCK_QUBITS else 0,
        (tape.n_results + 1) // 2,
        len(tape.angles),
        2 * len(tape.matrices),
        max(PHASE_SCRATCH, tape.n_scratch_vectors),
    )


def estimate_workspace_bytes(tape: Tape) -> int:
    """Return the bytes of scratch memory that each thread needs to run `tape`, an encoded circuit."""
    return 16 * LANES * sum(_count_workspace_vectors(tape))


@jit_internal
def _read_input(inputs: TapeInputs, source: int, group: int) -> Vector:
    """Return one angle or coefficient for the LANES input rows of row group `group`, as a SIMD vector.

    It is `inputs.varying[source]` if `source` >= 0, and otherwise `inputs.fixed[~source]`.
    """
    if source < 0:
        return broadcast_scalar(inputs.fixed[~source])
    return load_real(inputs.varying, source * (inputs.varying.shape[1] // LANES) + group)


@jit_internal
def _fuse_matrices(tape: Tape, phasors: Block, matrices: Block) -> None:
    """Fill `matrices` with the first column of each one-qubit matrix of the encoded circuit `tape`. `phasors` holds the
    cosine and sine of half of each angle.
    """
    for m in range(len(tape.matrices) - 1):
        a, b = broadcast_scalar(1 + 0j), broadcast_scalar(0j)
        for f in range(tape.matrices[m], tape.matrices[m + 1]):
            rotation = load_complex(phasors, tape.factors[f, 1])
            sine = get_imag(rotation) * (1 - 2 * tape.factors[f, 2])
            a, b = rotate_column(tape.factors[f, 0], get_real(rotation), sine, a, b)
        store_vector(matrices, 2 * m, a)
        store_vector(matrices, 2 * m + 1, b)


@jit_internal
def _load_amplitudes(state: Block, amplitudes: Complexes, group: int) -> None:
    """Copy the rows of `amplitudes` in row group `group` into the lanes of `state`. Spare lanes repeat the last row."""
    for lane in range(LANES):
        row = amplitudes[min(group * LANES + lane, len(amplitudes) - 1)]
        for i in range(len(row)):
            state[2 * i * LANES + lane], state[(2 * i + 1) * LANES + lane] = row[i].real, row[i].imag


@jit_internal
def _run_block(
    tape: Tape, inputs: TapeInputs, workspace: _Workspace, group: int, pass_index: int, state: Block, high_bits: int
) -> None:
    """Run the instructions that `tape.passes[pass_index]` lists on `state`, one cache-sized block of a state vector, in
    place, for the LANES input rows of row group `group`.

    `high_bits` holds the index bits that are fixed within this block.
    """
    size = 1 << popcount(tape.passes[pass_index, 1])
    for instruction_index in range(tape.passes[pass_index, 2], tape.passes[pass_index, 3]):
        if workspace.stop[0]:
            return
        instruction = tape.instructions[instruction_index]
        opcode, inverse, a, b, c = instruction[0], instruction[1], instruction[2], instruction[3], instruction[4]
        if opcode == SINGLE:
            upper, lower = load_complex(workspace.matrices, 2 * b), load_complex(workspace.matrices, 2 * b + 1)
            if inverse:
                upper, lower = conj(upper), lower * -1.0
            apply_one_qubit_gate(state, size, a, upper, lower)
        elif opcode == CZ:
            apply_cz(state, size, high_bits, a)
        elif opcode == CX:
            apply_cx(state, size, high_bits, a, b)
        elif opcode == ROTATION:
            rotation = load_complex(workspace.phasors, c)
            apply_rotation(state, size, high_bits, a, b, conj(rotation) if inverse else rotation)
        elif opcode == PHASES:
            apply_phases(
                state, size, high_bits, tape.operands[a : a + 3 * b], workspace.phasors, inverse, workspace.scratch
            )
        elif opcode == HADAMARDS:
            apply_hadamards(state, size, a)
        elif opcode == PRODUCT:
            prepare_product_state(
                state, size, high_bits, tape.passes[pass_index, 0], workspace.matrices, tape.operands[a:]
            )
        elif opcode == DENSE:
            apply_dense(state, size, tape.operands[a : a + b], tape.unitaries[c:], workspace.scratch)
        elif opcode == SAVE:
            for i in range(size):
                store_vector(workspace.saved, i, load_complex(state, i))
        elif opcode == RESTORE:
            for i in range(size):
                store_vector(state, i, load_complex(workspace.saved, i))
        elif opcode == ACCUMULATE:
            factor = _read_input(inputs, c, group)
            for i in range(size):
                result = a + i if b < 0 else tape.operands[b + i]
                store_vector(
                    workspace.results, result, load_complex(workspace.results, result) + factor * load_complex(state, i)
                )
        elif opcode == EXPECT:
            store_vector(workspace.results, c, compute_pauli_expectation(state, size, a, b))
        elif opcode == DERIVE_SINGLE:
            derivatives = differentiate_one_qubit_gate(
                state,
                size >> 1,
                a,
                load_complex(workspace.matrices, 2 * b),
                load_complex(workspace.matrices, 2 * b + 1),
                inverse,
            )
            factors = tape.factors[tape.matrices[b] : tape.matrices[b + 1]]
            add_factor_derivatives(derivatives, factors, tape.operands[c:], workspace.phasors, workspace.results)
        elif opcode == DERIVE_ROTATION:
            add_result(workspace.results, c, compute_rotation_derivative(state, size >> 1, high_bits, a, b))
        elif opcode == OBSERVE:
            z_masks = tape.operands[c + 1 : c + 1 + b]
            for k in range(b):
                phase = POWERS_OF_I[popcount(a & z_masks[k]) & 3]
                store_vector(workspace.scratch, k, _read_input(inputs, tape.operands[c + 1 + b + k], group) * phase)
            add_result(
                workspace.results,
                tape.operands[c],
                apply_observable(state, size >> 1, a, z_masks, workspace.scratch, inverse),
            )
        elif opcode == LOAD:
            _load_amplitudes(state, inputs.amplitudes, group)
        elif opcode == COSTATE:
            for i in range(size >> 1):
                store_vector(
                    state,
                    (size >> 1) + i,
                    make_complex(_read_input(inputs, a + 2 * i, group), _read_input(inputs, a + 2 * i + 1, group)),
                )


@jit_internal
def _run_pass(tape: Tape, inputs: TapeInputs, workspace: _Workspace, group: int, pass_index: int) -> None:
    """Run pass `pass_index` of the encoded circuit `tape` on `workspace.state`, for the LANES rows of `group`.

    A pass is a run of instructions that is applied to one cache-sized block of the state after another.
    """
    local_mask = tape.passes[pass_index, 1]
    size = 1 << popcount(local_mask)
    outer_mask = ((1 << tape.passes[pass_index, 0]) - 1) & ~local_mask
    is_scattered = local_mask != size - 1
    overwrites = tape.instructions[tape.passes[pass_index, 2], 0] == PRODUCT
    base = 0
    for block in range(1 << popcount(outer_mask)):
        if workspace.stop[0]:
            return
        # Power-of-two strides collide in the cache, so a scattered block is first copied to a contiguous buffer.
        state = workspace.block if is_scattered else workspace.state[2 * LANES * base :]
        if is_scattered and not overwrites:
            offset = 0
            for i in range(size):
                store_vector(state, i, load_complex(workspace.state, base + offset))
                offset = (offset - local_mask) & local_mask
        _run_block(tape, inputs, workspace, group, pass_index, state, block * size)
        if is_scattered:
            offset = 0
            for i in range(size):
                store_vector(workspace.state, base + offset, load_complex(state, i))
                offset = (offset - local_mask) & local_mask
        base = (base - outer_mask) & outer_mask


@jit_entry_point
def _run_groups(
    tape: Tape,
    inputs: TapeInputs,
    buffer: Block,
    ends: tuple[int, ...],
    stop: StopFlag,
    start_group: int,
    stop_group: int,
    out: Floats,
) -> None:
    """Run the encoded circuit `tape` on the row groups `start_group` to `stop_group`, of LANES input rows each, and
    write their rows of `out`.

    `ends` has the end offset in `buffer` of each part of the workspace.
    """
    a, b, c, d, e, f, _ = ends
    workspace = _Workspace(
        buffer[:a], buffer[a:b], buffer[b:c], buffer[c:d], buffer[d:e], buffer[e:f], buffer[f:], stop
    )
    n_outputs = out.shape[1]
    n_vectorized = n_outputs - n_outputs % LANES
    source = workspace.results if tape.n_results else workspace.state
    for group in range(start_group, stop_group):
        for k in range(len(tape.angles)):
            if tape.angles[k] >= 0 or group == start_group:
                store_vector(
                    workspace.phasors, k, compute_half_angle_phasor(_read_input(inputs, tape.angles[k], group))
                )
        _fuse_matrices(tape, workspace.phasors, workspace.matrices)
        for k in range(tape.n_results):
            store_vector(workspace.results, k, broadcast_scalar(0.0))
        for pass_index in range(len(tape.passes)):
            _run_pass(tape, inputs, workspace, group, pass_index)
        if workspace.stop[0]:
            return
        for k in range(0, n_vectorized, LANES):
            store_transposed(out, group * LANES * n_outputs + k, n_outputs, source, k)
        for k in range(n_vectorized, n_outputs):
            for lane in range(LANES):
                out[group * LANES + lane, k] = source[k * LANES + lane]


def run_tape(tape: Tape, inputs: TapeInputs, rows: range, workers: Workers, out: Floats) -> None:
    """Simulate `tape`, an encoded circuit, on the `rows` of `inputs`, and write the results or final states to `out`.

    `out` is contiguous, with shape (len(rows), tape.n_outputs).

    `rows` must start and stop on a multiple of LANES.
    """
    row_slice = slice(rows.start, rows.stop)
    inputs = TapeInputs(np.ascontiguousarray(inputs.varying[:, row_slice]), inputs.fixed, inputs.amplitudes[row_slice])
    ends = tuple(accumulate(2 * LANES * count for count in _count_workspace_vectors(tape)))
    n_groups = len(rows) // LANES
    groups_per_task = max(1, _UPDATES_PER_TASK // (tape.operation_count * LANES))
    idle_buffers: list[Block] = []

    def run_task(start_group: int) -> None:
        try:
            buffer = idle_buffers.pop()
        except IndexError:
            buffer = allocate_aligned(ends[-1] // (2 * LANES))
        _run_groups(
            tape, inputs, buffer, ends, get_stop_flag(), start_group, min(start_group + groups_per_task, n_groups), out
        )
        idle_buffers.append(buffer)

    workers.map(run_task, range(0, n_groups, groups_per_task), are_long=tape.operation_count > _LONG_CALL_UPDATES)
