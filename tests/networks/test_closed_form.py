"""The closed form for commuting two-qubit gates on a product state."""

from itertools import combinations, product

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from qiskit.circuit import ParameterVector, QuantumCircuit
from qiskit.circuit.library import zz_feature_map
from qiskit.quantum_info import SparsePauliOp, Statevector

from ketlearn import ResourceError
from ketlearn.backends import Simulator
from ketlearn.circuits.program import Pauli
from ketlearn.feature_maps import as_feature_map


@given(st.integers(0, 2**31), st.sampled_from(["rzz", "rxx", "ryy", "cz", "cx", "cp"]))
def test_closed_form_matches_qiskit_for_every_two_qubit_string(run_with_method, seed, name):
    rng, x, circuit = np.random.default_rng(seed), ParameterVector("x", 4), QuantumCircuit(4)
    for qubit in range(4):
        circuit.u(x[qubit], *rng.normal(size=2), qubit)
    for _ in range(6):
        qubits = (int(rng.integers(2)), int(rng.integers(2, 4))) if name == "cx" else rng.choice(4, 2, False).tolist()
        parameters = [x[0] * rng.normal()]
        getattr(circuit, name)(*([] if name in ("cx", "cz") else parameters), *qubits)
    circuit.h(1)
    for qubit in range(4):
        circuit.u(*rng.normal(size=2), x[qubit], qubit)
    supports = [(), *combinations(range(4), 1), *combinations(range(4), 2), (3, 0)]
    paulis = [Pauli(qubits, "".join(axes)) for qubits in supports for axes in product("XYZ", repeat=len(qubits))]
    row = rng.normal(size=(1, 4))
    state = Statevector(circuit.assign_parameters(row[0]))
    expected = [
        state.expectation_value(SparsePauliOp.from_sparse_list([(p.axes, p.qubits, 1)], 4)).real for p in paulis
    ]
    actual = run_with_method(
        "closed form", lambda: Simulator().expectations(as_feature_map(circuit).encode(row), paulis)
    )
    assert_allclose(actual[0], expected, atol=1e-12)


def test_sixty_fully_coupled_qubits_match_analytic_values(rng):
    X = np.pi + rng.normal(size=(3, 60)) / 4
    actual = Simulator().expectations(as_feature_map(zz_feature_map(60, reps=1)).encode(X), [Pauli((0,), "X")])
    couplings = 2 * (np.pi - X[:, :1]) * (np.pi - X[:, 1:])
    assert_allclose(actual[:, 0], np.cos(2 * X[:, 0]) * np.cos(couplings).prod(axis=1), atol=1e-12)


def test_closed_form_rejects_two_entangling_layers(run_with_method):
    batch = as_feature_map(zz_feature_map(3, reps=2)).encode(np.ones((1, 3)))
    with pytest.raises(ResourceError):
        run_with_method("closed form", lambda: Simulator().expectations(batch, [Pauli((0,), "X")]))
