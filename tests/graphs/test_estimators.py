import pickle

import networkx as nx
import numpy as np
import pytest
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.kernel_ridge import KernelRidge
from sklearn.model_selection import LeaveOneOut, cross_val_predict, cross_val_score
from sklearn.utils.estimator_checks import check_estimator

import ketlearn
from ketlearn.datasets import UnseenCategoryWarning
from ketlearn.graphs import GraphClassifier, GraphRegressor, Rydberg
from ketlearn.graphs.divergence import compute_jensen_shannon
from ketlearn.graphs.tuning import compute_leave_one_out_error


def make_rings_and_triangles(counts):
    """The two classes have the same sizes and degrees."""
    graphs = [g for k in counts for g in (nx.cycle_graph(3 * k), nx.disjoint_union_all([nx.cycle_graph(3)] * k))]
    return graphs, np.array(["ring", "triangles"] * len(counts))


@pytest.mark.parametrize(
    "params",
    [
        {},
        {"hamiltonian": "xy"},
        {"hamiltonian": Rydberg(spacing=8.0), "depth": 1},
        {"shots": 2000},
        {"feature": "local"},
    ],
    ids=str,
)
def test_classifier_separates_graphs_of_equal_degrees_and_round_trips(params, tmp_path):
    graphs, y = make_rings_and_triangles([2, 3] * 5)
    model = GraphClassifier(n_trials=4, **params).fit(graphs, y)
    assert model.score(graphs, y) == 1
    ketlearn.save(model, tmp_path / "model.ketlearn")
    copies = ketlearn.load(tmp_path / "model.ketlearn"), pickle.loads(pickle.dumps(model))
    expected = model.predict_proba(graphs)  # With shots, each of the three goes on to the same next draw.
    for copy in copies:
        assert (copy.predict_proba(graphs) == expected).all()


def test_closed_form_feature_depends_only_on_degrees():
    graphs, y = make_rings_and_triangles([2, 3] * 5)
    assert GraphClassifier(feature="closed_form", n_trials=4).fit(graphs, y).score(graphs, y) == 0.5


@pytest.mark.parametrize(
    ("largest", "expected"),
    [(nx.path_graph(16), ("energy", 2)), (nx.path_graph(500), ("local", 2)), (nx.complete_graph(40), ("local", 1))],
)
def test_auto_feature_and_depth_depend_on_largest_graph(largest, expected):
    kernel = GraphClassifier(n_trials=1).fit([nx.path_graph(3), largest] * 2, [0, 1] * 2).kernel_
    assert (kernel.feature, len(kernel.times)) == expected


def test_larger_graph_is_predicted_or_named_in_resource_error():
    model = GraphClassifier(n_trials=1).fit(*make_rings_and_triangles([2, 3]))
    assert np.isfinite(model.decision_function([nx.complete_graph(17)])).all()
    with pytest.raises(ketlearn.ResourceError, match=r"position 1 \(huge\)"):
        model.predict([nx.path_graph(2), nx.Graph(nx.path_graph(40), name="huge")])


@pytest.mark.parametrize("names", [("C", "N"), (6, 7), (0.25, 1e4)])
def test_labels_alone_can_be_learnt(names):
    graphs = [nx.path_graph(8) for _ in range(16)]
    for index, graph in enumerate(graphs):
        nx.set_node_attributes(graph, {v: names[v < index % 2 * 3] for v in graph}, "label")
    model = GraphClassifier(n_trials=4).fit(graphs, [0, 1] * 8)
    assert model.score(graphs, [0, 1] * 8) == 1
    with pytest.raises(ValueError, match='position 1 has a node with no "label"'):
        model.predict([graphs[0], nx.path_graph(8)])


def make_labelled_path(labels):
    graph = nx.path_graph(len(labels))
    nx.set_node_attributes(graph, dict(enumerate(labels)), "label")
    return graph


@pytest.mark.filterwarnings("error::ketlearn.datasets.UnseenCategoryWarning")
@pytest.mark.parametrize(
    ("estimator_class", "method"), [(GraphClassifier, "decision_function"), (GraphRegressor, "predict")]
)
def test_unseen_label_gets_mean_training_field_and_warns(estimator_class, method, tmp_path):
    graphs = [make_labelled_path(labels) for labels in ("CCCC", "NNCC") * 6]
    ketlearn.save(estimator_class(n_trials=4).fit(graphs, [0, 1] * 6), tmp_path / "model")
    model = ketlearn.load(tmp_path / "model")
    seen_outputs = getattr(model, method)(graphs[:2])
    with pytest.warns(UnseenCategoryWarning, match=r"node labels \['S'\]"):
        outputs = getattr(model, method)([*graphs[:2], make_labelled_path("SSSS")])
    np.testing.assert_allclose(outputs[:2], seen_outputs)

    # A quarter of the training nodes are "N", and the field of "C" is 0.
    mean_field_kernel = clone(model.kernel_).set_params(fields={"S": model.kernel_.fields["N"] / 4})
    histograms = mean_field_kernel.histograms([make_labelled_path("SSSS")])
    expected = getattr(model.svm_, method)(histograms.on(model.bins_))
    if estimator_class is GraphRegressor:
        expected = expected * model.spread_ + model.centre_
    np.testing.assert_allclose(outputs[2:], expected)
    assert outputs[2] != pytest.approx(outputs[0], abs=1e-3)

    model.label_frequencies_ = {}  # Release 0.2 saved models without it.
    np.testing.assert_allclose(getattr(model, method)(graphs[:2]), seen_outputs)


@pytest.mark.filterwarnings("error::ketlearn.datasets.UnseenCategoryWarning")
@pytest.mark.parametrize("training_labels", [(0.5, 1.5, 2.5), (None, None, None)])
def test_new_label_does_not_warn_unless_training_labels_are_categories(training_labels):
    graphs = [make_labelled_path(training_labels[:size]) for size in (2, 3) * 3]
    model = GraphRegressor(n_trials=1).fit(graphs, [0, 1] * 3)
    assert np.isfinite(model.predict([make_labelled_path((0.7, 9.1))])).all()


def test_units_of_weight_and_target_do_not_matter(rng):
    weights, predictions = rng.uniform(1, 3, 30), []
    for unit in 1, 1024:
        graphs = [nx.Graph([(0, 1, {"weight": unit}), (1, 2, {"weight": unit * w})]) for w in weights]
        model = GraphRegressor(n_trials=6).fit(graphs[:20], unit * weights[:20])
        predictions.append(model.predict(graphs[20:]) / unit)
    np.testing.assert_allclose(*predictions, rtol=1e-3)
    np.testing.assert_allclose(predictions[0], weights[20:], atol=0.2)
    with pytest.raises(ValueError, match='position 1 has no edge with a "weight"'):
        model.predict([nx.empty_graph(3), nx.path_graph(3)])


def test_pulse_search_improves_on_initial_point_and_is_seeded():
    graphs = [nx.gnm_random_graph(8, 12, seed=seed) for seed in range(40)]
    y = [nx.transitivity(graph) for graph in graphs]
    first, second = (GraphRegressor(n_trials=12).fit(graphs, y).trial_errors_ for _ in range(2))
    assert first.min() < first[0]
    assert (first == second).all()


def test_random_labels_are_not_learnt_under_cross_validation(rng):
    graphs = [nx.gnp_random_graph(7, 0.5, seed=seed) for seed in range(120)]
    assert cross_val_score(GraphClassifier(n_trials=6), graphs, rng.integers(2, size=120), cv=3).mean() < 0.62


def test_search_objective_is_leave_one_out_ridge(rng):
    divergences, y = compute_jensen_shannon(rng.dirichlet(np.ones(5), 12)), rng.normal(size=12)
    gram, y = np.exp(-divergences / divergences.mean()), y - y.mean()
    predicted = cross_val_predict(KernelRidge(0.5, kernel="precomputed"), gram, y, cv=LeaveOneOut())
    assert compute_leave_one_out_error(divergences, y[:, None]) == pytest.approx(((predicted - y) ** 2).sum() / (y @ y))


@pytest.mark.filterwarnings("ignore:invalid value encountered in cast")
@pytest.mark.parametrize("estimator_class", [GraphClassifier, GraphRegressor])
def test_estimator_follows_scikit_learn_conventions(estimator_class):
    # scikit-learn's data checks pass arrays of numbers, so it skips them for an estimator that takes none.
    with pytest.warns(UserWarning, match="Can't test"):
        check_estimator(estimator_class())
    graphs = [nx.path_graph(3)] * 4
    with pytest.raises(NotFittedError):
        estimator_class().predict(graphs)
    with pytest.raises(ValueError, match="4 graphs, but 2 targets"):
        estimator_class().fit(graphs, [0, 1])
    with pytest.raises(ValueError, match="NaN"):
        estimator_class().fit(graphs, [0, 1, 1, np.nan])
    model = estimator_class(n_trials=5)
    assert model.fit(graphs, [0, 1, 0, 1]).get_params() == estimator_class(n_trials=5).get_params()
    assert not hasattr(clone(model), "kernel_")
