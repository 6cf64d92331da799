"""The Adam optimiser."""

from itertools import count
from typing import Any

import numpy as np

from ketlearn.validation import check_positive, check_shots
from ketlearn.variational.optimizers.base import Move, Moves, Optimizer, check_decay


class Adam(Optimizer):
    """The Adam optimiser, with a fixed number of shots.

    Parameters
    ----------
    learning_rate : float, default=0.05
        The step size.
    shots : int, optional
        The samples for each derivative. Without it, the backend's own values are used.
    betas : (float, float), default=(0.9, 0.999)
        The decay of the running means of the gradient, and of its square.
    sampling : {"groups", "terms"}, default="groups"
        What a shot reads: a whole group of commuting Pauli strings, or one string, as the published rules have it.

    Examples
    --------
    >>> Adam().chooses_shots, Adam(shots=500).chooses_shots
    (False, True)
    """

    def __init__(
        self,
        learning_rate: float = 0.05,
        shots: int | None = None,
        betas: tuple[float, float] = (0.9, 0.999),
        sampling: str = "groups",
    ) -> None:
        self.learning_rate = learning_rate
        self.shots = shots
        self.betas = betas
        self.sampling = sampling

    @property
    def chooses_shots(self) -> bool:
        """Whether `shots` is set, so that it replaces the backend's shot count for each derivative."""
        return self.shots is not None

    def moves(self, lipschitz: float) -> Moves:
        rate = check_positive("learning_rate", self.learning_rate)
        shots = None if self.shots is None else check_shots("shots", self.shots)
        if np.shape(self.betas) != (2,):
            raise ValueError(f"betas must be two numbers, not {self.betas!r}.")
        beta1, beta2 = (check_decay("Each of betas", beta) for beta in self.betas)
        step: Any = 0.0
        mean: Any = 0.0
        mean_square: Any = 0.0
        for k in count(1):
            gradient, _ = yield Move(step, shots)
            mean = beta1 * mean + (1 - beta1) * gradient
            mean_square = beta2 * mean_square + (1 - beta2) * gradient**2
            step = rate / (1 - beta1**k) * mean / (np.sqrt(mean_square / (1 - beta2**k)) + 1e-8)
