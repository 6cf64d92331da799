"""The backend protocol, implemented for backends that can only run circuits and measure them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
from sklearn.base import BaseEstimator, clone

from ketlearn.arrays import Floats, Mask
from ketlearn.backends.device.cost import DEFAULT_SHOTS, Cost
from ketlearn.backends.device.experiments.experiment import Experiment, build_pair_experiment, build_row_experiment
from ketlearn.backends.device.experiments.fisher import (
    FISHER_PROTOCOLS,
    MAX_AMPLITUDE_QUBITS,
    FisherCall,
    assemble_kernel_matrix,
)
from ketlearn.backends.device.experiments.kernels import plan_expectations, plan_overlap, plan_shadows, to_circuit_batch
from ketlearn.backends.device.experiments.mitigation import Mitigation, amplify_noise, extrapolate_to_zero_noise
from ketlearn.backends.device.experiments.projectors import plan_projectors
from ketlearn.backends.device.experiments.reservoirs import (
    build_single_pass_experiment,
    iter_restart_experiments,
    plan_reservoirs,
)
from ketlearn.backends.device.experiments.shadows import MAX_SHADOW_HITS
from ketlearn.backends.protocols import PROTOCOLS, FisherForm, check_paulis
from ketlearn.circuits.batches import Batch, CircuitBatch
from ketlearn.circuits.derivatives import build_scatter_add_matrix
from ketlearn.circuits.program import Pauli
from ketlearn.circuits.projectors import evaluate_strings, has_projectors
from ketlearn.circuits.steps import Step
from ketlearn.runtime.memory import require_memory, resolve_memory_limit
from ketlearn.validation import check_choice, check_count, check_flag, check_number, is_auto

DEFAULT_WINDOW = 200


@dataclass
class CostAccumulator:
    """The running totals of a dry run, which counts the cost of device jobs without submitting them."""

    cost: Cost = field(default_factory=Cost)
    enforces_budget: bool = False
    """Whether to raise ResourceError as soon as a device's budget would be exceeded."""
    costs: dict[Any, Cost] = field(default_factory=dict)
    """The cost for each device's UsageLedger."""
    registries: dict[Any, Any] = field(default_factory=dict)
    """A copy of each ledger's measurement registry, advanced as the real run will advance it."""


@dataclass(frozen=True, eq=False)
class DeviceState:
    """The state of a reservoir on a device. No quantum state outlives a job, so it consists of the latest inputs.

    Attributes
    ----------
    inputs : ndarray of shape (n_sequences, n_steps, n_inputs)
        The inputs of the last window.
    """

    inputs: Floats


def require_result_memory(experiments: Sequence[Experiment]) -> None:
    """Raise ResourceError if the results of `experiments` would exceed the memory budget."""
    value_count = sum(
        experiment.n_rows * len(circuit.products) for experiment in experiments for circuit in experiment.circuits
    )
    require_memory(
        40 * value_count, resolve_memory_limit(), f"Holding {value_count:,} measured values", "Use fewer rows."
    )


def _is_recorded_by_0_1(backend: Any, experiments: Sequence[Experiment]) -> bool:
    """Return whether the job journal of `backend` has device jobs for `experiments` that ketlearn 0.1 recorded.

    Version 0.1 had neither classical shadows nor the "amplitudes" Fisher protocol, so a caller must then use fixed
    measurement bases or Hadamard tests to reuse the recorded results.
    """
    while hasattr(backend, "costed"):  # A dry run counts for another device.
        backend = backend.costed
    return hasattr(backend, "_contains_0_1_call") and backend._contains_0_1_call(experiments)


def _plan_fisher_call(left: CircuitBatch, right: CircuitBatch | None, form: FisherForm) -> FisherCall:
    """Return a FisherCall, which builds the circuits of the Fisher kernel `form` between `left` and `right`.

    Nothing is measured. Raise ValueError unless `form.metric` is diagonal.
    """
    if form.metric.ndim != 1:
        raise ValueError(
            "A Fisher information matrix needs a Hadamard test for every pair of weights, which is not run on "
            "a device. Use an exact Simulator, or term_weights for a diagonal metric."
        )
    return FisherCall([to_circuit_batch(batch) for batch in (left, right) if batch], form)


class MeasurementBackend(BaseEstimator, ABC):
    """The base class of Device and Twin. It converts a request, such as `overlaps`, into measurement circuits
    (experiments), runs them with `measure`, and computes the return value from their results.
    """

    shares_shots = True
    shots: Any
    window: Any = "auto"
    max_seconds: Any = None
    mitigate: Any = False
    sampler_options: Any = None
    pass_manager: Any = None
    fisher_protocol: Any = "auto"
    shadows: Any = True
    budget_fraction: float = 1.0
    """The fraction of the remaining budget that a model may plan with, when other fits are to follow."""
    supports_projectors = True

    @property
    def mitigation(self) -> Mitigation:
        """The error mitigation settings, built from the validated `mitigate`, `sampler_options` and `pass_manager`."""
        return Mitigation.from_params(self.mitigate, self.sampler_options, self.pass_manager)

    @property
    def n_shots(self) -> Any:
        """The number of shots for each circuit: `shots`, or DEFAULT_SHOTS if `shots` is "auto"."""
        return DEFAULT_SHOTS if is_auto(self.shots) else self.shots

    @property
    def n_window(self) -> int:
        """The maximum number of time steps in one reservoir circuit: `window`, or DEFAULT_WINDOW if
        `window` is "auto".
        """
        return check_count('window ("auto" or a count)', DEFAULT_WINDOW if is_auto(self.window) else self.window)

    @property
    def time_budget(self) -> float | None:
        """The limit on the total device time, in seconds: `max_seconds`, with "auto" resolved. None means no limit."""
        return None if self.max_seconds is None else check_number("max_seconds", self.max_seconds, low=0)

    @property
    def has_budget(self) -> bool:
        """Whether `measure` can raise ResourceError because of a spending limit."""
        return False

    def _check_settings(self) -> None:
        """Raise ValueError if `max_seconds`, `window`, `fisher_protocol` or `shadows` is invalid."""
        _ = self.time_budget, self.n_window
        check_choice("fisher_protocol", self.fisher_protocol, FISHER_PROTOCOLS)
        check_flag("shadows", self.shadows)

    @abstractmethod
    def measure(self, experiments: Sequence[Experiment]) -> list[Floats]:
        """Run the measurement circuits of `experiments` on each of their input rows, and return the measured mean
        values.

        Parameters
        ----------
        experiments : sequence of Experiment
            Measurement circuits, with the rows of data that they run on.

        Returns
        -------
        list of ndarray
            For each experiment, a row of results for each row of data, with those of its circuits in turn.
        """

    @abstractmethod
    def quote(self, experiments: Sequence[Experiment]) -> Cost:
        """Return the estimated device cost of running `experiments`, without running them or deducting results that the
        job journal already has.

        Parameters
        ----------
        experiments : sequence of Experiment
            Measurement circuits, with the rows of data that they run on.

        Returns
        -------
        Cost
            Their cost on the device.
        """

    def rehearse(self, experiments: Sequence[Experiment], tally: CostAccumulator) -> list[Floats] | None:
        """Add the cost of `measure(experiments)` to `tally`, the running total of a dry run, without submitting a
        device job.

        Parameters
        ----------
        experiments : sequence of Experiment
            Measurement circuits, with the rows of data that they run on.
        tally : CostAccumulator
            The cost is added to it.

        Returns
        -------
        list of ndarray, or None
            The results, if they are known without running anything.
        """
        tally.cost += self.quote(experiments)
        return None

    def _is_below(self, measured_values: Floats, threshold: float) -> Mask:
        """Return the mask `measured_values < threshold`, by which a model selects rows for further measurements.

        `DryRun` overrides it to select every row.
        """
        return measured_values < threshold

    def __deepcopy__(self, memo: dict[Any, Any]) -> Any:
        """Return a clone, so that a provider's handle is never copied."""
        return clone(self)

    @abstractmethod
    def width(self) -> int:
        """Return the maximum qubit count of one circuit on this backend. A wider circuit is split into the light cones
        of its observables.
        """

    @property
    def variance_gain(self) -> float:
        """The factor by which error mitigation multiplies the shot variance."""
        return self.mitigation.variance_gain

    def _measure_with_mitigation(self, experiments: Sequence[Experiment]) -> list[Floats]:
        """Run `experiments` and return one result array for each. If `mitigate` is "zne", run them at amplified noise
        levels too, and extrapolate to zero noise.
        """
        if not self.mitigation.extrapolates:
            return self.measure(experiments)
        return extrapolate_to_zero_noise(self.measure(amplify_noise(experiments)))

    def overlaps(self, left: Batch, right: Batch | None = None, protocol: str = "inversion") -> Floats:
        """Measure the fidelity between each state of `left` and each state of `right`, with one circuit for each pair,
        the diagonal of a Gram matrix included.

        Parameters
        ----------
        left : Batch
            The states of some rows.
        right : Batch, optional
            The states of other rows. Without it, `left` is compared with itself.
        protocol : {"inversion", "swap"}, default="inversion"
            The test that estimates each fidelity.

        Returns
        -------
        ndarray of shape (n_left, n_right)
            The fidelities.
        """
        program, rows, weights = to_circuit_batch(left)
        right_rows = to_circuit_batch(right).rows if right else None
        plan = plan_overlap(program, tuple(weights.tolist()), check_choice("protocol", protocol, PROTOCOLS))
        (values,) = self._measure_with_mitigation([build_pair_experiment(*plan, rows, right_rows)])
        return assemble_kernel_matrix(values[:, 0], len(rows), len(right.rows) if right else None)

    def expectations(self, batch: Batch, paulis: Sequence[Pauli]) -> Floats:
        """Measure the expectation value of each Pauli string in each state of `batch`, in fixed bases or by classical
        shadows, whichever takes fewer shots.

        Parameters
        ----------
        batch : Batch
            The states of some rows.
        paulis : sequence of Pauli
            Each holds the `qubits` that it acts on, and in `axes` a letter for each: X, Y, Z or, after a circuit,
            one of the projectors 0, 1, +, -, r and l.

        Returns
        -------
        ndarray of shape (n_rows, n_paulis)
            The expectation values.
        """
        check_paulis(batch, paulis)
        if has_projectors(paulis):
            return evaluate_strings(paulis, partial(self.expectations, batch), partial(self._measure_projectors, batch))
        program, rows, weights = to_circuit_batch(batch)
        request = program, tuple(weights.tolist()), tuple(paulis), self.width()
        plan, result_indices = plan_expectations(*request)
        experiment, n_hits = build_row_experiment(*plan, rows), min(MAX_SHADOW_HITS, self.n_shots or DEFAULT_SHOTS)
        shadow_plan = plan_shadows(*request, n_hits) if check_flag("shadows", self.shadows) else None
        if shadow_plan and not _is_recorded_by_0_1(self, [experiment]):
            plan, result_indices = shadow_plan
            experiment = build_row_experiment(*plan, rows)._replace(shot_multiplier=1 / n_hits)
        (results,) = self._measure_with_mitigation([experiment])
        hit_counts = np.bincount(result_indices, minlength=len(paulis))
        totals = (build_scatter_add_matrix(np.array(result_indices, np.int64), len(paulis)) @ results.T).T
        return np.ascontiguousarray(np.where(hit_counts > 0, totals / np.maximum(hit_counts, 1), 1.0))

    def _measure_projectors(self, batch: Batch, paulis: Sequence[Pauli]) -> Floats:
        """Measure `paulis`, which are Pauli strings with projector factors such as |0><0|, in each state of `batch`.
        Return the (n_rows, n_paulis) expectation values.
        """
        program, rows, weights = to_circuit_batch(batch)
        plan, coefficients = plan_projectors(program, tuple(weights.tolist()), paulis, self.width())
        (results,) = self._measure_with_mitigation([build_row_experiment(*plan, rows)])
        return results @ coefficients

    def select_fisher_protocol(self, left: CircuitBatch, right: CircuitBatch | None, form: FisherForm) -> str:
        """Return how `fisher` would measure this Fisher kernel: by Hadamard tests on each pair of input rows
        ("pairwise"), or from each input row's amplitudes ("amplitudes").

        Parameters
        ----------
        left : CircuitBatch
            A circuit, its weights and some rows of inputs.
        right : CircuitBatch or None
            The same circuit on other rows. With None, `left` is compared with itself.
        form : FisherForm
            The metric on the weights, and whether to centre the generators.

        Returns
        -------
        {"pairwise", "amplitudes"}
            This backend's `fisher_protocol` or, if that is "auto", the cheaper protocol.
        """
        if check_choice("fisher_protocol", self.fisher_protocol, FISHER_PROTOCOLS) != "auto":
            return str(self.fisher_protocol)
        # Noise biases the two protocols differently, so the number of rows must not decide between them.
        call = _plan_fisher_call(left, right, form)
        if max(call.circuits.cone_qubits, default=0) > MAX_AMPLITUDE_QUBITS:
            return "pairwise"
        return "pairwise" if _is_recorded_by_0_1(self, call.build_pairwise_experiments()) else "amplitudes"

    def fisher(self, left: CircuitBatch, right: CircuitBatch | None, form: FisherForm) -> Floats:
        """Measure the quantum Fisher kernel matrix between the input rows of `left` and `right`, by the protocol that
        `select_fisher_protocol` returns.

        Parameters
        ----------
        left : CircuitBatch
            A circuit, its weights and some rows of inputs.
        right : CircuitBatch or None
            The same circuit on other rows. With None, `left` is compared with itself.
        form : FisherForm
            The metric on the weights, and whether to centre the generators.

        Returns
        -------
        ndarray of shape (n_left, n_right)
            The kernel values.
        """
        return self._measure_fisher(left, right, form)[0]

    def fisher_with_variance(
        self, left: CircuitBatch, right: CircuitBatch | None, form: FisherForm
    ) -> tuple[Floats, Floats]:
        """Measure a Fisher kernel matrix, and estimate each entry's shot variance from the same shots.

        Parameters
        ----------
        left : CircuitBatch
            A circuit, its weights and some rows of inputs.
        right : CircuitBatch or None
            The same circuit on other rows. With None, `left` is compared with itself.
        form : FisherForm
            The metric on the weights, and whether to centre the generators.

        Returns
        -------
        values, variances : ndarray of shape (n_left, n_right)
            The kernel values, and their estimated variances.
        """
        values, estimate_variances = self._measure_fisher(left, right, form)
        return values, estimate_variances()

    def _measure_fisher(
        self, left: CircuitBatch, right: CircuitBatch | None, form: FisherForm
    ) -> tuple[Floats, Callable[[], Floats]]:
        """Measure the Fisher kernel `form` between `left` and `right`. Return the kernel matrix, and a function that
        estimates each entry's shot variance without another device job.
        """
        call = _plan_fisher_call(left, right, form)
        if not call.circuits.occurrences:
            values = np.zeros((len(left.rows), len((right or left).rows)))
            return values, values.copy
        if self.select_fisher_protocol(left, right, form) == "amplitudes":
            results = self._measure_with_mitigation(call.build_amplitude_experiments(self.n_shots or DEFAULT_SHOTS))
            values = call.compute_kernel_from_amplitudes(results)
            return values, lambda: call.estimate_amplitude_variance(results, values)
        values, variances = call.compute_kernel_from_pairs(
            self._measure_with_mitigation(call.build_pairwise_experiments()), self.n_shots
        )
        return values, lambda: self.variance_gain * variances

    def trajectories(
        self, steps: Sequence[Step], inputs: Floats, state: Any = None, read: bool = True
    ) -> tuple[Floats, Any]:
        """Run reservoir circuits on input sequences, and return each time step's outputs and the final state.

        No quantum state outlives a job, so a circuit restarts from the initial state, at most `window` steps before the
        first output that it measures.

        Parameters
        ----------
        steps : sequence of Step
            The circuit of one time step, for each reservoir.
        inputs : ndarray of shape (n_sequences, n_steps, n_inputs)
            The values that drive them.
        state : object, optional
            What an earlier call returned, to continue from there.
        read : bool, default=True
            With False only the state is computed: a device measures nothing, and the outputs are meaningless.

        Returns
        -------
        outputs : ndarray of shape (n_sequences, n_steps, n_outputs)
            Each reservoir's expectation values in turn.
        state : object
            Opaque to the caller. It can be saved, and running from it does not change it.
        """
        plan, window = plan_reservoirs(tuple(steps)), self.n_window
        if state is not None and not (isinstance(state, DeviceState) and state.inputs.shape[::2] == inputs.shape[::2]):
            raise ValueError("state must come from an earlier run on a device, on as many sequences.")
        all_inputs = inputs if state is None else np.concatenate([state.inputs, inputs], axis=1)
        n_past = all_inputs.shape[1] - inputs.shape[1]
        final_state = DeviceState(all_inputs[:, max(0, all_inputs.shape[1] - window + 1) :].copy())
        outputs = np.ones((*inputs.shape[:2], plan.n_outputs))
        if not (read and outputs.size):
            return outputs, final_state
        for step in steps:  # This raises if an angle is not finite.
            step.program.angles.evaluate_reduced(inputs.reshape(-1, inputs.shape[2]), np.array(step.weights, float))
        restart_experiments = list(iter_restart_experiments(plan, all_inputs, n_past, window))
        single_pass, single_pass_columns = build_single_pass_experiment(plan, all_inputs, n_past)
        single_pass_results, *restart_results = self.measure(
            [single_pass, *(restart.experiment for restart in restart_experiments)]
        )
        for (_, times, columns), values in zip(restart_experiments, restart_results, strict=True):
            outputs[:, times, columns] = values.reshape(len(inputs), -1, len(columns))
        offsets = np.cumsum([inputs.shape[1] * len(columns) for columns in single_pass_columns], dtype=int)
        for columns, values in zip(single_pass_columns, np.split(single_pass_results, offsets, axis=1), strict=False):
            outputs[:, :, columns] = values.reshape(len(inputs), -1, len(columns))
        return outputs, final_state
