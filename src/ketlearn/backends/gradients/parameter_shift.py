"""Gradients by parameter shifts, which need only a backend's expectation values or overlaps."""

from functools import cached_property

import numpy as np
from sklearn.utils import gen_batches

from ketlearn.arrays import Floats, Indices, Mask
from ketlearn.backends.capabilities import exact_simulator, get_shot_count, supports_method
from ketlearn.backends.device.planning.cost_estimation import count_request_cost
from ketlearn.backends.gradients.base import Cotangents, Gradients, compute_cotangent_gains
from ketlearn.backends.protocols import SupportsExpectations, SupportsGradients, SupportsOverlaps
from ketlearn.backends.simulator.dispatch import amplify_errors, get_max_error, record_simulations
from ketlearn.circuits.batches import CircuitBatch
from ketlearn.circuits.derivatives import WeightOccurrences, build_scatter_add_matrix
from ketlearn.circuits.observables import Observables
from ketlearn.circuits.program import Pauli, Program
from ketlearn.circuits.shifts import compute_light_cone_mask, group_independent_shifts, plan_shifts
from ketlearn.noise.insertion import insert_noise
from ketlearn.runtime.memory import require_memory, resolve_memory_limit

# The limit on the entries of the shifted rows that are sent in one call.
_MAX_CHUNK_ENTRIES = 1 << 24
_NO_WEIGHTS = np.empty(0)


def _compute_chain_gain(chain: WeightOccurrences, rows: Floats, weights: Floats) -> float:
    """Return the maximum factor by which the chain rule amplifies errors, from derivatives by angles to those by
    weights.

    `chain` lists the gate angles that depend on each weight. The factor is the maximum over the weights of the sum over
    the gates of the largest |d angle / d weight|, at the inputs `rows` and at `weights`.
    """
    return float(
        chain.sum_by_weight(np.abs(chain.compute_derivatives(rows, weights)).max(axis=1, initial=0.0)).max(initial=0.0)
    )


class ParameterShift(Gradients):
    """Gradients from shifts of +-pi/2 on each trainable rotation, and the chain rule.

    The values and all the shifts are one request, which a device sends in as few jobs as its limits allow.
    """

    def __init__(self, backend: SupportsExpectations, program: Program, observables: Observables) -> None:
        super().__init__(program, observables, resolve_memory_limit(exact_simulator(backend).max_memory))
        self._backend, self.expectations = backend, backend.expectations
        self.shots = get_shot_count(backend)
        self.plan = plan_shifts(program)

    @cached_property
    def _full_light_cone_mask(self) -> Mask:
        """The (trainable rotations, Pauli strings) mask of whether each rotation is in each string's light cone."""
        noises = getattr(self._backend, "simulated_noise", ())
        return compute_light_cone_mask(
            insert_noise(self.program, noises), self.observables.paulis
        )  # Crosstalk widens a cone.

    @cached_property
    def occurrences(self) -> Indices:
        """The indices of the trainable rotations that are in the light cone of some Pauli string.

        Any other has a zero derivative, and is not shifted.
        """
        return np.flatnonzero(self._full_light_cone_mask.any(axis=1))

    @cached_property
    def light_cone_mask(self) -> Mask:
        """The (rotations, Pauli strings) mask of which rotations of `occurrences` are in each string's light cone."""
        return self._full_light_cone_mask[self.occurrences]

    @cached_property
    def groups(self) -> Indices:
        """For each trainable rotation in `occurrences`, the index of the group of rotations that are parameter-shifted
        together.

        No Pauli string depends on two rotations of one group, so a group is shifted in one circuit.
        """
        return group_independent_shifts(self.light_cone_mask)

    @cached_property
    def shift_mask(self) -> Mask:
        """The (circuits, all trainable rotations) mask of the rotations that each parameter-shift circuit shifts by
        +-pi/2.
        """
        mask = np.zeros((self.groups.max(initial=-1) + 1, len(self.plan.slots)), bool)
        mask[self.groups, self.occurrences] = True
        return mask

    @cached_property
    def chain(self) -> WeightOccurrences:
        """The pairs of a parameter-shifted rotation angle and a weight that the angle depends on, for applying the
        chain rule.
        """
        return WeightOccurrences(self.program, self.plan.slots[self.occurrences])

    @cached_property
    def _shots_per_row(self) -> int:
        """The number of shots that measuring all the observables' Pauli strings takes on one input row, or 0 without
        shot noise.
        """
        # A device counts the shots of its measurement circuits.
        if self.shots and supports_method(self._backend, "quote"):
            batch = CircuitBatch(self.plan.program, np.ones((1, self.plan.program.n_inputs)), _NO_WEIGHTS)
            return count_request_cost(
                self._backend, lambda dry_run: dry_run.expectations(batch, self.observables.paulis)
            ).shots
        return len(self.observables.paulis) * self.shots

    def count_value_shots(self, n_rows: int) -> int:
        return n_rows * self._shots_per_row

    def measure_strings(self, rows: Floats, paulis: tuple[Pauli, ...] = ()) -> Floats:
        """Measure the Pauli strings `paulis`, by default those of the observables, and add the shots to `shots_spent`.

        Return the (rows, Pauli strings) expectation values. `rows` are inputs of `plan.program`, the form of the
        circuit
        that takes the weights and the parameter shifts as extra inputs.
        """
        batch = CircuitBatch(self.plan.program, rows, _NO_WEIGHTS)
        with amplify_errors(self._error_gain):
            values = self.expectations(batch, paulis or self.observables.paulis)
        self.shots_spent += self.count_value_shots(len(rows))
        return values

    def measure_shifts(
        self,
        rows: Floats,
        repeats: Indices | None = None,
        paulis: tuple[Pauli, ...] = (),
        unshifted_rows: Floats | None = None,
    ) -> tuple[Floats, Floats]:
        """Measure the Pauli strings `paulis` unshifted, and with each trainable rotation's angle shifted by +-pi/2.

        Return expectation values of shapes (rows, Pauli strings) and (2, rotations, rows, Pauli strings). A shifted
        value
        is valid only if the rotation is in the Pauli string's light cone. `rows` come from `plan.build_rows`. Empty
        `paulis` means those of the observables. Each group of jointly shifted rotations runs once, or is averaged over
        `repeats[group]` runs. If `unshifted_rows` is set, the first array is for `unshifted_rows` instead of `rows`.
        """
        n_paulis = len(paulis or self.observables.paulis)
        if unshifted_rows is None:
            unshifted_rows = rows
        n_shifts = len(self.shift_mask) if repeats is None else sum(repeats.tolist())
        required_bytes = 48 * (max(n_shifts, len(self.occurrences)) * len(rows) * n_paulis + n_shifts * rows.shape[1])
        require_memory(
            required_bytes,
            self._memory_limit_bytes,
            f"Making {n_shifts:,} shifts on {len(rows):,} rows",
            "Use fewer rows.",
        )
        shift_mask = self.shift_mask if repeats is None else np.repeat(self.shift_mask, repeats, axis=0)
        n_circuits = 1 + 2 * n_shifts
        values = np.empty((n_circuits, len(rows), n_paulis))
        for row_slice in gen_batches(len(rows), max(1, _MAX_CHUNK_ENTRIES // (n_circuits * rows.shape[1]))):
            shifted = self.plan.shift_rows(rows[row_slice], shift_mask)
            if repeats is not None:  # Distinct last inputs give each repeat independent shots.
                shifted[..., -1] += (np.arange(n_shifts) / n_shifts)[:, None]
            circuits = np.vstack([unshifted_rows[row_slice], shifted.reshape(-1, rows.shape[1])])
            values[:, row_slice] = self.measure_strings(circuits, paulis).reshape(n_circuits, -1, n_paulis)
        shifted_values = values[1:].reshape(2, n_shifts, len(rows), n_paulis)
        if repeats is not None:
            shifted_values = (
                np.add.reduceat(shifted_values, np.cumsum(repeats) - repeats, axis=1) / repeats[:, None, None]
            )
        return values[0], shifted_values[:, self.groups]

    def _measure_angle_derivatives(self, rows: Floats, weights: Floats, draw: int) -> tuple[Floats, Floats]:
        """Return the (rows, observables) expectation values, and each Pauli string's derivative by each trainable
        angle.

        The derivatives come from parameter shifts, and have shape (rotations, rows, Pauli strings). Different integers
        `draw` give independent shot noise.
        """
        with amplify_errors(_compute_chain_gain(self.chain, rows, weights)):
            values, (plus, minus) = self.measure_shifts(self.plan.build_rows(rows, weights, draw))
        return self.observables.combine_expectations(values), (plus - minus) * (self.light_cone_mask[:, None] / 2)

    def values(self, rows: Floats, weights: Floats, draw: int = 0) -> Floats:
        return self.observables.combine_expectations(self.measure_strings(self.plan.build_rows(rows, weights, draw)))

    def jacobian(self, rows: Floats, weights: Floats, draw: int = 0) -> tuple[Floats, Floats]:
        """Return the (rows, observables) expectation values, and their (rows, observables, weights) derivatives by the
        parameter-shift rule.
        """
        n_rows, n_observables, n_weights = self._check_jacobian_memory(len(rows), len(self.chain.angles))
        values, by_angle = self._measure_angle_derivatives(rows, weights, draw)
        terms = (by_angle @ self.observables.coefficients)[self.chain.angles]
        terms *= self.chain.compute_derivatives(rows, weights)[:, :, None]
        total = build_scatter_add_matrix(self.chain.weights, n_weights) @ terms.reshape(
            len(terms), n_rows * n_observables
        )
        return values, total.T.reshape(n_rows, n_observables, n_weights)

    def vjp(self, rows: Floats, weights: Floats, cotangents: Cotangents, draw: int = 0) -> Floats:
        """Return a loss's gradient with respect to `weights`, by the parameter-shift rule. `cotangents` maps the (rows,
        observables) expectation values to the loss's derivatives by them.
        """
        shots_before = self.shots_spent
        with record_simulations() as records:
            values, by_angle = self._measure_angle_derivatives(rows, weights, draw)
        by_value = cotangents(values)
        # The cotangents depend on the values, so their gain is known only now. A simulation that it takes past the
        # tolerance is replaced by a tighter one.
        if error := get_max_error(records):
            gain = compute_cotangent_gains(by_value).sum()
            if gain * error > (exact_simulator(self._backend).tolerance or np.inf):
                self.shots_spent = shots_before
                with amplify_errors(gain):
                    by_angle = self._measure_angle_derivatives(rows, weights, draw)[1]
        by_rotation = np.einsum("trw,rw->tr", by_angle, by_value @ self.observables.coefficients.T)
        return self.chain.sum_by_weight(
            (by_rotation[self.chain.angles] * self.chain.compute_derivatives(rows, weights)).sum(axis=1)
        )

    def count_gradient_shots(self, n_rows: int) -> int:
        return (1 + 2 * len(self.shift_mask)) * self.count_value_shots(n_rows)


class BackendGradients(ParameterShift):
    """Gradients from the backend's `expectation_gradient`. Only a full Jacobian still uses parameter shifts."""

    _backend: SupportsGradients

    def vjp(self, rows: Floats, weights: Floats, cotangents: Cotangents, draw: int = 0) -> Floats:
        """Return a loss's gradient with respect to `weights`, from the backend's `expectation_gradient`. `cotangents`
        maps the (rows, observables) expectation values to the loss's derivatives by them.
        """
        string_cotangents = cotangents(self.values(rows, weights, draw)) @ self.observables.coefficients.T
        batch = CircuitBatch(self.program, rows, weights)
        return self._backend.expectation_gradient(batch, self.observables.paulis, string_cotangents)

    def count_gradient_shots(self, n_rows: int) -> int:
        return self.count_value_shots(n_rows)


def compute_shifted_overlap_gradient(
    backend: SupportsOverlaps, batch: CircuitBatch, cotangents: Cotangents, draw: int, protocol: str
) -> Floats:
    """Return the gradient, by `batch.weights`, of a loss on the fidelity Gram matrix of `batch`, by parameter shifts.

    `cotangents` maps the Gram matrix to the loss's symmetric derivative by that matrix. `protocol` is the fidelity
    test,
    "inversion" or "swap". Different integers `draw` give independent shot noise.
    """
    shifts = plan_shifts(batch.program)
    chain, rows = WeightOccurrences(batch.program, shifts.slots), shifts.build_rows(batch.rows, batch.weights, draw)
    unshifted = CircuitBatch(shifts.program, rows, _NO_WEIGHTS)
    by_gram = cotangents(backend.overlaps(unshifted, None, protocol))
    shifted = shifts.shift_rows(rows, np.eye(len(shifts.slots), dtype=bool)).reshape(-1, rows.shape[1])
    by_gram = by_gram - np.diag(np.diag(by_gram))
    cotangent_gain = 2 * compute_cotangent_gains(by_gram).sum()
    with amplify_errors(cotangent_gain * _compute_chain_gain(chain, batch.rows, batch.weights)):
        plus, minus = backend.overlaps(unshifted._replace(rows=shifted), unshifted, protocol).reshape(
            2, -1, len(rows), len(rows)
        )
    # Shifting the other state of each pair contributes equally, which cancels the shift rule's factor 1/2.
    by_rotation = ((plus - minus) * by_gram).sum(axis=2)
    return chain.sum_by_weight(
        (by_rotation[chain.angles] * chain.compute_derivatives(batch.rows, batch.weights)).sum(axis=1)
    )
