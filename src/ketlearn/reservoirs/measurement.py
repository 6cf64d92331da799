"""Weak measurement of a reservoir."""

from dataclasses import dataclass

from ketlearn.validation import check_number

_MIN_STRENGTH = 1e-6


@dataclass(frozen=True)
class WeakMeasurement:
    """A weak measurement `protocol`, which reads a reservoir in one pass over the inputs (Mujal et al., 2023).

    Each measured qubit is coupled to an ancilla, whose outcome of +-1 has `strength` times the qubit's mean. The
    features are divided by that factor, so their shot noise grows as the disturbance shrinks.

    Parameters
    ----------
    strength : float
        Above 0 and at most 1, which is a projective measurement. Each read multiplies a qubit's coherence by
        sqrt(1 - strength**2).

    Examples
    --------
    >>> from ketlearn.reservoirs import HamiltonianReservoir
    >>> reservoir = HamiltonianReservoir("I", ["X"], protocol=WeakMeasurement(0.6))
    >>> reservoir.fit_transform([0.785398, 0.785398]).round(3)[1]
    array([-0.8])
    """

    strength: float

    def __post_init__(self) -> None:
        if not _MIN_STRENGTH <= check_number("strength", self.strength) <= 1:
            raise ValueError(f"strength must lie between {_MIN_STRENGTH:g} and 1, not {self.strength!r}.")
