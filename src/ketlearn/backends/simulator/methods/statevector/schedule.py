"""Order gates for the cache: into passes over few qubits, and within a pass into diagonal runs."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from ketlearn.circuits.fusion import commutes_with_axes, merge_gate_axes
from ketlearn.circuits.program import Gate
from ketlearn.engine.statevector.tape import BLOCK_QUBITS


def _find_flipped_qubits(gate: Gate) -> set[int]:
    """Return the qubits of `gate` that must vary within a cache-sized block of the state. On the others, it only reads
    a bit.
    """
    if gate.name in ("fused", "unitary"):
        return set(gate.qubits)
    return {qubit for qubit, axis in zip(gate.qubits, gate.axes, strict=True) if axis != "Z"}


def split_into_passes(
    gates: Sequence[Gate], qubits: Sequence[int], pinned: Sequence[int] = ()
) -> Iterator[tuple[list[int], list[Gate]]]:
    """Divide `gates` on `qubits` into at least one pass, which runs on one cache-sized block of the state at a time.
    Yield (qubits that vary within a block, gates) for each pass.

    Each block includes the `pinned` qubits. A pass takes every gate that fits and commutes with those deferred.
    """
    if len(qubits) <= BLOCK_QUBITS:
        yield list(qubits), list(gates)
        return
    while True:
        block_qubits = set(pinned)
        deferred_axes: dict[int, str] = {}
        pass_gates, deferred_gates = [], []
        for gate in gates:
            if (
                commutes_with_axes(gate, deferred_axes)
                and len(extended_qubits := block_qubits | _find_flipped_qubits(gate)) <= BLOCK_QUBITS
            ):
                block_qubits = extended_qubits
                pass_gates.append(gate)
            else:
                merge_gate_axes(gate, deferred_axes)
                deferred_gates.append(gate)
        block_qubits.update(
            [qubit for qubit in qubits if qubit not in block_qubits][: BLOCK_QUBITS - len(block_qubits)]
        )
        yield sorted(block_qubits), pass_gates
        if not deferred_gates:
            return
        gates = deferred_gates


def split_into_layers(gates: Sequence[Gate]) -> list[list[Gate]]:
    """Divide `gates` into layers that alternate between diagonal and non-diagonal, with each gate as early
    as possible.
    """
    level_by_qubit: dict[int, int] = defaultdict(int)
    layers: dict[int, list[Gate]] = defaultdict(list)
    for gate in gates:
        level = max([level_by_qubit[qubit] for qubit in gate.qubits])
        level += (level + (not gate.is_diagonal)) % 2
        for qubit in gate.qubits:
            level_by_qubit[qubit] = level
        layers[level].append(gate)
    return [layers[level] for level in sorted(layers)]
