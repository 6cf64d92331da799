"""The interface of every gradient method."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cached_property

import numpy as np

from ketlearn.arrays import Floats
from ketlearn.backends.simulator.dispatch import amplify_errors
from ketlearn.circuits.observables import Observables, compute_error_gain
from ketlearn.circuits.program import Program
from ketlearn.runtime.memory import require_memory

Cotangents = Callable[[Floats], Floats]
"""A function that takes values, and returns the derivatives of a loss with respect to them."""


def compute_cotangent_gains(cotangents: Floats) -> Floats:
    """Return, for each row of the loss derivatives `cotangents`, the maximum factor by which sum(cotangents * values)
    amplifies the root-mean-square error of the values.
    """
    return np.sqrt(cotangents.shape[1]) * np.linalg.norm(cotangents, axis=1)


class Gradients(ABC):
    """The base class of gradient methods: expectation values of `observables` after `program`, and their derivatives.

    In each method, `draw` is an integer that selects the shot noise: different integers give independent shots.
    """

    def __init__(self, program: Program, observables: Observables, memory_limit_bytes: int) -> None:
        self.program, self.observables, self._memory_limit_bytes = program, observables, memory_limit_bytes
        self.shots_spent = 0

    @cached_property
    def _error_gain(self) -> float:
        """The factor by which summing the Pauli strings into observables can multiply their errors."""
        return compute_error_gain(self.observables.coefficients)

    @abstractmethod
    def values(self, rows: Floats, weights: Floats, draw: int = 0) -> Floats:
        """Return the (rows, observables) expectation values for the circuit inputs `rows` and the trainable `weights`.

        Different integers `draw` give independent shot noise.
        """

    @abstractmethod
    def jacobian(self, rows: Floats, weights: Floats, draw: int = 0) -> tuple[Floats, Floats]:
        """Return the (rows, observables) expectation values for the circuit inputs `rows`, and their (rows,
        observables, weights) derivatives with respect to `weights`.
        """

    @abstractmethod
    def vjp(self, rows: Floats, weights: Floats, cotangents: Cotangents, draw: int = 0) -> Floats:
        """Return the gradient of a loss with respect to `weights`, without storing the Jacobian.

        `cotangents` maps the (rows, observables) values to the loss's derivatives with respect to them.
        """

    def compute_row_gradients(self, rows: Floats, weights: Floats, cotangents: Floats) -> Floats:
        """Return the (rows, weights) gradients of sum(cotangents * expectation values), separately for each input row.

        `cotangents` has shape (rows, observables), and holds the loss's derivatives by the expectation values.
        """
        with amplify_errors(compute_cotangent_gains(cotangents).max(initial=0.0)):
            return np.einsum("ro,row->rw", cotangents, self.jacobian(rows, weights)[1])

    def count_value_shots(self, n_rows: int) -> int:
        """Return the number of shots that computing the expectation values (`values`) takes on `n_rows` input rows."""
        return 0

    def count_gradient_shots(self, n_rows: int) -> int:
        """Return the number of shots that computing one loss gradient (`vjp`) takes on `n_rows` input rows."""
        return 0

    def _check_jacobian_memory(self, n_rows: int, n_terms: int) -> tuple[int, int, int]:
        """Return the Jacobian's shape (n_rows, n_observables, n_weights), or raise ResourceError above the memory
        limit.

        `n_terms` is the number of intermediate chain-rule values that are also stored for each input row.
        """
        shape = n_rows, len(self.observables.offsets), self.program.n_weights
        required_bytes = 16 * n_rows * (shape[1] * shape[2] + 2 * n_terms)
        require_memory(
            required_bytes, self._memory_limit_bytes, f"A Jacobian of shape {shape}", "Use fewer rows at a time."
        )
        return shape
