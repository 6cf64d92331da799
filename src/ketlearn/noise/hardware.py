"""The reservoir noise models that a device accepts. A device raises ValueError for any other simulated noise."""

from dataclasses import dataclass

import numpy as np

from ketlearn.circuits.program import Gate
from ketlearn.circuits.transfer import PAULI_LETTERS, make_channel_gate
from ketlearn.noise.base import Noise
from ketlearn.noise.channels import AmplitudeDamping, Channel, TransferMatrix


@dataclass(frozen=True)
class _Damping(Channel):
    """Base class of amplitude damping with probability `gamma` that a device treats specially."""

    gamma: float

    def _compute_transfer(self) -> TransferMatrix:
        """Return the Pauli transfer matrix of `AmplitudeDamping(gamma)`."""
        return AmplitudeDamping(self.gamma).transfer


class BuiltDamping(_Damping):
    """Intentional amplitude damping in a reservoir. A device implements it with an ancilla, two cx gates and a reset.

    Parameters
    ----------
    gamma : float
        The probability of a decay.

    Examples
    --------
    >>> np.array_equal(BuiltDamping(0.3).transfer, AmplitudeDamping(0.3).transfer)
    True
    """


class SurrogateDamping(_Damping):
    """Amplitude damping that simulates a device's intrinsic noise, and is therefore omitted on a device."""


@dataclass(frozen=True)
class BackAction(Noise):
    """The dephasing caused by measuring `qubits` along `axes`, averaged over the outcomes."""

    qubits: tuple[int, ...]
    axes: str
    strength: float = 1.0
    """The mean outcome divided by the qubit's expectation value. Below 1, the measurement is weak."""

    def misreading(self, qubit: int) -> tuple[float, float]:
        return 0.0, self.strength if qubit in self.qubits else 1.0

    def channels(self, name: str, qubits: tuple[int, ...], n_qubits: int) -> list[Gate]:
        coherence = (1 - self.strength**2) ** 0.5
        transfers = [
            np.diag([1.0 if letter in ("I", axis) else coherence for letter in PAULI_LETTERS]) for axis in self.axes
        ]
        return [make_channel_gate((qubit,), transfer) for qubit, transfer in zip(self.qubits, transfers, strict=True)]
