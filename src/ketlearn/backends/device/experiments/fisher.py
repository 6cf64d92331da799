"""Two ways to measure a Fisher kernel: a Hadamard test for each pair of rows, or each row's own amplitudes.

The kernel sums Re <f(x)|f(y)> over the weights, where f = U^dagger B U |0> for a weight's generator B.
"""

import math
from collections.abc import Sequence
from functools import cached_property, lru_cache
from itertools import combinations
from typing import NamedTuple

import numpy as np

from ketlearn.arrays import Floats, Indices
from ketlearn.backends.device.experiments.experiment import (
    BoundCircuit,
    Experiment,
    MeasurementCircuit,
    Register,
    bind_circuit,
    build_basis_rotations,
    build_measurements,
    build_pair_experiment,
    build_register,
    build_row_experiment,
    get_pair_indices,
)
from ketlearn.backends.device.experiments.kernels import (
    MeasurementPlan,
    Weights,
    assemble_plan,
    build_pauli_measurement,
)
from ketlearn.backends.protocols import FisherForm
from ketlearn.circuits.batches import CircuitBatch
from ketlearn.circuits.cones import LightCones
from ketlearn.circuits.derivatives import WeightOccurrences, build_scatter_add_matrix
from ketlearn.circuits.program import Gate, Pauli, Program, invert_gates
from ketlearn.errors import ResourceError
from ketlearn.runtime.sampling import estimate_mean_variance, estimate_product_variance, estimate_squared_mean

FISHER_PROTOCOLS = ("auto", "pairwise", "amplitudes")
# A cone of k qubits has 2**k amplitudes, and each is a result to decode and keep.
MAX_AMPLITUDE_QUBITS = 8
# Lower bounds on the divisors in normalisation. Below them a vector is mostly noise, which must not be amplified.
_MIN_NORM, _MIN_OVERLAP = 0.1, 0.1


class _AmplitudeColumns(NamedTuple):
    """The meaning of each result column of the amplitude circuits."""

    occurrences: Indices
    features: Indices
    """Results of the same weight, basis state and part (real or imaginary) add up to one feature."""
    is_mean: Indices
    """Whether it is the amplitude of |0...0>, which is the generator's expectation value."""


class FisherCircuits:
    """The measurement circuits for the weights `weight_indices` of `program`, each on a light cone and one ancilla.

    An occurrence is a gate whose angle depends on a weight. `occurrences` has their indices in `chain`, and `weights`
    the weight index of each.
    """

    def __init__(self, program: Program, weights: Weights, weight_indices: frozenset[int]) -> None:
        self._n_qubits, self.chain = program.n_qubits, WeightOccurrences.from_gates(program, program.gates)
        self._left, self._right = bind_circuit(program, weights), bind_circuit(program, weights, program.n_inputs)
        self.occurrences = [k for k, weight in enumerate(self.chain.weights.tolist()) if weight in weight_indices]
        self.weights = self.chain.weights[self.occurrences]
        gate_indices, light_cones = self.chain.angles[self.occurrences].tolist(), LightCones(program.gates)
        self._generators = [Pauli(program.gates[k].qubits, program.gates[k].axes) for k in gate_indices]
        self._cones = [
            light_cones.compute_cone_or_full_circuit(*pauli, k, self._n_qubits)
            for pauli, k in zip(self._generators, gate_indices, strict=True)
        ]
        self._gate_indices = gate_indices
        self.cone_qubits = [len(cone.qubits) for cone in self._cones]
        local_indices = {k: local_index for local_index, k in enumerate(self.occurrences)}
        occurrence_groups = [
            group for weight, group in self.chain.group_by_weight().items() if weight in weight_indices
        ]
        self.pairs = [(local_indices[i], local_indices[j]) for group in occurrence_groups for i in group for j in group]
        """The left and the right occurrence of each Hadamard test."""

    def _build_controlled_generator(self, occurrence: int) -> list[Gate]:
        """Return the gates that apply the Pauli generator of trainable gate `occurrence`, controlled by the ancilla."""
        letters = zip(*self._generators[occurrence], strict=True)
        return [Gate(f"c{axis.lower()}", (self._n_qubits, qubit)) for qubit, axis in letters]

    def _select_cone_gates(self, circuit: BoundCircuit, occurrence: int) -> list[Gate]:
        """Return the gates of `circuit` in the light cone of the Pauli generator of trainable gate `occurrence`."""
        return circuit.select_gates(self._cones[occurrence], self._gate_indices[occurrence])

    def _build_superposition(self, circuit: BoundCircuit, occurrence: int) -> list[Gate]:
        """Return gates that prepare |0>|0...0> + |1>|f> for trainable gate `occurrence`, with the ancilla first.

        |f> = U^dagger B U |0...0>, where B is that gate's generator and U is the part of `circuit` in its light cone.
        """
        cone_gates = self._select_cone_gates(circuit, occurrence)
        return [
            *cone_gates,
            Gate("h", (self._n_qubits,)),
            *self._build_controlled_generator(occurrence),
            *invert_gates(cone_gates),
        ]

    @cached_property
    def expectation_plan(self) -> MeasurementPlan:
        """The registers and circuits that measure the expectation value of each trainable gate's Pauli generator."""
        return assemble_plan(
            build_pauli_measurement(
                self._select_cone_gates(self._left, k), cone.qubits, [self._generators[k]], self._n_qubits, k
            )
            for k, cone in enumerate(self._cones)
        )

    @cached_property
    def hadamard_test_plan(self) -> MeasurementPlan:
        """The registers and circuits of the Hadamard tests: one for each ordered pair of gates that share a weight."""

        def build_test(register_index: int, left: int, right: int) -> tuple[Register, MeasurementCircuit]:
            n, cones = self._n_qubits, self._cones
            gates = [*self._build_superposition(self._right, right), *self._select_cone_gates(self._left, left)]
            gates += [*self._build_controlled_generator(left), Gate("h", (n,)), *build_measurements([n])]
            register = build_register(cones[left].qubits | cones[right].qubits | {n}, [gates], n)
            return register, MeasurementCircuit(register_index, ((0,),))

        return assemble_plan(build_test(k, *pair) for k, pair in enumerate(self.pairs))

    @cached_property
    def amplitude_plan(self) -> tuple[MeasurementPlan, _AmplitudeColumns]:
        """The circuits that measure each trainable gate's feature vector, and the meaning of their result columns.

        That vector is U^dagger B U |0...0>, for the gate's generator B and the gates U before it. Take X on a set of
        qubits, times X or Y on the ancilla. Its mean is the real or the imaginary part of the amplitude of the basis
        state that has ones on that set.
        """
        if (max_cone_qubits := max(self.cone_qubits)) > MAX_AMPLITUDE_QUBITS:
            raise ResourceError(
                f"A light cone has {max_cone_qubits} qubits, and the limit for amplitudes is {MAX_AMPLITUDE_QUBITS}. "
                'Use fewer layers, or fisher_protocol="pairwise".'
            )
        pairs: list[tuple[Register, MeasurementCircuit]] = []
        columns, features = [], {}  # type: ignore[var-annotated]
        for k, cone in enumerate(self._cones):
            qubits = [self._n_qubits, *sorted(cone.qubits)]
            bit_sets = [bits for size in range(len(qubits)) for bits in combinations(range(1, len(qubits)), size)]
            for axis, measured_sets in (
                ("X", bit_sets),
                ("Y", bit_sets[1:]),
            ):  # An expectation value has no imaginary part.
                rotations = build_basis_rotations({**dict.fromkeys(qubits, "X"), self._n_qubits: axis})
                register = build_register(
                    qubits,
                    [[*self._build_superposition(self._left, k), *rotations, *build_measurements(qubits)]],
                    self._n_qubits,
                )
                pairs.append((register, MeasurementCircuit(len(pairs), tuple((0, *bits) for bits in measured_sets))))
                for bits in measured_sets:
                    feature_key = self.weights[k], axis, tuple(qubits[bit] for bit in bits)
                    columns.append((k, features.setdefault(feature_key, len(features)), not bits))
        return assemble_plan(pairs), _AmplitudeColumns(*np.array(columns).T)


plan_fisher = lru_cache(maxsize=8)(FisherCircuits)


def assemble_kernel_matrix(values: Floats, n_left: int, n_right: int | None) -> Floats:
    """Return the kernel matrix that has `values` for its pairs of rows, in the order of `get_pair_indices`.

    If `n_right` is None, the matrix is symmetric and `values` is its upper triangle.
    """
    if n_right is not None:
        return values.reshape(n_left, n_right)
    matrix, (i, j) = np.empty((n_left, n_left)), np.triu_indices(n_left)
    matrix[i, j] = matrix[j, i] = values
    return matrix


class FisherCall:
    """One Fisher kernel evaluation: builds the experiments of either protocol, and the kernel matrix from their
    results.

    `batches` has the left and the right rows, or a single batch for a Gram matrix.
    """

    def __init__(self, batches: Sequence[CircuitBatch], form: FisherForm) -> None:
        (program, _, weights), weight_indices = batches[0], frozenset(np.flatnonzero(form.metric).tolist())
        self.circuits = plan_fisher(program, tuple(weights.tolist()), weight_indices)
        self._batches, self._is_gram, self._is_centered = batches, len(batches) == 1, form.centered
        self._metric = form.metric[self.circuits.weights]

    def _compute_angle_derivatives(self, batch: CircuitBatch) -> Floats:
        """Return the (trainable gates, rows of `batch`) derivatives of each gate's angle with respect to its weight."""
        derivatives = self.circuits.chain.compute_derivatives(batch.rows, batch.weights)[self.circuits.occurrences]
        return np.broadcast_to(derivatives, (len(derivatives), len(batch.rows)))

    def build_pairwise_experiments(self) -> list[Experiment]:
        """Return the experiment with a Hadamard test for each pair of rows and each pair of gates that share a weight.

        For a centred kernel, an experiment for each batch follows, which measures the generators' expectation values.
        """
        right_rows = None if self._is_gram else self._batches[1].rows
        experiments = [build_pair_experiment(*self.circuits.hadamard_test_plan, self._batches[0].rows, right_rows)]
        if self._is_centered:
            experiments += [
                build_row_experiment(*self.circuits.expectation_plan, batch.rows) for batch in self._batches
            ]
        return experiments

    def compute_kernel_from_pairs(self, results: Sequence[Floats], shots: int | None) -> tuple[Floats, Floats]:
        """Return the Fisher kernel matrix and each entry's shot variance, from `results`, the Hadamard tests of
        `build_pairwise_experiments` measured with `shots` each.
        """
        terms, *expectations = results
        sizes = len(self._batches[0].rows), None if self._is_gram else len(self._batches[1].rows)
        derivatives = [self._compute_angle_derivatives(batch) for batch in self._batches]
        i, j = get_pair_indices(*sizes, 0, len(terms))
        total, total_variance = np.zeros((2, len(terms)))
        for term, (left_occurrence, right_occurrence) in zip(terms.T, self.circuits.pairs, strict=True):
            value, variance = term, estimate_mean_variance(term, shots)
            if expectations:
                left, right = expectations[0][i, left_occurrence], expectations[-1][j, right_occurrence]
                is_same_sample = (i == j) & (self._is_gram and left_occurrence == right_occurrence)
                value = term - np.where(is_same_sample, estimate_squared_mean(left, shots), left * right)
                variance += estimate_product_variance(left, right, is_same_sample, shots)
            coefficients = (
                self._metric[left_occurrence]
                * derivatives[0][left_occurrence, i]
                * derivatives[-1][right_occurrence, j]
            )
            total += coefficients * value
            total_variance += coefficients**2 * variance
        return assemble_kernel_matrix(total, *sizes), assemble_kernel_matrix(total_variance, *sizes)

    def build_amplitude_experiments(self, shots: int) -> list[Experiment]:
        """Return two identical experiments for each batch, which measure the amplitudes of its rows' feature vectors.

        Their shots are scaled so that together they are as precise as Hadamard tests with `shots` each. With N shots on
        k qubits, a term's variance is about 2 / N + 2**(k + 1) / N**2, and a test's about 1 / shots.
        """
        plan, _ = self.circuits.amplitude_plan
        n_amplitudes = np.average(2.0 ** np.array(self.circuits.cone_qubits), weights=self._metric**2)
        # Rounded, so that the journal key is the same on every machine.
        shot_multiplier = round(8 * (1 + math.sqrt(1 + 2 * n_amplitudes / shots))) / 16
        experiments = [
            build_row_experiment(*plan, batch.rows)._replace(shot_multiplier=shot_multiplier) for batch in self._batches
        ]
        return [experiment for experiment in experiments for _ in range(2)]

    def _normalize_amplitudes(self, results: Sequence[Floats]) -> list[Floats]:
        """Return each of `results`, transposed to (n_amplitudes, n_rows), with each gate's feature vector rescaled.

        The exact vector has norm 1. Restoring that removes most of a device's noise, and the shot noise parallel to it.
        """
        occurrences = self.circuits.amplitude_plan[1].occurrences
        summation = build_scatter_add_matrix(occurrences, len(self._metric))
        unit_vectors = [result.T / np.sqrt(summation @ result.T**2).clip(_MIN_NORM)[occurrences] for result in results]
        # Shot noise still shortens the mean of a unit vector. The overlap of a row's two measurements estimates by how
        # much.
        mean_overlap = (summation @ (np.hstack(unit_vectors[::2]) * np.hstack(unit_vectors[1::2]))).mean(
            axis=1, keepdims=True
        )
        return [vectors / np.sqrt(mean_overlap.clip(_MIN_OVERLAP))[occurrences] for vectors in unit_vectors]

    def _compute_features(self, amplitudes: Floats, batch: CircuitBatch) -> Floats:
        """Return the (n_rows, n_features) real vectors whose dot products are the Fisher kernel, for the input rows of
        `batch`, from their measured and normalised `amplitudes`.
        """
        occurrences, features, is_mean = self.circuits.amplitude_plan[1]
        scales = np.sqrt(self._metric[occurrences]) * (1 - is_mean * self._is_centered)
        terms = amplitudes * scales[:, None] * self._compute_angle_derivatives(batch)[occurrences]
        return (build_scatter_add_matrix(features, int(features.max()) + 1) @ terms).T

    def _compute_feature_replicates(self, results: Sequence[Floats]) -> list[Floats]:
        """Return an (n_rows, n_features) Fisher feature matrix for each of the amplitude measurements `results`. Each
        batch of input rows has two, from independent shots.
        """
        return [
            self._compute_features(amplitudes, self._batches[k // 2])
            for k, amplitudes in enumerate(self._normalize_amplitudes(results))
        ]

    def compute_kernel_from_amplitudes(self, results: Sequence[Floats]) -> Floats:
        """Return the kernel matrix from the `results` of `build_amplitude_experiments`."""
        halves = self._compute_feature_replicates(results)
        left = (halves[0] + halves[1]) / 2
        if not self._is_gram:
            return left @ (halves[2] + halves[3]).T / 2
        gram = left @ left.T
        np.fill_diagonal(gram, (halves[0] * halves[1]).sum(axis=1))  # A sample times itself would be biased upwards.
        return gram

    def estimate_amplitude_variance(self, results: Sequence[Floats], values: Floats) -> Floats:
        """Return the estimated shot variance of the kernel `values` that were computed from the amplitude `results`.

        It is `values` squared, minus the unbiased estimate of the square that the two independent measurements give.
        """
        halves = self._compute_feature_replicates(results)
        (left_a, left_b), (right_a, right_b) = halves[:2], halves[-2:]
        squares = (left_a @ right_a.T) * (left_b @ right_b.T) + (left_a @ right_b.T) * (left_b @ right_a.T)
        variances = values**2 - squares / 2
        if self._is_gram:
            np.fill_diagonal(variances, 0)  # A diagonal entry is one product, which gives no estimate.
        return variances
