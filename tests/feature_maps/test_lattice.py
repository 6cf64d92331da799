"""LatticeMap, whose gates follow a device's coupling graph."""

from dataclasses import replace

import numpy as np
import pytest
from qiskit.transpiler import CouplingMap
from qiskit_ibm_runtime.fake_provider import FakeFez
from sklearn.base import clone

import ketlearn
from ketlearn.backends import Twin
from ketlearn.backends.device.experiments.layout import get_chip
from ketlearn.feature_maps import LatticeMap
from ketlearn.kernels import ProjectedKernel
from ketlearn.noise import DeviceNoise
from workloads.mock_ibm_service import make_chip


def get_two_qubit_edges(feature_map, width):
    circuit = feature_map.circuit(width).circuit
    return frozenset(tuple(circuit.find_bit(q).index for q in i.qubits) for i in circuit.data if len(i.qubits) == 2)


def test_every_gate_lies_on_a_working_coupler_and_needs_no_routing():
    noise = DeviceNoise.from_backend(FakeFez())
    device, feature_map = get_chip(noise), LatticeMap(noise, layers=1)
    for width in (2, 7, 30, 60, 100, 127, device.max_connected_qubits):
        qubits, edges = feature_map.qubits(width), get_two_qubit_edges(feature_map, width)
        assert len(edges) >= width - 1
        assert all(qubits[b] in device.neighbours[qubits[a]] for a, b in edges)
        assert device.find_embedding(width, edges, device.qubits, False), width
    with pytest.raises(ValueError, match=f"has {device.max_connected_qubits} that work"):
        feature_map.qubits(device.max_connected_qubits + 1)


def test_dead_coupler_is_excluded():
    noise = DeviceNoise.from_backend(make_chip(noisy=True))
    first, second = LatticeMap(noise).qubits(2)
    gates = tuple((*gate[:3], 1.0) if set(gate[1]) == {first, second} else gate for gate in noise.gates)
    feature_map = LatticeMap(replace(noise, gates=gates))
    assert {first, second} not in [
        {feature_map.qubits(3)[index] for index in edge} for edge in get_two_qubit_edges(feature_map, 3)
    ]


def test_backend_coupling_map_and_edge_list_give_equal_kernels(tmp_path, rng):
    backend, rows = make_chip(), rng.normal(size=(3, 5))
    expected = ProjectedKernel(LatticeMap(list(backend.coupling_map.get_edges())))(rows)
    for coupling in (backend, backend.coupling_map):
        ketlearn.save(kernel := ProjectedKernel(LatticeMap(coupling)), tmp_path / "kernel")
        for variant in (kernel, clone(kernel), ketlearn.load(tmp_path / "kernel")):
            assert np.allclose(variant(rows), expected)
    assert np.allclose(ProjectedKernel(LatticeMap(backend), backend=Twin(backend))(rows), expected)


@pytest.mark.parametrize("coupling", [None, "fez", [], [(0, 0)], [(0, 1.5)], [(0, 1), (2,)], [(-1, 0)], CouplingMap()])
def test_invalid_coupling_raises(coupling):
    with pytest.raises(ValueError, match="coupling must be"):
        LatticeMap(coupling).encode(np.ones((1, 2)))
