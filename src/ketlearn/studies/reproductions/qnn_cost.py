"""The shots that training a quantum neural network takes, against the conjectured 1 / epsilon^3."""

from typing import Any

import numpy as np
import pandas as pd
from qiskit.circuit.library import real_amplitudes, zz_feature_map
from scipy.optimize import minimize

from ketlearn.arrays import Floats
from ketlearn.backends import Simulator
from ketlearn.backends.gradients import open_gradient_method
from ketlearn.plotting.style import Figure
from ketlearn.plotting.variational import plot_log_curves
from ketlearn.studies.findings import Findings, Section
from ketlearn.studies.reproductions import ReproductionRequest
from ketlearn.variational import QuantumModel

_ROW_COUNT = 20
_LEARNING_RATE = 0.5
_EPSILONS = np.geomspace(0.1, 0.001, 7)


class _TeacherProblem:
    """A feature map, then a plain ansatz, with labels from the signs of a random teacher of the same form."""

    def __init__(self, seed: int) -> None:
        encoding, ansatz, random = zz_feature_map(2), real_amplitudes(2, reps=3), np.random.default_rng(seed)
        self._model = QuantumModel(encoding.compose(ansatz), encoding.parameters, ansatz.parameters, ["ZZ"])
        self._rows, self._seed = random.uniform(0, 2 * np.pi, (_ROW_COUNT, 2)), seed
        teacher, self._initial_weights = random.uniform(0, 2 * np.pi, (2, ansatz.num_parameters))
        self._labels = np.sign(self._model(self._rows, teacher))

    def _compute_loss_and_gradient(self, weights: Floats) -> tuple[float, Floats]:
        """Return the exact mean squared error at `weights`, and its gradient."""
        values, jacobian = self._model.value_and_jacobian(self._rows, weights)
        errors = (values - self._labels)[:, 0]
        return float(errors @ errors) / _ROW_COUNT, 2 * errors @ jacobian[:, 0] / _ROW_COUNT

    def train_with_shots(self, shots: int, n_steps: int) -> tuple[Floats, Floats]:
        """Run `n_steps` of gradient descent with `shots` for each circuit.

        Return, for each step, the cumulative shots and the largest output error from the nearby noiseless optimum.
        """
        weights, weight_history, cumulative_shots = self._initial_weights, [], []
        with open_gradient_method(Simulator(shots, random_state=self._seed), *self._model.lowered()) as gradients:
            for step_index in range(n_steps):
                gradient = gradients.vjp(
                    self._rows, weights, lambda values: 2 * (values - self._labels) / _ROW_COUNT, step_index
                )
                weights = weights - _LEARNING_RATE * gradient
                weight_history.append(weights)
                cumulative_shots.append(gradients.shots_spent)
        optimal_outputs = self._model(
            self._rows, minimize(self._compute_loss_and_gradient, weights, jac=True, tol=1e-9).x
        )
        with open_gradient_method(Simulator(), *self._model.lowered()) as exact:
            return np.array(cumulative_shots, float), np.array(
                [np.abs(exact.values(self._rows, w) - optimal_outputs).max() for w in weight_history]
            )


def run_reproduction(request: ReproductionRequest) -> Findings:
    """Find the fewest total shots that reach each accuracy epsilon, and fit their exponent in 1 / epsilon."""
    n_problems, n_steps, powers = (3, 60, (4, 8)) if request.quick else (11, 300, range(2, 12))
    problems = [
        _TeacherProblem(seed) for seed in np.random.default_rng(request.seed).integers(2**31, size=n_problems).tolist()
    ]
    curves = {}
    for power in request.progress(list(powers), "Training at each shot count"):
        cumulative_shots, gaps = zip(
            *(problem.train_with_shots(4**power, n_steps) for problem in problems), strict=True
        )
        curves[4**power] = cumulative_shots[0], np.median(gaps, axis=0)

    rows: list[dict[str, Any]] = []
    for epsilon in _EPSILONS.tolist():
        first_steps = {
            shots: int((gaps <= epsilon).argmax()) for shots, (_, gaps) in curves.items() if gaps.min() <= epsilon
        }
        if first_steps:
            total, shots, step = min((curves[shots][0][step], shots, step) for shots, step in first_steps.items())
            rows.append({"epsilon": epsilon, "shots for each circuit": shots, "steps": step + 1, "all shots": total})
    table = pd.DataFrame(rows)
    exponent = float(-np.polyfit(np.log(table["epsilon"]), np.log(table["all shots"]), 1)[0]) if len(rows) > 1 else None

    def draw_figure(figure: Figure) -> None:
        axes = figure.subplots(subplot_kw={"xlabel": "all shots", "ylabel": "epsilon", "xscale": "log"})
        plot_log_curves(axes, {"one shot count for each circuit": list(curves.values())})

    method = (
        f"Gradient descent by parameter shifts on 2 qubits, 8 weights and {_ROW_COUNT} rows. Epsilon is the worst gap "
        f"on those rows, to the model that exact training then settles on, and is the median over {n_problems} "
        "problems. Each line of the table is the cheapest pair of shots and steps that reaches it."
    )
    conclusion = (
        "Too few accuracies were reached to fit a law." if exponent is None else f"Here the exponent is {exponent:.2f}."
    )
    verdict = [
        f"Thomsen et al. (2021) conjecture that training takes shots in proportion to 1 / epsilon^3. {conclusion}"
    ]
    sections = [Section("The cheapest training", [method], table, draw_figure)]
    return Findings(
        "The cost of training a quantum neural network", verdict, sections, {"exponent": exponent, "costs": rows}
    )
