"""A program with channels, from which the noisy kernels take subsets of gates and their inverses."""

from bisect import bisect_right
from collections.abc import Iterable, Sequence
from itertools import groupby

from ketlearn.backends.simulator.methods.density.processes import to_process_gate
from ketlearn.backends.simulator.methods.density.signals import Signals
from ketlearn.circuits.cones import LightCones
from ketlearn.circuits.program import Gate, Program


class NoisyCircuit:
    """The gates and channels of `program` with `weights` bound, in the density-matrix engine's form, with their light
    cones.
    """

    def __init__(self, program: Program, weights: Sequence[float]) -> None:
        self.program = program
        self.signals = Signals(program.n_inputs)
        angles = self.signals.register_angles(program, weights)
        self._gates = [to_process_gate(gate, angles) for gate in program.gates]
        self._ends = [source.end for source in program.sources]
        self.cones = LightCones(program.gates, prune=False)

    def get_gates(self, positions: Iterable[int]) -> list[Gate]:
        """Return the gates and channels at `positions`, in the circuit's order."""
        return [self._gates[position] for position in sorted(positions)]

    def get_inverse_gates(self, positions: Iterable[int]) -> list[Gate]:
        """Return the gates that undo those at `positions`. Each inverse gate has the noise of the gate that
        it undoes.
        """
        gates = []
        for _, group in groupby(sorted(positions, reverse=True), lambda position: bisect_right(self._ends, position)):
            source_positions = list(group)
            noise_positions = [
                position for position in source_positions if self.program.gates[position].name == "channel"
            ]
            gates += [
                self._gates[position].adjoint() for position in source_positions if position not in noise_positions
            ]
            gates += self.get_gates(noise_positions)
        return gates
