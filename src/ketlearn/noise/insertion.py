"""Insert noise channels into a program, and combine the effects of several noise models."""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from math import prod

from ketlearn.circuits.program import Gate, Program, SourceInstruction
from ketlearn.circuits.steps import READ_LABEL
from ketlearn.noise.as_written import AsWritten
from ketlearn.noise.base import Noise
from ketlearn.noise.register import GlobalDepolarizing

_NOISELESS_INSTRUCTIONS = ("barrier", "global_phase", "kraus", "quantum_channel", READ_LABEL)


def iter_noise_sites(
    sources: Sequence[SourceInstruction], noises: Sequence[Noise]
) -> Iterator[tuple[SourceInstruction, bool]]:
    """Yield (instruction, whether noise can follow it) for `sources`, the instructions of the user's circuit.

    A composite gate is replaced by its parts, unless one of `noises` names that gate or is `AsWritten`.
    """
    named_gates = frozenset().union(*(noise.named_gates for noise in noises))
    stack = list(reversed(sources))
    expands_composites = AsWritten() not in noises
    while stack:
        source = stack.pop()
        if expands_composites and source.parts and source.name not in named_gates:
            stack += reversed(source.parts)
        else:
            yield source._replace(parts=()) if source.parts else source, source.name not in _NOISELESS_INSTRUCTIONS


@lru_cache(maxsize=64)
def insert_noise(program: Program, noises: tuple[Noise, ...]) -> Program:
    """Return `program` with `noises` applied: each source gate's angle is scaled, and its channels follow it.

    In the result's `sources`, the channels belong to the instruction that they follow.
    """
    if not noises:
        return program
    gates: list[Gate] = []
    sources, start = [], 0
    for source, is_gate in iter_noise_sites(program.sources, noises):
        source_gates = program.gates[start : source.end]
        start = source.end
        active_noises = noises if is_gate else ()
        angle_factor = prod(noise.stretch(source.name, source.qubits) for noise in active_noises)
        for gate in source_gates:
            if angle_factor != 1 and gate.name == "rotation":
                gate = gate._replace(slot=-1, angles=(gate.angles[0].multiply_by(angle_factor),))
            gates.append(gate)
        for noise in active_noises:
            if source.duration:
                gates += noise.list_delay_channels(source, program.n_qubits)
            else:
                gates += noise.channels(source.name, source.qubits, program.n_qubits)
        sources.append(source._replace(end=len(gates)))
    return program.with_gates(gates, sources)


def compute_survival_probability(noises: Sequence[Noise]) -> float:
    """Return the probability that no `GlobalDepolarizing` in `noises` replaces the state by the maximally mixed one."""
    return prod((1 - noise.p for noise in noises if isinstance(noise, GlobalDepolarizing)), start=1.0)


def has_only_global_noise(noises: Sequence[Noise]) -> bool:
    """Return whether every one of `noises` is `GlobalDepolarizing`, so that a pure-state simulation suffices."""
    return all(isinstance(noise, GlobalDepolarizing) for noise in noises)


def combine_readout_errors(noises: Sequence[Noise], qubit: int) -> tuple[float, float]:
    """Return the (offset, scale) of the readout errors of `noises` on `qubit`, composed in order."""
    offset, scale = 0.0, 1.0
    for noise in noises:
        shift, factor = noise.misreading(qubit)
        offset, scale = shift + factor * offset, factor * scale
    return offset, scale
