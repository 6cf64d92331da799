"""The quantum natural gradient."""

from typing import Any

import numpy as np

from ketlearn.arrays import Floats
from ketlearn.backends import SupportsExpectations, exact_simulator
from ketlearn.backends.gradients import Cotangents, Gradients
from ketlearn.circuits.batches import CircuitBatch
from ketlearn.runtime import interruptible_linalg
from ketlearn.validation import check_positive
from ketlearn.variational.optimizers.base import Moves, Optimizer
from ketlearn.variational.optimizers.custom_direction import GradientWrapper, generate_hybrid_moves


class _NaturalGradientEstimator(GradientWrapper):
    """Multiplies the gradient of `inner` by the inverse of the regularised Fubini-Study metric."""

    def __init__(self, inner: Gradients, backend: SupportsExpectations, regularization: float) -> None:
        super().__init__(inner)
        self._simulator, self._regularization = exact_simulator(backend), regularization

    def vjp(self, rows: Floats, weights: Floats, cotangents: Cotangents, draw: int = 0) -> Floats:
        """Return the natural gradient of the loss at `weights`, with the metric averaged over `rows`."""
        # The metric comes first, so that a circuit too wide for it is refused before any shot is spent.
        metric = self._simulator.fisher_information(CircuitBatch(self.program, rows, weights)) / 4
        metric[np.diag_indices(len(metric))] += self._regularization
        return interruptible_linalg.solve(metric, self._inner.vjp(rows, weights, cotangents, draw))

    def count_gradient_shots(self, n_rows: int) -> int:
        """Return the number of shots that `vjp` takes on `n_rows` rows. The metric is simulated, and takes none."""
        return self._inner.count_gradient_shots(n_rows)


class NaturalGradient(Optimizer):
    """The quantum natural gradient (Stokes et al., 2020): steps measured by how far they move the state.

    The gradient is multiplied by the inverse of the whole Fubini-Study metric, averaged over the batch's rows. The
    gradient comes from the model's backend, and the metric from the exact simulator, so the circuit must be one that
    can be simulated. A network's linear readout follows Adam.

    Parameters
    ----------
    learning_rate : float, optional
        By default 1 / (4 L), where L is the problem's bound on curvature.
    regularization : float, default=0.03
        Added to the metric's diagonal, on which a lone rotation has up to 1/4.

    Examples
    --------
    >>> from qiskit.quantum_info import SparsePauliOp
    >>> from ketlearn.variational import minimize_energy
    >>> round(minimize_energy(SparsePauliOp(["X", "Z"]), optimizer=NaturalGradient(), max_iterations=30).energy, 4)
    -1.4142
    """

    def __init__(self, learning_rate: float | None = None, regularization: float = 0.03) -> None:
        self.learning_rate = learning_rate
        self.regularization = regularization

    @property
    def chooses_shots(self) -> bool:
        """False, since every gradient takes the backend's shots."""
        return False

    @property
    def _requires_gates(self) -> bool:
        """True, because the metric is simulated from the gates."""
        return True

    def _build_gradient_estimator(self, gradients: Gradients, backend: Any, rng: np.random.Generator) -> Gradients:
        """Return an estimator that preconditions `gradients` with the metric, simulated within `backend`'s
        resources.
        """
        return _NaturalGradientEstimator(gradients, backend, check_positive("regularization", self.regularization))

    def moves(self, lipschitz: float) -> Moves:
        rate = 0.25 / lipschitz if self.learning_rate is None else check_positive("learning_rate", self.learning_rate)
        return generate_hybrid_moves(lambda direction, _: rate * direction)
