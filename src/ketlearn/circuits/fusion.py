"""Rewrite a Program's gates into fewer, with the same unitary."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache

from ketlearn.circuits.program import ANY_AXIS, Gate, Program


def merge_axes(first: str | None, second: str) -> str:
    """Return the Pauli axis that a product of two operators commutes with on one qubit, or `ANY_AXIS` if there is none.

    `first` and `second` are the axes that the factors commute with. `first` is None if that factor is absent.
    """
    return second if first is None or first == second else ANY_AXIS


def commutes_with_axes(gate: Gate, axes: dict[int, str]) -> bool:
    """Return True if `gate` provably commutes with an operator whose commuting axis on each qubit is in `axes`."""
    for qubit, axis in zip(gate.qubits, gate.axes, strict=True):
        other = axes.get(qubit)
        if other is not None and (other != axis or axis == ANY_AXIS):
            return False
    return True


def merge_gate_axes(gate: Gate, axes: dict[int, str]) -> None:
    """Update `axes`, an operator's commuting axis by qubit, in place to those of its product with `gate`."""
    for qubit, axis in zip(gate.qubits, gate.axes, strict=True):
        axes[qubit] = merge_axes(axes.get(qubit), axis)


def fold_parities(gates: Sequence[Gate]) -> list[Gate]:
    """Return `gates` with each sequence (CX, Z rotations, the same CX) replaced by multi-qubit Z rotations.

    CX ladders are folded from the innermost pair outwards.
    """
    folded: list[Gate | None] = []
    indices_by_qubit: dict[int, list[int]] = defaultdict(list)
    # For each qubit, the indices of its gates that are not Z rotations.
    blockers: dict[int, list[int]] = defaultdict(lambda: [-1])
    for gate in gates:
        if gate.name == "cx":
            control, target = gate.qubits
            opening_cx_index = blockers[target][-1]
            if opening_cx_index >= 0 and blockers[control][-1] == opening_cx_index and folded[opening_cx_index] == gate:
                folded[opening_cx_index], rotation_indices = None, []
                del blockers[control][-1], blockers[target][-1]
                for index in indices_by_qubit[target][bisect_left(indices_by_qubit[target], opening_cx_index) :]:
                    if (rotation := folded[index]) and target in rotation.qubits:
                        qubits = tuple(sorted({*rotation.qubits} ^ {control}))
                        folded[index] = rotation._replace(qubits=qubits, axes="Z" * len(qubits))
                        rotation_indices.append(index)
                control_indices = indices_by_qubit[control]
                start = bisect_left(control_indices, opening_cx_index)
                control_indices[start:] = sorted({*control_indices[start + 1 :], *rotation_indices})
                continue
        is_blocker = gate.name != "rotation" or not gate.is_diagonal
        for qubit in gate.qubits:
            indices_by_qubit[qubit].append(len(folded))
            if is_blocker:
                blockers[qubit].append(len(folded))
        folded.append(gate)
    return [gate for gate in folded if gate is not None]


def _fuse_run(run: list[Gate], is_first: bool) -> list[Gate]:
    """Return `run`, consecutive gates on one qubit, as one "fused" gate, or unchanged if that is faster.

    `is_first` is True if no multi-qubit gate precedes the run on its qubit.
    """
    non_diagonal_gates = [gate for gate in run if not gate.is_diagonal]
    if not is_first and [gate.name for gate in non_diagonal_gates] in ([], ["h"]):
        return run  # The Z rotations join a diagonal run, and the H a Walsh-Hadamard transform.
    axes: dict[int, str] = {}
    for gate in run:
        merge_gate_axes(gate, axes)
    return [Gate("fused", run[0].qubits, "".join(axes.values()), parts=tuple(run))]


def fuse_one_qubit_gates(gates: Sequence[Gate]) -> list[Gate]:
    """Return `gates` with each run of consecutive one-qubit gates on a qubit fused into one gate."""
    fused: list[Gate] = []
    runs: dict[int, list[Gate]] = defaultdict(list)
    entangled: set[int] = set()
    for gate in gates:
        if len(gate.qubits) == 1:
            runs[gate.qubits[0]].append(gate)
            continue
        for qubit in gate.qubits:
            if qubit in runs:
                fused += _fuse_run(runs.pop(qubit), qubit not in entangled)
        entangled.update(gate.qubits)
        fused.append(gate)
    for qubit, run in runs.items():
        fused += _fuse_run(run, qubit not in entangled)
    return fused


@lru_cache(maxsize=16)
def fuse_program_gates(program: Program) -> list[Gate]:
    """Return the gates of `program` after parity folding and one-qubit fusion."""
    return fuse_one_qubit_gates(fold_parities(program.gates))


@lru_cache(maxsize=16)
def select_overlap_gates(program: Program) -> list[Gate]:
    """Return the gates of `program` that affect <psi(x)|psi(y)>. Trailing gates that do not depend on the inputs
    cancel.
    """
    selected_gates = []
    axes: dict[int, str] = {}
    for gate in reversed(fold_parities(program.gates)):
        if (gate.angles and program.angles.is_varying[gate.slot]) or not commutes_with_axes(gate, axes):
            merge_gate_axes(gate, axes)
            selected_gates.append(gate)
    return selected_gates[::-1]
