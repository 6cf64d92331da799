"""Unitary errors (Suzuki, 2024, section 5.2.3)."""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from qiskit.circuit.library import CRXGate

from ketlearn.arrays import Floats
from ketlearn.circuits.program import Gate
from ketlearn.circuits.transfer import compute_kraus_transfer, make_channel_gate
from ketlearn.noise.base import Noise
from ketlearn.validation import check_count, check_number


@lru_cache(maxsize=64)
def _compute_crx_transfer(epsilon: float) -> Floats:
    """Return the Pauli transfer matrix of a controlled RX(pi * `epsilon`)."""
    return compute_kraus_transfer([CRXGate(np.pi * epsilon).to_matrix()])


@dataclass(frozen=True)
class OverRotation(Noise):
    """A coherent error: the angles of rx, ry and rz gates are multiplied by 1 + epsilon.

    Parameters
    ----------
    epsilon : float
        The relative error.
    axes : str, default="XYZ"
        The axes whose rotations err.
    random_state : int, optional
        With a seed, each qubit has its own fixed error, uniform between 0 and epsilon, as in Suzuki (2024).
    """

    epsilon: float
    axes: str = "XYZ"
    random_state: int | None = None

    def __post_init__(self) -> None:
        check_number("epsilon", self.epsilon)
        if not isinstance(self.axes, str) or not self.axes or self.axes.strip("XYZ"):
            raise ValueError(f'axes must be letters of "XYZ", not {self.axes!r}.')
        if self.random_state is not None:
            check_count("random_state", self.random_state, 0)

    @property
    def in_gates(self) -> bool:
        """True, since the error belongs to the rotation gates about `axes`."""
        return True

    def acts_on(self, name: str, qubits: tuple[int, ...], n_qubits: int) -> bool:
        return name in [f"r{axis}" for axis in self.axes.lower()]

    def stretch(self, name: str, qubits: tuple[int, ...]) -> float:
        if not self.acts_on(name, qubits, len(qubits)):
            return 1.0
        fraction = 1.0 if self.random_state is None else np.random.RandomState([self.random_state, *qubits]).uniform()
        return float(1 + fraction * self.epsilon)


@dataclass(frozen=True)
class CnotBias(Noise):
    """A coherent error in which each cx gate rotates its target by pi (1 + epsilon), modelled as a controlled RX(pi
    epsilon) after the gate.

    Parameters
    ----------
    epsilon : float
        The relative error.
    """

    epsilon: float

    def __post_init__(self) -> None:
        check_number("epsilon", self.epsilon)

    @property
    def in_gates(self) -> bool:
        """True, since the error belongs to the cx gates."""
        return True

    def channels(self, name: str, qubits: tuple[int, ...], n_qubits: int) -> list[Gate]:
        return [make_channel_gate(qubits, _compute_crx_transfer(self.epsilon))] if name == "cx" else []


@dataclass(frozen=True)
class Entangler(Noise):
    """Crosstalk: an unintended controlled RX(pi epsilon) from each qubit q that a gate acts on to qubit q + `hops`.

    Parameters
    ----------
    epsilon : float
        The angle, as a fraction of pi.
    hops : int, default=1
        The distance between the two qubits.
    """

    epsilon: float
    hops: int = 1

    def __post_init__(self) -> None:
        check_number("epsilon", self.epsilon)
        check_count("hops", self.hops)

    def channels(self, name: str, qubits: tuple[int, ...], n_qubits: int) -> list[Gate]:
        transfer = _compute_crx_transfer(self.epsilon)
        return [
            make_channel_gate((qubit, qubit + self.hops), transfer) for qubit in qubits if qubit + self.hops < n_qubits
        ]
