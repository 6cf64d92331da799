"""Twirling and dynamical decoupling by Qiskit's passes, for providers whose client does not apply them."""

import math
from typing import Any

from qiskit.circuit import QuantumCircuit, pauli_twirl_2q_gates
from qiskit.circuit.library import RZGate, XGate
from qiskit.transpiler import PassManager, TranspilerError
from qiskit.transpiler.passes import ALAPScheduleAnalysis, PadDynamicalDecoupling

from ketlearn.backends.device.experiments.mitigation import Mitigation

_PORTABLE_OPTIONS = ("enable_gates", "num_randomizations", "shots_per_randomization", "enable", "sequence_type")
_NO_OP_OPTIONS = (("enable_measure", False), ("log_level", "WARNING"))


def check_suppression_options(mitigation: Mitigation, backend: Any) -> None:
    """Raise ValueError if `mitigation` has an option that Qiskit's passes cannot apply on `backend`."""
    for group, options in mitigation.options.items():
        for name, value in options.items():
            if name not in _PORTABLE_OPTIONS and (name, value) not in _NO_OP_OPTIONS:
                raise ValueError(
                    f"Only IBM's service takes {group}.{name} in sampler_options, and {backend.name} is not on it. "
                    "A Twin can simulate it."
                )
    operation_names = set(backend.target.operation_names)
    if mitigation.twirls_gates and not operation_names & {"cx", "cz", "ecr"}:
        raise ValueError(f"Twirling needs a native cx, cz or ecr gate, and {backend.name} has none.")
    if mitigation.pulses and not (backend.target.dt and operation_names >= {"delay", "x", "rz"}):
        raise ValueError(f"Dynamical decoupling needs timed x, rz and delay gates, which {backend.name} lacks.")


def _build_decoupling_passes(pulses: tuple[str, ...], target: Any) -> PassManager:
    """Return passes that insert `pulses`, evenly spaced, into each idle period."""
    sequence = [XGate() if letter == "x" else RZGate(math.pi) for pulse in pulses for letter in pulse]
    gaps = [gap for pulse in pulses for gap in (1, *[0] * (len(pulse) - 1))]
    spacing = [gap / len(pulses) for gap in (0.5, *gaps[1:], 0.5)]
    padding = PadDynamicalDecoupling(target=target, dd_sequence=sequence, spacing=spacing)
    return PassManager([ALAPScheduleAnalysis(target=target), padding])


def apply_error_suppression(
    circuit: QuantumCircuit, copy_count: int, mitigation: Mitigation, target: Any, seed: int
) -> list[QuantumCircuit]:
    """Return `copy_count` copies of a native `circuit`, independently twirled and decoupled as `mitigation` says."""
    circuits = [circuit]
    if mitigation.twirls_gates:
        circuits = pauli_twirl_2q_gates(circuit, seed=seed, num_twirls=copy_count, target=target)
    if mitigation.pulses:
        try:
            circuits = _build_decoupling_passes(mitigation.pulses, target).run(circuits, num_processes=1)
        except TranspilerError as error:
            raise ValueError(f"Dynamical decoupling could not schedule a circuit: {error}") from error
    return circuits * (copy_count // len(circuits))
