"""Reservoirs whose step is one circuit."""

import math
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from qiskit.circuit import Parameter, ParameterVector, QuantumCircuit
from qiskit.circuit.library import UnitaryGate
from qiskit.quantum_info import SparsePauliOp
from scipy.sparse import diags_array

from ketlearn.arrays import Floats
from ketlearn.backends import Backend
from ketlearn.circuits.evolution import MAX_DENSE_EVOLUTION_QUBITS
from ketlearn.circuits.generators import EvolutionInstruction, as_terms
from ketlearn.circuits.lowering import sort_parameters_naturally
from ketlearn.circuits.observables import group_measurement_settings
from ketlearn.circuits.program import Generator, Program
from ketlearn.circuits.steps import READ_LABEL, Step, lower_open_circuit, lower_step
from ketlearn.errors import ResourceError
from ketlearn.noise import GlobalDepolarizing, Noise, OnQubits, ReadoutError
from ketlearn.noise.base import as_noise_tuple
from ketlearn.noise.hardware import BackAction, SurrogateDamping
from ketlearn.reservoirs.base import QuantumReservoir
from ketlearn.reservoirs.drives import Member
from ketlearn.reservoirs.measurement import WeakMeasurement
from ketlearn.reservoirs.observables import decompose_observables
from ketlearn.runtime import interruptible_linalg
from ketlearn.runtime.memory import format_bytes
from ketlearn.seeds import check_random_state
from ketlearn.validation import check_choice, check_count, check_number, is_auto

_MAX_ISING_QUBITS = 12
# Up to this qubit count, a step is fastest as a dense unitary.
_MAX_DENSE_ISING_QUBITS = 3


def build_member(reservoir: Any, program: Program, weights: tuple[float, ...], initial: Program, noise: Any) -> Member:
    """Return the `Member` (one independent reservoir, compiled for a backend) whose time step is `program`.

    `reservoir` supplies the observables and the measurement protocol. `weights` holds the values of the program's
    weights, `initial` prepares the initial state, and `noise` follows each time step. Raise ValueError if a
    single-pass or weak protocol would have to measure one qubit along several axes.
    """
    paulis, mixing = decompose_observables(reservoir.observables, program.n_qubits)
    noises = _check_noise_placement(as_noise_tuple(noise), program.n_qubits)
    protocol, strength = reservoir.protocol, 1.0
    if isinstance(protocol, WeakMeasurement):
        strength = float(protocol.strength)
        gains = diags_array([strength ** -len(pauli.qubits) for pauli in paulis], format="csr")
        protocol, mixing = "single-pass", gains if mixing is None else gains @ mixing
    if check_choice("protocol", protocol, ("restart", "single-pass")) == "single-pass":
        (axes, _), *other_settings = group_measurement_settings(paulis)
        if other_settings:
            raise ValueError(
                f"A single pass measures each qubit along one axis, but observables={reservoir.observables!r} needs "
                'several. Use protocol="restart".'
            )
        noises += (BackAction(tuple(axes), "".join(axes.values()), strength),)
    return Member(Step(program, weights, initial, paulis, noises), mixing)


@lru_cache(maxsize=2048)
def _check_noise_placement(noises: tuple[Noise, ...], n_qubits: int) -> tuple[Noise, ...]:
    """Return `noises` unchanged, or raise ValueError if a noise channel does not fit `n_qubits` qubits.

    A channel does not fit if it is placed on a qubit outside the register, or if it should follow each time step
    but acts on no qubit.
    """
    qubits = tuple(range(n_qubits))
    for noise in noises:
        unwrapped = noise.noise if isinstance(noise, OnQubits) else noise
        is_outside = isinstance(noise, OnQubits) and max(noise.qubits) >= n_qubits
        follows_step = not (noise.in_gates or isinstance(unwrapped, GlobalDepolarizing | ReadoutError))
        if is_outside or (follows_step and not noise.channels("step", qubits, n_qubits)):
            raise ValueError(f"{noise!r} does not fit a reservoir of {n_qubits} qubits. Place it with OnQubits.")
    return noises


def _lower_circuit(name: str, circuit: Any) -> Program:
    """Compile `circuit` to the gate list of one reservoir time step, with all its parameters as inputs.

    Raise ValueError, naming the parameter `name`, if `circuit` is not a Qiskit circuit.
    """
    if not isinstance(circuit, QuantumCircuit):
        raise ValueError(f"{name} must be a Qiskit QuantumCircuit, not {type(circuit).__name__}.")
    return lower_step(circuit, [parameter.name for parameter in sort_parameters_naturally(circuit.parameters)])


def lower_initial_circuit(initial: Any, n_qubits: int) -> Program:
    """Compile `initial`, the circuit that prepares a reservoir's initial state, to a gate list.

    None gives an empty gate list. Raise ValueError unless `initial` has `n_qubits` qubits and no parameters.
    """
    program = _lower_circuit("initial", QuantumCircuit(n_qubits) if initial is None else initial)
    if program.n_inputs or program.n_qubits != n_qubits:
        raise ValueError(f"initial must be a circuit on the step's {n_qubits} qubits, with no parameters.")
    return program


class CircuitReservoir(QuantumReservoir):
    """A reservoir whose time step is a user-defined circuit.

    Parameters
    ----------
    step : QuantumCircuit
        One time step. Its parameters are the inputs, in natural order. It may hold Kraus instructions, resets and
        measurements, whose outcomes are averaged over and may control an `if_test`.
        `barrier(label="read")` reads the observables there too.
    initial : QuantumCircuit, optional
        Prepares the start from |0...0>.
    observables : str, SparsePauliOp, or a list of them, default="Z"
        What is read after each step. A short label is repeated along the register: "Z" is each qubit, qubit 0 first,
        and "ZZ" is each pair.
    backend : Backend, optional
        Where the circuits run. By default, the exact simulator.
    noise : Noise or list of Noise, optional
        Simulated noise that follows each step.
    protocol : {"restart", "single-pass"} or WeakMeasurement, default="restart"
        "restart" runs the sequence again for each output, so measuring disturbs nothing. "single-pass" measures in
        mid-circuit at every step, so one circuit gives all the outputs, with the measurements' back-action.

    Examples
    --------
    >>> step = QuantumCircuit(1)
    >>> _ = step.rx(Parameter("u"), 0)
    >>> CircuitReservoir(step).fit_transform([np.pi / 3, np.pi / 3]).round(3)
    array([[ 0.5],
           [-0.5]])
    """

    def __init__(
        self,
        step: QuantumCircuit,
        initial: QuantumCircuit | None = None,
        observables: Any = "Z",
        backend: Backend | None = None,
        noise: Any = None,
        protocol: str | WeakMeasurement = "restart",
    ) -> None:
        self.step = step
        self.initial = initial
        self.observables = observables
        self.backend = backend
        self.noise = noise
        self.protocol = protocol

    def lowered(self, n_inputs: int) -> list[Member]:
        program = _lower_circuit("step", self.step)
        if program.n_inputs != n_inputs:
            raise ValueError(f"The step takes {program.n_inputs} inputs, but the data has {n_inputs} columns.")
        return [build_member(self, program, (), lower_initial_circuit(self.initial, program.n_qubits), self.noise)]


@lru_cache(maxsize=32)
def _build_pair_programs(pair_columns: tuple[tuple[int, ...], ...], n_inputs: int) -> tuple[Program, Program]:
    """Return the gate lists of one time step and of the initial state of `NoiseInducedReservoir`.

    `pair_columns[k]` lists which of the `n_inputs` input columns drive qubit pair k. The weights of each pair are
    its angle offset, followed by one scale for each of its columns.
    """
    inputs = ParameterVector("u", n_inputs)
    weights = ParameterVector("w", sum(1 + len(columns) for columns in pair_columns))
    step, initial, weight_iterator = (
        QuantumCircuit(2 * len(pair_columns)),
        QuantumCircuit(2 * len(pair_columns)),
        iter(weights),
    )
    initial.h(initial.qubits)
    for qubit, columns in zip(range(0, step.num_qubits, 2), pair_columns, strict=True):
        angle = sum((next(weight_iterator) * inputs[column] for column in columns), next(weight_iterator))
        step.rx(angle, [qubit, qubit + 1])
        step.cx(qubit, qubit + 1)
        step.rz(angle, qubit + 1)
        step.cx(qubit, qubit + 1)
    return lower_open_circuit(step, [p.name for p in inputs], [p.name for p in weights]), lower_open_circuit(initial)


@lru_cache(maxsize=32)
def _build_default_damping(n_qubits: int) -> tuple[Noise, ...]:
    """Return amplitude damping for each qubit, with distinct rates from 0.1 to 0.9 in a golden-ratio sequence."""
    return tuple(OnQubits(SurrogateDamping(0.1 + 0.8 * (q * 0.381966 % 1)), q) for q in range(n_qubits))


def _broadcast_parameter(name: str, value: ArrayLike, shape: tuple[int, ...], description: str) -> Floats:
    """Return `value` broadcast to a float array of `shape`.

    Raise ValueError if `value` is not finite or cannot be broadcast. The message names the parameter `name`, and
    describes the expected array as `description`.
    """
    try:
        return np.broadcast_to(np.asarray_chkfinite(value, float), shape)
    except ValueError, TypeError:
        raise ValueError(
            f"{name} must be a finite number, or {description}, of shape {shape}, not {value!r}."
        ) from None


class NoiseInducedReservoir(QuantumReservoir):
    """The reservoir of Suzuki (2024, chapter 5), whose outputs are all 0 unless noise breaks its symmetry.

    It starts in |+...+>. Each pair of qubits gets RX(s) on both and then cx, RZ(s), cx, with s = scale * u + offset.

    Parameters
    ----------
    n_qubits : int, default=4
        The number of qubits, which must be even.
    scale : float, or array-like of shape (n_inputs,) or (n_pairs, n_inputs), default=pi
        Multiplies the inputs. With one number, the inputs are dealt to the pairs in turn, and a pair that gets several
        takes their mean.
    noise : "auto", Noise, list of Noise, or None, default="auto"
        Follows each step. "auto" is a device's own noise; on a simulator, amplitude damping at a different rate
        on each qubit stands in for that.
    offset : float, or array-like of shape (n_pairs,), default=0.0
        Added to the angle of each pair.
    observables : str, SparsePauliOp, or a list of them, default="Z"
        What is read after each step. A short label is repeated along the register: "Z" is each qubit, qubit 0 first,
        and "ZZ" is each pair.
    backend : Backend, optional
        Where the circuits run. By default, the exact simulator.
    protocol : {"restart", "single-pass"} or WeakMeasurement, default="restart"
        "restart" runs the sequence again for each output, so measuring disturbs nothing. "single-pass" measures in
        mid-circuit at every step, so one circuit gives all the outputs, with the measurements' back-action.

    Examples
    --------
    >>> from ketlearn.noise import AmplitudeDamping
    >>> NoiseInducedReservoir(2, scale=2, noise=[AmplitudeDamping(0.1)]).fit_transform([0.1, 0.5]).round(4)
    array([[0.1   , 0.1   ],
           [0.1486, 0.1486]])
    """

    def __init__(
        self,
        n_qubits: int = 4,
        scale: ArrayLike = math.pi,
        noise: Any = "auto",
        offset: ArrayLike = 0.0,
        observables: Any = "Z",
        backend: Backend | None = None,
        protocol: str | WeakMeasurement = "restart",
    ) -> None:
        self.n_qubits = n_qubits
        self.scale = scale
        self.noise = noise
        self.offset = offset
        self.observables = observables
        self.backend = backend
        self.protocol = protocol

    def lowered(self, n_inputs: int) -> list[Member]:
        n_pairs, is_odd = divmod(check_count("n_qubits", self.n_qubits, 2, limit=20_000), 2)
        if is_odd:
            raise ValueError(f"n_qubits must be even, since the qubits form pairs, not {self.n_qubits}.")
        scales = _broadcast_parameter("scale", self.scale, (n_pairs, n_inputs), "one for each pair and input")
        offsets = _broadcast_parameter("offset", self.offset, (n_pairs,), "one for each pair")
        pair_columns = [tuple(range(n_inputs))] * n_pairs
        if np.ndim(self.scale) == 0 and n_inputs > 1:
            pair_columns = [tuple(range(pair % n_inputs, n_inputs, n_pairs)) for pair in range(n_pairs)]
            scales = scales / [[len(columns)] for columns in pair_columns]
        weights = []
        for offset, row, columns in zip(offsets.tolist(), scales.tolist(), pair_columns, strict=True):
            weights += [offset, *(row[column] for column in columns)]
        program, initial = _build_pair_programs(tuple(pair_columns), n_inputs)
        noise = _build_default_damping(2 * n_pairs) if is_auto(self.noise) else self.noise
        return [build_member(self, program, tuple(weights), initial, noise)]


@lru_cache(maxsize=8)
def _build_ising_step(
    couplings: bytes, field: float, time: float, n_nodes: int, n_inputs: int, as_matrix: bool
) -> Program:
    """Return the gate list of one time step of `IsingReservoir`.

    The step encodes `n_inputs` inputs, then evolves for `time` in the transverse `field`, and reads the
    observables at `n_nodes` equal intervals. `couplings` is the float64 coupling matrix, as bytes so that it can
    be a cache key. If `as_matrix` is true, the evolution is a dense unitary rather than a Hamiltonian evolution
    gate.
    """
    n_qubits = math.isqrt(len(couplings) // 8)
    strengths = np.frombuffer(couplings).reshape(n_qubits, n_qubits)
    terms: list[tuple[Any, ...]] = [("XX", (i, j), strengths[i, j]) for j in range(n_qubits) for i in range(j)]
    terms += [("Z", (qubit,), field) for qubit in range(n_qubits)]
    hamiltonian = SparsePauliOp.from_sparse_list(terms, n_qubits)
    if as_matrix:
        energies, vectors = interruptible_linalg.eigh(hamiltonian.to_matrix().real)
        evolution = UnitaryGate(vectors * np.exp(-1j * energies * time / n_nodes) @ vectors.T, check_input=False)
    else:  # Both forms are named "unitary", so noise models match either.
        evolution = EvolutionInstruction(Generator(as_terms(hamiltonian)), time / n_nodes, name="unitary")
    step = QuantumCircuit(n_qubits)
    for qubit in range(n_inputs):
        step.reset(qubit)
        step.ry(2 * (Parameter(f"u{qubit}") ** 0.5).arccos(), qubit)
    for node in range(n_nodes):
        if node:
            step.barrier(label=READ_LABEL)
        step.append(evolution, step.qubits)
    program = _lower_circuit("step", step)
    if as_matrix or n_qubits > MAX_DENSE_EVOLUTION_QUBITS:
        return program
    return replace(program, in_gates=partial(_build_ising_step, couplings, field, time, n_nodes, n_inputs, True))


class IsingReservoir(QuantumReservoir):
    """The Ising reservoir of Fujii and Nakajima, as Suzuki (2024) gives it. Its inputs lie in [0, 1].

    Input k replaces qubit k by sqrt(u)|0> + sqrt(1 - u)|1>. The register then evolves for `time` under
    H = sum over i < j of J_ij X_i X_j + field * sum of Z_i, and is read `n_virtual_nodes` times at equal intervals.

    Parameters
    ----------
    n_qubits : int, default=5
        The number of qubits, which must be more than the inputs.
    time : float, default=4.0
        How long the register evolves after each input.
    n_virtual_nodes : int, default=10
        How often it is read during that time.
    field : float, default=0.5
        The strength of the field along Z.
    couplings : array of shape (n_qubits, n_qubits), optional
        Its upper triangle is J. By default J is drawn uniformly from [-0.5, 0.5].
    observables : str, SparsePauliOp, or a list of them, default="Z"
        What is read after each step. A short label is repeated along the register: "Z" is each qubit, qubit 0 first,
        and "ZZ" is each pair.
    noise : Noise or list of Noise, optional
        Simulated noise that follows each step.
    backend : Backend, optional
        Where the circuits run. By default, the exact simulator.
    random_state : int, default=0
        Draws the couplings, unless they are given.
    protocol : {"restart", "single-pass"} or WeakMeasurement, default="restart"
        "restart" runs the sequence again for each output, so measuring disturbs nothing. "single-pass" measures in
        mid-circuit at every step, so one circuit gives all the outputs, with the measurements' back-action.

    Examples
    --------
    >>> IsingReservoir(n_qubits=4, n_virtual_nodes=3).fit_transform([0.1, 0.9]).shape
    (2, 12)
    """

    def __init__(
        self,
        n_qubits: int = 5,
        time: float = 4.0,
        n_virtual_nodes: int = 10,
        field: float = 0.5,
        couplings: ArrayLike | None = None,
        observables: Any = "Z",
        noise: Any = None,
        backend: Backend | None = None,
        random_state: Any = 0,
        protocol: str | WeakMeasurement = "restart",
    ) -> None:
        self.n_qubits = n_qubits
        self.time = time
        self.n_virtual_nodes = n_virtual_nodes
        self.field = field
        self.couplings = couplings
        self.observables = observables
        self.noise = noise
        self.backend = backend
        self.random_state = random_state
        self.protocol = protocol

    def bounds(self) -> tuple[float, float]:
        return 0.0, 1.0

    def lowered(self, n_inputs: int) -> list[Member]:
        n_qubits = check_count("n_qubits", self.n_qubits, 2)
        if n_qubits > _MAX_ISING_QUBITS:
            raise ResourceError(
                f"An Ising reservoir of {n_qubits} qubits needs {format_bytes(16 * 4**n_qubits)} for each matrix and "
                f"8^{n_qubits} operations a step; the limit is {_MAX_ISING_QUBITS} qubits. "
                "Use an ensemble of smaller ones."
            )
        if n_inputs >= n_qubits:
            raise ValueError(
                f"n_qubits={n_qubits} must exceed the number of input columns ({n_inputs}), because each input resets "
                f"one qubit. Set n_qubits >= {n_inputs + 1}."
            )
        shape = (n_qubits, n_qubits)
        couplings = self.couplings
        if couplings is None:
            couplings = check_random_state(check_count("random_state", self.random_state, 0)).uniform(-0.5, 0.5, shape)
        program = _build_ising_step(
            _broadcast_parameter("couplings", couplings, shape, "a matrix").tobytes(),
            check_number("field", self.field),
            check_number("time", self.time, 0),
            check_count("n_virtual_nodes", self.n_virtual_nodes, limit=10_000),
            n_inputs,
            n_qubits <= _MAX_DENSE_ISING_QUBITS,
        )
        return [build_member(self, program, (), lower_initial_circuit(None, n_qubits), self.noise)]
