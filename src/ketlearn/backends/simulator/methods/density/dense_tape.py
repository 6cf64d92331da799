"""Write a process with a wide unitary or an evolution as instructions for the dense engine."""

from collections.abc import Iterator, Sequence
from functools import cache, lru_cache
from itertools import groupby
from typing import Any

import numpy as np
from numpy.typing import NDArray
from qiskit.quantum_info import SparsePauliOp

from ketlearn.arrays import Complexes, Floats, Integers
from ketlearn.backends.simulator.methods.density.processes import (
    DEPOLARIZE,
    EXPECTATION,
    Process,
    list_expectation_terms,
)
from ketlearn.backends.simulator.methods.density.signals import extract_linear_terms
from ketlearn.backends.simulator.operators import build_hamiltonian, build_lindbladian, embed_operator
from ketlearn.circuits.program import Gate, Generator, decode_square_matrix
from ketlearn.circuits.transfer import PAULI_LETTERS, build_rotation_transfer, compute_superoperator
from ketlearn.engine.density import dense as op
from ketlearn.engine.evolution.chebyshev import LANE_QUBITS, build_chebyshev_series
from ketlearn.engine.evolution.driven import MAX_UNITARY_DIMENSION
from ketlearn.engine.evolution.hermitian import encode_hermitian, multiply_on_axes, stack_real_and_imag
from ketlearn.engine.evolution.pauli_sums import Pencil, evaluate_z_sum
from ketlearn.engine.evolution.tables import TableWriter
from ketlearn.engine.gram import PRODUCT_SECONDS
from ketlearn.runtime import interruptible_linalg
from ketlearn.runtime.simd import LANES
from ketlearn.runtime.threads import raise_if_cancelled

Instruction = tuple[int, int, int]
"""The opcode, the index of the first table, and an operand."""

# Up to this width, observables that are read between unitaries are propagated back before all of them.
MAX_HEISENBERG_QUBITS = 7
# Measured seconds for one instruction, and for one entry of a state in one pass over it.
_CALL_SECONDS, _ENTRY_SECONDS = 3e-7, 5e-10
# Squaring doubles the rounding error, so a series always covers at least this phase.
_MIN_SERIES_PHASE = 32
_ROUNDING_TOLERANCE = 1e-15


def _build_angle_forms(gates: Sequence[Gate]) -> Floats:
    """Return a (1 + signals, gates) array with the angle of each of `gates` as a column: its offset, then its
    coefficient for each signal (an input, or a nonlinear expression of the inputs).
    """
    terms = [extract_linear_terms(gate.angles[0]) for gate in gates]
    forms = np.zeros((2 + max(max(gate_terms.signals, default=-1) for gate_terms in terms), len(gates)))
    for form, (offset, signals, coefficients) in zip(forms.T, terms, strict=True):
        form[0], form[1:][list(signals)] = offset, coefficients
    return forms


def _classify_gate(gate: Gate) -> Any:
    """Return the category of `gate`. Consecutive gates of one category are written together.

    The category is a string, or (generator, qubits) for an evolution under a fixed Hamiltonian.
    """
    if gate.generator:
        return "driven" if gate.generator.drives or gate.generator.jumps else (gate.generator, gate.qubits)
    if gate.name == "rotation" and gate.is_diagonal:
        return "diagonal"
    return "local" if gate.name in ("rotation", "channel") else gate.name


def _iter_gate_runs(process: Process) -> Iterator[tuple[Any, list[list[Gate]]]]:
    """Yield (category, groups) for each run of consecutive gates of one category in `process.gates`.

    `groups` alternates between lists of gates and lists of identical reads, and starts and ends with gates.
    """
    groups = [(category, list(gates)) for category, gates in groupby(process.gates, _classify_gate)]
    start = 0
    while start < len(groups):
        category, stop = groups[start][0], start + 1
        can_span_reads = isinstance(category, tuple) or (
            category == "unitary" and process.n_qubits <= MAX_HEISENBERG_QUBITS
        )
        while can_span_reads and [next_category for next_category, _ in groups[stop : stop + 2]] == [
            EXPECTATION,
            category,
        ]:
            if groups[stop][1] != groups[start + 1][1]:
                break
            stop += 2
        yield category, [gates for _, gates in groups[start:stop]]
        start = stop


def _compute_max_series_phase(pencil: Pencil, dimension: int) -> int:
    """Return the largest phase (energy times time) to evolve by one Chebyshev series of the Hamiltonian `pencil`.

    Beyond it, squaring the unitary of size `dimension` costs less than the half of the series that it saves.
    """
    return max(_MIN_SERIES_PHASE, int(8 * PRODUCT_SECONDS * dimension**2 / pencil.term_seconds))


def _estimate_driven_seconds(gate: Gate, n_qubits: int) -> float:
    """Return the estimated seconds to apply the driven or dissipative evolution `gate` to a state of `n_qubits`."""
    assert gate.generator
    dimension, time = 1 << n_qubits, float(_build_angle_forms([gate]).sum())
    pencil = (build_lindbladian if gate.generator.jumps else build_hamiltonian)(gate.generator, gate.qubits, n_qubits)
    length = build_chebyshev_series(pencil.evaluate_at([1.0] * len(gate.generator.drives))[1], time).length
    if gate.generator.jumps:
        return length * pencil.term_seconds
    n_terms = min(length, 2 * _compute_max_series_phase(pencil, dimension))
    n_series = 2 if dimension > MAX_UNITARY_DIMENSION else 1
    return n_terms * pencil.term_seconds * dimension * n_series


def estimate_step_seconds(process: Process) -> float:
    """Return the estimated seconds to apply `process.gates` once to one state, with inputs near 1."""
    seconds, dimension, estimate_driven = 0.0, 1 << process.n_qubits, cache(_estimate_driven_seconds)
    for category, groups in _iter_gate_runs(process):
        passes = 3 if category in ("diagonal", EXPECTATION) else len(groups[0]) * len(groups)
        seconds += passes * (_CALL_SECONDS + _ENTRY_SECONDS * dimension**2)
        if category == "unitary" or isinstance(category, tuple):
            seconds += 6 * PRODUCT_SECONDS * dimension**3
        seconds += sum(estimate_driven(gate, process.n_qubits) for gate in groups[0] if category == "driven")
    return seconds


@lru_cache(maxsize=2)
def _diagonalize_hamiltonian(
    generator: Generator, qubits: tuple[int, ...], n_qubits: int
) -> tuple[Floats, NDArray[Any]]:
    """Return the eigenvalues and eigenvectors of `generator.fixed` on `qubits`. The eigenvectors are real if it is."""
    matrix = embed_operator(generator.fixed, qubits, n_qubits).to_matrix()
    energies, basis = interruptible_linalg.eigh(matrix if matrix.imag.any() else matrix.real.copy())
    return energies, basis


@lru_cache(maxsize=256)
def _build_observable(gate: Gate, n_qubits: int) -> Any:
    """Return the observable that the EXPECTATION `gate` reads, as a sparse matrix on `n_qubits`."""
    terms = [
        ("".join(PAULI_LETTERS[index >> 2 * k & 3] for k in range(len(gate.qubits))), gate.qubits, value)
        for index, value in list_expectation_terms(gate)
    ]
    return SparsePauliOp.from_sparse_list(terms, n_qubits).to_matrix(sparse=True)


def _propagate_observable(gate: Gate, unitary: NDArray[Any]) -> Floats:
    """Return U^dagger O U, encoded as real and flattened, for the observable O of `gate` and U = `unitary`."""
    raise_if_cancelled()
    observable = _build_observable(gate, len(unitary).bit_length() - 1)
    if unitary.dtype.kind != "c":
        return np.ravel(unitary.T @ (encode_hermitian(observable) @ unitary))
    return np.ravel(encode_hermitian(unitary.conj().T @ (observable @ unitary)))


def _build_superoperators(gate: Gate) -> Complexes:
    """Return the superoperator of a channel `gate`, or a rotation's three: the coefficients of 1, cos and sin."""
    if gate.name == "channel":
        return compute_superoperator(decode_square_matrix(gate.transfer))[None]
    constant, *others = (
        compute_superoperator(build_rotation_transfer(gate.axes, *phasor)) for phasor in ((0, 0), (1, 0), (0, 1))
    )
    return np.array([constant, *(other - constant for other in others)])


def _deposit_bits(values: Integers, bits: Sequence[int]) -> Integers:
    """Return `values` with bit k of each moved to position `bits[k]`."""
    return sum((values >> k & 1) << bit for k, bit in enumerate(bits))  # type: ignore[return-value]


@lru_cache(maxsize=128)
def _build_local_map(gate: Gate, n_qubits: int) -> tuple[Integers, Floats, int]:
    """Return the entries, weights and free mask with which `apply_local_map` applies `gate` to `n_qubits`.

    The imaginary part of the gate's superoperator acts on the state's transpose. The map is the gate's superoperator in
    sparse form. The free mask has the vector index bits that `gate` does not act on.
    """
    bits, maps = [*gate.qubits, *(qubit + n_qubits for qubit in gate.qubits)], _build_superoperators(gate)
    parts = np.stack([maps.real, maps.imag], axis=1)
    is_transposed, rows, columns = np.nonzero(np.abs(parts).max(axis=0) > _ROUNDING_TOLERANCE)
    targets, sources = _deposit_bits(rows, bits), _deposit_bits(columns, bits)
    keys = [targets >> LANE_QUBITS, sources >> LANE_QUBITS, (targets ^ sources) % LANES, is_transposed]
    entries, entry_indices = np.unique(np.column_stack(keys), axis=0, return_inverse=True)
    gate_mask, weights = sum(1 << bit for bit in bits), np.zeros((len(maps), len(entries), LANES))
    element_indices, lanes = np.nonzero(np.arange(min(LANES, 4**n_qubits)) & gate_mask == targets[:, None] % LANES)
    weights[:, entry_indices.ravel()[element_indices], lanes] = parts[:, is_transposed, rows, columns][
        :, element_indices
    ]
    return entries, weights.reshape(len(maps), -1), (4**n_qubits - 1 - gate_mask) >> LANE_QUBITS


class _DenseTapeWriter:
    """Writes the tables that encode a gate sequence for the dense engine, and returns the instructions that
    use them.
    """

    def __init__(self, tables: TableWriter, n_qubits: int, is_pure: bool) -> None:
        self._tables, self._n_qubits, self._dimension, self._is_pure = tables, n_qubits, 1 << n_qubits, is_pure
        self._cache: dict[Any, Any] = {}

    def _write_once(self, write: Any, *arguments: Any) -> Any:
        """Return `write(*arguments)`, cached, so that repeated gates share their tables."""
        key = (write.__name__, *arguments)
        if key not in self._cache:
            self._cache[key] = write(*arguments)
        return self._cache[key]

    def write_run(self, category: Any, groups: list[list[Gate]]) -> list[Instruction]:
        """Write the tables for `groups`, one run of gates of `category` from `_iter_gate_runs`. Return its
        instructions.
        """
        if category == EXPECTATION:
            return [self._write_once(self._write_reads, *groups[0])]
        if category == "unitary":
            return self._write_unitaries(groups)
        if category == "diagonal":
            return [self._write_diagonal(groups[0])]
        if category == DEPOLARIZE:
            return [(op.DEPOLARIZE, self._tables.add_tables(np.frombuffer(gate.transfer)), 0) for gate in groups[0]]
        if category == "local" or category == "driven" or self._is_pure:
            return [
                self._write_once(self._write_local_map if category == "local" else self._write_series_evolution, gate)
                for gate in groups[0]
            ]
        return self._write_spectral_evolution(groups)

    def _write_reads(self, *gates: Gate) -> Instruction:
        """Write the sparse observables of the EXPECTATION `gates`, and return the instruction that reads them."""
        matrices = [encode_hermitian(_build_observable(gate, self._n_qubits)).tocoo() for gate in gates]
        entries = np.vstack(
            [np.column_stack([np.full(matrix.nnz, k), matrix.row, matrix.col]) for k, matrix in enumerate(matrices)]
        )
        return (
            op.READ,
            self._tables.add_tables(entries, np.concatenate([matrix.data for matrix in matrices])),
            self._is_pure,
        )

    def _write_conjugation(self, unitary: NDArray[Any]) -> Instruction:
        """Write `unitary`, and return the instruction that conjugates the state by it."""
        shape = self._dimension, self._dimension * (1 + bool(unitary.imag.any()))
        table_index = self._tables.add_deferred_table(shape, lambda out: np.copyto(out, stack_real_and_imag(unitary)))
        return op.CONJUGATE, table_index, 0

    def _write_unitaries(self, groups: list[list[Gate]]) -> list[Instruction]:
        """Return instructions that read all the expectation values in `groups`, and then apply the product of its
        unitaries.

        Each read's observable is propagated back through the unitaries before it.
        """
        total_unitary: Any = None
        reads = []
        for gate in (gate for gates in groups for gate in gates):
            if gate.name == EXPECTATION:
                reads.append((gate, total_unitary))
            elif total_unitary is None and gate.qubits == tuple(range(self._n_qubits)):
                total_unitary = decode_square_matrix(gate.unitary, complex)
            else:
                before = np.eye(self._dimension, dtype=complex) if total_unitary is None else total_unitary
                rows = [self._n_qubits - qubit for qubit in reversed(gate.qubits)]
                total_unitary = multiply_on_axes(
                    decode_square_matrix(gate.unitary, complex), before[None], rows, 2 * self._n_qubits
                )[0]
        if not reads:
            return [self._write_conjugation(total_unitary)]
        observables = self._tables.add_deferred_table(
            (len(reads), self._dimension**2), lambda out: _fill_observables(out, reads)
        )
        return [(op.READ_DENSE, observables, 0), self._write_conjugation(total_unitary)]

    def _write_basis_changes(self, generator: Generator, qubits: tuple[int, ...]) -> tuple[Instruction, Instruction]:
        """Return the instructions into and out of the eigenbasis of `generator.fixed` on `qubits`."""
        basis = _diagonalize_hamiltonian(generator, qubits, self._n_qubits)[1]
        return self._write_conjugation(basis.conj().T), self._write_conjugation(basis)

    def _write_spectral_evolution(self, groups: list[list[Gate]]) -> list[Instruction]:
        """Return instructions for the evolutions under one fixed Hamiltonian in `groups`, and for the expectation
        values that are read between them.

        They run in its eigenbasis, where evolving for any time only multiplies by phases.
        """
        first_gate, reads = groups[0][0], groups[1] if len(groups) > 1 else []
        energies, basis = _diagonalize_hamiltonian(first_gate.generator, first_gate.qubits, self._n_qubits)
        ends = np.cumsum([len(gates) for gates in groups[::2]]) - 1
        times = _build_angle_forms([gate for gates in groups[::2] for gate in gates]).cumsum(axis=1)[:, ends]
        if times.shape == (1, 1) and basis.dtype.kind == "c":  # One complex change of basis is then cheaper than two.
            return [self._write_conjugation(basis * np.exp(-1j * times.item() * energies) @ basis.conj().T)]
        into_eigenbasis, out_of_eigenbasis = self._write_once(
            self._write_basis_changes, first_gate.generator, first_gate.qubits
        )
        evolution = op.EVOLVE_DIAGONAL, self._tables.add_tables(energies, times), 0
        self._tables.add_deferred_table(
            (self._dimension**2, len(reads)), lambda out: _fill_observables(out.T, [(read, basis) for read in reads])
        )
        return [into_eigenbasis, evolution, out_of_eigenbasis]

    def _write_series_evolution(self, gate: Gate) -> Instruction:
        """Write the operators and time of the evolution `gate`, and return the instruction for its Chebyshev series."""
        assert gate.generator
        opcode = op.SCHRODINGER if self._is_pure else op.HAMILTONIAN
        if gate.generator.jumps:
            opcode = op.LINDBLADIAN
        pencil = (build_lindbladian if gate.generator.jumps else build_hamiltonian)(
            gate.generator, gate.qubits, self._n_qubits
        )
        return (
            opcode,
            self._tables.add_tables(*pencil.arrays, _build_angle_forms([gate])),
            _compute_max_series_phase(pencil, self._dimension),
        )

    def _write_diagonal(self, gates: Sequence[Gate]) -> Instruction:
        """Write the diagonal rotations `gates` as one diagonal Hamiltonian, and return the instruction that
        applies it.
        """
        strings = np.array([sum(1 << qubit for qubit in gate.qubits) for gate in gates])
        energies = np.array([evaluate_z_sum(strings, form / 2, self._dimension) for form in _build_angle_forms(gates)])
        return op.EVOLVE_DIAGONAL, self._tables.add_tables(energies, 1.0, np.empty(0)), 0

    def _write_local_map(self, gate: Gate) -> Instruction:
        """Write the rotation or channel `gate` as a local map, and return the instruction that applies it."""
        entries, weights, free_mask = _build_local_map(gate._replace(angles=()), self._n_qubits)
        return (
            op.LOCAL_MAP,
            self._tables.add_tables(entries, weights, _build_angle_forms([gate]) if gate.angles else 0.0),
            free_mask,
        )


def _fill_observables(rows: Floats, reads: Sequence[tuple[Gate, Any]]) -> None:
    """Set each of `rows` to the propagated observable of one of `reads`, pairs of (gate, unitary before it)."""
    for row, read in zip(rows, reads, strict=True):
        row[:] = _propagate_observable(*read)


def write_dense_tape(tables: TableWriter, process: Process, is_pure: bool) -> int:
    """Encode `process.gates` as dense-engine instructions in `tables`, and return the index of the instruction table.

    If `is_pure`, the instructions run on state vectors, and `process` may contain only evolutions and EXPECTATION
    gates.
    """
    writer, instructions, n_reads = _DenseTapeWriter(tables, process.n_qubits, is_pure), [], 0
    separate_runs = ((category, [list(gates)]) for category, gates in groupby(process.gates, _classify_gate))
    for category, groups in separate_runs if is_pure else _iter_gate_runs(process):
        instructions += [(*instruction, n_reads) for instruction in writer.write_run(category, groups)]
        n_reads += sum(len(gates) for gates in groups if gates[0].name == EXPECTATION)
    return tables.add_tables(np.array(instructions, np.int64))
