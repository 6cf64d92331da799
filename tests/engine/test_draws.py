"""Simulated shots behave like a device's: every evaluation is an independent draw, and a seeded program is
reproducible.
"""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import joblib
import networkx as nx
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from qiskit.circuit import Parameter, QuantumCircuit
from qiskit.quantum_info import SparsePauliOp
from sklearn.base import clone
from sklearn.model_selection import GridSearchCV

import ketlearn
from ketlearn import seeds
from ketlearn.backends import Device, Simulator, Twin, estimate_cost
from ketlearn.feature_maps import AlternatingMap, ProductMap, ZZMap
from ketlearn.graphs import EvolutionKernel
from ketlearn.kernels import QSVC, QSVR, FidelityKernel, FisherKernel, ProjectedKernel
from ketlearn.noise import AmplitudeDamping
from ketlearn.reservoirs import CircuitReservoir, NoiseInducedReservoir, ReservoirRegressor
from ketlearn.variational import QNNRegressor, QuantumModel, minimize_energy
from workloads.mock_ibm_service import make_chip

pytestmark = pytest.mark.filterwarnings("ignore:.*has no QubitProperties")

SHOTS, N_DRAWS = 20, 2000
ROW, OTHER_ROW = np.array([[0.4, 1.1]]), np.array([[0.7, 0.8]])
X = np.random.default_rng(0).normal(size=(12, 2))
BACKENDS = {
    "Simulator": lambda seed=0: Simulator(SHOTS, random_state=seed),
    "Twin": lambda seed=0: Twin(make_chip(), SHOTS, random_state=seed),
}


def build_entangling_circuit():
    """Return a circuit near a Bell state, whose two Z errors are strongly correlated, and its two parameters."""
    x, t = Parameter("x"), Parameter("t")
    circuit = QuantumCircuit(2)
    circuit.ry(x + 1, 0)
    circuit.cx(0, 1)
    circuit.ry(t, 1)
    return circuit, x, t


def build_quantum_model(backend):
    circuit, x, t = build_entangling_circuit()
    observables = [SparsePauliOp(["ZI", "IZ"]), SparsePauliOp(["ZI", "IZ", "XX"], [1, -1, 0.2])]
    return QuantumModel(circuit, [x], [t], observables, backend)


def make_repeated_pair_sampler(kernel):
    return lambda backend, n: kernel.set_params(backend=backend)(ROW.repeat(n, axis=0), OTHER_ROW)


def sample_bloch_vectors(backend, n):
    return ProjectedKernel(ZZMap(), backend=backend).readings(ROW.repeat(n, axis=0))


def sample_values_and_gradients(backend, n):
    values, jacobian = build_quantum_model(backend).value_and_jacobian(np.full((n, 1), 0.4), [0.3])
    return np.hstack([values, jacobian[..., 0]])


def sample_reservoir_sums(backend, n):
    circuit, _, t = build_entangling_circuit()
    reservoir = CircuitReservoir(circuit.assign_parameters({t: 0.3}), backend=backend)
    features = reservoir.run(np.full((n, 2, 1), 0.4))[0]
    return np.hstack([features.sum(axis=2), features[..., 0] - features[..., 1]])


SAMPLERS = {
    "fidelity": make_repeated_pair_sampler(FidelityKernel(ZZMap())),
    "swap test": make_repeated_pair_sampler(FidelityKernel(ZZMap(), protocol="swap")),
    "Fisher": make_repeated_pair_sampler(FisherKernel(AlternatingMap(layers=1))),
    "Bloch vectors": sample_bloch_vectors,
    "network": sample_values_and_gradients,
    "reservoir": sample_reservoir_sums,
}


def assert_same_distribution(simulated, measured):
    """Assert that the means and the standard deviations agree to within about four standard errors."""
    std, n = simulated.std(axis=0), len(measured)
    assert (std > 0).all()
    assert_allclose((measured.mean(axis=0) - simulated.mean(axis=0)) / std, 0, atol=4.2 / n**0.5)
    assert_allclose(np.log(measured.std(axis=0) / std), 0, atol=4.2 / (2 * n) ** 0.5)


@pytest.mark.parametrize("name", SAMPLERS)
def test_repeated_rows_match_device_mean_and_std(name):
    # Row by row, every entry of a Fisher kernel would share the noise of the one other row.
    pairwise = {"fisher_protocol": "pairwise"}
    measured = SAMPLERS[name](Device(make_chip(), SHOTS, **pairwise), 120)
    for backend in (BACKENDS["Simulator"](), BACKENDS["Twin"]().set_params(**pairwise)):
        assert_same_distribution(SAMPLERS[name](backend, N_DRAWS), measured)


@pytest.mark.parametrize("name", BACKENDS)
def test_strings_that_share_shots_have_the_variance_of_their_joint_outcome(name):
    # On cos(a)|00> + sin(a)|11> the two signs are equal in every shot.
    total, difference = build_quantum_model(BACKENDS[name]())(np.full((N_DRAWS, 1), 0.4), [0.0]).T
    assert total.std() == pytest.approx(2 * np.sin(1.4) / SHOTS**0.5, rel=0.06)
    assert difference.std() == pytest.approx(0.2 * np.cos(1.4) / SHOTS**0.5, rel=0.1)


def test_fitted_models_and_energies_match_device_mean_and_std():
    circuit, x, _ = build_entangling_circuit()
    qnn = QNNRegressor(build_quantum_model(None), max_epochs=20).fit(X[:, :1], X[:, 0])
    svr = QSVR(ProjectedKernel(ProductMap()), backend=Simulator(SHOTS, random_state=0)).fit(X[:, :1], X[:, 0])
    for model in (qnn, svr):
        simulated = model.set_params(backend=Simulator(SHOTS, random_state=0)).predict(np.zeros((N_DRAWS, 1)))
        assert_same_distribution(
            simulated, model.set_params(backend=Device(make_chip(), SHOTS)).predict(np.zeros((120, 1)))
        )

    def sample_energies(backend, n):
        """Return the history of `n` iterations whose step is negligible, so that each measures the same energy."""
        optimizer, hamiltonian = ketlearn.variational.Adam(1e-12), SparsePauliOp(["ZI", "IZ"])
        ansatz = circuit.assign_parameters({x: 0.4})
        return minimize_energy(hamiltonian, ansatz, optimizer, initial=[0.3], max_iterations=n, backend=backend).history

    assert_same_distribution(
        *(sample_energies(*run)["energy"] for run in ((BACKENDS["Simulator"](), 400), (Device(make_chip(), SHOTS), 40)))
    )


@pytest.mark.parametrize("name", BACKENDS)
def test_repeated_calls_draw_independently_and_reproducibly(name):
    def run_program():
        kernel = FidelityKernel(ProductMap(), BACKENDS[name]())
        return np.array([kernel([[np.pi / 4]], [[0.0]])[0, 0] for _ in range(150)])

    values = run_program()
    assert values.std() == pytest.approx(0.5 / SHOTS**0.5, rel=0.2)
    assert_array_equal(values, run_program())


@pytest.mark.parametrize("name", BACKENDS)
def test_a_model_cannot_memorise_shot_noise(name):
    rows = np.random.default_rng(0).integers(2, size=(300, 4)).astype(float)
    labels = rows.sum(axis=1) % 2
    backend = BACKENDS[name]().set_params(shots=100)
    model = QSVC(ProjectedKernel(ProductMap(scale=0.02), gamma=10), C=100, backend=backend).fit(rows, labels)
    assert model.score(rows, labels) == pytest.approx(0.5, abs=0.12)


def test_reservoir_redraws_shots_on_its_training_inputs():
    u, target = np.random.default_rng(0).uniform(size=(2, 30))
    reservoir = NoiseInducedReservoir(40, backend=Simulator(SHOTS, random_state=0))
    assert ReservoirRegressor(reservoir, washout=0, alpha=1e-9).fit(u, target).score(u, target) < 0.5


@pytest.mark.parametrize("feature", ["energy", "local"])
def test_equal_graphs_get_independent_shots(feature):
    graphs, kernel = [nx.path_graph(4)] * 400, EvolutionKernel(feature=feature, shots=SHOTS, random_state=0)
    first, second = (kernel.histograms(graphs).values for _ in range(2))
    assert len(np.unique(first, axis=0)) > 100
    assert not np.array_equal(first, second)
    assert_array_equal(clone(kernel).histograms(graphs).values, first)
    if feature == "energy":
        (exact,) = EvolutionKernel().histograms(graphs[:1]).values
        assert_allclose(first.mean(axis=0), exact, atol=0.02)
        assert_allclose(first.std(axis=0), np.sqrt(exact * (1 - exact) / SHOTS), rtol=0.15)


@pytest.mark.parametrize("name", BACKENDS)
def test_copies_continue_random_stream_and_clones_restart_it(name, tmp_path):
    kernel = FidelityKernel(ZZMap(), BACKENDS[name]())
    first = kernel(X)
    estimate_cost(kernel, X)
    ketlearn.save(kernel, tmp_path / "saved")
    copies = [ketlearn.load(tmp_path / "saved"), copy.deepcopy(kernel), pickle.loads(pickle.dumps(kernel))]
    second = kernel(X)
    assert not np.array_equal(first, second)
    for other in copies:
        assert_array_equal(other(X), second)
    assert_array_equal(clone(kernel)(X), first)


def test_budget_dry_run_does_not_advance_random_stream():
    def compute_gram(max_shots):
        simulated = FidelityKernel(ZZMap(), Simulator(SHOTS, random_state=0))
        return (simulated + 0 * FidelityKernel(ZZMap(), Device(make_chip(), 1, max_shots=max_shots)))(X[:3])

    assert_array_equal(compute_gram(1000), compute_gram(None))


def test_threads_do_not_change_a_seeded_program():
    def run_program(n_jobs):
        kernel = FidelityKernel(ZZMap(), Simulator(SHOTS, random_state=0))
        with joblib.parallel_config("threading"):
            search = GridSearchCV(QSVR(kernel), {"C": [1, 10]}, cv=2, n_jobs=n_jobs).fit(X, X[:, 0])
        with ThreadPoolExecutor(n_jobs) as pool:
            predictions = list(pool.map(search.predict, X[:, None]))
        return np.concatenate([search.cv_results_["mean_test_score"], *predictions])

    assert_array_equal(run_program(1), run_program(4))


def test_request_counters_stay_bounded_and_seeds_never_repeat(monkeypatch):
    monkeypatch.setattr(seeds, "_MAX_REQUEST_COUNT", 8)
    simulator = Simulator(random_state=0)
    assert len({simulator.next_seed(request % 20) for request in range(200)}) == 200
    assert len(pickle.dumps(simulator)) < 400


@pytest.mark.parametrize(
    ("function", "kernel"),
    [
        (lambda k: k, ProjectedKernel(ProductMap(), 2.0)),
        (lambda k: k**2, ProjectedKernel(ProductMap())),
        (lambda k: k**4, FidelityKernel(ProductMap())),
        (lambda k: (2 * k + 0.5) ** 3, FidelityKernel(ProductMap(), protocol="swap")),
        (lambda k: k.exp(4), FidelityKernel(ProductMap())),
        (lambda k: k.exp(3), FidelityKernel(ProductMap(), protocol="swap")),
        (lambda k: k**4, FidelityKernel(ProductMap(), mitigation=0.3)),
        (lambda k: k.exp(3), FidelityKernel(ProductMap(), mitigation=0.3)),
        (lambda k: clone(0.5 * (k + k)) ** 6, FidelityKernel(ProductMap())),
        (lambda k: clone(k + k).exp(3), FidelityKernel(ProductMap(), protocol="swap")),
        (lambda k: clone(k * k * k), FidelityKernel(ProductMap())),
    ],
)
def test_functions_of_sampled_kernels_are_unbiased(function, kernel):
    ((exact,),) = function(kernel.set_params(backend=None))(ROW, OTHER_ROW)
    sampled = function(kernel.set_params(backend=Simulator(SHOTS, random_state=0)))
    values = np.concatenate(
        [np.diag(sampled(ROW.repeat(400, axis=0), OTHER_ROW.repeat(400, axis=0))) for _ in range(5)]
    )
    assert values.mean() == pytest.approx(exact, abs=4 * values.std() / len(values) ** 0.5)


def test_a_projected_kernel_is_unbiased_on_a_device():
    kernel = ProjectedKernel(ProductMap())
    gram = kernel.set_params(backend=Device(make_chip(), SHOTS))(ROW.repeat(60, axis=0))
    assert_array_equal(np.diag(gram), 1)
    assert gram.mean() == pytest.approx(1, abs=0.05)


def test_projected_kernel_stays_bounded_with_few_shots_and_large_gamma():
    gram = ProjectedKernel(ProductMap(), 50, Simulator(4, random_state=0))(X.repeat(10, axis=0))
    assert 0 <= gram.min() <= gram.max() < 10


@pytest.mark.parametrize("noise", [None, AmplitudeDamping(0.01)])
def test_the_diagonal_of_a_centred_fisher_kernel_is_unbiased(noise):
    kernel = FisherKernel(AlternatingMap(layers=1), Simulator(noise=noise), centered=True)
    exact = kernel(ROW)[0, 0]
    sampled = kernel.set_params(backend__shots=4, backend__random_state=0)(ROW.repeat(300, axis=0))
    assert np.diag(sampled).mean() == pytest.approx(exact, abs=0.05)


def test_sampled_graph_kernel_is_unbiased():
    graphs = [nx.path_graph(4), nx.cycle_graph(4)]
    sampled = EvolutionKernel(shots=50, random_state=0)(graphs * 600).reshape(600, 2, 600, 2).mean(axis=(0, 2))
    assert_allclose(sampled, EvolutionKernel()(graphs), atol=0.005)
