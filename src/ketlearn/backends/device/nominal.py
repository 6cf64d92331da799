"""An idealised device, for cost estimates when no real one has been selected."""

import math
from collections.abc import Sequence

from ketlearn.arrays import Floats
from ketlearn.backends.device.cost import DEFAULT_SHOTS, JOB_SECONDS, Cost
from ketlearn.backends.device.experiments import circuit_packing
from ketlearn.backends.device.experiments.experiment import Experiment, compute_circuit_shots
from ketlearn.backends.device.measurement_backend import MeasurementBackend
from ketlearn.validation import check_count, check_shots

# IBM's approximate duration of a shot, and the time that each earlier reservoir step adds (gates and a reset).
SHOT_SECONDS = 350e-6
_STEP_SECONDS = 2e-6


class NominalDevice(MeasurementBackend):
    """An idealised device for cost estimates, with no routing overhead and perfect side-by-side packing. It cannot run
    circuits.

    Parameters
    ----------
    shots : int or "auto", default=4096
        For each circuit. With "auto" a model chooses them, as on a `Device`.
    n_qubits : int or None, default=156
        With None, any circuit fits and none is packed.
    max_seconds : float, optional
        As for `Twin`.

    Examples
    --------
    >>> import numpy as np
    >>> from ketlearn.backends import estimate_cost
    >>> from ketlearn.feature_maps import ZZMap
    >>> from ketlearn.kernels import FidelityKernel
    >>> estimate_cost(FidelityKernel(ZZMap()), np.eye(3), backend=NominalDevice(shots=100)).shots
    600
    """

    def __init__(
        self, shots: int | str = DEFAULT_SHOTS, n_qubits: int | None = 156, max_seconds: float | None = None
    ) -> None:
        self.shots = shots
        self.n_qubits = n_qubits
        self.max_seconds = max_seconds

    @property
    def name(self) -> str:
        """A description with the qubit count, for messages."""
        return f"a nominal {self.n_qubits}-qubit device"

    def width(self) -> int:
        return 1 << 30 if self.n_qubits is None else check_count("n_qubits", self.n_qubits)

    def _count_packs(self, experiment: Experiment) -> int:
        """Return the number of device circuits for one input row of `experiment`, when its measurement circuits are
        packed side by side, in order, on `n_qubits` qubits.
        """
        chip_width = 0 if self.n_qubits is None else self.width()
        pack_count = free_qubit_count = 0
        for circuit in experiment.circuits:
            width = len(experiment.registers[circuit.register].qubits)
            if width > free_qubit_count:
                pack_count += 1
                free_qubit_count = chip_width
            free_qubit_count -= width
        return pack_count

    def quote(self, experiments: Sequence[Experiment]) -> Cost:
        self._check_settings()
        counts = [(self._count_packs(experiment) * experiment.n_rows, experiment.n_steps) for experiment in experiments]
        circuits = sum(count for count, _ in counts)
        shots = compute_circuit_shots(experiments, check_shots("shots", self.n_shots, 0))
        seconds = shots * sum(count * (SHOT_SECONDS + _STEP_SECONDS * (n_steps - 1)) for count, n_steps in counts)
        jobs = math.ceil(circuits / max(1, circuit_packing.JOB_LIMITS.executions // shots)) if shots else 0
        jobs = max(jobs, min(circuits, math.ceil(seconds / circuit_packing.JOB_LIMITS.seconds)))
        return Cost(circuits, circuits * shots, jobs, JOB_SECONDS * jobs + seconds)

    def measure(self, experiments: Sequence[Experiment]) -> list[Floats]:
        raise ValueError("A NominalDevice runs nothing. Use it in estimate_cost or DryRun.")
