"""Evolution gates that a program stores by their generator, without decomposing them."""

from typing import Any

from qiskit.circuit import Instruction
from qiskit.quantum_info import SparsePauliOp

from ketlearn.circuits.program import Generator, Terms


class EvolutionInstruction(Instruction):
    """An instruction that evolves under `generator`, the right-hand side of a Lindblad equation, for `time`. Only
    `Lowering` can interpret it.
    """

    def __init__(self, generator: Generator, time: Any, name: str = "evolution") -> None:
        super().__init__(name, len(generator.fixed[0][0]), 0, [time])
        self.generator = generator


def as_terms(operator: SparsePauliOp) -> Terms:
    """Return `operator` as hashable (Pauli label, coefficient) pairs, with duplicate labels summed."""
    return tuple((label, complex(value)) for label, value in operator.simplify(atol=0, rtol=0).to_list())
