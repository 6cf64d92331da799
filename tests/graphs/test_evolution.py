"""Features against dense matrix exponentials, closed forms and published values."""

import math
from functools import reduce

import networkx as nx
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from qiskit import QuantumCircuit
from qiskit.quantum_info import Statevector
from scipy.linalg import expm
from scipy.spatial.distance import jensenshannon
from scipy.stats import binom

from ketlearn import ResourceError
from ketlearn.graphs import EvolutionKernel, Histograms, JensenShannonSimilarity, Rydberg

N = np.diag([0.0, 1.0])
Y = np.array([[0, -1j], [1j, 0]])
RAISE = np.array([[0.0, 0.0], [1.0, 0.0]])
PULSES, TIMES = (0.7, -0.4, 1.1, 0.5), (0.9, 0.3, 1.4)
VARIANTS = [
    {},
    {"feature": "excitations"},
    {"hamiltonian": "xy"},
    {"hamiltonian": "rydberg"},
    {"feature": "local"},
    {"feature": "local", "pulses": PULSES[:3], "times": TIMES[:2]},
    {"feature": "closed_form"},
]
SAMPLED_VARIANTS = [{"shots": 100, "random_state": 0}, {"feature": "local", "shots": 100, "random_state": 0}]


def build_kron_operator(n, factors):
    return reduce(np.kron, [factors.get(qubit, np.eye(2)) for qubit in reversed(range(n))])


def list_basis_bits(n):
    return np.arange(2**n)[:, None] >> np.arange(n) & 1


def compute_dense_probabilities(graph, hamiltonian, pulses, times, errors=(0, 0)):
    n = len(graph)
    energy = sum(graph.nodes[v].get("label", 0) * build_kron_operator(n, {v: N}) for v in graph)
    drive = sum(build_kron_operator(n, {v: Y}) for v in graph)
    for u, v, weight in graph.edges(data="weight", default=1):
        if hamiltonian == "ising":
            energy = energy + weight * build_kron_operator(n, {u: N, v: N})
        elif hamiltonian == "xy":
            energy = energy + weight * (
                build_kron_operator(n, {u: RAISE, v: RAISE.T}) + build_kron_operator(n, {u: RAISE.T, v: RAISE})
            )
    if isinstance(hamiltonian, Rydberg):
        for u, v in nx.complete_graph(n).edges:
            distance = math.dist(graph.nodes[u]["pos"], graph.nodes[v]["pos"])
            energy = energy + hamiltonian.c6 / distance**6 * build_kron_operator(n, {u: N, v: N})

    def build_pulse(angle):
        duration = 2 * abs(angle) / hamiltonian.omega if isinstance(hamiltonian, Rydberg) else 0
        return expm(-1j * (angle * drive + duration * energy))

    state = build_pulse(pulses[0])[:, 0]
    for time, angle in zip(times, pulses[1:], strict=True):
        state = build_pulse(angle) @ expm(-1j * time * energy) @ state
    confusion = np.array([[1 - errors[0], errors[1]], [errors[0], 1 - errors[1]]])
    return build_kron_operator(n, dict.fromkeys(graph, confusion)) @ np.abs(state) ** 2


def compute_circuit_probabilities(graph, pulses, times):
    circuit = QuantumCircuit(len(graph))
    circuit.ry(2 * pulses[0], range(len(graph)))
    for time, angle in zip(times, pulses[1:], strict=True):
        for u, v, weight in graph.edges(data="weight", default=1):
            circuit.cp(-time * weight, u, v)
        for v, label in graph.nodes(data="label", default=0):
            circuit.p(-time * label, v)
        circuit.ry(2 * angle, range(len(graph)))
    return Statevector(circuit).probabilities()


def compute_energies(graph):
    bits = list_basis_bits(len(graph))
    return sum((w * bits[:, u] * bits[:, v] for u, v, w in graph.edges(data="weight", default=1)), 0 * bits[:, 0])


def bin_linearly(values, masses, bins):
    return np.maximum(1 - np.abs(np.asarray(values)[:, None] - np.arange(*bins)), 0).T @ masses


def add_random_labels_and_weights(graph, seed, weights=(1, 2, -1)):
    rng = np.random.default_rng(seed)
    graph = graph.copy()
    for v in graph:
        graph.nodes[v]["label"] = rng.choice([0, 0.6, 2]).item()
    for edge in graph.edges:
        graph.edges[edge]["weight"] = rng.choice(weights).item()
    return graph


def permute_nodes(graph, seed):
    rng = np.random.default_rng(seed)
    names = dict(zip(graph, map(str, rng.permutation(len(graph))), strict=True))
    other = nx.Graph()
    other.add_nodes_from(sorted((names[v], attributes) for v, attributes in graph.nodes(data=True)))
    other.add_edges_from((names[v], names[u], attributes) for u, v, attributes in graph.edges(data=True))
    return other


def compute_divergence(kernel, first, second):
    return -math.log(kernel([first, second])[0, 1])


def test_histograms_and_divergences_match_reference_values():
    path, triangles = nx.path_graph(3), nx.disjoint_union(nx.cycle_graph(3), nx.cycle_graph(3))
    ising, xy, closed = EvolutionKernel(), EvolutionKernel("xy"), EvolutionKernel(feature="closed_form")
    np.testing.assert_allclose(ising.histograms([path]).values[0], [0.45723709, 0.32033586, 0.22242705], atol=1e-8)
    np.testing.assert_allclose(xy.histograms([path]).values[0], [0.49636198, 0.24073438, 0.26290364], atol=1e-8)
    np.testing.assert_allclose(closed.histograms([nx.path_graph(4)]).values[0], [2 / 3, 4 / 15, 1 / 15])
    assert compute_divergence(closed, nx.path_graph(4), nx.star_graph(3)) == pytest.approx(0.00649980, abs=1e-8)
    assert compute_divergence(closed, nx.cycle_graph(6), triangles) == pytest.approx(0, abs=1e-14)
    assert compute_divergence(ising, nx.cycle_graph(6), triangles) == pytest.approx(0.01951195, abs=1e-8)


@pytest.mark.parametrize("hamiltonian", ["ising", "xy", Rydberg(omega=5.0, c6=5420158.53)])
@pytest.mark.parametrize(("n", "errors"), [(1, (0, 0)), (4, (0.05, 0.2)), (7, (0, 0))])
def test_histograms_agree_with_expm(hamiltonian, n, errors):
    graph = add_random_labels_and_weights(nx.gnp_random_graph(n, 0.5, seed=n), n)
    nx.set_node_attributes(graph, {v: (7.5 * (v % 3), 8.0 * (v // 3) + v / 4) for v in graph}, "pos")
    expected = compute_dense_probabilities(graph, hamiltonian, PULSES, TIMES, errors)
    for feature, values in ("energy", compute_energies(graph)), ("excitations", list_basis_bits(n).sum(axis=1)):
        actual = EvolutionKernel(hamiltonian, PULSES, TIMES, feature=feature, detection_errors=errors).histograms(
            [graph]
        )
        np.testing.assert_allclose(actual.values[0], bin_linearly(values, expected, actual.bins), atol=1e-11)


@pytest.mark.parametrize("n", [8, 11, 13, 14])
def test_wide_ising_with_real_weights_agrees_with_qiskit(n):
    graph = add_random_labels_and_weights(nx.connected_watts_strogatz_graph(n, 4, 0.5, seed=n), n, (0.37, 1.0, -1.6))
    actual = EvolutionKernel(pulses=PULSES, times=TIMES, bin_width=0.5).histograms([graph])
    expected = bin_linearly(
        compute_energies(graph) / 0.5, compute_circuit_probabilities(graph, PULSES, TIMES), actual.bins
    )
    np.testing.assert_allclose(actual.values[0], expected, atol=1e-12)


def test_pulse_of_half_pi_loses_no_accuracy():
    graph, pulses = nx.cycle_graph(13), (0.4, math.pi / 2)
    actual = EvolutionKernel(pulses=pulses).histograms([graph])
    expected = bin_linearly(compute_energies(graph), compute_circuit_probabilities(graph, pulses, (1.0,)), actual.bins)
    np.testing.assert_allclose(actual.values[0], expected, atol=1e-13)


def compute_local_histogram(graph, probabilities):
    bits = list_basis_bits(len(graph))
    means = probabilities @ bits, [probabilities @ (bits[:, u] * bits[:, v]) for u, v in graph.edges]
    return np.concatenate([bin_linearly(32 * np.array(m), np.ones(len(m)), (0, 33)) for m in means])


@given(depth=st.integers(1, 3), seed=st.integers(0, 999), density=st.sampled_from([0.15, 0.25, 0.7]))
def test_light_cones_equal_full_state(depth, seed, density):
    graph = add_random_labels_and_weights(nx.gnp_random_graph(10, density, seed=seed), seed, (1, 1, 0.4))
    pulses, times = PULSES[: depth + 1], TIMES[:depth]
    actual = EvolutionKernel(pulses=pulses, times=times, feature="local").histograms([graph]).values[0]
    np.testing.assert_allclose(
        actual, compute_local_histogram(graph, compute_circuit_probabilities(graph, pulses, times)), atol=1e-10
    )


@pytest.mark.parametrize("depth", [1, 2])
def test_local_features_with_detection_errors_match_dense_simulation(depth):
    graph, sequence, errors = (
        add_random_labels_and_weights(nx.house_graph(), 0),
        (PULSES[: depth + 1], TIMES[:depth]),
        (0.05, 0.1),
    )
    actual = EvolutionKernel("ising", *sequence, feature="local", detection_errors=errors).histograms([graph])
    expected = compute_local_histogram(graph, compute_dense_probabilities(graph, "ising", *sequence, errors))
    np.testing.assert_allclose(actual.values[0], expected, atol=1e-10)


def test_a_long_ring_has_the_local_features_of_a_short_one():
    short, long = EvolutionKernel("ising", PULSES, TIMES, feature="local").histograms(map(nx.cycle_graph, (9, 900)))[0]
    np.testing.assert_allclose(long, 100 * short)


def test_closed_form_is_the_spectrum_of_the_excitation_number():
    graph = add_random_labels_and_weights(nx.house_graph(), 1)
    nx.set_node_attributes(graph, {v: v % 2 for v in graph}, "label")
    instants = np.arange(32) * 2 * math.pi / 32
    signal = [
        compute_circuit_probabilities(graph, (0.6, -0.6), (t,)) @ list_basis_bits(5).sum(axis=1) for t in instants
    ]
    magnitudes = np.abs(np.fft.rfft(signal))
    actual = EvolutionKernel(pulses=(0.6, -0.6), feature="closed_form").histograms([graph])
    np.testing.assert_allclose(actual.on((0, 16))[0], magnitudes / magnitudes.sum(), atol=1e-12)


def test_closed_form_matches_binomial_on_large_complete_graph():
    (actual,) = EvolutionKernel(feature="closed_form").histograms([nx.complete_graph(150)]).values
    np.testing.assert_allclose(actual[1:], binom.pmf(np.arange(1, 150), 149, 0.5) / 3, atol=1e-14)


@pytest.mark.parametrize("params", VARIANTS, ids=str)
def test_histograms_are_independent_of_node_order_and_batch(params):
    graphs = [add_random_labels_and_weights(nx.gnp_random_graph(8, 0.35, seed=seed), seed, (1, 2)) for seed in range(4)]
    graphs += [nx.frucht_graph(), nx.petersen_graph(), nx.balanced_tree(2, 2)]
    kernel = EvolutionKernel(**params)
    batch_histograms = kernel.histograms(graphs)
    for seed, (graph, row) in enumerate(zip(graphs, batch_histograms.on(batch_histograms.bins), strict=True)):
        np.testing.assert_allclose(
            kernel.histograms([permute_nodes(graph, seed)]).on(batch_histograms.bins)[0], row, atol=1e-10
        )


@pytest.mark.parametrize("params", VARIANTS, ids=str)
def test_weights_and_labels_change_kernel_values(params):
    unlabelled, heavy, carbon, oxygen = (nx.cycle_graph(3) for _ in range(4))
    heavy.edges[0, 1]["weight"] = 5
    carbon.nodes[0]["label"], oxygen.nodes[0]["label"] = "C", "O"
    gram = EvolutionKernel(**params)([unlabelled, heavy, carbon, oxygen])
    assert gram[np.triu_indices(4, 1)].max() < 1 - 1e-7
    assert EvolutionKernel(**params, fields={"N": 1.0})([unlabelled, carbon])[0, 1] == pytest.approx(1)


@pytest.mark.parametrize("params", VARIANTS + SAMPLED_VARIANTS, ids=str)
def test_empty_and_edgeless_graphs_give_finite_kernel(params):
    kernel = EvolutionKernel(**params)
    for graphs in [nx.empty_graph(0)], [nx.empty_graph(1)], [nx.empty_graph(0), nx.empty_graph(40), nx.path_graph(2)]:
        gram = kernel(graphs)
        assert np.isfinite(gram).all()
        assert (np.diag(gram) == 1).all()


def test_parallel_edges_add_and_a_loop_is_a_field():
    simple = nx.Graph([(0, 1, {"weight": 2}), (1, 2)])
    simple.nodes[2]["label"] = 0.7
    multi = nx.MultiGraph([(0, 1), (0, 1), (1, 2), (2, 2, {"weight": 0.7})])
    np.testing.assert_allclose(*EvolutionKernel().histograms([simple, multi]).values)


def test_computed_layout_of_an_edge_is_the_spacing():
    positioned = nx.path_graph(2)
    nx.set_node_attributes(positioned, {0: (0, 0), 1: (0, 6.5)}, "pos")
    kernel = EvolutionKernel(Rydberg(spacing=6.5), pulses=(0.66 * math.pi,), times=(), feature="excitations")
    np.testing.assert_allclose(*kernel.histograms([positioned, nx.path_graph(2)]).values, atol=1e-12)


def test_kernel_is_the_exponential_of_scipy_s_divergence():
    graphs = [add_random_labels_and_weights(nx.gnp_random_graph(n, 0.5, seed=n), n) for n in (3, 9, 4, 5, 9, 7)]
    kernel = EvolutionKernel(mu=2.5)
    rows = kernel.histograms(graphs).values
    expected = np.exp(-2.5 * jensenshannon(rows[:, None], rows[None], axis=2) ** 2)
    np.testing.assert_allclose(kernel(graphs), expected, atol=1e-12)
    np.testing.assert_allclose(kernel(graphs[:1], graphs[1:]), expected[:1, 1:], atol=1e-12)


def test_kernel_on_counts_is_positive(rng):
    gram = JensenShannonSimilarity().exp(0.1)(rng.poisson(rng.uniform(0, 5, (150, 1)), (150, 20)))
    assert np.linalg.eigvalsh(gram).min() > -1e-10


def test_mass_outside_bins_goes_to_last_column():
    assert Histograms(np.array([[1.0, 2, 3, 4]]), -1).on((0, 2)).tolist() == [[2, 3, 5]]


def test_shots_have_binomial_noise_that_differs_between_graphs():
    graphs = [nx.Graph([(0, 1, {"weight": 1})]) for _ in range(300)]
    for index, graph in enumerate(graphs):
        graph.nodes[0]["label"] = index * 1e-6
    exact = EvolutionKernel().histograms(graphs).values[0, 1]
    observed = EvolutionKernel(shots=100, random_state=0).histograms(graphs).values[:, 1]
    assert observed.mean() == pytest.approx(exact, abs=0.01)
    assert observed.std() == pytest.approx(math.sqrt(exact * (1 - exact) / 100), rel=0.15)


def test_kernel_is_independent_of_n_jobs():
    graphs = [nx.random_labeled_tree(16, seed=seed) for seed in range(12)]
    assert (EvolutionKernel(n_jobs=1)(graphs) == EvolutionKernel(n_jobs=3)(graphs)).all()


def make_weighted_edge(weight):
    return nx.Graph([(0, 1, {"weight": weight})])


@pytest.mark.parametrize(
    ("params", "graph", "message"),
    [
        ({}, nx.path_graph(25), "position 1 has 25 interacting nodes.*local"),
        ({"max_qubits": 60}, nx.path_graph(50), "position 1, on 50 qubits, needs"),
        ({"feature": "local", "pulses": PULSES, "times": TIMES}, nx.star_graph(30), "position 1 has a light cone"),
        ({}, make_weighted_edge(1e5), "position 1 spans.*bin_width"),
        ({"feature": "closed_form"}, make_weighted_edge(1e30), "position 1 spans"),
        ({"hamiltonian": "xy", "feature": "excitations"}, make_weighted_edge(1e5), "position 1 accumulates a phase"),
    ],
)
def test_graph_above_limit_is_named_in_resource_error(params, graph, message):
    with pytest.raises(ResourceError, match=message):
        EvolutionKernel(**params)([nx.path_graph(3), graph])


@pytest.mark.parametrize(
    ("params", "graphs", "message"),
    [
        ({}, nx.path_graph(3), r"\[graph\]"),
        ({}, [], "at least one"),
        ({}, [np.eye(2)], "not a NetworkX graph"),
        ({}, [nx.DiGraph([(0, 1)])], "directed"),
        ({}, [make_weighted_edge("2")], "weight of edge"),
        ({}, [make_weighted_edge(math.nan)], "weight of edge"),
        ({"hamiltonian": "rydberg"}, [make_weighted_edge(-1)], "only repel"),
        ({"hamiltonian": "rydberg"}, [nx.random_geometric_graph(5, 0.5, seed=0)], "micrometres"),
        ({"hamiltonian": "heisenberg"}, [make_weighted_edge(1)], "hamiltonian must be"),
        ({"pulses": (0.1,)}, [make_weighted_edge(1)], "need 2 pulses"),
        ({"times": 1.0}, [make_weighted_edge(1)], "sequence"),
        ({"hamiltonian": "xy", "feature": "local"}, [make_weighted_edge(1)], "ising"),
        ({"feature": "closed_form", "shots": 10}, [make_weighted_edge(1)], "no shots"),
        ({"feature": "closed_form", "pulses": PULSES, "times": TIMES}, [make_weighted_edge(1)], "depth 3"),
        ({"detection_errors": (0.1, 2)}, [make_weighted_edge(1)], "detection_errors"),
    ],
)
def test_invalid_input_raises_value_error(params, graphs, message):
    with pytest.raises(ValueError, match=message):
        EvolutionKernel(**params)(graphs)
