"""Run a tape of tensor operations, on LANES rows at a time. One compiled interpreter serves every network."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numba import uint64
from numpy.typing import NDArray

from ketlearn.arrays import Floats, Integers
from ketlearn.engine.network.algebra import (
    Arena,
    compute_cholesky_factor,
    compute_leading_eigenvectors,
    contract_tensors,
)
from ketlearn.runtime.jit import jit_entry_point, jit_internal
from ketlearn.runtime.simd import (
    LANES,
    allocate_aligned,
    broadcast_scalar,
    conj,
    get_imag,
    get_real,
    load_element,
    pad_to_lanes,
    reciprocal,
    select_above,
    sqrt,
    store_element,
)
from ketlearn.runtime.threads import StopFlag, Workers, get_stop_flag
from ketlearn.runtime.trig import compute_half_angle_phasor

# An instruction is (opcode, result offset, result size, two operand offsets, an opcode-specific argument).
CONTRACT, CONSTANT, SHARED, INPUT, PHASOR, CONJUGATE, ADD, ROOT, CHOLESKY, EIGENVECTORS, MEASURE, OUTPUT, CARRY = range(
    13
)
# A Schmidt weight that is computed from a Gram matrix is rounding error below this fraction of the total.
MIN_WEIGHT = 1e-14
# Seconds that one core takes on LANES rows, as measured: for an instruction, and for a real multiply-add.
_INSTRUCTION_SECONDS, _MULTIPLY_SECONDS = 2e-8, 2e-10
_TASK_SECONDS = 0.002
_LONG_SECONDS = 0.5


class NetworkTape(NamedTuple):
    """A recorded sequence of tensor operations, and the sizes that predict its time and memory."""

    instructions: Integers
    build_tables: Callable[[], Integers]
    """Returns the contractions' offset tables. They can be large, so they are built only for a tape that runs."""
    constants: NDArray[Any]
    """Their dtype, float or complex, is that of every tensor."""
    n_vectors: int
    n_band_vectors: int
    n_outputs: int
    n_multiplies: int

    @property
    def workspace_bytes(self) -> int:
        """The bytes of working memory that each thread needs to run these tensor operations."""
        return LANES * (self.n_vectors * self.constants.itemsize + 8 * self.n_band_vectors)

    def estimate_seconds(self, n_rows: int) -> float:
        """Return the approximate seconds that one core takes to run these tensor operations on `n_rows` input rows."""
        real_multiplies = self.n_multiplies * (self.constants.itemsize // 8) ** 2
        group_seconds = _INSTRUCTION_SECONDS * len(self.instructions) + _MULTIPLY_SECONDS * real_multiplies
        return group_seconds * pad_to_lanes(n_rows) / LANES


def compute_max_multiplies(seconds: float, dtype: type) -> float:
    """Return the number of multiply-adds of `dtype` that one group of LANES rows completes in `seconds`."""
    return seconds / _MULTIPLY_SECONDS / (np.dtype(dtype).itemsize // 8) ** 2


@jit_internal
def _write_quarter_power(arena: Arena, source: int, out: int, size: int, quarters: int) -> None:
    """Raise `size` tensor entries to the power `quarters` / 4, writing zero for any entry below `MIN_WEIGHT`.

    `source` and `out` are the offsets of the entries and of the results in `arena`, the thread's working memory.
    """
    for i in range(size):
        value, result = get_real(load_element(arena, source + i)), broadcast_scalar(1.0)
        root = sqrt(sqrt(value)) if quarters > 0 else reciprocal(sqrt(sqrt(value)))
        for _ in range(abs(quarters)):
            result *= root
        store_element(arena, out + i, select_above(value, broadcast_scalar(MIN_WEIGHT), result, broadcast_scalar(0.0)))


@jit_internal
def _measure_qubit(arena: Arena, paulis: int, uniform: int, out: int) -> None:
    """Measure Z on a qubit whose unnormalised (I, X, Y, Z) expectation values are at offset `paulis`.

    The random number at offset `uniform` selects the outcome. Write at `out` the Pauli coefficients of the operator
    that projects on that outcome and renormalises the state.
    """
    total, z = get_real(load_element(arena, paulis)), get_real(load_element(arena, paulis + 3))
    sign = select_above(
        0.5 * (total + z), total * get_real(load_element(arena, uniform)), broadcast_scalar(1.0), broadcast_scalar(-1.0)
    )
    scale = reciprocal(total + sign * z)
    store_element(arena, out, scale)
    store_element(arena, out + 1, 0.0)
    store_element(arena, out + 2, 0.0)
    store_element(arena, out + 3, sign * scale)


@jit_internal
def _transfer_lanes(
    real_arena: Arena, arena_offset: int, rows: Arena, first_column: int, size: int, n_parts: int, is_read: bool
) -> None:
    """Copy a tensor of `size` entries for LANES input rows between the array `rows` and a thread's working memory.

    The copy goes from `rows` to `real_arena` if `is_read`, and otherwise the other way. The tensor starts at
    `arena_offset` and at `first_column`. Both arrays are viewed as real numbers, with `n_parts` (1 or 2) for each
    entry.
    """
    for lane in range(LANES):
        for i in range(size * n_parts):
            flat_index, column = uint64((arena_offset * n_parts + i) * LANES + lane), uint64(first_column * n_parts + i)
            if is_read:
                real_arena[flat_index] = rows[uint64(lane), column]
            else:
                rows[uint64(lane), column] = real_arena[flat_index]


@jit_entry_point
def _run_instructions(
    instructions: Integers,
    tables: Integers,
    constants: Arena,
    shared: Arena,
    inputs: Arena,
    resident: Arena,
    out: Arena,
    group_range: tuple[int, int],
    memory: tuple[Arena, Arena, Arena],
    stop: StopFlag,
) -> None:
    """Run the tensor `instructions` on the groups of LANES rows in `group_range`, for each time step, into `out`.

    The arrays are those of `run_network_tape`. `memory` is the thread's working memory, its view as real numbers, and
    the eigensolver's workspace. Return early once the cancellation flag `stop` is set.
    """
    arena, real_arena, bands = memory
    n_parts, n_groups = arena.itemsize // 8, out.shape[1] // LANES
    n_resident, n_inputs = resident.shape[1] // n_parts, inputs.shape[1]
    for group in range(*group_range):
        rows = slice(group * LANES, (group + 1) * LANES)
        _transfer_lanes(real_arena, 0, resident[rows], 0, n_resident, n_parts, True)
        is_carried = False
        for time_step in range(len(out)):
            for k in range(uint64(len(instructions))):
                opcode, result, size = instructions[k, 0], instructions[k, 1], instructions[k, 2]
                a, b, argument = instructions[k, 3], instructions[k, 4], instructions[k, 5]
                if stop[0]:
                    return
                if opcode == CONTRACT:
                    contract_tensors(arena, a, b, result, tables, argument)
                elif opcode == CONSTANT:
                    for i in range(size):
                        store_element(arena, result + i, constants[uint64(argument + i)])
                elif opcode == SHARED:
                    for i in range(size):
                        store_element(arena, result + i, shared[uint64(time_step), uint64(argument + i)])
                elif opcode == INPUT:
                    for i in range(size):
                        store_element(
                            arena,
                            result + i,
                            load_element(inputs, (time_step * n_inputs + argument + i) * n_groups + group),
                        )
                elif opcode == PHASOR:
                    phase = compute_half_angle_phasor(
                        load_element(inputs, (time_step * n_inputs + argument) * n_groups + group)
                    )
                    store_element(arena, result, 1.0)
                    store_element(arena, result + 1, get_real(phase))
                    store_element(arena, result + 2, get_imag(phase))
                elif opcode == CONJUGATE:
                    for i in range(size):
                        store_element(arena, result + i, conj(load_element(arena, a + i)))
                elif opcode == ADD:
                    for i in range(size):
                        store_element(arena, result + i, load_element(arena, a + i) + load_element(arena, b + i))
                elif opcode == ROOT:
                    _write_quarter_power(arena, a, result, size, argument)
                elif opcode == CHOLESKY:
                    compute_cholesky_factor(arena, a, result, argument)
                elif opcode == EIGENVECTORS:
                    compute_leading_eigenvectors(arena, a, result, argument, size // argument, bands)
                elif opcode == MEASURE:
                    _measure_qubit(arena, a, b, result)
                elif opcode == OUTPUT:
                    _transfer_lanes(real_arena, a, out[time_step, rows], argument, size, n_parts, False)
                else:
                    is_carried = True
                    for i in range(size):
                        store_element(arena, argument + i, load_element(arena, a + i))
        if is_carried:
            _transfer_lanes(real_arena, 0, resident[rows], 0, n_resident, n_parts, False)


def run_network_tape(
    tape: NetworkTape, inputs: Floats, workers: Workers, resident: Arena | None = None, shared: Arena | None = None
) -> Arena:
    """Run the recorded tensor operations `tape` once for each time step. Return the (time steps, rows, outputs) array.

    `inputs` has shape (time steps, inputs, rows), with the rows padded to LANES. The tensors in `resident`, of shape
    (rows, entries), persist across time steps, and are overwritten if the tape carries new values. `shared`, of shape
    (time steps, entries), is the same for every row.
    """
    n_time_steps, _, n_rows = inputs.shape
    dtype, tables = tape.constants.dtype, tape.build_tables()
    out = np.empty((n_time_steps, n_rows, tape.n_outputs), dtype)
    arrays = (
        np.ascontiguousarray(np.empty((n_time_steps, 0)) if shared is None else shared, dtype),
        np.ascontiguousarray(inputs, float),
        np.empty((n_rows, 0)) if resident is None else resident.view(float),
        out.view(float),
    )

    def run_groups(group_range: tuple[int, int]) -> None:
        real_arena = allocate_aligned(-(-tape.n_vectors * dtype.itemsize // 16))
        memory = real_arena.view(dtype), real_arena, allocate_aligned(-(-tape.n_band_vectors // 2))
        _run_instructions(tape.instructions, tables, tape.constants, *arrays, group_range, memory, get_stop_flag())

    seconds, n_groups = n_time_steps * tape.estimate_seconds(n_rows), n_rows // LANES
    # Each task touches fresh memory, so there are no more of them than threads.
    n_tasks = max(1, min(workers.count, n_groups, int(seconds / _TASK_SECONDS)))
    tasks = [(n_groups * k // n_tasks, n_groups * (k + 1) // n_tasks) for k in range(n_tasks)]
    workers.map(run_groups, tasks, are_long=seconds > _LONG_SECONDS)
    return out
