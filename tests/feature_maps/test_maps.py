import itertools
import pickle

import numpy as np
import pytest
from numpy import cos, sin
from numpy.testing import assert_allclose
from qiskit.circuit.library import zz_feature_map
from qiskit.quantum_info import SparsePauliOp, Statevector
from scipy.linalg import expm
from sklearn.base import clone

from ketlearn import ResourceError
from ketlearn.backends import Simulator
from ketlearn.backends.simulator.methods.statevector.fisher_plan import plan_fisher
from ketlearn.circuits.program import Pauli
from ketlearn.feature_maps import (
    AlternatingMap,
    AmplitudeMap,
    BasisMap,
    HardwareEfficientMap,
    HeisenbergMap,
    IQPMap,
    ProductMap,
    QRACMap,
    TensorProductMap,
    ZZMap,
    as_feature_map,
)
from ketlearn.kernels import FidelityKernel, FisherKernel, ProjectedKernel
from tests import oracles

PUBLISHED_ENCODINGS = {
    "product": lambda a, b: np.pi * a * b,
    "shifted": lambda a, b: np.pi / 2 * (1 - a) * (1 - b),
    "exponential": lambda a, b: np.exp(np.abs(a - b) ** 2 / (8 / np.log(np.pi))),
    "secant": lambda a, b: np.pi / (3 * cos(a) * cos(b)),
    "cosine": lambda a, b: np.pi * cos(a) * cos(b),
}


def evaluate_table_4_1(p1, p2, p12):
    """Return four times each entry of Suzuki (2024), Table 4.1. The left letter is the qubit of x1."""
    s1, s2, s, c1, c2, c = sin(p1), sin(p2), sin(p12), cos(p1), cos(p2), cos(p12)
    return {
        "II": np.ones_like(s),
        "XI": s1 * (s2 * s**2 + s1 * c**2 + c2 * c1 * s),
        "YI": -s2 * c1 * s**2 - s1 * c1 * c**2 + c2 * s1**2 * s,
        "ZI": c1 * c,
        "IX": s2 * (s1 * s**2 + s2 * c**2 + c1 * c2 * s),
        "XX": s1**2 * s2**2 + s * c1 * c2 * (s1 + s2),
        "YX": -(s2**2) * s1 * c1 + s * c2 * (s1 * s2 - c1**2),
        "ZX": c * (-s1 * c2 * s + c1 * s2**2 + s2 * c2 * s),
        "IY": -s1 * c2 * s**2 - s2 * c2 * c**2 + c1 * s2**2 * s,
        "XY": -(s1**2) * s2 * c2 + s * c1 * (s1 * s2 - c2**2),
        "YY": s1 * c1 * s2 * c2 - s * (c2**2 * s1 + s2 * c1**2),
        "ZY": s2 * (-s1 * s * c - c2 * c1 * c + s2 * c * s),
        "IZ": c2 * c,
        "XZ": c * (-s2 * c1 * s + c2 * s1**2 + s1 * c1 * s),
        "YZ": s1 * (-s2 * s * c - c1 * c2 * c + s1 * c * s),
        "ZZ": c1 * c2,
    }


def compute_expectation(feature_map, X, letters):
    """Return the expectation value of the Pauli string `letters`, whose letter k acts on qubit k."""
    pauli = Pauli(tuple(k for k, a in enumerate(letters) if a != "I"), letters.replace("I", ""))
    return Simulator().expectations(feature_map.encode(X), [pauli])[:, 0]


@pytest.mark.parametrize("name", PUBLISHED_ENCODINGS)
def test_iqp_expectations_match_table_4_1(name, rng):
    X = rng.uniform(-1, 1, (6, 2))
    for letters, expected in evaluate_table_4_1(*X.T, PUBLISHED_ENCODINGS[name](*X.T)).items():
        assert_allclose(compute_expectation(IQPMap(name), X, letters), expected, atol=1e-12, err_msg=letters)


def test_user_encoding_functions_are_traced(rng):
    X = rng.uniform(-1, 1, (6, 2))
    feature_map = IQPMap(lambda a, b: np.sin(a) - b**2, single=lambda a: 2 * np.arctan(a))
    expected = evaluate_table_4_1(*(2 * np.arctan(X.T)), sin(X[:, 0]) - X[:, 1] ** 2)["YX"]
    for copy in (feature_map, clone(feature_map), pickle.loads(pickle.dumps(feature_map))):
        assert_allclose(compute_expectation(copy, X, "YX"), expected, atol=1e-12)
    with pytest.raises(ValueError, match="could not be traced"):
        IQPMap(lambda a, b: max(a, b)).encode(X)


@pytest.mark.parametrize("entanglement", ["full", "linear", "circular", "sca", "pairwise", [(0, 2), (3, 1)]])
@pytest.mark.parametrize("width", [4, 5])
def test_zz_map_matches_qiskit(entanglement, width, rng):
    X = rng.normal(size=(3, width))
    pattern = entanglement if isinstance(entanglement, str) else {1: [(k,) for k in range(width)], 2: entanglement}
    qiskit_map = as_feature_map(zz_feature_map(width, reps=3, entanglement=pattern))
    assert_allclose(
        FidelityKernel(ZZMap(3, entanglement, 0.4))(X),
        oracles.compute_fidelity_kernel(qiskit_map, 0.4 * X, 0.4 * X),
        atol=1e-10,
    )


def test_basis_map_encodes_bits_and_rejects_other_values():
    state = Simulator().states(BasisMap().encode(np.array([[1.0, 1, 0, 1, 0]])))[0]
    assert abs(state[11]) == pytest.approx(1)
    with pytest.raises(ValueError, match=r"0\.5"):
        FidelityKernel(BasisMap())([[0.5]])


@pytest.mark.parametrize("count", [2, 3])
def test_qrac_success_probability_is_optimal(count):
    bits = np.array(list(itertools.product([0.0, 1.0], repeat=count)))
    for k, axis in enumerate("ZXY"[:count]):
        success = (1 + (1 - 2 * bits[:, k]) * compute_expectation(QRACMap(count), bits, axis)) / 2
        assert_allclose(success, {2: 0.853553, 3: 0.788675}[count], atol=1e-6)


def test_product_map_matches_closed_form_on_301_qubits(rng):
    X = rng.normal(size=(4, 301)) / 20
    assert_allclose(FidelityKernel(ProductMap())(X), (cos(X[:, None] - X) ** 2).prod(axis=2), atol=1e-12)


def test_amplitude_map_copies_give_tensor_powers(rng):
    X = rng.normal(size=(4, 3))
    units = np.pad(X, ((0, 0), (0, 1))) / np.linalg.norm(X, axis=1)[:, None]
    assert_allclose(FidelityKernel(AmplitudeMap(3))(X, X[:2]), (units @ units[:2].T) ** 6)
    assert_allclose(Simulator().states(AmplitudeMap(2).encode(X))[1], np.kron(units[1], units[1]))
    for letters in ("XIZI", "YYIX", "IYII"):
        expected = [Statevector(np.kron(u, u)).expectation_value(SparsePauliOp(letters[::-1])).real for u in units]
        assert_allclose(compute_expectation(AmplitudeMap(2), X, letters), expected, atol=1e-12)
    with pytest.raises(ValueError, match="all zeros"):
        FidelityKernel(AmplitudeMap())([[0.0, 0.0]])


def test_heisenberg_approaches_the_exact_evolution():
    row = np.array([0.3, -0.5])
    terms = [(axis * 2, [j, j + 1], value) for j, value in enumerate(row) for axis in "XYZ"]
    initial_state = Simulator().states(HeisenbergMap().encode(np.zeros((1, 2))))[0]
    exact = expm(-0.7j * SparsePauliOp.from_sparse_list(terms, 3).to_matrix()) @ initial_state
    actual = Simulator().states(HeisenbergMap(steps=100, time=0.7).encode(row[None]))[0]
    assert abs(np.vdot(exact, actual)) == pytest.approx(1, abs=1e-4)


@pytest.mark.parametrize("layout", [AlternatingMap, HardwareEfficientMap, TensorProductMap])
@pytest.mark.parametrize("kernel", [FidelityKernel, ProjectedKernel, FisherKernel])
def test_every_column_affects_kernel_with_fewer_qubits(layout, kernel):
    X = np.vstack([np.zeros(7), np.eye(7)])
    assert (kernel(layout(n_qubits=3))(X)[0, 1:] < 1 - 1e-6).all()


def test_more_qubits_than_columns_scale_each_repeat():
    X = np.array([[0.3], [-0.2]])
    assert_allclose(FisherKernel(AlternatingMap(n_qubits=3))(X), FisherKernel(AlternatingMap())(X * [1, 2, 3]))


def test_alternating_map_light_cones_stay_small():
    plan = plan_fisher(AlternatingMap(4).encode(np.zeros((1, 50))).program)
    assert max(block.tape.width for block in plan.blocks) == 6
    assert sum(block.starts[-1] for block in plan.blocks) == 8168


@pytest.mark.parametrize(
    ("feature_map", "changes"),
    [
        (AlternatingMap(), {"layers": 3, "n_qubits": 2, "scale": 0.5, "weights": np.ones(12), "random_state": 1}),
        (ZZMap(), {"reps": 1, "entanglement": "linear", "scale": 0.5}),
        (IQPMap(), {"encoding": "cosine", "single": np.sin, "reps": 3, "entanglement": "full", "scale": 0.5}),
        (HeisenbergMap(), {"steps": 1, "time": 0.5, "scale": 0.5, "weights": np.arange(8), "random_state": 1}),
        (ProductMap(), {"axes": "yz", "scale": 0.5}),
        (AmplitudeMap(), {"copies": 2}),
    ],
)
def test_every_parameter_changes_the_kernel(feature_map, changes, rng):
    X, kernel = rng.normal(size=(3, 3)), FidelityKernel(feature_map)
    assert set(changes) == set(feature_map.get_params())
    for name, value in changes.items():
        assert not np.allclose(kernel(X), clone(kernel).set_params(**{f"feature_map__{name}": value})(X)), name
    for width in (1, 2):
        assert_allclose(kernel(X[:1, :width]), [[1]])


@pytest.mark.parametrize(
    "feature_map",
    [
        ZZMap(reps=0),
        ZZMap(entanglement="ring"),
        ZZMap(scale=np.nan),
        AlternatingMap(weights=[1]),
        ProductMap("w"),
        "zz",
    ],
)
def test_invalid_parameters_raise(feature_map):
    with pytest.raises(ValueError, match=r"must|needs"):
        FidelityKernel(feature_map)(np.ones((2, 2)))


@pytest.mark.parametrize(
    "feature_map", [ZZMap(), IQPMap(reps=10**8), AlternatingMap(n_qubits=10**8), HeisenbergMap(steps=10**8)]
)
def test_gate_count_above_limit_raises(feature_map):
    with pytest.raises(ResourceError, match="limit is 100,000"):
        feature_map.encode(np.zeros((1, 315)))


def test_amplitude_map_accepts_complex_rows(rng):
    rows = rng.normal(size=(3, 4, 2)).view(complex)[..., 0]
    states = [Statevector(np.kron(row, row) / np.vdot(row, row).real) for row in rows]
    batch, data = AmplitudeMap(copies=2).encode(rows), np.array([state.data for state in states])
    assert_allclose(Simulator().states(batch), data, atol=1e-12)
    assert_allclose(Simulator().overlaps(batch), np.abs(data.conj() @ data.T) ** 2, atol=1e-12)
    real = AmplitudeMap(copies=2).encode(rows.real)
    assert_allclose(Simulator().overlaps(real, batch), np.abs(Simulator().states(real) @ data.T) ** 2, atol=1e-12)
    actual = Simulator().expectations(batch, [Pauli((0, 1, 3), "YZY")])[:, 0]
    assert_allclose(actual, [state.expectation_value(SparsePauliOp("YIZY")).real for state in states], atol=1e-12)


@pytest.mark.parametrize(
    ("feature_map", "rows"),
    [
        (ZZMap(), [[1j]]),
        (BasisMap(), [[1j]]),
        (ZZMap().circuit(1), [[1j]]),
        (AlternatingMap(1, weights=[1j, 0]), [[1]]),
    ],
)
def test_real_maps_reject_complex_values(feature_map, rows):
    with pytest.raises(ValueError, match="real"):
        feature_map.encode(np.array(rows))
