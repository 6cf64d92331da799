"""The base class of noise models."""

from typing import Any

from ketlearn.circuits.program import Gate, SourceInstruction


class Noise:
    """Base class of noise models. A simulator queries the noise model for each gate, and a reservoir once for each time
    step.
    """

    @property
    def in_gates(self) -> bool:
        """Whether this noise is attached to particular gates, so that it acts inside a reservoir's time step instead of
        after it.
        """
        return False

    @property
    def follows_gates(self) -> bool:
        """Whether this noise is applied after gates. False for readout errors and noise on the entire register."""
        return type(self).misreading is Noise.misreading

    @property
    def named_qubits(self) -> frozenset[int]:
        """The qubit indices that this noise refers to explicitly."""
        return frozenset()

    @property
    def named_gates(self) -> frozenset[str]:
        """The gate names that this noise refers to explicitly. A composite gate with such a name is not expanded."""
        return frozenset()

    def acts_on(self, name: str, qubits: tuple[int, ...], n_qubits: int) -> bool:
        """Return whether this noise applies to the gate `name` on `qubits`, even if the noise's strength is 0.

        Parameters
        ----------
        name : str
            The gate's name, such as "cx".
        qubits : tuple of int
            The qubits that the gate acts on.
        n_qubits : int
            The width of the circuit.

        Returns
        -------
        bool
            True if it follows or changes that gate.
        """
        return bool(self.channels(name, qubits, n_qubits)) or self.stretch(name, qubits) != 1

    def channels(self, name: str, qubits: tuple[int, ...], n_qubits: int) -> list[Gate]:
        """List the noise channels that this model applies after the gate `name` on `qubits`.

        Parameters
        ----------
        name : str
            The gate's name, such as "cx".
        qubits : tuple of int
            The qubits that the gate acts on.
        n_qubits : int
            The width of the circuit.

        Returns
        -------
        list of Gate
            The channels, in the order in which they act.
        """
        return []

    def list_delay_channels(self, delay: SourceInstruction, n_qubits: int) -> list[Gate]:
        """List the noise channels that this model applies during `delay`. By default the delay is treated like any
        other gate, whatever its duration.

        Parameters
        ----------
        delay : Source
            The delay, with its `qubits` and its `duration`.
        n_qubits : int
            The width of the circuit.

        Returns
        -------
        list of Gate
            The channels, in the order in which they act.
        """
        return self.channels(delay.name, delay.qubits, n_qubits)

    def stretch(self, name: str, qubits: tuple[int, ...]) -> float:
        """Return the factor by which this noise multiplies the rotation angle of the gate `name` on `qubits`.

        Parameters
        ----------
        name : str
            The gate's name, such as "cx".
        qubits : tuple of int
            The qubits that the gate acts on.

        Returns
        -------
        float
            1 if it leaves the angle alone.
        """
        return 1.0

    def misreading(self, qubit: int) -> tuple[float, float]:
        """Return the readout error of `qubit` as (offset, scale): the expectation value z reads as offset + scale * z.

        Parameters
        ----------
        qubit : int
            The qubit.

        Returns
        -------
        offset, scale : float
            Measuring it gives offset + scale * its true mean.
        """
        return 0.0, 1.0


def as_noise_tuple(noise: Any) -> tuple[Noise, ...]:
    """Convert `noise`, which is None, one Noise, or a list in order of application, to a tuple of Noise."""
    if noise is None:
        return ()
    noises = tuple(noise) if isinstance(noise, list | tuple) else (noise,)
    for item in noises:
        if not isinstance(item, Noise):
            raise ValueError(
                f"noise must come from ketlearn.noise, such as AmplitudeDamping(0.1) or a list of them, not {item!r}. "
                "Wrap a Qiskit channel in KrausChannel."
            )
    return noises
