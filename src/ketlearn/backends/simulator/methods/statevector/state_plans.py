"""Tapes for states, overlaps and expectations."""

from collections import defaultdict
from collections.abc import Sequence

from ketlearn.backends.simulator.method_protocol import cache_plan
from ketlearn.backends.simulator.methods.statevector.tape_selection import estimate_layout_costs, select_tape_writer
from ketlearn.backends.simulator.methods.statevector.tapes import AnyTape
from ketlearn.circuits.cones import (
    Cone,
    LightCones,
    check_statevector_width,
    compute_cone_union,
    group_cones,
    group_connected_gates,
    label_components,
)
from ketlearn.circuits.fusion import fuse_one_qubit_gates, fuse_program_gates, merge_gate_axes, select_overlap_gates
from ketlearn.circuits.program import Gate, Pauli, Program

# Components are packed up to this width: below it, a pass over the kernel matrix costs more than the product.
_PACKED_QUBITS = 4


def _plan_group_state(
    program: Program, gates: Sequence[Gate], qubits: Sequence[int], precision: str, has_many_rows: bool = False
) -> AnyTape:
    """Return an encoded circuit that outputs the state that `gates` of `program` prepare on `qubits`."""
    check_statevector_width(len(qubits), "the circuit")
    writer = select_tape_writer(program, [(gates, qubits)], precision, has_many_rows=has_many_rows)
    writer.add_state(gates, qubits)
    return writer.build_tape()


@cache_plan
def plan_state(program: Program, precision: str) -> AnyTape:
    """Return `program` encoded as instructions that output its full state, up to global phase, in `precision`."""
    return _plan_group_state(program, fuse_program_gates(program), range(program.n_qubits), precision)


@cache_plan
def plan_overlaps(program: Program, precision: str) -> list[AnyTape]:
    """Return an encoded circuit that outputs the state of each connected group of qubits of `program`. The product of
    the groups' overlaps is the overlap of the full states.
    """
    groups = group_connected_gates(
        fuse_one_qubit_gates(select_overlap_gates(program)), program.n_qubits, _PACKED_QUBITS
    )
    return [_plan_group_state(program, *group, precision, has_many_rows=True) for group in groups or [([], [0])]]


def _merge_light_cones(gates: Sequence[Gate], paulis: Sequence[Pauli], n_qubits: int) -> list[tuple[Cone, list[int]]]:
    """Return light cones in `gates` that cover the Pauli strings `paulis`, merged where that is cheaper to simulate.

    Each light cone comes with the indices in `paulis` of the Pauli strings that it covers.
    """
    indices_by_support: dict[tuple[int, ...], list[int]] = defaultdict(list)
    for index, pauli in enumerate(paulis):
        indices_by_support[pauli.qubits].append(index)

    light_cones, supports = LightCones(gates), list(indices_by_support.values())

    def find_cone(indices: list[int]) -> Cone:
        axes: dict[int, str] = {}
        for index in indices:
            merge_gate_axes(Gate("rotation", *paulis[index]), axes)
        return light_cones.compute_cone(list(axes), "".join(axes.values()))

    def merge_cones(members: list[tuple[Cone, list[int]]]) -> tuple[Cone, list[int]]:
        return compute_cone_union(cone for cone, _ in members), [index for _, indices in members for index in indices]

    groups = group_cones(enumerate(map(find_cone, supports)))
    labels = label_components((tuple(cone.qubits) for cone, _ in groups), n_qubits)
    cones_by_component: dict[int, list[tuple[Cone, list[int]]]] = defaultdict(list)
    for cone, members in groups:
        cones_by_component[labels[min(cone.qubits, default=0)]].append(
            (cone, [k for support_index in members for k in supports[support_index]])
        )

    def estimate_cost(members: list[tuple[Cone, list[int]]]) -> float:
        return min(
            estimate_layout_costs(
                [(len(cone.positions) + 1 + len(indices), len(cone.qubits)) for cone, indices in members]
            )
        )

    return [
        pair
        for separate_cones in cones_by_component.values()
        for pair in min(separate_cones, [merge_cones(separate_cones)], key=estimate_cost)
    ]


def find_covering_cones(program: Program, paulis: Sequence[Pauli]) -> list[tuple[list[Gate], list[int], list[int]]]:
    """Return light cones of `program` that cover `paulis`, each as (gates, qubits, indices of its strings
    in `paulis`).
    """
    gates = fuse_program_gates(program)
    cones = _merge_light_cones(gates, paulis, program.n_qubits)
    if program.has_initial_state:  # An initial state may entangle any qubits.
        full_cone = compute_cone_union(cone for cone, _ in cones)._replace(qubits=frozenset(range(program.n_qubits)))
        cones = [(full_cone, list(range(len(paulis))))]
    return [
        ([gates[position] for position in sorted(cone.positions)], sorted(cone.qubits), pauli_indices)
        for cone, pauli_indices in cones
    ]


@cache_plan
def plan_expectations(program: Program, paulis: tuple[Pauli, ...], precision: str) -> AnyTape:
    """Return an encoded circuit whose result k is the expectation value of `paulis[k]`, computed on its light cone in
    `program`.
    """
    cones = find_covering_cones(program, paulis)
    writer = select_tape_writer(program, [cone[:2] for cone in cones], precision)
    for gates, qubits, pauli_indices in cones:
        writer.add_state(gates, qubits)
        writer.add_expectations((paulis[k], k) for k in pauli_indices)
    return writer.build_tape(len(paulis))
