"""What a run of the variational eigensolver costs on hardware."""

import numpy as np

from ketlearn.backends import Cost, SupportsExpectations
from ketlearn.backends.gradients import ParameterShift
from ketlearn.circuits.observables import group_measurement_settings
from ketlearn.validation import check_number
from ketlearn.variational.model import LoweredModel
from ketlearn.variational.optimizers.base import Optimizer
from ketlearn.variational.optimizers.optimization_loop import OptimizationLoop

# The times to load one circuit and to run one shot, from Arrasmith et al. (2021).
_CIRCUIT_SECONDS = 0.1
_SHOT_SECONDS = 0.0002


def hardware_cost(
    n_terms: int,
    n_iterations: int,
    shots: float,
    *,
    circuit_seconds: float = _CIRCUIT_SECONDS,
    shot_seconds: float = _SHOT_SECONDS,
) -> Cost:
    """Return the hardware cost of a VQE run, at one circuit per Pauli term and iteration (Arrasmith et al., 2021).

    Parameters
    ----------
    n_terms : int
        The Pauli terms of the Hamiltonian.
    n_iterations : int
        The optimiser's iterations.
    shots : float
        All the shots of the run.
    circuit_seconds : float, default=0.1
        The time to load one circuit.
    shot_seconds : float, default=0.0002
        The time of one shot.

    Returns
    -------
    Cost
        The circuits, shots, jobs and seconds.

    Examples
    --------
    >>> cost = hardware_cost(123, 353, 1.4e7)
    >>> round(cost.price(per_circuit=0.3, per_shot=0.00035)), round(cost.seconds / 3600, 2)
    (17926, 1.98)
    """
    for name, value in dict(locals()).items():
        check_number(name, value, low=0)
    circuits = n_terms * n_iterations
    return Cost(circuits, round(shots), n_iterations, circuit_seconds * circuits + shot_seconds * shots)


def _count_measurement_settings(model: LoweredModel, sampling: str) -> int:
    """Return the number of circuits that measure all the Pauli strings of `model`.

    That is one for each Pauli string if `sampling` is "terms", and otherwise one for each group of Pauli strings
    that share a measurement basis.
    """
    paulis, coefficients, _ = model.observables
    if sampling == "terms":
        return len(paulis)
    order = np.argsort(-np.abs(coefficients).sum(axis=1), kind="stable")  # The sampler groups large terms first.
    return len(group_measurement_settings([paulis[index] for index in order]))


def compute_run_cost(
    backend: SupportsExpectations, model: LoweredModel, optimizer: Optimizer, loop: OptimizationLoop
) -> Cost:
    """Return the circuits, shots, jobs and seconds of the finished energy minimisation `loop`.

    The parameter-shift circuits are included. If `backend` has a shot count, the circuits are those that ran. If
    `backend` is exact, they are those that hardware would need to run `optimizer` on `model`.
    """
    shifts = ParameterShift(backend, *model)
    shots, job_count = loop.gradients.shots_spent, loop.n_steps + 1  # The final energy takes one more job.
    setting_count = _count_measurement_settings(model, optimizer.sampling)
    if shifts.shots:
        circuit_count = shots // shifts.shots
    elif optimizer.chooses_shots:
        # A sample runs both shifts of one gate in one measurement setting. The energies are not measured.
        gate_counts = np.bincount(shifts.chain.weights, minlength=model.program.n_weights)
        pair_counts = (np.minimum(samples, gate_counts * setting_count).sum() for samples in loop.sample_history)
        circuit_count, job_count = 2 * int(sum(pair_counts)), loop.n_steps
    else:
        evaluation_count = loop.n_steps * optimizer._count_evaluations(len(shifts.shift_mask)) + 1
        circuit_count = evaluation_count * setting_count
    return Cost(circuit_count, shots, job_count, _CIRCUIT_SECONDS * circuit_count + _SHOT_SECONDS * shots)
