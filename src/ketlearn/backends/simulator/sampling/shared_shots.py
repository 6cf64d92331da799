"""Sample Pauli strings that a device would read from the same shots, and so with correlated errors."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from ketlearn.arrays import Floats, Indices
from ketlearn.backends.simulator.context import SimulationContext
from ketlearn.circuits.batches import Batch, CircuitBatch, StateBatch, has_initial_state
from ketlearn.circuits.cones import label_components
from ketlearn.circuits.observables import group_measurement_settings
from ketlearn.circuits.program import Pauli, Program
from ketlearn.runtime.sampling import derive_row_keys, sample_outcomes

# The joint distribution of k qubits takes 2**k expectation values. Past this width each string gets its own shots.
MAX_JOINT_QUBITS = 6


class ShotPlan(NamedTuple):
    """Blocks of 2**k expectation values, each of which fixes the joint distribution of k measured signs."""

    sources: Indices
    """For each entry of each block, its column among the exact values. Entry m is the product of the signs in m."""
    sizes: Indices
    """The number of entries in each block."""
    output_entries: Indices
    """For each output, the index of its entry."""
    n_columns: int

    @classmethod
    def from_plans(cls, plans: Sequence[ShotPlan]) -> ShotPlan:
        """Return the plan that samples all of `plans`, from their exact values concatenated by column."""
        columns = np.cumsum([0, *(plan.n_columns for plan in plans)])
        entries = np.cumsum([0, *(len(plan.sources) for plan in plans)])
        return cls(
            np.concatenate([plan.sources + offset for plan, offset in zip(plans, columns, strict=False)]),
            np.concatenate([plan.sizes for plan in plans]),
            np.concatenate([plan.output_entries + offset for plan, offset in zip(plans, entries, strict=False)]),
            int(columns[-1]),
        )

    def sample_expectations(self, context: SimulationContext, exact: Floats, first_row: int = 0) -> Floats:
        """Return the (rows, outputs) expectation values as averages over `context.shots` sampled measurements.

        `exact` holds the (rows, columns) exact expectation values that determine the outcomes' joint distributions.
        `first_row` is the index of the first row's random stream.
        """
        keys, out = (
            derive_row_keys(context.seed, first_row, len(exact)),
            np.empty((len(exact), len(self.output_entries))),
        )
        exact, blocks = np.ascontiguousarray(exact), (self.sources, self.sizes, self.output_entries)
        context.workers.map(
            lambda rows: sample_outcomes(exact[rows], keys[rows], *blocks, context.shots, out[rows]),
            context.split_rows(len(exact)),
        )
        return out


def plan_shots(
    strings: Sequence[Pauli],
    gate_qubits: Iterable[Sequence[int]],
    n_qubits: int,
    max_joint_qubits: int = MAX_JOINT_QUBITS,
) -> tuple[tuple[Pauli, ...], ShotPlan]:
    """Return the Pauli strings whose exact expectation values are needed to sample `strings`, and the `ShotPlan`.

    The returned Pauli strings start with `strings`. `gate_qubits` lists the qubits of each gate, out of `n_qubits`.
    Unconnected qubits are independent, and in a connected group of more than `max_joint_qubits` qubits each Pauli
    string has independent shots.
    """
    labels = label_components([*gate_qubits, *(string.qubits for string in strings)], n_qubits)
    widths, by_component = Counter(labels), defaultdict(list)
    blocks, output_entries = [], np.empty(len(strings), np.int64)
    for index, string in enumerate(strings):
        is_joint = string.qubits and widths[labels[string.qubits[0]]] <= max_joint_qubits
        by_component[labels[string.qubits[0]] if is_joint else ~index].append(index)

    required, n_entries = list(strings), 0
    columns = {frozenset(zip(*string, strict=True)): index for index, string in enumerate(strings)}
    for indices in by_component.values():
        for axes, members in group_measurement_settings([strings[index] for index in indices]):
            string_indices, block = [indices[member] for member in members], [0]
            if len(string_indices) == 1:
                block.append(string_indices[0])
                output_entries[string_indices] = n_entries + 1
            else:
                qubits = sorted(axes)
                for mask in range(1, 2 ** len(qubits)):
                    letters = {qubit: axes[qubit] for bit, qubit in enumerate(qubits) if mask >> bit & 1}
                    block.append(columns.setdefault(frozenset(letters.items()), len(required)))
                    if block[-1] == len(required):
                        required.append(Pauli(tuple(letters), "".join(letters.values())))
                output_entries[string_indices] = [
                    n_entries + sum(1 << qubits.index(q) for q in strings[k].qubits) for k in string_indices
                ]
            blocks.append(block)
            n_entries += len(block)
    sources = np.array([column for block in blocks for column in block], np.int64)
    return tuple(required), ShotPlan(sources, np.array(list(map(len, blocks)), np.int64), output_entries, len(required))


@lru_cache(maxsize=64)
def plan_circuit_shots(
    programs: tuple[Program, ...], strings: tuple[Pauli, ...], max_joint_qubits: int = MAX_JOINT_QUBITS
) -> tuple[tuple[Pauli, ...], ShotPlan]:
    """Return the Pauli strings whose exact values are needed to sample `strings`, and the plan that samples them.

    `strings` are measured after `programs` run in order on the same qubits. They share shots within each connected
    group of at most `max_joint_qubits` qubits.
    """
    gate_qubits = {gate.qubits for program in programs for gate in program.gates}
    return plan_shots(strings, gate_qubits, programs[0].n_qubits, max_joint_qubits)


def plan_batch_shots(batch: Batch, strings: Sequence[Pauli]) -> tuple[tuple[Pauli, ...], ShotPlan]:
    """Return the Pauli strings whose exact values are needed to sample `strings` on `batch`, and the sampling plan."""
    if isinstance(batch, CircuitBatch) and not has_initial_state(batch):
        return plan_circuit_shots((batch.program,), tuple(strings))
    width = batch.register_qubits if isinstance(batch, StateBatch) else batch.n_qubits
    return plan_shots(strings, [range(k, k + width) for k in range(0, batch.n_qubits, width)], batch.n_qubits)
