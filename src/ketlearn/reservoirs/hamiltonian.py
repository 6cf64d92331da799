"""Reservoirs that evolve in continuous time, under a Hamiltonian that the inputs drive."""

from collections import defaultdict
from functools import lru_cache
from typing import Any

import numpy as np
from qiskit.circuit import ParameterVector, QuantumCircuit
from qiskit.circuit.library import PauliEvolutionGate
from qiskit.quantum_info import Operator, Pauli, SparsePauliOp

from ketlearn.backends import Backend
from ketlearn.circuits.evolution import MAX_DENSE_EVOLUTION_QUBITS
from ketlearn.circuits.generators import EvolutionInstruction, as_terms
from ketlearn.circuits.observables import as_operator, extract_hermitian_terms
from ketlearn.circuits.program import Generator, Program, Terms
from ketlearn.circuits.steps import READ_LABEL, lower_open_circuit
from ketlearn.reservoirs.base import QuantumReservoir
from ketlearn.reservoirs.circuit import build_member, lower_initial_circuit
from ketlearn.reservoirs.drives import Member
from ketlearn.validation import check_count, check_number

_MAX_SLICE_COUNT = 10_000


def _parse_operator(operator: Any, name: str) -> SparsePauliOp:
    """Convert a matrix, label or Pauli sum to a `SparsePauliOp`. `name` labels `operator` in error messages."""
    if isinstance(operator, np.ndarray | Operator):
        matrix = np.asarray(operator)
        size = len(matrix) if matrix.ndim else 0
        if matrix.shape != (size, size) or size.bit_count() != 1 or not 1 < size <= 1 << MAX_DENSE_EVOLUTION_QUBITS:
            raise ValueError(
                f"As a matrix, {name} must be 2^n x 2^n with n from 1 to {MAX_DENSE_EVOLUTION_QUBITS}, "
                f"not {matrix.shape}."
            )
        if not np.isfinite(matrix).all():
            raise ValueError(f"{name} must hold finite numbers.")
        scale = np.abs(matrix).max() or 1.0
        operator = scale * SparsePauliOp.from_operator(matrix / scale, atol=1e-15, rtol=0)
    return as_operator(operator, name)


def _parse_operator_terms(operators: Any, name: str, n_qubits: int, is_hermitian: bool) -> tuple[Terms, ...]:
    """Return the (Pauli label, coefficient) terms of each of `operators`, which is one operator or a list.

    Raise ValueError, naming `name`, if an operator does not act on `n_qubits` qubits, or if `is_hermitian` is
    true and an operator is not Hermitian.
    """
    operator_terms = []
    for operator in (
        _parse_operator(entry, name) for entry in (operators if isinstance(operators, list | tuple) else [operators])
    ):
        if operator.num_qubits != n_qubits:
            raise ValueError(f"{name} acts on {operator.num_qubits} qubits, but h0 acts on {n_qubits}.")
        if is_hermitian:
            extract_hermitian_terms(operator, name)
            operator = SparsePauliOp(operator.paulis, operator.coeffs.real)
        operator_terms.append(as_terms(operator))
    return tuple(operator_terms)


def _build_trotter_slice(generator: Generator, inputs: ParameterVector, time: float) -> QuantumCircuit:
    """Return the circuit of one second-order Trotter step of the Lindblad `generator`, of duration `time`.

    The parameters `inputs` are the amplitudes of the driving Hamiltonians. The circuit applies half of each Pauli
    term's rotation, then the jump operators' dissipation, then the other halves in reverse order.
    """
    rates: dict[str, Any] = defaultdict(float)
    for amplitude, terms in zip([1.0, *inputs], (generator.fixed, *generator.drives), strict=True):
        for label, value in terms:
            if value and label.strip("I"):
                rates[label] = rates[label] + value.real * amplitude
    half_rotations = [PauliEvolutionGate(Pauli(label), rate * time / 2) for label, rate in rates.items()]
    circuit = QuantumCircuit(len(generator.fixed[0][0]))
    jumps = []
    if generator.jumps:
        dissipator = Generator((("I" * circuit.num_qubits, 0j),), (), generator.jumps)
        jumps.append(EvolutionInstruction(dissipator, time))
    for gate in (*half_rotations, *jumps, *reversed(half_rotations)):
        if isinstance(gate, EvolutionInstruction):
            circuit.append(gate, circuit.qubits)
        else:
            circuit.compose(gate.definition, inplace=True)
    return circuit


@lru_cache(maxsize=256)
def _build_step_program(generator: Generator, time: float, n_nodes: int, n_slices: int | None) -> Program:
    """Return the gate list of one reservoir time step, which evolves under the Lindblad `generator` for `time`.

    The observables are read at `n_nodes` equal intervals. Each interval has `n_slices` Trotter steps, or is exact
    if `n_slices` is None.
    """
    inputs, node = ParameterVector("u", len(generator.drives)), QuantumCircuit(len(generator.fixed[0][0]))
    if n_slices is None:
        node.append(EvolutionInstruction(generator, time / n_nodes), node.qubits)
    else:
        node = _build_trotter_slice(generator, inputs, time / n_nodes / n_slices)
    step = node.copy_empty_like()
    for node_index in range(n_nodes):
        if node_index:
            step.barrier(label=READ_LABEL)
        for _ in range(n_slices or 1):
            step.compose(node, inplace=True)
    return lower_open_circuit(step, [parameter.name for parameter in inputs])


class HamiltonianReservoir(QuantumReservoir):
    """A quantum system that evolves by Lindblad's equation, while each input sets the amplitude of a drive.

    During a step with inputs u, the Hamiltonian is H = h0 + the sum of u[k] drives[k], and
    d rho / dt = -i [H, rho] + the sum over jumps L of L rho L^dagger - {L^dagger L, rho} / 2.
    With no jumps, noise or back-action, nothing makes the reservoir forget.

    Parameters
    ----------
    h0 : SparsePauliOp, str or ndarray
        The Hamiltonian without drives. Every operator may be a sum of Pauli strings, a label or a matrix, in
        Qiskit's order of qubits.
    drives : operator or list of operators
        One Hermitian operator for each input.
    jumps : operator or list of operators, default=()
        The jump operators, each multiplied by the square root of its rate.
    time : float, default=1.0
        The length of a step.
    n_virtual_nodes : int, default=1
        How many times the observables are read in each step, at equal intervals.
    initial : QuantumCircuit, optional
        Prepares the start from |0...0>.
    observables : str, SparsePauliOp, or a list of them, default="Z"
        A short label is repeated along the register, so "Z" is each qubit, qubit 0 first.
    noise : Noise or list of Noise, optional
        Follows each step.
    backend : Backend, optional
        Where it runs. By default, the exact simulator.
    protocol : {"restart", "single-pass"} or WeakMeasurement, default="restart"
        How it is measured, as for `CircuitReservoir`.
    trotter_steps : int, optional
        Approximate the evolution between two reads by this many slices of a second-order product formula, as a
        `Device` or `Twin` needs. By default the evolution is exact.

    Examples
    --------
    >>> decay = SparsePauliOp(["X", "Y"], [0.5, 0.5j])
    >>> HamiltonianReservoir("Z", ["X"], jumps=[0.5 * decay]).fit_transform([1.0, 0.2]).shape
    (2, 1)
    """

    def __init__(
        self,
        h0: Any,
        drives: Any,
        jumps: Any = (),
        time: float = 1.0,
        n_virtual_nodes: int = 1,
        initial: QuantumCircuit | None = None,
        observables: Any = "Z",
        noise: Any = None,
        backend: Backend | None = None,
        protocol: Any = "restart",
        trotter_steps: int | None = None,
    ) -> None:
        self.h0 = h0
        self.drives = drives
        self.jumps = jumps
        self.time = time
        self.n_virtual_nodes = n_virtual_nodes
        self.initial = initial
        self.observables = observables
        self.noise = noise
        self.backend = backend
        self.protocol = protocol
        self.trotter_steps = trotter_steps

    def lowered(self, n_inputs: int) -> list[Member]:
        h0 = _parse_operator(self.h0, "h0")
        (fixed,), n_qubits = _parse_operator_terms(h0, "h0", h0.num_qubits, True), h0.num_qubits
        drives, jumps = (
            _parse_operator_terms(self.drives, "A drive", n_qubits, True),
            _parse_operator_terms(self.jumps, "A jump", n_qubits, False),
        )
        if len(drives) != n_inputs:
            raise ValueError(f"There are {len(drives)} drives, but the data has {n_inputs} columns.")
        n_nodes, n_slices = (
            check_count("n_virtual_nodes", self.n_virtual_nodes, limit=_MAX_SLICE_COUNT),
            self.trotter_steps,
        )
        if n_slices is not None:
            n_slices = check_count("trotter_steps", n_slices, limit=_MAX_SLICE_COUNT // n_nodes)
        program = _build_step_program(
            Generator(fixed, drives, jumps), check_number("time", self.time, 0), n_nodes, n_slices
        )
        return [build_member(self, program, (), lower_initial_circuit(self.initial, n_qubits), self.noise)]
