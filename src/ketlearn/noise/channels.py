"""Channels that are not unitary (Suzuki, 2024, sections 2.3 and 5.2.3)."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from qiskit.exceptions import QiskitError
from qiskit.quantum_info import Choi, Kraus

from ketlearn.arrays import Complexes, Floats
from ketlearn.circuits.program import Gate
from ketlearn.circuits.transfer import MAX_CHANNEL_QUBITS, check_channel_size, compute_kraus_transfer, make_channel_gate
from ketlearn.noise.base import Noise
from ketlearn.runtime import interruptible_linalg
from ketlearn.runtime.distributions import as_array
from ketlearn.validation import check_count, check_number, check_positive

TransferMatrix = Floats


class Channel(Noise):
    """A noise channel applied after gates. A one-qubit channel acts on each of a gate's qubits, and an n-qubit channel
    follows only n-qubit gates.
    """

    def __post_init__(self) -> None:
        _ = self.transfer  # Validates the parameters at construction.

    def _compute_transfer(self) -> TransferMatrix:
        """Validate the channel's parameters, and return its Pauli transfer matrix."""
        raise NotImplementedError

    @cached_property
    def transfer(self) -> TransferMatrix:
        """The Pauli transfer matrix, in the order of Qiskit's PTM."""
        return self._compute_transfer()

    def channels(self, name: str, qubits: tuple[int, ...], n_qubits: int) -> list[Gate]:
        if len(self.transfer) == 4:
            return [make_channel_gate((qubit,), self.transfer) for qubit in qubits]
        return [make_channel_gate(qubits, self.transfer)] if len(self.transfer) == 4 ** len(qubits) else []


def _build_relaxation_transfer(coherence: float, population: float, excited: float) -> TransferMatrix:
    """Return the Pauli transfer matrix that multiplies X and Y by `coherence`, and Z by `population`.

    Z relaxes towards the equilibrium state, in which |1> has the probability `excited`.
    """
    transfer = np.diag([1, coherence, coherence, population])
    transfer[3, 0] = (1 - population) * (1 - 2 * check_number("excited", excited, 0, 1))
    return transfer


@dataclass(frozen=True)
class BitFlip(Channel):
    """Noise that applies a Pauli X with probability `p`.

    Parameters
    ----------
    p : float
        The probability of a flip.
    """

    p: float

    def _compute_transfer(self) -> TransferMatrix:
        """Validate `p`, and return the Pauli transfer matrix, which multiplies Y and Z by 1 - 2p."""
        scale = 1 - 2 * check_number("p", self.p, 0, 1)
        return np.diag([1, 1, scale, scale])


@dataclass(frozen=True)
class PhaseFlip(Channel):
    """Noise that applies a Pauli Z with probability `p`.

    Parameters
    ----------
    p : float
        The probability of a flip.
    """

    p: float

    def _compute_transfer(self) -> TransferMatrix:
        """Validate `p`, and return the Pauli transfer matrix, which multiplies X and Y by 1 - 2p."""
        return _build_relaxation_transfer(1 - 2 * check_number("p", self.p, 0, 1), 1, 0)


@dataclass(frozen=True)
class Depolarizing(Channel):
    """Depolarising noise, (1 - p) rho + p I / d, as Qiskit defines it.

    Parameters
    ----------
    p : float
        The weight of the maximally mixed state. To apply each Pauli gate with probability q / 3, pass 4 q / 3.
    n_qubits : int, default=1
        With 1, it acts on each qubit of any gate. With more, it follows the gates on exactly that many.
    """

    p: float
    n_qubits: int = 1

    def _compute_transfer(self) -> TransferMatrix:
        """Validate the parameters, and return the Pauli transfer matrix, which scales all but I by 1 - p."""
        size = 4 ** int(check_number("n_qubits", check_count("n_qubits", self.n_qubits), 1, MAX_CHANNEL_QUBITS))
        return np.diag([1] + [1 - check_number("p", self.p, 0, size / (size - 1))] * (size - 1))


@dataclass(frozen=True)
class AmplitudeDamping(Channel):
    """Energy relaxation of a qubit.

    Parameters
    ----------
    gamma : float
        The probability of a decay.
    excited : float, default=0.0
        The population of |1> in the state that it decays towards.

    Examples
    --------
    >>> AmplitudeDamping(0.36).transfer[[1, 3]]
    array([[0.  , 0.8 , 0.  , 0.  ],
           [0.36, 0.  , 0.  , 0.64]])
    """

    gamma: float
    excited: float = 0.0

    def _compute_transfer(self) -> TransferMatrix:
        """Validate the parameters, and return the Pauli transfer matrix of decay with probability `gamma`."""
        survival_probability = 1 - check_number("gamma", self.gamma, 0, 1)
        return _build_relaxation_transfer(math.sqrt(survival_probability), survival_probability, self.excited)


@dataclass(frozen=True)
class PhaseDamping(Channel):
    """Dephasing of a qubit, with its populations unchanged.

    Parameters
    ----------
    gamma : float
        Coherences shrink by sqrt(1 - gamma).
    """

    gamma: float

    def _compute_transfer(self) -> TransferMatrix:
        """Validate `gamma`, and return the Pauli transfer matrix, which multiplies X and Y by sqrt(1 - gamma)."""
        return _build_relaxation_transfer(math.sqrt(1 - check_number("gamma", self.gamma, 0, 1)), 1, 0)


@dataclass(frozen=True)
class ThermalRelaxation(Channel):
    """Relaxation and dephasing for the duration `time`.

    Parameters
    ----------
    t1 : float
        The relaxation time, in any unit.
    t2 : float
        The coherence time, in the same unit. It is at most 2 t1.
    time : float
        How long the noise acts, in the same unit.
    excited : float, default=0.0
        The population of |1> in the state that it decays towards.
    """

    t1: float
    t2: float
    time: float
    excited: float = 0.0

    def _compute_transfer(self) -> TransferMatrix:
        """Return the Pauli transfer matrix of T1 and T2 decay over `time`. Raise ValueError if t2 > 2 * t1."""
        t1, t2 = (t if t == math.inf else check_positive(name, t) for name, t in (("t1", self.t1), ("t2", self.t2)))
        if t2 > 2 * t1:
            raise ValueError(f"t2={t2:g} is above 2 * t1={2 * t1:g}, which no qubit can have. Use t2={2 * t1:g}.")
        time = check_number("time", self.time, 0)
        return _build_relaxation_transfer(math.exp(-time / t2), math.exp(-time / t1), self.excited)


def _as_kraus_operators(operators: Any) -> Complexes:
    """Return Kraus matrices of shape (count, 2**n, 2**n) for `operators`, a list of matrices or a Qiskit channel."""
    if isinstance(operators, Kraus) and isinstance(operators.data, list):
        operators = operators.data
    if isinstance(operators, list | tuple | np.ndarray):
        return as_array("operators", operators, complex)
    if not isinstance(n_qubits := getattr(operators, "num_qubits", None), int):
        raise ValueError(f"operators must be Kraus matrices or a Qiskit channel on qubits, not {operators!r}.")
    check_channel_size(n_qubits)
    try:
        choi = Choi(operators).data
    except QiskitError as error:
        raise ValueError(f"operators is not a channel: {error}") from error
    # Qiskit's conversion drops every operator whose weight is below 1e-8, which can exceed the trace tolerance.
    weights, vectors = interruptible_linalg.eigh(as_array("operators", choi, complex))
    if (error_size := max(-weights[0], np.abs(choi - choi.conj().T).max())) > 1e-8:
        raise ValueError(f"The channel is not completely positive: its Choi matrix is off by {error_size:.3g}.")
    nonzero_mask = weights > np.finfo(float).eps * weights[-1]
    return (
        (vectors[:, nonzero_mask] * np.sqrt(weights[nonzero_mask]))
        .T.reshape(-1, 1 << n_qubits, 1 << n_qubits)
        .swapaxes(1, 2)
    )


@dataclass(frozen=True)
class KrausChannel(Channel):
    """A noise channel given by Kraus operators on up to five qubits. Its first qubit is the lowest bit.

    Parameters
    ----------
    operators : list of arrays, or a Qiskit channel
        Kraus matrices, or a `Kraus`, `SuperOp`, `Choi`, `PTM` or other channel. It must be completely positive and
        preserve the trace, to within 1e-8.

    Attributes
    ----------
    transfer : array of shape (4**qubits, 4**qubits)
        The Pauli transfer matrix, in the order of Qiskit's `PTM`.

    Examples
    --------
    >>> KrausChannel([np.diag([1, 0]), np.diag([0, 1])]).transfer.diagonal()
    array([1., 0., 0., 1.])
    """

    operators: Any

    def __post_init__(self) -> None:
        matrices = _as_kraus_operators(self.operators)
        self.__dict__["transfer"] = compute_kraus_transfer(matrices)
        object.__setattr__(self, "operators", tuple(tuple(map(tuple, matrix)) for matrix in matrices.tolist()))
