"""Minimisation of one cost: by BFGS when it is exact, and by natural-gradient steps when it is measured with shots."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy.optimize import minimize

from ketlearn.arrays import Floats
from ketlearn.photonic.ansatz import Ansatz, GateAnsatz, build_circuit
from ketlearn.photonic.costs import add_shot_noise, compute_exact_cost, compute_fidelities
from ketlearn.photonic.gates import Gate
from ketlearn.photonic.gaussian import GaussianLoss, is_gaussian
from ketlearn.photonic.probes import Probe
from ketlearn.runtime import interruptible_linalg

_FINITE_DIFFERENCE_STEP = 1e-6
_CURVATURE_STEP = 1e-3
_POINTS_PER_BLOCK = 4096
_FULL_STEPS, _AVERAGING_STEPS = 60, 8
_MAX_BFGS_PARAMETERS = 128
"""Past this, an update of SciPy's BFGS, which is cubic, costs more than the iterations that it saves."""


class TrainingStage:
    """Trains an optical ansatz towards `target` on one set of input states, `probe`. `evaluations` counts the cost
    values that an experiment would have to measure.
    """

    def __init__(self, target: Sequence[Gate], ansatz: Ansatz, probe: Probe, cutoff: int | None) -> None:
        self.target, self.ansatz, self.probe = target, ansatz, probe
        circuit = build_circuit(ansatz, ansatz.initial)
        # Fix the cutoff, so that a large step cannot exhaust memory.
        if cutoff is None and not is_gaussian(target, circuit):
            cutoff = max(compute_exact_cost(target, other, probe, None).cutoff or 0 for other in (target, circuit))
        self.cutoff = cutoff
        differentiable = is_gaussian(target, circuit) and all(gate.matrix is None for gate in circuit)
        self._adjoint = GaussianLoss(target, circuit, probe) if differentiable else None
        self.evaluations = 0

    def _compute_fidelities(self, target: Sequence[Gate], points: Floats) -> Floats:
        """Return the fidelity with `target` of the ansatz at each row of `points`."""
        return np.concatenate(
            [compute_fidelities(target, batch, self.probe, self.cutoff) for batch in self.ansatz.build_batches(points)]
        )

    def _evaluate_stencil(self, point: Floats, offsets: Floats) -> Floats:
        """Return the fidelities at `point`, at `point + offsets` and at `point - offsets`, concatenated in that order.

        Their number is added to `evaluations`.
        """
        self.evaluations += 1 + 2 * len(offsets)
        return self._compute_fidelities(self.target, np.vstack([point, point + offsets, point - offsets]))

    def evaluate_cost(self, point: Floats, shots: int | None, rng: np.random.Generator) -> float:
        """Return the cost (one minus the fidelity) at the ansatz parameters `point`: exact if `shots` is None, and
        otherwise estimated from that many shots.
        """
        exact = max(1 - self._evaluate_stencil(point, np.zeros((0, len(point))))[0], 0)
        return float(exact if shots is None else add_shot_noise(exact, shots, rng))

    def _compute_loss_and_gradient(self, point: Floats) -> tuple[float, Floats]:
        """Return the negative log fidelity at `point`, and its gradient.

        It has the same minimum as the cost, but no plateau where the fidelity is small.
        """
        if self._adjoint is not None and isinstance(self.ansatz, GateAnsatz):
            self.evaluations += 1 + 2 * len(point)  # An experiment has no backward pass.
            loss, gradient = self._adjoint(self.ansatz.build_batches(point[None])[0].values[0])
            return loss, gradient[self.ansatz.trainable_mask]
        losses = -np.log(np.fmax(self._evaluate_stencil(point, _FINITE_DIFFERENCE_STEP * np.eye(len(point))), 1e-300))
        ahead, behind = losses[1:].reshape(2, -1)
        return losses[0], (ahead - behind) / (2 * _FINITE_DIFFERENCE_STEP)

    def minimize_exact_cost(self, start: Floats, cost_tolerance: float, history: list[float]) -> Floats:
        """Minimise the exact cost from `start` by BFGS until it is below `cost_tolerance`, and return the parameters.

        The cost after each iteration is appended to `history`.
        """

        def record_cost(intermediate_result: Any) -> None:
            history.append(max(-math.expm1(-intermediate_result.fun), 0.0))
            if history[-1] < cost_tolerance:
                raise StopIteration

        method, options = "BFGS", {"gtol": 1e-9, "maxiter": 200 + 20 * len(start)}
        if len(start) > _MAX_BFGS_PARAMETERS:
            max_iterations = 100 * len(start)
            method, options = (
                "L-BFGS-B",
                {"gtol": 1e-9, "ftol": 0, "maxcor": 40, "maxiter": max_iterations, "maxfun": 2 * max_iterations},
            )
        return minimize(
            self._compute_loss_and_gradient, start, jac=True, method=method, callback=record_cost, options=options
        ).x

    def _compute_metric(self, point: Floats) -> Floats:
        """Return the cost's quadratic form at `point`, taking the circuit at `point` as the target.

        It depends on the ansatz alone, so it takes no shots.
        """
        steps = _CURVATURE_STEP * np.eye(len(point) + 1, len(point))
        first, second = np.triu_indices(len(steps))
        costs = np.empty((len(steps), len(steps)))
        circuit = build_circuit(self.ansatz, point)
        # In blocks, since all the points together take memory that is cubic in the parameters.
        for start in range(0, len(first), _POINTS_PER_BLOCK):
            i, j = first[start : start + _POINTS_PER_BLOCK], second[start : start + _POINTS_PER_BLOCK]
            costs[i, j] = costs[j, i] = 1 - self._compute_fidelities(circuit, point + steps[i] + steps[j])
        return (costs[:-1, :-1] - costs[:-1, -1:] - costs[-1:, :-1] + costs[-1, -1]) / (2 * _CURVATURE_STEP**2)

    def minimize_sampled_cost(
        self, point: Floats, shots: int, rng: np.random.Generator, history: list[float]
    ) -> Floats:
        """Take natural-gradient steps from `point`, with each cost measured in `shots` shots, and return the
        parameters.

        Once the cost reaches the noise floor, the steps shrink to average out the noise. Costs are appended to
        `history`.
        """
        cost, n_averaging_steps = 1.0, 0
        noise_level = estimate_noise_floor(len(point), shots)
        for iteration in range(_FULL_STEPS + _AVERAGING_STEPS):
            # Along these directions the cost is about a squared distance. A step size near the distance to the optimum
            # keeps the bias below the shot noise, which itself falls with the cost.
            step_size = math.sqrt(min(max(cost, 4 / shots), 0.04))
            values, vectors = interruptible_linalg.eigh(self._compute_metric(point))
            directions = (vectors / np.sqrt(values.clip(0) + 2 * step_size**2)).T
            costs = add_shot_noise(1 - self._evaluate_stencil(point, step_size * directions), shots, rng)
            ahead, behind = costs[1:].reshape(2, -1)
            cost = float(costs[0])
            history.append(cost)
            step = (behind - ahead) / (4 * step_size * max(1 - costs.mean(), 1 / shots))
            if n_averaging_steps > 0 or cost <= noise_level or iteration >= _FULL_STEPS:
                n_averaging_steps += 1
            point = point + step @ directions / max(1, 2 * np.linalg.norm(step)) / max(1, n_averaging_steps - 2)
            if n_averaging_steps == _AVERAGING_STEPS:
                break
        return point


def estimate_noise_floor(n_parameters: int, shots: int) -> float:
    """Return the measured cost (one minus the fidelity) that shot noise alone explains, after fitting `n_parameters`
    with `shots` shots.
    """
    return (2 + n_parameters / 2) / shots
