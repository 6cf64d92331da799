"""The circuits that measure overlaps and expectation values."""

from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from qiskit.circuit import QuantumCircuit

from ketlearn.backends.device.experiments.experiment import (
    ALL_ZERO,
    SINGLET,
    BoundCircuit,
    MeasurementCircuit,
    Register,
    bind_circuit,
    build_basis_rotations,
    build_measurements,
    build_register,
)
from ketlearn.backends.device.experiments.shadows import select_shadow_bases
from ketlearn.circuits.batches import Batch, CircuitBatch, StateBatch
from ketlearn.circuits.cones import Cone, LightCones, compute_cone_union, group_cones
from ketlearn.circuits.loading import build_preparation_circuit, compute_preparation_angles
from ketlearn.circuits.lowering import lower_circuit
from ketlearn.circuits.observables import group_measurement_settings
from ketlearn.circuits.program import DELAY_NAMES, Gate, Pauli, Program, invert_gates
from ketlearn.errors import ResourceError

# When a map must be split into light cones, cones merged up to this width embed without routing and pack well.
_MAX_MERGED_QUBITS = 8
_MAX_LOADED_QUBITS = 10
# Shadows take many more circuits, so they must save at least this factor in shots.
_MIN_SHADOW_GAIN = 1.2

Weights = tuple[float, ...]


class MeasurementPlan(NamedTuple):
    """Measurement circuits and their registers, before any input rows are attached."""

    registers: tuple[Register, ...]
    circuits: tuple[MeasurementCircuit, ...]


@lru_cache(maxsize=4)
def _build_loading_program(n_qubits: int, copies: int, is_complex: bool) -> Program:
    """Return a program that loads the same amplitudes into `copies` registers of `n_qubits` each."""
    (register, names), circuit = build_preparation_circuit(n_qubits, is_complex), QuantumCircuit(n_qubits * copies)
    for start in range(0, circuit.num_qubits, n_qubits):
        circuit.compose(register, range(start, start + n_qubits), inplace=True)
    return lower_circuit(circuit, names)


def to_circuit_batch(batch: Batch) -> CircuitBatch:
    """Return `batch` as a CircuitBatch, converting explicit state vectors to state-preparation circuits. Raise
    ValueError for mixed states, ResourceError above _MAX_LOADED_QUBITS loaded qubits, and an error for a non-finite
    angle.
    """
    if isinstance(batch, CircuitBatch):
        batch.program.angles.evaluate_reduced(batch.rows, batch.weights)
        return batch
    if not isinstance(batch, StateBatch):
        raise ValueError(
            "No circuit prepares a density matrix or a classical shadow. Use a Simulator, which reads them as they "
            "are, or StateMap(circuit), which loads them as pure states on twice the qubits."
        )
    if batch.register_qubits > _MAX_LOADED_QUBITS:
        raise ResourceError(
            f"Loading {batch.rows.shape[1]:,} amplitudes takes as many two-qubit gates; the limit on a device is "
            f"{2**_MAX_LOADED_QUBITS:,}. Use fewer columns."
        )
    program = _build_loading_program(batch.register_qubits, batch.copies, np.iscomplexobj(batch.rows))
    return CircuitBatch(program, compute_preparation_angles(batch.rows), np.empty(0))


@lru_cache(maxsize=8)
def plan_overlap(program: Program, weights: Weights, protocol: str) -> MeasurementPlan:
    """Return the circuit that measures the fidelity between the states that `program` prepares for two input rows.

    `protocol` is "inversion" or "swap". The swap test is in its shallow form: a Bell measurement of each pair of
    qubits.
    """
    n = program.n_qubits
    left, right = (
        bind_circuit(program, weights, input_offset).select_gates() for input_offset in (0, program.n_inputs)
    )
    if protocol == "inversion":
        register = build_register(range(n), [[*left, *invert_gates(right), *build_measurements(range(n))]], n)
        return MeasurementPlan((register,), (MeasurementCircuit(0, (tuple(range(n)),), ALL_ZERO),))
    gates = [*left, *(gate.with_qubits(n + qubit for qubit in gate.qubits) for gate in right)]
    gates += [gate for qubit in range(n) for gate in (Gate("cx", (qubit, n + qubit)), Gate("h", (qubit,)))]
    gates += build_measurements(qubit + offset for qubit in range(n) for offset in (0, n))
    return MeasurementPlan(
        (build_register(range(2 * n), [gates], n),), (MeasurementCircuit(0, (tuple(range(n)),), SINGLET),)
    )


def build_pauli_measurement(
    gates: Sequence[Gate], qubits: Iterable[int], paulis: Sequence[Pauli], n_qubits: int, register_index: int
) -> tuple[Register, MeasurementCircuit]:
    """Return a register on `qubits` that runs `gates`, and a circuit on it that measures the commuting `paulis`.

    `n_qubits` is the model's qubit count, and `register_index` is the index that the register will have in its plan.
    """
    axes = {qubit: axis for pauli in paulis for qubit, axis in zip(*pauli, strict=True)}
    bits = {qubit: bit for bit, qubit in enumerate(axes)}
    register = build_register(qubits, [[*gates, *build_basis_rotations(axes), *build_measurements(axes)]], n_qubits)
    return register, MeasurementCircuit(
        register_index, tuple(tuple(bits[qubit] for qubit in pauli.qubits) for pauli in paulis)
    )


def assemble_plan(pairs: Iterable[tuple[Register, MeasurementCircuit]]) -> MeasurementPlan:
    """Return a MeasurementPlan with the registers and the circuits of `pairs`, each a (register, circuit) tuple."""
    pairs = list(pairs)
    return MeasurementPlan(tuple(register for register, _ in pairs), tuple(circuit for _, circuit in pairs))


def extend_cone(program: Program, circuit: BoundCircuit, cone: Cone, paulis: Sequence[Pauli], width: int) -> Cone:
    """Return the light cone `cone` of `paulis`, plus the gates of `circuit` that affect its noise through timing.

    If `circuit` has delays, that is all its gates. Otherwise, or if those need more than `width` qubits, it is the cone
    without pruning of commuting gates. If that is too wide as well, return `cone` unchanged.
    """
    delays = [gate for _, gate in circuit.directives if gate.name in DELAY_NAMES]
    if delays:  # Through a barrier or a later gate, a delay makes other qubits wait too.
        qubits = cone.qubits.union(*(gate.qubits for gate in (*circuit.gates, *delays)))
        if len(qubits) <= width:
            return Cone(qubits, frozenset(range(len(circuit.gates))))
    measured = sorted({qubit for pauli in paulis for qubit in pauli.qubits})
    unpruned = LightCones(program.gates, prune=False, is_limited=False).compute_cone(measured, "Z" * len(measured))
    extended = compute_cone_union([cone, unpruned])
    return extended if len(extended.qubits) <= width else cone


def _plan_settings(
    program: Program, weights: Weights, paulis: Sequence[Pauli], settings: Iterable[list[int]], width: int
) -> tuple[MeasurementPlan, list[int]]:
    """Return circuits that measure the Pauli strings `paulis`, and the index in `paulis` of each measured result.

    Each item of `settings` lists the indices of the Pauli strings that share one measurement basis. A basis that needs
    more than `width` qubits is split into one circuit for each group of light cones.
    """
    circuit, light_cones, n = bind_circuit(program, weights), LightCones(program.gates), program.n_qubits
    all_cones = [light_cones.compute_cone_or_full_circuit(*pauli, None, n) for pauli in paulis]
    pairs: list[tuple[Register, MeasurementCircuit]] = []
    result_indices = []
    for setting in settings:
        cones = {k: all_cones[k] for k in setting if paulis[k].qubits}
        fits = not cones or len(compute_cone_union(cones.values()).qubits) <= width
        for cone, pauli_indices in group_cones(cones.items(), width if fits else min(width, _MAX_MERGED_QUBITS)):
            strings = [paulis[k] for k in pauli_indices]
            register, measurement = build_pauli_measurement(
                circuit.select_gates(cone), cone.qubits, strings, n, len(pairs)
            )
            if circuit.directives and fits:
                extended = extend_cone(program, circuit, cone, strings, width)
                v1_register = register.v1_register or register
                register, _ = build_pauli_measurement(
                    circuit.select_gates(extended), extended.qubits, strings, n, len(pairs)
                )
                register = register._replace(v1_register=v1_register)
            pairs.append((register, measurement))
            result_indices += pauli_indices
    return assemble_plan(pairs), result_indices


@lru_cache(maxsize=8)
def plan_expectations(
    program: Program, weights: Weights, paulis: tuple[Pauli, ...], width: int
) -> tuple[MeasurementPlan, list[int]]:
    """Return circuits that measure `paulis` in fixed bases, and the index in `paulis` of each of their results.

    An identity string has no result. A basis that needs more than `width` qubits is split by light cones.
    """
    return _plan_settings(
        program, weights, paulis, (pauli_indices for _, pauli_indices in group_measurement_settings(paulis)), width
    )


@lru_cache(maxsize=8)
def plan_shadows(
    program: Program, weights: Weights, paulis: tuple[Pauli, ...], width: int, n_hits: int
) -> tuple[MeasurementPlan, list[int]] | None:
    """Return circuits that measure `paulis` by classical shadows, and the index in `paulis` of each measured result.

    Each Pauli string is measured in at least `n_hits` bases. A basis that needs more than `width` qubits is split by
    light cones. Return None if classical shadows would not save enough shots over fixed bases.
    """
    max_bases_per_hit = len(group_measurement_settings(paulis)) / _MIN_SHADOW_GAIN
    # A random basis reads a string on k qubits once in 3**k times.
    if 3 ** max((len(pauli.qubits) for pauli in paulis), default=0) > max_bases_per_hit:
        return None
    settings = select_shadow_bases(paulis, n_hits)
    return (
        _plan_settings(program, weights, paulis, settings, width)
        if len(settings) <= n_hits * max_bases_per_hit
        else None
    )
