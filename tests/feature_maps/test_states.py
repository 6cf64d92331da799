"""Quantum states as rows, compared with Qiskit's states."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from qiskit.circuit.library import efficient_su2, real_amplitudes
from qiskit.quantum_info import Pauli, SparsePauliOp, Statevector, random_density_matrix, random_statevector

import ketlearn
from ketlearn.backends import Simulator, Twin, to_qiskit
from ketlearn.datasets import classical_shadows, make_ground_states
from ketlearn.feature_maps import StateMap
from ketlearn.feature_maps.state_rows import pack_states
from ketlearn.kernels import QSVC, FidelityKernel, KernelSearch, PegasosQSVC, ProjectedKernel, QuantumFeatures
from ketlearn.variational import QuantumModel
from workloads.mock_ibm_service import make_chip

LABELS = ["IIX", "IYZ", "ZXY", "YII"]
PURE = [random_statevector(8, seed=seed) for seed in range(3)]
MIXED = [random_density_matrix(8, rank, seed=rank) for rank in (1, 3, 8)]
ANSATZ = efficient_su2(3, reps=1)
WEIGHTS = np.linspace(-2, 2, ANSATZ.num_parameters)

pytestmark = pytest.mark.filterwarnings("ignore::ketlearn.ConcentrationWarning")


def compute_expectations(states, circuit=None):
    evolved = [state.evolve(circuit.assign_parameters(WEIGHTS)) if circuit else state for state in states]
    return [[state.expectation_value(Pauli(label)).real for label in LABELS] for state in evolved]


@pytest.mark.parametrize("circuit", [None, ANSATZ])
@pytest.mark.parametrize(("representation", "tolerance"), [("pure", 1e-12), ("mixed", 1e-7), ("shadows", 0.15)])
def test_expectations_match_qiskit(representation, tolerance, circuit):
    states = MIXED if representation == "mixed" else PURE
    rows = classical_shadows(states, 10_000, random_state=0) if representation == "shadows" else states
    actual = QuantumFeatures(StateMap(circuit, WEIGHTS if circuit else None), LABELS).fit_transform(rows)
    assert_allclose(actual, compute_expectations(states, circuit), atol=tolerance)


def test_overlaps_match_inner_products():
    kernel, pure, mixed = FidelityKernel(StateMap()), np.array(PURE), np.array(MIXED)
    expected = np.abs(pure.conj() @ pure.T) ** 2
    assert_allclose(kernel(PURE), expected)
    assert_allclose(kernel(classical_shadows(PURE, 10_000, random_state=0)), expected, atol=0.08)
    assert_allclose(kernel(MIXED[:2], MIXED), np.einsum("aij,bji->ab", mixed[:2], mixed).real)
    assert_allclose(FidelityKernel(StateMap(), Twin(make_chip(), shots=None))(PURE), expected, atol=1e-6)
    assert_allclose(FidelityKernel(StateMap(), Simulator(shots=10**6))(MIXED), kernel(MIXED), atol=0.01)


@given(st.lists(st.sampled_from([0, 0, 1, -1, 1j, 0.3 - 2j]), min_size=8, max_size=8).filter(any))
def test_any_amplitudes_are_loaded_and_packing_is_idempotent(amplitudes):
    state = np.array(amplitudes) / np.linalg.norm(amplitudes)
    packed = pack_states([state])
    assert pack_states(packed) is packed
    assert Statevector(to_qiskit(StateMap().encode(packed))[0]).equiv(state)


def test_raw_feature_vector_matches_qiskit_before_and_after_save(tmp_path):
    library = pytest.importorskip("qiskit_machine_learning.circuit.library")
    loader, ansatz = library.raw_feature_vector(8), real_amplitudes(3, reps=3)
    X = np.array([[0, 0, -1, 0, 2, -3, 0, 4], [-5, 0, 0, 0, 0, 0, 0, 0], np.sin(np.arange(8)) * 1e6])
    model = QuantumModel(loader.compose(ansatz), loader.parameters, ansatz.parameters, LABELS)
    expected = compute_expectations([Statevector(loader.assign_parameters(row)) for row in X], ansatz)
    ketlearn.save(model, tmp_path / "model")
    for variant in (model, ketlearn.load(tmp_path / "model")):
        assert_allclose(variant(X, WEIGHTS), expected, atol=1e-12)
    with pytest.raises(ValueError, match="finite"):
        model(np.zeros((1, 8)), WEIGHTS)


@pytest.mark.parametrize(("name", "coupling"), [("ising", "ZZ"), ("cluster", "ZXZ")])
@pytest.mark.parametrize("n", [3, 4, 5])
def test_ground_states_have_the_lowest_energy(name, coupling, n):
    X, y, fields = make_ground_states(6, n, name, return_fields=True, random_state=0)
    assert ((fields > 1) == y).all()
    for state, field in zip(X, fields, strict=True):
        terms = [(coupling, np.arange(k, k + len(coupling)) % n, -1) for k in range(n)]
        matrix = SparsePauliOp.from_sparse_list(terms + [("X", [k], -field) for k in range(n)], n).to_matrix()
        assert_allclose(matrix @ state, np.linalg.eigvalsh(matrix)[0] * state, atol=1e-8)


@pytest.mark.parametrize("form", ["vectors", "matrices", "shadows"])
@pytest.mark.parametrize(
    "model",
    [
        QSVC(KernelSearch(feature_map=StateMap())),
        QSVC(ProjectedKernel(StateMap(), "scale", observables="neighbors")),
        PegasosQSVC(FidelityKernel(StateMap()), C=10, n_steps=500),
    ],
)
def test_classifiers_learn_ground_state_phases(model, form):
    X, y = make_ground_states(40, 4, margin=0.4, random_state=0)
    forms = {"vectors": 1j * X, "matrices": X[:, :, None] * X[:, None], "shadows": classical_shadows(X, 300, 0)}
    assert model.fit(forms[form][:25], y[:25]).score(forms[form][25:], y[25:]) > 0.9


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([[1, 0], [1, 1]], "Row 1 is no state vector"),
        ([[1, 0, 0]], "not 3"),
        ([[[1, 1], [0, 0]]], "Hermitian"),
        ([[[2, 0], [0, -1]]], "negative eigenvalue"),
        ([np.eye(2)], "trace"),
        (np.full((1, 2, 5, 2), 2), "measured bits"),
        ([[np.nan, 1]], "NaN"),
    ],
)
def test_invalid_states_raise(rows, message):
    with pytest.raises(ValueError, match=message):
        FidelityKernel(StateMap())(rows)


def test_unsupported_options_for_states_raise():
    with pytest.raises(ValueError, match="cannot be scaled"):
        QSVC(FidelityKernel(StateMap()), standardize=True).fit(PURE, [0, 1, 0])
    with pytest.raises(ValueError, match="only a ProjectedKernel"):
        FidelityKernel(StateMap(ANSATZ))(MIXED)
    with pytest.raises(ValueError, match="no more shots"):
        ProjectedKernel(StateMap(), backend=Simulator(shots=10))(classical_shadows(PURE, 5))


def test_explain_and_concentration_accept_states():
    kernel = FidelityKernel(StateMap())
    assert ketlearn.explain(kernel, MIXED).method == "given amplitudes"
    assert_allclose(ketlearn.kernels.concentration(kernel, PURE).mean, kernel(PURE)[np.triu_indices(3, 1)].mean())
