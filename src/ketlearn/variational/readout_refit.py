"""Refit a network's readout to values measured on a device. It takes one pass over the rows, and no gradients."""

from functools import partial
from typing import Any

import numpy as np

from ketlearn.arrays import Floats
from ketlearn.backends import Plan, exact_simulator
from ketlearn.backends.gradients import open_gradient_method
from ketlearn.backends.model_api import (
    Candidate,
    LossTarget,
    TieTolerance,
    apply_plan,
    check_cost,
    count_request_cost,
    has_auto_shots,
    select_candidate,
)
from ketlearn.circuits.batches import CircuitBatch
from ketlearn.errors import ResourceError
from ketlearn.variational.model import LoweredModel
from ketlearn.variational.training import Training

_MIN_SHOTS = 64


def can_refit_readout(device: Any, circuit: LoweredModel, rows: Floats, weights: Floats) -> bool:
    """Return whether a network can train on the simulator, and refit only its linear readout on `device`.

    That requires `device` to have shots="auto", and the exact simulator to run `circuit` on the first of `rows`,
    at `weights`, without a ResourceError.
    """
    if not has_auto_shots(device):
        return False
    try:
        exact_simulator(device).expectations(
            CircuitBatch(circuit.program, rows[:1], weights), circuit.observables.paulis
        )
    except ResourceError:
        return False
    return True


def refit_readout(training: Training, circuit: LoweredModel, device: Any) -> tuple[Plan, int]:
    """Refit the linear output layer in `training.best_parameters` to expectation values measured on `device`.

    The circuit's weights stay fixed. Return the `Plan` with the selected shots per circuit, and the total shots
    spent.
    """
    (rows, y, row_weights), n_weights = training.examples, circuit.program.n_weights
    weights, initial_readout = training.best_parameters[:n_weights], training.best_parameters[n_weights:]

    def measure_values(backend: Any) -> tuple[Floats, int]:
        with open_gradient_method(backend, *circuit) as gradients:
            return gradients.values(rows, weights), gradients.shots_spent

    def solve_readout(values: Floats) -> Floats:
        return np.concatenate([weights, training.fit_readout(values, initial_readout)[0]])

    def compute_loss(backend: Any) -> float:
        """Fit the readout to one run on `backend`, and return its error rate or mean squared error on a second run.

        The second run ensures that overfitting the first run's shot noise gains nothing.
        """
        _, coefficients, intercepts = training.unpack_parameters(solve_readout(measure_values(backend)[0]))
        outputs = measure_values(backend)[0] @ coefficients + intercepts
        errors = outputs.argmax(axis=1) != y if outputs.shape[1] > 1 else (outputs[:, 0] - y) ** 2
        return float(np.average(errors, weights=row_weights))

    count_cost = partial(count_request_cost, make_requests=measure_values)
    candidate = Candidate("readout", None, measure_values, count_cost, compute_loss, _MIN_SHOTS)
    is_regression = training.unpack_parameters(training.best_parameters)[1].shape[1] == 1
    tolerance = TieTolerance(len(rows), 1.0 if is_regression else None)  # A regression target is standardised.
    target = LossTarget(compute_loss(exact_simulator(device)), tolerance)
    _, plan = select_candidate(device, [candidate], target, len(rows))
    planned_device = apply_plan(device, plan)
    check_cost(measure_values, planned_device)
    values, shots = measure_values(planned_device)
    training.best_parameters = solve_readout(values)
    return plan, shots
