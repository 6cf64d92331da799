"""Circuits with trainable values."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ketlearn.arrays import Floats
from ketlearn.photonic.gates import Gate, OpticalCircuitBatch, as_gates, beamsplitter, displace, kerr, phase, squeeze
from ketlearn.runtime.distributions import as_array
from ketlearn.validation import check_choice, check_count

_INITIAL_STD = 0.3
"""The standard deviation of random starting values that are not angles."""


def standard_ansatz(name: str, n_modes: int = 1) -> list[Gate]:
    """Build the standard optical ansatz called `name` on `n_modes` modes, for `compile_unitary` to train.

    Parameters
    ----------
    name : {"gaussian", "beamsplitter", "interferometer", "kerr", "phase"}
        "phase" and "kerr" are that gate on each mode. "interferometer" is a rectangular mesh of beamsplitters and
        then phases; "beamsplitter" is the same on two modes. "gaussian" is an interferometer, squeezers, another
        interferometer and displacements.
    n_modes : int, default=1
        The number of modes.

    Returns
    -------
    list of Gate
        The gates in the order of their parameters, with every value 0.

    Examples
    --------
    >>> standard_ansatz("gaussian")
    [phase(0) on [0], squeeze(0) on [0], phase(0) on [0], displace(0, 0) on [0]]
    """
    check_choice("ansatz", name, ("gaussian", "beamsplitter", "interferometer", "kerr", "phase"))
    modes = range(check_count("n_modes", n_modes))
    if name == "beamsplitter":
        if n_modes > 2:
            raise ValueError(f'The ansatz "beamsplitter" has two modes, not {n_modes}. Use "interferometer".')
        modes = range(2)
    if name in ("kerr", "phase"):
        return [(kerr if name == "kerr" else phase)(0, mode) for mode in modes]
    mesh = [beamsplitter(0, 0, (k, k + 1)) for layer in modes for k in range(layer % 2, len(modes) - 1, 2)]
    mesh += [phase(0, mode) for mode in modes]
    if name != "gaussian":
        return mesh
    return [*mesh, *(squeeze(0, mode) for mode in modes), *mesh, *(displace(0, mode) for mode in modes)]


class GateAnsatz:
    """An optical ansatz in which every numeric argument of a list of gates is a trainable parameter."""

    def __init__(self, gates: Sequence[Gate], initial: Any) -> None:
        self._gates = gates
        self.trainable_mask = np.arange(2) < np.array([len(gate.values) for gate in gates]).reshape(-1, 1)
        self.initial = OpticalCircuitBatch.from_gates(gates).values[0, self.trainable_mask]
        if not self.initial.size:
            raise ValueError("The ansatz has no values to train. Give a name, a list of gates or a function.")
        if initial is not None:
            user_initial = np.atleast_1d(as_array("initial", initial))
            if user_initial.shape != self.initial.shape:
                raise ValueError(
                    f"initial must hold the ansatz's {self.initial.size} values, not {user_initial.shape}."
                )
            self.initial = user_initial
        self._angle_mask = np.array([gate.name not in ("squeeze", "displace") for gate in gates for _ in gate.values])

    def build_batches(self, points: Floats) -> list[OpticalCircuitBatch]:
        """Return the circuits at `points`, of shape (n_points, n_parameters), as a list of one batch."""
        values = np.zeros((len(points), *self.trainable_mask.shape))
        values[:, self.trainable_mask] = points
        return [OpticalCircuitBatch(self._gates, values)]

    def draw_initial_parameters(self, rng: np.random.Generator) -> Floats:
        """Draw random parameters: uniform angles, and small normal values for squeezers and displacements."""
        size = len(self.initial)
        return np.where(self._angle_mask, rng.uniform(-np.pi, np.pi, size), rng.normal(0, _INITIAL_STD, size))


class FunctionAnsatz:
    """An optical ansatz defined by a user's function from a parameter vector to a circuit."""

    def __init__(self, build: Callable[[Floats], Any], initial: Any) -> None:
        if initial is None:
            raise ValueError("An ansatz that is a function needs initial, its starting parameters.")
        self._build, self.initial = build, as_array("initial", initial).ravel()

    def build_batches(self, points: Floats) -> list[OpticalCircuitBatch]:
        """Return a batch of one circuit for each row of `points`, since the function may change the gates."""
        return [OpticalCircuitBatch.from_gates(as_gates(self._build(point))) for point in points]

    def draw_initial_parameters(self, rng: np.random.Generator) -> Floats:
        """Return the initial parameters plus standard normal noise."""
        return self.initial + rng.normal(size=len(self.initial))


Ansatz = GateAnsatz | FunctionAnsatz


def as_ansatz(ansatz: Any, n_modes: int, initial: Any, rng: np.random.Generator) -> Ansatz:
    """Convert `ansatz`, a function, gate list or standard name on `n_modes` modes, to an `Ansatz` starting at
    `initial`.
    """
    if callable(ansatz):
        return FunctionAnsatz(ansatz, initial)
    if not isinstance(ansatz, str):
        return GateAnsatz(as_gates(ansatz), initial)
    standard = GateAnsatz(standard_ansatz(ansatz, n_modes), initial)
    if initial is None:  # Near the identity, but not on it: there, a beamsplitter's phase has no gradient.
        standard.initial = 0.1 * standard.draw_initial_parameters(rng)
    return standard


def build_circuit(ansatz: Ansatz, point: Floats) -> list[Gate]:
    """Return the gates of `ansatz` with the parameter values `point`."""
    return ansatz.build_batches(point[None])[0].get_circuit(0)
