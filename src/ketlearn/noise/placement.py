"""Noise that differs from qubit to qubit and from gate to gate, as a device's does."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from math import prod
from typing import Any

import numpy as np

from ketlearn.circuits.program import Gate, SourceInstruction
from ketlearn.noise.base import Noise, as_noise_tuple
from ketlearn.noise.register import GlobalDepolarizing
from ketlearn.validation import check_count


def _check_qubit_indices(qubits: Any) -> tuple[int, ...]:
    """Return `qubits`, an index or a sequence of distinct indices, as a non-empty tuple."""
    indices = tuple(check_count("A qubit", qubit, 0) for qubit in np.atleast_1d(qubits).tolist())
    if not indices or len(set(indices)) < len(indices):
        raise ValueError(f"qubits must be one or more different qubits, not {qubits!r}.")
    return indices


@dataclass(frozen=True)
class OnQubits(Noise):
    """Restrict a noise model to `qubits`. Running a circuit on which it has no effect raises ValueError.

    Parameters
    ----------
    noise : Noise
        Any kind but `GlobalDepolarizing`.
    qubits : int or sequence of int
        A channel on several qubits takes them in this order.

    Examples
    --------
    >>> from ketlearn.noise import ReadoutError
    >>> [OnQubits(ReadoutError(0.25), 1).misreading(qubit) for qubit in (0, 1)]
    [(0.0, 1.0), (0.0, 0.5)]
    """

    noise: Noise
    qubits: Any

    def __post_init__(self) -> None:
        if not isinstance(self.noise, Noise) or isinstance(self.noise, GlobalDepolarizing):
            raise ValueError(f"OnQubits takes one noise that acts on single qubits or gates, not {self.noise!r}.")
        object.__setattr__(self, "qubits", _check_qubit_indices(self.qubits))
        if isinstance(self.noise, OnQubits) and set(self.qubits).isdisjoint(self.noise.qubits):
            raise ValueError(f"{self.noise!r} shares no qubit with {self.qubits}, so it would be ignored.")

    @property
    def in_gates(self) -> bool:
        """Whether the wrapped `noise` is attached to particular gates."""
        return self.noise.in_gates

    @property
    def follows_gates(self) -> bool:
        """Whether the wrapped `noise` is applied after gates."""
        return self.noise.follows_gates

    @property
    def named_qubits(self) -> frozenset[int]:
        """The qubit indices in `qubits`, and any that the wrapped `noise` refers to."""
        return self.noise.named_qubits.union(self.qubits)

    @property
    def named_gates(self) -> frozenset[str]:
        """The gate names that the wrapped `noise` refers to."""
        return self.noise.named_gates

    def acts_on(self, name: str, qubits: tuple[int, ...], n_qubits: int) -> bool:
        if self.in_gates:
            return set(qubits) <= set(self.qubits) and self.noise.acts_on(name, qubits, n_qubits)
        return super().acts_on(name, qubits, n_qubits)

    def channels(self, name: str, qubits: tuple[int, ...], n_qubits: int) -> list[Gate]:
        shared = tuple(qubit for qubit in self.qubits if qubit in qubits)
        if self.in_gates:
            return self.noise.channels(name, qubits, n_qubits) if len(shared) == len(qubits) else []
        return self.noise.channels(name, shared, n_qubits) if shared else []

    def list_delay_channels(self, delay: SourceInstruction, n_qubits: int) -> list[Gate]:
        return self.noise.list_delay_channels(delay, n_qubits) if delay.qubits[0] in self.qubits else []

    def stretch(self, name: str, qubits: tuple[int, ...]) -> float:
        return self.noise.stretch(name, qubits) if set(qubits) <= set(self.qubits) else 1.0

    def misreading(self, qubit: int) -> tuple[float, float]:
        return self.noise.misreading(qubit) if qubit in self.qubits else (0.0, 1.0)


@dataclass(frozen=True)
class GateNoise(Noise):
    """Different noise for each gate. Running a circuit that would ignore an entry raises ValueError.

    Parameters
    ----------
    table : mapping from str or (str, qubits) to Noise or list of Noise
        The keys are Qiskit's gate names, such as "cx". A key with qubits takes precedence over its name alone.
        An entry for a standard gate may go unused if every gate on that many qubits has an entry of its own.

    Examples
    --------
    >>> from ketlearn.noise import Depolarizing
    >>> noise = GateNoise({"cx": Depolarizing(0.01, 2), ("cx", (1, 2)): Depolarizing(0.05, 2)})
    >>> len(noise.channels("cx", (0, 1), 3)), len(noise.channels("h", (0,), 3))
    (1, 0)
    """

    table: Any

    def __post_init__(self) -> None:
        pairs = list(self.table.items()) if isinstance(self.table, Mapping) else self.table
        if not isinstance(pairs, list | tuple) or not all(isinstance(p, list | tuple) and len(p) == 2 for p in pairs):
            raise ValueError(f'table must map gates to noise, as {{"cx": Depolarizing(0.01, 2)}}, not {self.table!r}.')
        entries = []
        for key, gate_noise in pairs:
            if not isinstance(key, str) and not (isinstance(key, tuple) and len(key) == 2 and isinstance(key[0], str)):
                raise ValueError(f'A key of GateNoise must be like "cx" or ("cx", (0, 1)), not {key!r}.')
            noises = as_noise_tuple(gate_noise)
            if not all(noise.follows_gates for noise in noises):
                raise ValueError("ReadoutError and GlobalDepolarizing belong to no gate. List them beside GateNoise.")
            entries.append((key if isinstance(key, str) else (key[0], _check_qubit_indices(key[1])), noises))
        object.__setattr__(self, "table", tuple(entries))

    @cached_property
    def _noises_by_key(self) -> dict[Any, tuple[Noise, ...]]:
        """The noise models by gate name, or by (gate name, qubits)."""
        return dict(self.table)

    def _get_gate_noises(self, name: str, qubits: tuple[int, ...]) -> tuple[Noise, ...]:
        """Return the noise models for the gate `name` on `qubits`. An entry that has qubits takes precedence."""
        return self._noises_by_key.get((name, qubits), self._noises_by_key.get(name, ()))

    def has_entry(self, name: str, qubits: tuple[int, ...]) -> bool:
        """Return whether the table has an entry for a gate, even an empty one.

        Parameters
        ----------
        name : str
            The gate's name, such as "cx".
        qubits : tuple of int
            The qubits that the gate acts on.

        Returns
        -------
        bool
            True if there is an entry for its name, or for its name and qubits.
        """
        return name in self._noises_by_key or (name, qubits) in self._noises_by_key

    @property
    def in_gates(self) -> bool:
        """True, since each entry of `table` belongs to a gate."""
        return True

    @property
    def named_qubits(self) -> frozenset[int]:
        """The qubit indices in the keys of `table`, and any that its noise models refer to."""
        keyed = (key[1] for key, _ in self.table if not isinstance(key, str))
        return frozenset().union(*keyed, *(noise.named_qubits for _, noises in self.table for noise in noises))

    @property
    def named_gates(self) -> frozenset[str]:
        """The gate names in the keys of `table`."""
        return frozenset(key if isinstance(key, str) else key[0] for key, _ in self.table)

    def acts_on(self, name: str, qubits: tuple[int, ...], n_qubits: int) -> bool:
        return any(noise.acts_on(name, qubits, n_qubits) for noise in self._get_gate_noises(name, qubits))

    def channels(self, name: str, qubits: tuple[int, ...], n_qubits: int) -> list[Gate]:
        return [
            gate for noise in self._get_gate_noises(name, qubits) for gate in noise.channels(name, qubits, n_qubits)
        ]

    def stretch(self, name: str, qubits: tuple[int, ...]) -> float:
        return prod(noise.stretch(name, qubits) for noise in self._get_gate_noises(name, qubits))
