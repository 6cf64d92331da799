"""A device's calibration, and the noise that it implies."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from typing import Any

import numpy as np
from qiskit.circuit import Gate as QiskitGate
from qiskit.circuit.library import get_standard_gate_name_mapping
from qiskit.providers import BackendV2

from ketlearn.arrays import Floats
from ketlearn.circuits.directives import build_directive_gate
from ketlearn.circuits.program import Gate, SourceInstruction
from ketlearn.circuits.transfer import make_channel_gate
from ketlearn.noise.base import Noise
from ketlearn.noise.channels import Depolarizing, ThermalRelaxation
from ketlearn.noise.register import ReadoutError

# A gate or readout with at least this error rate is unusable. Providers report an error of 1 for broken ones.
DEAD_ERROR_THRESHOLD = 0.45

GateCalibration = tuple[str, tuple[int, ...], float, float]
"""(name, qubits, duration in seconds, error rate) of a native gate."""


def _read_gate_calibrations(target: Any) -> list[GateCalibration]:
    """Return the calibration of each measurement, reset, and standard one- or two-qubit gate in the Qiskit `target`."""
    standard_gates = get_standard_gate_name_mapping()
    names = [
        name
        for name in sorted(standard_gates.keys() & target.operation_names)
        if name in ("measure", "reset")
        or (isinstance(standard_gates[name], QiskitGate) and 0 < standard_gates[name].num_qubits < 3)
    ]
    if {"cx", "cz", "ecr"} & set(names):  # A native rzz accepts only a restricted range of angles.
        names = [name for name in names if name != "rzz"]
    return [
        (
            name,
            tuple(qubits or ()),
            float(getattr(properties, "duration", 0) or 0),
            float(getattr(properties, "error", 0) or 0),
        )
        for name in names
        for qubits, properties in sorted(target[name].items(), key=lambda item: item[0] or ())
    ]


def _read_readout_errors(
    backend: Any, entries: Sequence[GateCalibration], n_qubits: int
) -> tuple[tuple[float, float], ...]:
    """Return (P(read 1 | 0), P(read 0 | 1)) for each qubit of `backend`.

    The "measure" items of `entries` have only the mean of the two, so IBM's `properties()` is used where it exists.
    """
    mean_errors = {qubits: error for name, qubits, _, error in entries if name == "measure"}
    properties = backend.properties() if callable(getattr(backend, "properties", None)) else None

    def get_errors(qubit: int) -> tuple[float, float]:
        qubit_properties = properties.qubit_property(qubit) if properties else {}
        mean_error = mean_errors.get((qubit,), mean_errors.get((), 0.5))
        p01, p10 = (
            min(1.0, float(qubit_properties.get(key, [mean_error])[0]))
            for key in ("prob_meas1_prep0", "prob_meas0_prep1")
        )
        return (p01, p10) if mean_error < DEAD_ERROR_THRESHOLD else (mean_error, mean_error)

    return tuple(map(get_errors, range(n_qubits)))


@dataclass(frozen=True, repr=False)
class DeviceNoise(Noise):
    """The noise of a device's native gates: thermal relaxation, plus depolarisation up to the reported error rate.

    `Twin` places and transpiles circuits for it. As a `Simulator`'s noise it follows gates that are already native.

    Parameters
    ----------
    name : str
        The device's name. Most users get this and the rest from `from_backend`.
    t1 : tuple of float
        Each qubit's relaxation time, in seconds.
    t2 : tuple of float
        Each qubit's coherence time, in seconds, as reported. The noise takes a T2 above 2 T1 as 2 T1.
    readout : tuple of (float, float)
        For each qubit, the chances of reading 0 as 1, and 1 as 0.
    gates : tuple of tuple
        (name, qubits, seconds, error) for each native gate. With no qubits, the gate runs anywhere.
    rep_delay : float, default=250e-6
        The seconds between two shots. A twin prices work by this and the next three.
    max_circuits : int, optional
        The most circuits in a job.
    max_shots : int, optional
        The most shots of one circuit.
    max_executions : int, optional
        The most shots of all the circuits in a job.
    dt : float, optional
        The seconds in which the device counts a delay.

    Examples
    --------
    >>> from qiskit.providers.fake_provider import GenericBackendV2
    >>> DeviceNoise.from_backend(GenericBackendV2(5, seed=0), qubits=[3, 1])
    <DeviceNoise of generic_backend_5q, 2 qubits>
    """

    name: str
    t1: tuple[float, ...]
    t2: tuple[float, ...]
    readout: tuple[tuple[float, float], ...]
    gates: tuple[GateCalibration, ...]
    rep_delay: float = 250e-6
    max_circuits: int | None = None
    max_shots: int | None = None
    max_executions: int | None = None
    dt: float | None = None

    @classmethod
    def from_backend(cls, backend: Any, qubits: Sequence[int] | None = None) -> DeviceNoise:
        """Build the noise model from the calibration data of the Qiskit `backend`: T1, T2, readout errors, and gate
        durations and error rates.

        Parameters
        ----------
        backend : BackendV2
            A device, or a stored copy of one such as `FakeTorino()`.
        qubits : sequence of int, optional
            The qubits to keep, which are then numbered from 0. By default, all.

        Returns
        -------
        DeviceNoise
            The noise of its native gates.
        """
        if not isinstance(backend, BackendV2):
            raise ValueError(f"Expected a Qiskit backend (BackendV2), not a {type(backend).__name__}.")
        target, entries = backend.target, _read_gate_calibrations(backend.target)
        n_qubits = target.num_qubits or backend.num_qubits or 64
        properties = target.qubit_properties or [None] * n_qubits
        t1, t2 = (
            tuple(float(getattr(qubit_properties, key, None) or math.inf) for qubit_properties in properties)
            for key in ("t1", "t2")
        )
        readout = _read_readout_errors(backend, entries, n_qubits)
        rep_delay = getattr(backend, "default_rep_delay", None)
        noise = cls(
            str(backend.name), t1, t2, readout, tuple(entries), rep_delay or cls.rep_delay, backend.max_circuits
        )
        noise = replace(noise, dt=target.dt)
        return noise if qubits is None else noise.on(noise.checked(qubits))

    def __repr__(self) -> str:
        return f"<DeviceNoise of {self.name}, {self.n_qubits} qubits>"

    def __hash__(self) -> int:
        return hash((self.name, self.t1, self.readout))

    @property
    def n_qubits(self) -> int:
        """The number of qubits of the device."""
        return len(self.t1)

    @cached_property
    def dead_qubits(self) -> frozenset[int]:
        """The qubits whose readout or a one-qubit gate has an error rate of at least 0.45."""
        broken = {qubits[0] for _, qubits, _, error in self.gates if len(qubits) == 1 and error >= DEAD_ERROR_THRESHOLD}
        return frozenset(
            broken | {q for q, errors in enumerate(self.readout) if sum(errors) / 2 >= DEAD_ERROR_THRESHOLD}
        )

    @cached_property
    def repairs(self) -> list[str]:
        """A message for each correction to the calibration: T2 times clipped to 2 * T1, and qubits and couplers that
        are avoided because of their high error rate.
        """
        clipped = [qubit for qubit in range(self.n_qubits) if math.inf > self.t2[qubit] > 2 * self.t1[qubit]]
        couplers = {
            tuple(sorted(qubits))
            for _, qubits, _, error in self.gates
            if len(qubits) == 2 and error >= DEAD_ERROR_THRESHOLD
        }
        items_by_message = {
            "T2 is above 2 T1, and taken as 2 T1, on qubits": clipped,
            "These qubits are dead, and avoided:": sorted(self.dead_qubits),
            "These couplers are dead, and avoided:": sorted(couplers),
        }
        return [f"{message} {items}." for message, items in items_by_message.items() if items]

    def checked(self, qubits: Any) -> tuple[int, ...]:
        """Return `qubits` as a tuple. Raise ValueError unless they are distinct, working qubits of this device.

        Parameters
        ----------
        qubits : sequence of int
            The device's qubits.

        Returns
        -------
        tuple of int
            The same qubits.
        """
        indices = np.asarray(qubits)
        if (
            indices.ndim != 1
            or indices.dtype.kind not in "iu"
            or len(set(indices) & set(range(self.n_qubits))) < len(indices)
        ):
            raise ValueError(
                f"qubits must be different qubits of {self.name}, 0 to {self.n_qubits - 1}, not {qubits!r}."
            )
        if dead := self.dead_qubits.intersection(indices.tolist()):
            raise ValueError(f"The calibration of {self.name} marks qubits {sorted(dead)} as dead. Choose others.")
        return tuple(indices.tolist())

    def on(self, qubits: Sequence[int]) -> DeviceNoise:
        """Return a copy of this noise model that has only the calibration of `qubits`, renumbered from 0.

        Parameters
        ----------
        qubits : sequence of int
            The device's qubits.

        Returns
        -------
        DeviceNoise
            The noise of those qubits, and of the gates between them.
        """
        index_by_qubit = {qubit: index for index, qubit in enumerate(qubits)}
        gates = tuple(
            (name, tuple(index_by_qubit[qubit] for qubit in gate_qubits), seconds, error)
            for name, gate_qubits, seconds, error in self.gates
            if index_by_qubit.keys() >= set(gate_qubits)
        )
        t1, t2 = (tuple(times[qubit] for qubit in qubits) for times in (self.t1, self.t2))
        return replace(self, t1=t1, t2=t2, readout=tuple(self.readout[qubit] for qubit in qubits), gates=gates)

    @cached_property
    def _calibration_by_gate(self) -> dict[tuple[str, tuple[int, ...]], tuple[float, float]]:
        """(duration in seconds, error rate) by (gate name, qubits)."""
        return {(name, qubits): (seconds, error) for name, qubits, seconds, error in self.gates}

    def rating(self, name: str, qubits: tuple[int, ...]) -> tuple[float, float]:
        """Return the calibrated duration in seconds and the error rate of the gate `name` on `qubits`.

        Parameters
        ----------
        name : str
            Qiskit's name for the gate.
        qubits : tuple of int
            The qubits that the gate acts on.

        Returns
        -------
        seconds, error : float
            Its duration and its error rate. Both are 0 for a gate that is not listed.
        """
        return self._calibration_by_gate.get((name, qubits)) or self._calibration_by_gate.get((name, ()), (0.0, 0.0))

    def can_run(self, name: str, qubits: tuple[int, ...]) -> bool:
        """Return whether the gate `name` is native on `qubits`, and has an error rate below `DEAD_ERROR_THRESHOLD`.

        Parameters
        ----------
        name : str
            Qiskit's name for the gate.
        qubits : tuple of int
            The qubits that it acts on.

        Returns
        -------
        bool
            False for a gate that is not listed, or is dead.
        """
        return (
            bool(self._calibration_by_gate.keys() & {(name, qubits), (name, ())})
            and self.rating(name, qubits)[1] < DEAD_ERROR_THRESHOLD
        )

    def seconds_of(self, gate: Gate) -> float:
        """Return the duration in seconds of `gate`, a native gate or a delay.

        Parameters
        ----------
        gate : Gate
            The angle of a "delay" is its duration in units of `dt`, and that of a "delay_seconds" in seconds.

        Returns
        -------
        float
            In seconds.
        """
        if gate.name == "delay_seconds":
            return float(gate.angles[0])
        if gate.name == "delay":
            return float(gate.angles[0]) * (self.dt or 0)
        return self.rating(gate.name, gate.qubits)[0]

    def relaxation(self, qubit: int, seconds: float) -> Floats:
        """Return the Pauli transfer matrix of the thermal relaxation of `qubit` over `seconds`.

        Parameters
        ----------
        qubit : int
            The qubit that decays.
        seconds : float
            For how long.

        Returns
        -------
        ndarray of shape (4, 4)
            The Pauli transfer matrix.
        """
        return ThermalRelaxation(self.t1[qubit], min(self.t2[qubit], 2 * self.t1[qubit]), seconds).transfer

    @property
    def in_gates(self) -> bool:
        """True, since each native gate has its own calibrated noise."""
        return True

    def channels(self, name: str, qubits: tuple[int, ...], n_qubits: int) -> list[Gate]:
        if n_qubits > self.n_qubits or not (
            name == "delay" or self._calibration_by_gate.keys() & {(name, qubits), (name, ())}
        ):
            raise ValueError(
                f"{name!r} on qubits {list(qubits)} is not native to {self!r}. Use a Twin, which transpiles."
            )
        seconds, error = self.rating(name, qubits)
        if name == "measure" or not (seconds or error):
            return []
        if (name, qubits) not in self._channel_cache:
            self._channel_cache[name, qubits] = self._build_gate_channel(name, qubits, seconds, error)
        return [self._channel_cache[name, qubits]]

    def list_delay_channels(self, delay: SourceInstruction, n_qubits: int) -> list[Gate]:
        self.channels(delay.name, delay.qubits, n_qubits)  # Validates n_qubits.
        gate = build_directive_gate(delay)
        if gate.name == "delay" and not self.dt:
            raise ValueError(f'A delay has the unit "dt", and {self!r} has dt=None. Give the delay in seconds.')
        return [make_channel_gate(delay.qubits, self.relaxation(delay.qubits[0], self.seconds_of(gate)))]

    @cached_property
    def _channel_cache(self) -> dict[tuple[str, tuple[int, ...]], Gate]:
        """The channels that have been built, by (gate name, qubits)."""
        return {}

    def _build_gate_channel(self, name: str, qubits: tuple[int, ...], seconds: float, error: float) -> Gate:
        """Return the noise channel of the gate `name` on `qubits`: thermal relaxation for `seconds`, and depolarisation
        up to the infidelity `error`.
        """
        relaxations = [self.relaxation(qubit, seconds) for qubit in qubits]
        kron: Any = np.kron
        transfer = reduce(kron, reversed(relaxations))
        size = 2 ** len(qubits)
        fidelity = (np.trace(transfer) / size + 1) / (size + 1)
        if name != "reset" and (excess := min(error, size / (size + 1)) - (1 - fidelity)) > 0:
            p = min(size * excess / (size * fidelity - 1), size**2 / (size**2 - 1))
            transfer = transfer @ Depolarizing(float(p), len(qubits)).transfer
        return make_channel_gate(qubits, transfer)

    def misreading(self, qubit: int) -> tuple[float, float]:
        return ReadoutError(*self.readout[qubit]).misreading(0)
