"""The circuits that measure strings with projectors: each counts the shots in which every bit is 0."""

from collections.abc import Iterator, Sequence
from itertools import product
from math import prod

import numpy as np

from ketlearn.arrays import Floats
from ketlearn.backends.device.experiments.experiment import (
    ALL_ZERO,
    MeasurementCircuit,
    bind_circuit,
    build_basis_rotations,
    build_measurements,
    build_register,
)
from ketlearn.backends.device.experiments.kernels import MeasurementPlan, Weights, extend_cone
from ketlearn.circuits.cones import LightCones
from ketlearn.circuits.program import Gate, Pauli, Program
from ketlearn.circuits.projectors import PROJECTORS, count_projectors, get_measurement_axes
from ketlearn.errors import ResourceError

# Each X, Y or Z is a difference of two projectors, and so doubles the number of circuits.
_MAX_PAULI_LETTERS = 6


def _iter_outcomes(pauli: Pauli) -> Iterator[tuple[tuple[int, ...], int]]:
    """Yield (each qubit's measured eigenvalue, the value +-1 of `pauli`) for each outcome on which `pauli`, a Pauli
    string with projector factors, is not 0. Raise ResourceError above _MAX_PAULI_LETTERS factors X, Y or Z.
    """
    if (pauli_count := len(pauli.axes) - count_projectors(pauli.axes)) > _MAX_PAULI_LETTERS:
        raise ResourceError(
            f"A term has {count_projectors(pauli.axes)} projectors and {pauli_count} Pauli letters. On a device, the "
            f"limit beside so many projectors is {_MAX_PAULI_LETTERS} Pauli letters. Use a Simulator."
        )
    for eigenvalues in product(*([PROJECTORS[a][1]] if a in PROJECTORS else [1, -1] for a in pauli.axes)):
        yield (
            eigenvalues,
            prod(e for e, letter in zip(eigenvalues, pauli.axes, strict=True) if letter not in PROJECTORS),
        )


def plan_projectors(
    program: Program, weights: Weights, paulis: Sequence[Pauli], max_width: int
) -> tuple[MeasurementPlan, Floats]:
    """Return circuits that measure `paulis`, which are Pauli strings with projector factors such as |0><0|, and the
    matrix that maps the circuits' results to the expectation values.

    The matrix has shape (n_circuits, n_paulis). `weights` are bound in `program`, and `max_width` limits the extension
    of light cones.
    """
    circuit, light_cones = bind_circuit(program, weights), LightCones(program.gates, is_limited=False)
    registers, coefficients = [], []
    for pauli, unit_vector in zip(paulis, np.eye(len(paulis)), strict=True):
        axes = get_measurement_axes(pauli)
        cone = light_cones.compute_cone(pauli.qubits, axes)
        if circuit.directives:
            cone = extend_cone(program, circuit, cone, [pauli], max_width)
        gates = [*circuit.select_gates(cone), *build_basis_rotations(dict(zip(pauli.qubits, axes, strict=True)))]
        for eigenvalues, value in _iter_outcomes(pauli):
            flips = [Gate("x", (qubit,)) for qubit, sign in zip(pauli.qubits, eigenvalues, strict=True) if sign < 0]
            registers.append(
                build_register(cone.qubits, [[*gates, *flips, *build_measurements(pauli.qubits)]], program.n_qubits)
            )
            coefficients.append(value * unit_vector)
    circuits = (
        MeasurementCircuit(index, (tuple(range(register.count_bits([0]))),), ALL_ZERO)
        for index, register in enumerate(registers)
    )
    return MeasurementPlan(tuple(registers), tuple(circuits)), np.array(coefficients)
