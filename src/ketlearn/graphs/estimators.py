"""Support vector machines on graphs, with tuned pulses."""

import reprlib
import warnings
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any, Self

import networkx as nx
import numpy as np
from numpy.typing import ArrayLike, NDArray
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.utils import check_array, column_or_1d
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted

from ketlearn.arrays import Floats
from ketlearn.datasets.categories import UnseenCategoryWarning
from ketlearn.errors import ConcentrationWarning
from ketlearn.graphs.divergence import JensenShannonSimilarity, compute_jensen_shannon
from ketlearn.graphs.features import FEATURES
from ketlearn.graphs.kernel import EvolutionKernel, resolve_hamiltonian
from ketlearn.graphs.packing import Fields, GraphSet
from ketlearn.graphs.rydberg import Rydberg
from ketlearn.graphs.subgraph_extraction import has_cheap_light_cones, label_components
from ketlearn.graphs.tuning import PulseSpace, compute_mean_divergence, tune_pulses
from ketlearn.kernels import QSVC, QSVR
from ketlearn.model_selection.grid_search import GridSelection, search_grid
from ketlearn.model_selection.row_sampling import sample_rows
from ketlearn.seeds import check_random_state
from ketlearn.validation import check_choice, check_count

# What a search can afford to simulate in every trial. New graphs may be larger, up to `max_qubits`.
MAX_SEARCH_QUBITS = 16
_MAX_SEARCH_GRAPH_COUNT = 1000
_AUTO_DEPTH = 2
# In factors of 3 from the inverse of the typical divergence.
_MU_STEPS, _MU_LIMITS = (0, -1, 1), range(-7, 6)


def resolve_feature_and_depth(graphs: GraphSet, hamiltonian: Any, depth: int | str, feature: str) -> tuple[str, int]:
    """Return `feature` (what is measured) and `depth` (the rounds of free evolution), with "auto" resolved.

    An automatic feature is "local" for the Ising Hamiltonian if a connected component of `graphs` has more than 16
    nodes, and otherwise "energy". An automatic depth is 2, or 1 for "closed_form" and for "local" where depth 2 is
    too costly to simulate.
    """
    check_choice("feature", feature, ("auto", *FEATURES))
    if feature == "auto":
        max_component_size = np.bincount(label_components(graphs, np.zeros(len(graphs), bool))).max(initial=0)
        is_small = max_component_size <= MAX_SEARCH_QUBITS or resolve_hamiltonian(hamiltonian) != "ising"
        feature = "energy" if is_small else "local"
    if depth != "auto":
        return feature, check_count('depth (or "auto")', depth)
    is_shallow = feature == "closed_form" or (feature == "local" and not has_cheap_light_cones(graphs, _AUTO_DEPTH))
    return feature, 1 if is_shallow else _AUTO_DEPTH


def _has_only_unweighted_edges(graph: nx.Graph) -> bool:
    """Return whether `graph` has edges, and none of them has a "weight"."""
    return not nx.is_empty(graph) and all(weight is None for *_, weight in graph.edges(data="weight"))


def _compute_label_frequencies(graphs: GraphSet) -> dict[Hashable, float]:
    """Return the fraction of the nodes of `graphs` that has each label. Unlabelled nodes count as the label None."""
    return dict(zip(graphs.labels, (np.bincount(graphs.codes) / len(graphs.codes)).tolist(), strict=True))


class _GraphSVM(BaseEstimator):
    """Base class of the graph estimators: an SVM on histograms of measurements of each graph's quantum evolution."""

    def __init__(
        self,
        hamiltonian: str | Rydberg = "ising",
        depth: int | str = "auto",
        *,
        feature: str = "auto",
        n_trials: int = 30,
        C: float | Sequence[float] | str = "auto",
        scoring: str = "auto",
        shots: int | None = None,
        detection_errors: tuple[float, float] = (0.0, 0.0),
        max_qubits: int = 24,
        random_state: Any = 0,
        n_jobs: int | str | None = "auto",
    ) -> None:
        self.hamiltonian = hamiltonian
        self.depth = depth
        self.feature = feature
        self.n_trials = n_trials
        self.C = C
        self.scoring = scoring
        self.shots = shots
        self.detection_errors = detection_errors
        self.max_qubits = max_qubits
        self.random_state = random_state
        self.n_jobs = n_jobs

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.two_d_array = False
        return tags

    def _tune_and_fit(
        self, X: Iterable[nx.Graph], y: NDArray[Any], targets: Floats, svm_class: type[QSVC | QSVR], groups: Any
    ) -> Self:
        """Tune the evolution kernel's pulses, times, fields and mu on the graphs `X`, and fit an `svm_class`.

        The SVM is trained on `y`. `targets` is `y` as a float matrix (one-hot for classes), which scores the pulse
        sequences. No cross-validation fold splits one of `groups`. Raise ValueError if `X` and `y` differ in length.
        """
        graphs, random = GraphSet.pack(X), check_random_state(self.random_state)
        if len(graphs) != len(y):
            raise ValueError(f"There are {len(graphs):,} graphs, but {len(y):,} targets.")
        feature, depth = resolve_feature_and_depth(graphs, self.hamiltonian, self.depth, self.feature)
        kernel_params = {name: getattr(self, name) for name in ("shots", "detection_errors", "max_qubits", "n_jobs")}
        seed = int(random.randint(2**31))
        kernel = EvolutionKernel(
            self.hamiltonian, (0.0,) * (depth + 1), (0.0,) * depth, feature=feature, random_state=seed, **kernel_params
        )
        prepared = prepared_sample = kernel.prepare(graphs)
        rows = np.arange(len(graphs))
        if len(graphs) > _MAX_SEARCH_GRAPH_COUNT:
            rows = sample_rows(len(graphs), _MAX_SEARCH_GRAPH_COUNT, random)
            prepared_sample = kernel.prepare(GraphSet.pack(graphs.graphs[row] for row in rows))
        n_trials = check_count("n_trials", self.n_trials)
        kernel, self.trial_errors_ = tune_pulses(
            PulseSpace(kernel, graphs), prepared_sample, targets[rows], n_trials, random
        )

        histograms = kernel.measure(prepared)
        mean_divergence = compute_mean_divergence(compute_jensen_shannon(histograms.values[rows]))

        def select_mu(steps: Sequence[int]) -> GridSelection[Any]:
            mus = [3.0**step / mean_divergence for step in steps]
            candidates = [JensenShannonSimilarity(kernel.outcome_shots).exp(mu) for mu in mus]
            svm = svm_class(candidates, self.C, scoring=self.scoring, standardize=False, random_state=seed)
            svm.fit(histograms.on(histograms.bins), y, groups=groups)
            return GridSelection(svm, steps[mus.index(svm.kernel_.gamma)])

        with warnings.catch_warnings():
            # The warning suggests another scale, and mu is being searched.
            warnings.simplefilter("ignore", ConcentrationWarning)
            self.svm_: Any = search_grid(select_mu, _MU_STEPS, _MU_LIMITS)
        self.kernel_, self.bins_ = kernel.set_params(mu=self.svm_.kernel_.gamma), histograms.bins
        self.needs_labels_ = bool(kernel.fields) and None not in graphs.labels
        self.label_frequencies_ = _compute_label_frequencies(graphs)
        self.needs_weights_ = bool((graphs.adjacency.weights != 1).any()) and not any(
            map(_has_only_unweighted_edges, graphs.graphs)
        )
        return self

    def _compute_histogram_rows(self, X: Iterable[nx.Graph]) -> Floats:
        """Simulate the graphs `X`, and return a row for each: its measurement histogram on the training bins `bins_`.

        A last column holds the mass outside those bins. Raise ValueError if a graph lacks the node labels or the edge
        weights that the model was trained on.
        """
        check_is_fitted(self, "svm_")
        graphs = GraphSet.pack(X)
        if self.needs_labels_ and None in graphs.labels:
            name = graphs.describe_graph(graphs.owners[graphs.codes == graphs.labels.index(None)][0])
            raise ValueError(f'{name} has a node with no "label", but the model learnt from labelled nodes.')
        if self.needs_weights_:
            for index, graph in enumerate(graphs.graphs):
                if _has_only_unweighted_edges(graph):
                    name = graphs.describe_graph(index)
                    raise ValueError(f'{name} has no edge with a "weight", but the model learnt from weighted edges.')
        prepared, fields = self.kernel_.prepare(graphs), self._impute_unseen_label_fields(graphs)
        return self.kernel_._measure_with_fields(prepared, fields).on(self.bins_)

    def _impute_unseen_label_fields(self, graphs: GraphSet) -> Fields:
        """Return `kernel_.fields` (each node label's on-site energy), extended to labels that are new in `graphs`.

        A new label gets the mean on-site energy of the training nodes, and is named in an `UnseenCategoryWarning`. No
        label counts as new if the training labels were continuous values, or if `label_frequencies_` lists no label.
        """
        fields, frequencies = self.kernel_.fields, self.label_frequencies_
        if not isinstance(fields, Mapping) or frequencies.keys() <= {None}:
            return fields
        unseen_labels = [label for label in graphs.labels if label is not None and label not in frequencies]
        if not unseen_labels:
            return fields
        warnings.warn(
            f"These graphs hold the node labels {reprlib.repr(unseen_labels)}, which training never saw. Such nodes "
            "get the mean field of the training nodes, so trust those predictions less.",
            UnseenCategoryWarning,
            stacklevel=4,
        )
        mean_field = sum(frequencies[label] * field for label, field in fields.items())
        return {**fields, **dict.fromkeys(unseen_labels, mean_field)}


class GraphClassifier(ClassifierMixin, _GraphSVM):
    """A support vector classifier of NetworkX graphs, on the quantum evolution kernel of Henry et al. (2021).

    It tunes the kernel's pulses, times and fields on the training graphs. A node label that training never saw gets
    the mean field of the training nodes, and raises an `UnseenCategoryWarning`.

    Parameters
    ----------
    hamiltonian : {"ising", "xy", "rydberg"} or Rydberg, default="ising"
        How the spins interact between pulses.
    depth : int or "auto", default="auto"
        The rounds of free evolution. "auto" is 2, or 1 where light cones of depth 2 would be too wide to search with.
    feature : {"auto", "energy", "excitations", "local", "closed_form"}, default="auto"
        What is measured, as for `EvolutionKernel`. "auto" is "energy" if no training component passes 16 nodes, and
        otherwise "local".
    n_trials : int, default=30
        Pulse sequences that the Bayesian optimiser tries.
    C : float, list of float or "auto", default="auto"
        The SVM's penalty. "auto" searches for it, and goes further while an end of the range wins.
    scoring : str, default="auto"
        The metric that chooses mu and C, as for `QSVC` or `QSVR`.
    shots : int, optional
        Measurements of each graph. By default, features are exact. Every evaluation is its own draw.
    detection_errors : (float, float), default=(0.0, 0.0)
        The probabilities of reading a ground-state atom as excited, and an excited atom as in the ground state.
    max_qubits : int, default=24
        A graph with a larger component or light cone raises a `ResourceError` that names it.
    random_state : int, RandomState, Generator or None, default=0
        Seeds the search, the folds and the shots.
    n_jobs : int or "auto", default="auto"
        The number of threads.

    Attributes
    ----------
    kernel_ : EvolutionKernel
        With the chosen feature, pulses, times, fields and mu.
    trial_errors_ : ndarray of shape (n_trials,)
        The leave-one-out error of each trial, where 1 is that of ignoring the graphs.
    label_frequencies_ : dict
        The fraction of the training nodes that has each label.
    classes_ : ndarray of shape (n_classes,)
        The labels, sorted.

    Examples
    --------
    >>> graphs = [make(n) for n in range(5, 11) for make in (nx.cycle_graph, nx.wheel_graph)]
    >>> model = GraphClassifier(n_trials=5).fit(graphs, ["ring", "wheel"] * 6)
    >>> model.predict([nx.wheel_graph(11)]).tolist()
    ['wheel']
    """

    def fit(self, X: Iterable[nx.Graph], y: ArrayLike, groups: ArrayLike | None = None) -> Self:
        """Tune the kernel's pulse angles, evolution times and on-site energies on `X`, and train an SVM on `y`.

        Parameters
        ----------
        X : iterable of networkx.Graph
            Undirected graphs. A node may have a "label", and an edge a "weight".
        y : array-like of shape (n_graphs,)
            The class of each graph.
        groups : array-like of shape (n_graphs,), optional
            The folds that choose mu and C never split a group.

        Returns
        -------
        self
            The fitted model.
        """
        labels = column_or_1d(y, warn=True)
        check_classification_targets(labels)
        self.classes_, codes = np.unique(labels, return_inverse=True)
        if len(self.classes_) < 2:
            raise ValueError(f"A classifier needs at least two classes, but y holds {len(self.classes_)}.")
        return self._tune_and_fit(
            X, labels, (codes[:, None] == np.arange(len(self.classes_))).astype(float), QSVC, groups
        )

    def predict(self, X: Iterable[nx.Graph]) -> NDArray[Any]:
        """Predict the class of each graph.

        Parameters
        ----------
        X : iterable of networkx.Graph
            New graphs, with labels and weights if the model learnt from those.

        Returns
        -------
        ndarray of shape (n_graphs,)
            The classes.
        """
        rows = self._compute_histogram_rows(X)
        return self.svm_.predict(rows)

    def decision_function(self, X: Iterable[nx.Graph]) -> Floats:
        """Return the SVM's decision value for each class and each graph in `X`. A larger value favours the class.

        Parameters
        ----------
        X : iterable of networkx.Graph
            New graphs, with labels and weights if the model learnt from those.

        Returns
        -------
        ndarray of shape (n_graphs, n_classes) or (n_graphs,)
            With two classes, a positive score stands for `classes_[1]`.
        """
        rows = self._compute_histogram_rows(X)
        return self.svm_.decision_function(rows)

    def predict_proba(self, X: Iterable[nx.Graph]) -> Floats:
        """Estimate the probability of each class, as calibrated on held-out training graphs.

        Parameters
        ----------
        X : iterable of networkx.Graph
            New graphs, with labels and weights if the model learnt from those.

        Returns
        -------
        ndarray of shape (n_graphs, n_classes)
            In the order of `classes_`.
        """
        rows = self._compute_histogram_rows(X)
        return self.svm_.predict_proba(rows)


class GraphRegressor(RegressorMixin, _GraphSVM):
    """Support vector regression on NetworkX graphs, on the quantum evolution kernel of Henry et al. (2021).

    It tunes the kernel's pulses, times and fields on the training graphs. A node label that training never saw gets
    the mean field of the training nodes, and raises an `UnseenCategoryWarning`.

    Parameters
    ----------
    hamiltonian : {"ising", "xy", "rydberg"} or Rydberg, default="ising"
        How the spins interact between pulses.
    depth : int or "auto", default="auto"
        The rounds of free evolution. "auto" is 2, or 1 where light cones of depth 2 would be too wide to search with.
    feature : {"auto", "energy", "excitations", "local", "closed_form"}, default="auto"
        What is measured, as for `EvolutionKernel`. "auto" is "energy" if no training component passes 16 nodes, and
        otherwise "local".
    n_trials : int, default=30
        Pulse sequences that the Bayesian optimiser tries.
    C : float, list of float or "auto", default="auto"
        The SVM's penalty. "auto" searches for it, and goes further while an end of the range wins.
    scoring : str, default="auto"
        The metric that chooses mu and C, as for `QSVC` or `QSVR`.
    shots : int, optional
        Measurements of each graph. By default, features are exact. Every evaluation is its own draw.
    detection_errors : (float, float), default=(0.0, 0.0)
        The probabilities of reading a ground-state atom as excited, and an excited atom as in the ground state.
    max_qubits : int, default=24
        A graph with a larger component or light cone raises a `ResourceError` that names it.
    random_state : int, RandomState, Generator or None, default=0
        Seeds the search, the folds and the shots.
    n_jobs : int or "auto", default="auto"
        The number of threads.

    Attributes
    ----------
    kernel_ : EvolutionKernel
        With the chosen feature, pulses, times, fields and mu.
    trial_errors_ : ndarray of shape (n_trials,)
        The leave-one-out error of each trial, where 1 is that of ignoring the graphs.
    label_frequencies_ : dict
        The fraction of the training nodes that has each label.

    Examples
    --------
    >>> graphs = [nx.gnp_random_graph(8, p, seed=0) for p in np.linspace(0.2, 0.9, 30)]
    >>> triangles = [sum(nx.triangles(graph).values()) / 3 for graph in graphs]
    >>> GraphRegressor(n_trials=5).fit(graphs[::2], triangles[::2]).score(graphs[1::2], triangles[1::2]) > 0.8
    True
    """

    def fit(self, X: Iterable[nx.Graph], y: ArrayLike, groups: ArrayLike | None = None) -> Self:
        """Tune the kernel's pulse angles, evolution times and on-site energies on `X`, and train an SVM on `y`.

        Parameters
        ----------
        X : iterable of networkx.Graph
            Undirected graphs. A node may have a "label", and an edge a "weight".
        y : array-like of shape (n_graphs,)
            The target value of each graph.
        groups : array-like of shape (n_graphs,), optional
            The folds that choose mu and C never split a group.

        Returns
        -------
        self
            The fitted model.
        """
        target = column_or_1d(check_array(y, dtype=np.float64, ensure_2d=False, input_name="y"), warn=True)
        self.centre_, self.spread_ = float(target.mean()), float(target.std()) or 1.0
        scaled = (target - self.centre_) / self.spread_
        return self._tune_and_fit(X, scaled, scaled[:, None], QSVR, groups)

    def predict(self, X: Iterable[nx.Graph]) -> Floats:
        """Predict the target value of each graph.

        Parameters
        ----------
        X : iterable of networkx.Graph
            New graphs, with labels and weights if the model learnt from those.

        Returns
        -------
        ndarray of shape (n_graphs,)
            The predictions.
        """
        rows = self._compute_histogram_rows(X)
        return self.svm_.predict(rows) * self.spread_ + self.centre_
