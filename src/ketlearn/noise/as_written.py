"""A marker that turns off the expansion of composite gates and the validation of noise."""

from dataclasses import dataclass

from ketlearn.noise.base import Noise


@dataclass(frozen=True)
class AsWritten(Noise):
    """A marker that makes the other noise models in a list treat each instruction as one gate, without validation.

    Composite gates are not expanded, and noise that matches no gate is ignored instead of raising ValueError. Loading a
    noisy model that ketlearn 0.1 saved adds this marker, so that its predictions are unchanged.
    """

    @property
    def in_gates(self) -> bool:
        """True, so that the marker is passed on with the noise that is attached to a reservoir's gates."""
        return True

    @property
    def follows_gates(self) -> bool:
        """False, since the marker adds no channel after any gate."""
        return False
