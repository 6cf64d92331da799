"""Density matrices for steps with a wide unitary or an evolution, with the time loop inside compiled code.

A state is stored as in `evolution.hermitian`. A closed system in a pure state is instead a state vector, in lanes.
"""

import math

import numpy as np

from ketlearn.arrays import Floats, Integers
from ketlearn.engine.evolution.chebyshev import MAX_PHASE, apply_series, expand_propagator
from ketlearn.engine.evolution.driven import evolve_under_hamiltonian, evolve_under_lindbladian
from ketlearn.engine.evolution.hermitian import apply_local_map, conjugate_by_unitary, evolve_diagonal
from ketlearn.engine.evolution.pauli_sums import PencilArrays, combine_pencil
from ketlearn.engine.evolution.tables import (
    PackedTables,
    allocate_zeros,
    evaluate_affine_forms,
    get_int_table,
    get_real_table,
)
from ketlearn.runtime.jit import jit_entry_point, jit_internal
from ketlearn.runtime.simd import LANES
from ketlearn.runtime.threads import StopFlag

# A tape is a table of instructions (opcode, index of its first table, operand, index of its first result).
# An affine form gives a value as an offset plus a coefficient for each signal.
CONJUGATE = 0  # Tables: the unitary.
EVOLVE_DIAGONAL = 1  # Tables: forms of the energies, forms of the times, observables to read at each time but the last.
LOCAL_MAP = (
    2  # Tables: entries; weights, as forms in an angle's cosine and sine; that angle's form. Operand: free bits.
)
DEPOLARIZE = 3  # Tables: the survival probability.
READ = 4  # Tables: (result, row, column) of each entry of the observables; their values. Operand: is a state vector.
READ_DENSE = 5  # Tables: the observables, one in each row.
# Tables: the four of `PencilArrays`, and the form of the time. Operand: the maximum phase for one series.
HAMILTONIAN, LINDBLADIAN, SCHRODINGER = 6, 7, 8


@jit_internal
def _read_sparse_observables(
    state: Floats, dimension: int, entries: Integers, values: Floats, is_vector: int, results: Floats
) -> None:
    """Write the expectation values of sparse observables in `state`, a density matrix or state vector, to `results`.

    Row k of `entries` is (result index, row, column) of the matrix element `values[k]`, sorted by result index.
    """
    total = 0.0
    for k in range(len(entries)):
        i, j = entries[k, 1], entries[k, 2]
        if is_vector:
            i, j = 2 * i - i % LANES, 2 * j - j % LANES
            a, b, c, d = state[i], state[i + LANES], state[j], state[j + LANES]
            total += values[k] * ((a + b) * c + (b - a) * d)
        else:
            total += values[k] * state[i * dimension + j]
        if k + 1 == len(entries) or entries[k + 1, 0] != entries[k, 0]:
            results[entries[k, 0]], total = total, 0.0


@jit_internal
def _normalize_vector(vector: Floats) -> None:
    """Scale `vector` to unit Euclidean norm, in place."""
    total = 0.0
    for value in vector:
        total += value * value
    for k in range(len(vector)):
        vector[k] /= math.sqrt(total)


@jit_entry_point
def run_dense_step(
    tables: PackedTables,
    tape_index: int,
    dimension: int,
    stored_state: Floats,
    signals: Floats,
    results: Floats,
    stop: StopFlag,
) -> float:
    """Run one reservoir time step on `stored_state` in place, and write its expectation values to `results`.

    The step's instructions are the table at `tape_index` in `tables`, and `dimension` is that of the Hilbert space.

    `signals` holds this step's inputs. Return 0, or the phase of an evolution that exceeds the limit `MAX_PHASE`.
    """
    instructions, state = get_int_table(tables, tape_index), stored_state
    for k in range(len(results)):
        results[k] = 0.0
    for line in range(len(instructions)):
        if stop[0]:
            break
        opcode, table_index, operand = instructions[line, 0], instructions[line, 1], instructions[line, 2]
        step_results = results[instructions[line, 3] :]
        if opcode == CONJUGATE:
            state = conjugate_by_unitary(get_real_table(tables, table_index), state)
        elif opcode == EVOLVE_DIAGONAL:
            energies, forms = (
                evaluate_affine_forms(get_real_table(tables, table_index), signals),
                get_real_table(tables, table_index + 1),
            )
            state = evolve_diagonal(
                state,
                dimension,
                energies,
                evaluate_affine_forms(forms, signals)[: forms.shape[1]],
                get_real_table(tables, table_index + 2),
                step_results,
            )
        elif opcode == LOCAL_MAP:
            weights = get_real_table(tables, table_index + 1)[0]
            if len(get_real_table(tables, table_index + 1)) > 1:
                phasor = evaluate_affine_forms(get_real_table(tables, table_index + 2), signals)
                phasor[0], phasor[1] = math.cos(phasor[0]), math.sin(phasor[0])
                weights = evaluate_affine_forms(get_real_table(tables, table_index + 1), phasor)
            state = apply_local_map(state, dimension, get_int_table(tables, table_index), weights, operand)
        elif opcode == DEPOLARIZE:
            survival_probability = get_real_table(tables, table_index)[0, 0]
            for k in range(dimension * dimension):
                state[k] *= survival_probability
            for k in range(dimension):
                state[k * dimension + k] += (1 - survival_probability) / dimension
        elif opcode == READ:
            _read_sparse_observables(
                state,
                dimension,
                get_int_table(tables, table_index),
                get_real_table(tables, table_index + 1)[0],
                operand,
                step_results,
            )
        elif opcode == READ_DENSE:
            observables = get_real_table(tables, table_index)
            np.dot(observables, state[: dimension * dimension], step_results[: len(observables)])
        else:
            pencil = PencilArrays(
                get_real_table(tables, table_index),
                get_real_table(tables, table_index + 1),
                get_real_table(tables, table_index + 2),
                get_int_table(tables, table_index + 3),
            )
            (operator, bounds), time = (
                combine_pencil(pencil, signals),
                evaluate_affine_forms(get_real_table(tables, table_index + 4), signals)[0],
            )
            phase = (bounds.radius + bounds.damping) * abs(time)
            if not phase < MAX_PHASE:
                return phase
            if opcode == HAMILTONIAN:
                state = evolve_under_hamiltonian(state, dimension, operator, bounds, time, float(operand), stop)
            elif opcode == LINDBLADIAN:
                state = evolve_under_lindbladian(state, dimension, operator, bounds, time, stop)
            else:
                even, odd = allocate_zeros(len(state)), allocate_zeros(len(state))
                apply_series(operator, expand_propagator(bounds, time), state.reshape(1, len(state)), even, odd, stop)
                _normalize_vector(state)
    for k in range(len(stored_state)):
        stored_state[k] = state[k]
    return 0.0


@jit_entry_point
def run_dense_steps(
    tables: PackedTables, tape_index: int, dimension: int, states: Floats, signals: Floats, out: Floats, stop: StopFlag
) -> float:
    """Advance each row of `states` through `signals`, the (sequences, steps, signals) values on which the gate angles
    depend, and write expectation values to `out`. Each time step runs the instruction table at `tape_index` in
    `tables`.

    Return 0, or the phase of the first evolution that exceeds the limit `MAX_PHASE`.
    """
    for row in range(len(states)):
        for time in range(signals.shape[1]):
            phase = run_dense_step(tables, tape_index, dimension, states[row], signals[row, time], out[row, time], stop)
            if phase:
                return phase
    return 0.0
