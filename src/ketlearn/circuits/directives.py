"""Barriers and delays. They change no ideal state, so a Program records them in its sources and not in its gates."""

from collections.abc import Iterator, Sequence
from operator import itemgetter

from ketlearn.circuits.angles import Angle
from ketlearn.circuits.program import DELAY_NAMES, Gate, SourceInstruction

DIRECTIVE_NAMES = ("barrier", *DELAY_NAMES)

Directive = tuple[int, Gate]
"""The index of the gate that a barrier or delay precedes, and the barrier or delay."""


def iter_directive_sources(sources: Sequence[SourceInstruction]) -> Iterator[SourceInstruction]:
    """Yield the barriers and delays among `sources`, the instructions of the user's circuit, in order, including those
    inside composite instructions.
    """
    for source in sources:
        if source.parts:
            yield from iter_directive_sources(source.parts)
        elif source.name == "barrier" or source.duration:
            yield source


def build_directive_gate(source: SourceInstruction) -> Gate:
    """Return `source`, a barrier or delay of the user's circuit, as a Gate. A delay's one angle is its duration."""
    if source.duration is None:
        return Gate("barrier", source.qubits)
    value, unit = source.duration
    if value is None:
        raise ValueError(
            f"The delay on qubit {source.qubits[0]} has a symbolic duration, and this backend needs a number. Assign "
            "the duration, or pass it as a parameter value to Estimator or Sampler."
        )
    return Gate("delay" if unit == "dt" else "delay_seconds", source.qubits, angles=(Angle.from_constant(value),))


def list_directives(sources: Sequence[SourceInstruction]) -> list[Directive]:
    """Return the barriers and delays among `sources`, the instructions of the user's circuit, in order."""
    return [(source.end, build_directive_gate(source)) for source in iter_directive_sources(sources)]


def merge_directives(indexed_gates: Sequence[tuple[int, Gate]], directives: Sequence[Directive]) -> list[Gate]:
    """Merge `indexed_gates` and `directives` (barriers and delays), both (index, gate) pairs, into one list of gates.

    The list is in index order, and a directive precedes the gate that has the same index.
    """
    return [gate for _, gate in sorted([*directives, *indexed_gates], key=itemgetter(0))]
