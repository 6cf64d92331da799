"""Noise that acts on the measurement or on the entire register, and follows no gate."""

from dataclasses import dataclass

from ketlearn.noise.base import Noise
from ketlearn.validation import check_number


@dataclass(frozen=True)
class ReadoutError(Noise):
    """Noise that misreads measured bits.

    Parameters
    ----------
    p01 : float
        The probability that a 0 is read as 1.
    p10 : float, optional
        The probability that a 1 is read as 0. By default it equals `p01`.
    """

    p01: float
    p10: float | None = None

    def __post_init__(self) -> None:
        self.misreading(0)

    def misreading(self, qubit: int) -> tuple[float, float]:
        p01 = check_number("p01", self.p01, 0, 1)
        p10 = p01 if self.p10 is None else check_number("p10", self.p10, 0, 1)
        return p10 - p01, 1 - p01 - p10


@dataclass(frozen=True)
class GlobalDepolarizing(Noise):
    """Depolarising noise (1 - p) rho + p I / 2^n on all n qubits, applied once before measurement or, in a reservoir,
    after each time step.

    Kernels take it in closed form, so it costs nothing at any width.

    Parameters
    ----------
    p : float
        The weight of the maximally mixed state.
    """

    p: float

    def __post_init__(self) -> None:
        check_number("p", self.p, 0, 1)

    @property
    def follows_gates(self) -> bool:
        """False, since this noise acts on the entire register, and not after each gate."""
        return False
