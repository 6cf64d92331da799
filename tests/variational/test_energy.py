import numpy as np
import pytest
from qiskit.circuit import Parameter, QuantumCircuit
from qiskit.circuit.library import qaoa_ansatz
from qiskit.quantum_info import SparsePauliOp, Statevector

import ketlearn
from ketlearn.backends import Simulator
from ketlearn.backends.gradients import open_gradient_sampler
from ketlearn.datasets.io.hamiltonians import hydrogen, read_hamiltonian
from ketlearn.kernels import plan_training
from ketlearn.variational import GCANS, ICANS, SGDDS, Adam, QuantumModel, energy_ansatz, hardware_cost, minimize_energy
from tests.variational.test_gradients import draw_model

ISING = SparsePauliOp(["ZZ", "XI", "IX"], [-1, -1, -1])
ACCURACY = 1.6e-3


@pytest.mark.parametrize(("shots", "sampling"), [(None, "groups"), (None, "terms"), (3, "groups")])
def test_sampled_gradients_are_unbiased_and_report_their_variance(shots, sampling, rng):
    backend = Simulator(shots, random_state=0)
    model, X, theta = draw_model(5, 2, 5)
    cotangents, samples = rng.normal(size=(2, 3)), np.array([50, 200, 800])
    with open_gradient_sampler(backend, *model.lowered(), True, rng, sampling) as gradient_sampler:
        draws = [gradient_sampler.sample_gradient(X, theta, lambda _: cotangents, samples, draw) for draw in range(400)]
    gradients, variances = np.moveaxis(draws, 1, 0)
    assert np.all(np.abs(gradients.mean(axis=0) - model.gradient(X, theta, cotangents)) < gradients.std(axis=0) / 5)
    assert gradient_sampler.shots_spent == 400 * gradient_sampler.count_sample_shots(2, samples)
    if backend.shots is None:
        assert gradient_sampler.shots_spent == 400 * 2 * samples.sum()
        np.testing.assert_allclose(variances.mean(axis=0) / samples, gradients.var(axis=0), rtol=0.25)
    else:  # Whole repeats give at least the samples asked for.
        assert np.all(variances.mean(axis=0) / samples > 0.75 * gradients.var(axis=0))


def test_gcans_maximises_the_gain_for_each_shot():
    variance, best = np.array([1.0, 4.0, 9.0]), np.array([24, 48, 72])
    np.testing.assert_array_equal(GCANS().allocate(np.array([0.5, 0.5, 0]), variance, 1.0), best)

    def compute_gain(shots):
        return (0.5 * 0.5 - 0.5 * (variance / shots).sum()) / shots.sum()

    assert all(compute_gain(best) > compute_gain(best + step) for step in [*np.eye(3), *-np.eye(3)])


def test_icans_caps_samples_at_highest_gain_derivative():
    shots = ICANS().allocate(np.array([1.0, 0.1, 0.0]), np.array([5.0, 5.0, 0.0]), step=1.0, floor=1e-30)
    np.testing.assert_array_equal(shots, [10, 10, 1])


@pytest.mark.parametrize(
    ("counts", "printed", "tolerance"),
    [((123, 353, 1.4e7), (17926, 1.98), 2e-3), ((2325, 8301, 5.1e8), (5_968_000, 564.44), 1e-3)],
)
def test_hardware_cost_matches_published_table(counts, printed, tolerance):
    cost = hardware_cost(*counts)
    assert (cost.price(per_circuit=0.3, per_shot=0.00035), cost.seconds / 3600) == pytest.approx(printed, rel=tolerance)


def test_gcans_reaches_chemical_accuracy_on_hydrogen():
    result = minimize_energy(hydrogen(), target=-1.13727017 + ACCURACY, random_state=0)
    assert result.stopped_by == "target"
    assert Statevector(result.circuit).expectation_value(hydrogen()).real == pytest.approx(result.energy)
    assert len(result.history["energy"]) == result.n_iterations + 1
    assert result.cost.shots == result.shots


@pytest.mark.parametrize(
    ("optimizer", "backend", "expected_circuits"),
    [
        # ISING has 3 terms in 2 bases, and the ansatz has 4 weights. Each run takes 5 steps.
        (Adam(shots=100), None, 5 * 2 * 4 * 2),
        (Adam(shots=100, sampling="terms"), None, 5 * 2 * 4 * 3),
        (Adam(shots=2, sampling="terms"), None, 5 * 2 * 4 * 2),
        ("spsa", None, (5 * 2 + 1) * 2),
        ("spsa", Simulator(shots=10, random_state=0), (5 * 2 + 1) * 3),
    ],
)
def test_cost_counts_shifted_circuits(optimizer, backend, expected_circuits):
    result = minimize_energy(ISING, energy_ansatz(ISING, 2), optimizer, max_iterations=5, backend=backend)
    assert (result.cost.circuits, result.cost.shots) == (expected_circuits, result.shots)
    assert result.cost.seconds == pytest.approx(0.1 * expected_circuits + 0.0002 * result.shots)


def test_default_gcans_needs_20_times_fewer_shots_on_helium(data_directory):
    helium = read_hamiltonian(data_directory / "hamiltonians" / "he2plus_631g_tapered.txt")
    settings = {"target": -4.93025062 + ACCURACY, "random_state": 0}
    result, published = (minimize_energy(helium, optimizer=name, **settings) for name in ("gcans", "gcans-published"))
    assert (result.stopped_by, published.stopped_by) == ("target", "target")
    assert 20 * result.shots < published.shots
    assert Statevector(result.circuit).expectation_value(helium).real == pytest.approx(result.energy)
    icans_result = minimize_energy(
        helium, None, ICANS(sampling="terms"), max_iterations=published.n_iterations, **settings
    )
    assert icans_result.stopped_by == "max_iterations"


@pytest.mark.parametrize(("sampling", "variance"), [("groups", 0), ("terms", 2)])
def test_grouped_sampling_cancels_correlated_noise(sampling, variance, rng):
    """On cos|00> + sin|11>, ZI - IZ is 0 in every shot."""
    circuit = QuantumCircuit(2)
    circuit.ry(angle := Parameter("t"), 0)
    circuit.cx(0, 1)
    model = QuantumModel(circuit, [], [angle], [SparsePauliOp(["ZI", "IZ"], [1, -1])]).lowered()
    with open_gradient_sampler(Simulator(), *model, True, rng, sampling) as gradient_sampler:
        actual = gradient_sampler.sample_gradient(np.empty((1, 0)), np.zeros(1), np.ones_like, np.array([10**6]), 0)
    np.testing.assert_allclose(actual, [[0], [variance]], atol=0.02)


def test_short_run_from_good_start_reaches_chemical_accuracy():
    start = minimize_energy(ISING, optimizer="adam", max_iterations=100).weights
    assert minimize_energy(ISING, initial=start, max_iterations=50).energy < -(5**0.5) + ACCURACY


@pytest.mark.parametrize("optimizer", ["gCANS", "icans", "sgd-ds", "adam", Adam(shots=300)])
def test_every_optimiser_descends_on_a_complex_hamiltonian(optimizer):
    hamiltonian = SparsePauliOp(["XY", "ZI", "IY", "II"], [1, 0.5, 0.3, 7])
    target = np.linalg.eigvalsh(hamiltonian.to_matrix())[0] + 0.02
    assert minimize_energy(hamiltonian, optimizer=optimizer, target=target, random_state=0).stopped_by == "target"


@pytest.mark.parametrize("seed", range(3))
def test_shared_weights_shorten_the_default_step(seed):
    cut = SparsePauliOp(["ZZI", "IZZ", "ZIZ"])
    assert minimize_energy(cut, qaoa_ansatz(cut, 2), target=-0.98, random_state=seed).stopped_by == "target"


def test_sgd_ds_grows_its_shots():
    result = minimize_energy(SparsePauliOp("X"), optimizer=SGDDS(shots=10, growth=1.5), max_iterations=4)
    np.testing.assert_array_equal(np.diff(result.history["shots"]), 2 * 2 * np.array([10, 15, 22, 33]))


@pytest.mark.parametrize(
    ("optimizer", "shots"), [("gcans", None), ("gcans", 10), ("adam", 10)], ids=["weighted", "repeated", "fixed"]
)
def test_shots_never_exceed_max_shots(optimizer, shots):
    backend = Simulator(shots, random_state=0)
    result = minimize_energy(ISING, optimizer=optimizer, max_shots=50_000, backend=backend, random_state=0)
    assert (result.stopped_by, 25_000 < result.shots <= 50_000) == ("max_shots", True)
    assert Statevector(result.circuit).expectation_value(ISING).real < -2.1


def test_repeats_are_bounded_without_a_budget():
    result = minimize_energy(ISING, backend=Simulator(100, random_state=0))
    one_gradient = (1 + 2 * 8) * 3 * 100
    assert (result.stopped_by, result.shots <= (result.n_iterations + 1001) * one_gradient) == ("max_shots", True)
    assert Statevector(result.circuit).expectation_value(ISING).real == pytest.approx(-(5**0.5), abs=2e-3)


def test_default_run_converges_reproducibly_and_round_trips(tmp_path):
    first, second = (minimize_energy(ISING, random_state=1) for _ in range(2))
    assert (first.stopped_by, first.shots) == ("tol", second.shots)
    assert first.energy == pytest.approx(-(5**0.5), abs=1e-5)
    ketlearn.save(first, tmp_path / "run")
    assert ketlearn.load(tmp_path / "run").cost == first.cost
    assert minimize_energy(ISING, callback=lambda k, energy, weights: k == 2).n_iterations == 2


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"optimizer": GCANS(learning_rate=1.0)}, "below 2 / lipschitz"),
        ({"optimizer": ICANS(min_shots=1)}, "min_shots"),
        ({"optimizer": GCANS(sampling="words")}, "sampling"),
        ({"optimizer": "gcans-published", "backend": Simulator(10)}, "no shot count"),
        ({"initial": [1.0]}, "initial must be 8"),
        ({"ansatz": QuantumCircuit(2)}, "no weights"),
        ({"ansatz": "ry"}, "QuantumCircuit"),
    ],
)
def test_invalid_parameters_raise_value_error(settings, message):
    with pytest.raises(ValueError, match=message):
        minimize_energy(ISING, **settings)


def test_training_plan_includes_network_of_given_size():
    cheapest = plan_training(1000, 0.1, n_weights=50)[0]
    assert (cheapest.method, cheapest.executions) == ("qnn", pytest.approx(50_000))


def test_the_built_in_hydrogen_equals_the_file(data_directory):
    assert hydrogen().equiv(read_hamiltonian(data_directory / "hamiltonians" / "h2_sto3g.txt"), atol=1e-11)


@pytest.mark.parametrize(
    "text",
    [
        "# a comment\n-0.5 ZI\n+2.5e-1 XY  # another\n",
        "\ufeffMy molecule\r\n\r\ncoefficient;word\r\n-0,5;zi\r\n;\r\n0,25;xy\r\n",
        '"ZI","\u22120.5"\n"XY",".25"',
        "-0.5 * ZI\n+ 0.25 * XY",
    ],
)
def test_read_hamiltonian_accepts_common_file_variants(text, tmp_path):
    (tmp_path / "h.txt").write_text(text, encoding="utf-8")
    assert read_hamiltonian(tmp_path / "h.txt") == SparsePauliOp(["IZ", "YX"], [-0.5, 0.25])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no terms"),
        ("0.5 ZQ\n1 ZZ", "Line 1"),
        ("1 ZZ\nZZ", "Line 2"),
        ("1 ZZ\n1 Z", "1 letters"),
        ("1e999 Z", "large"),
        ("ZQ 0.5\nZZ 1", "Line 1"),
        ("1,ZQ\n1,ZZ", "Line 1"),
        ("Z 1j\nX 1", "Line 1"),
        ("0.5 XX\n1,000 ZZ", "decimal mark"),
    ],
)
def test_malformed_hamiltonian_file_raises_with_its_cause(text, message, tmp_path):
    (tmp_path / "h.txt").write_text(text)
    with pytest.raises(ValueError, match=message):
        read_hamiltonian(tmp_path / "h.txt")


def test_unbounded_run_stops_at_looser_default_tolerance():
    default, precise = (minimize_energy(ISING, tol=tol) for tol in (None, 1e-4))
    assert default.stopped_by == "tol"
    assert default.energy < -(5**0.5) + 1e-4
    assert default.shots < precise.shots / 1000
    assert minimize_energy(ISING, max_shots=1e14).shots == precise.shots
