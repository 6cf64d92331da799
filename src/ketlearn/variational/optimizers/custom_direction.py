"""Shared parts of the optimisers that descend along a direction other than the backend's gradient."""

from collections.abc import Callable
from itertools import count

import numpy as np

from ketlearn.arrays import Floats
from ketlearn.backends.gradients import Gradients
from ketlearn.variational.optimizers.adam import Adam
from ketlearn.variational.optimizers.base import Move, Moves


class GradientWrapper(Gradients):
    """A gradient method that delegates its values and shots to `inner`. Subclasses replace `vjp`."""

    def __init__(self, inner: Gradients) -> None:
        self.program, self.observables, self._inner = inner.program, inner.observables, inner

    @property
    def shots_spent(self) -> int:  # type: ignore[override]
        """The total number of shots that the wrapped gradient method has used."""
        return self._inner.shots_spent

    def values(self, rows: Floats, weights: Floats, draw: int = 0) -> Floats:
        """Return the (n_rows, n_observables) expectation values at `weights`, from the wrapped gradient method."""
        return self._inner.values(rows, weights, draw)

    def jacobian(self, rows: Floats, weights: Floats, draw: int = 0) -> tuple[Floats, Floats]:
        """Return the expectation values on `rows` and their Jacobian by `weights`, from the wrapped gradient method."""
        return self._inner.jacobian(rows, weights, draw)

    def count_value_shots(self, n_rows: int) -> int:
        """Return the number of shots that `values` takes on `n_rows` rows."""
        return self._inner.count_value_shots(n_rows)


def generate_hybrid_moves(compute_step: Callable[[Floats, int], Floats]) -> Moves:
    """Yield moves of the circuit's weights by `compute_step(direction, iteration)`, and of other parameters by Adam."""
    classical_moves = Adam().moves(1.0)
    move = next(classical_moves)
    for iteration in count():
        gradient, variance = yield move
        direction, classical_gradient = np.split(gradient, [len(variance)])
        classical_step = classical_moves.send((classical_gradient, variance[:0])).step
        move = Move(np.append(compute_step(direction, iteration), classical_step), None)
