"""The graph features. Each precomputes what does not depend on the pulses, so that a search repeats only the rest."""

import math

import numpy as np

from ketlearn.arrays import Floats
from ketlearn.graphs import subgraph_extraction
from ketlearn.graphs.dynamics.shallow_ising import accumulate_frequency_spectra, compute_local_means
from ketlearn.graphs.histograms import Histograms, ShotSampler, bin_values_by_graph
from ketlearn.graphs.packing import GraphSet
from ketlearn.graphs.rydberg import Rydberg, compute_interactions, has_positions
from ketlearn.graphs.simulation import MAX_BIN_COUNT, PulseProtocol, check_bin_count, simulate_distributions
from ketlearn.validation import check_number

FEATURES = ("energy", "excitations", "local", "closed_form")
LOCAL_BIN_WIDTH = 1 / 32


class OutcomeFeatures:
    """The distribution of a graph's Ising energy or excitation count, from the full state of each component."""

    def __init__(self, graphs: GraphSet, feature: str, hamiltonian: str | Rydberg, max_qubits: int) -> None:
        self.graphs, self.feature = graphs, feature
        is_rydberg = isinstance(hamiltonian, Rydberg)
        is_single_system = has_positions(graphs) if is_rydberg else np.zeros(len(graphs), bool)
        hint = 'Use the Ising Hamiltonian with feature="local", which at depth 1 computes any graph.'
        self.subgraphs = subgraph_extraction.extract_components(graphs, is_single_system, max_qubits, hint)
        self.couplings = self.subgraphs.weights
        if isinstance(hamiltonian, Rydberg):
            self.couplings = compute_interactions(hamiltonian, graphs, self.subgraphs)

    def compute_histograms(
        self, protocol: PulseProtocol, bin_width: float | None, shots: ShotSampler | None
    ) -> Histograms:
        """Simulate the pulses of `protocol`, and return each graph's histogram of Ising energy or excitation count.

        `bin_width` defaults to 1. The probabilities are exact if `shots` is None, and otherwise are frequencies drawn
        by that sampler. Raise ResourceError if a graph spans more than `MAX_BIN_COUNT` bins.
        """
        observables = self.subgraphs.weights
        if self.feature == "excitations":
            observables = (self.subgraphs.members >= 0)[:, :, None] * np.eye(observables.shape[1])
        masses, first_bins = simulate_distributions(
            self.graphs, self.subgraphs, self.couplings, observables / (bin_width or 1.0), protocol
        )
        bin_counts = masses.shape[1] - (masses[:, ::-1] > 0).argmax(axis=1)
        owners, subgraph_indices = self.subgraphs.owners, self.subgraphs.subgraph_indices
        start_bins = np.bincount(owners, first_bins[subgraph_indices], len(self.graphs)).astype(int)
        stop_bins = start_bins + np.bincount(owners, bin_counts[subgraph_indices] - 1, len(self.graphs)).astype(int) + 1
        check_bin_count(self.graphs, int((stop_bins - start_bins).argmax()), (stop_bins - start_bins).max())

        # Components are independent, so their outcomes add.
        graph_distributions: dict[int, Floats] = {}
        for owner, subgraph_index in zip(owners.tolist(), subgraph_indices.tolist(), strict=True):
            distribution = masses[subgraph_index, : bin_counts[subgraph_index]]
            graph_distributions[owner] = (
                np.convolve(graph_distributions[owner], distribution) if owner in graph_distributions else distribution
            )
        first_bin = int(start_bins.min())
        values = np.zeros((len(self.graphs), stop_bins.max() - first_bin))
        for owner, (row, start) in enumerate(zip(values, (start_bins - first_bin).tolist(), strict=True)):
            total = graph_distributions.get(owner, np.ones(1))
            row[start : start + len(total)] = total if shots is None else shots.sample_histogram(total)
        return Histograms(values, first_bin)


class LocalFeatures:
    """Histograms of each graph's nodes by <n_v> and edges by <n_u n_v>, under the Ising Hamiltonian.

    n_v is 1 if the qubit of node v is excited, and otherwise 0. Each expectation value depends only on nearby
    nodes, so no graph is simulated whole.
    """

    def __init__(self, graphs: GraphSet, depth: int, max_qubits: int) -> None:
        self.graphs, self.edges = graphs, graphs.edges
        self.cones = None if depth == 1 else subgraph_extraction.extract_light_cones(graphs, depth, max_qubits)

    def compute_means(self, protocol: PulseProtocol) -> tuple[Floats, Floats]:
        """Return the probability that each node is measured as excited, and that both nodes of each edge are.

        These are <n_v> and <n_u n_v> after the pulse sequence `protocol`, including its detection errors.
        """
        node_means, edge_means = np.empty(len(self.graphs.owners)), np.empty(len(self.edges))
        if self.cones is None:
            compute_local_means(
                self.graphs.adjacency, protocol.fields, protocol.pulses, protocol.times[0], node_means, edge_means
            )
        elif len(node_means):
            observables = np.zeros_like(self.cones.weights)
            node_subgraphs, edge_subgraphs = np.split(self.cones.subgraph_indices, [len(node_means)])
            observables[node_subgraphs, 0, 0] = observables[edge_subgraphs, 0, 1] = observables[
                edge_subgraphs, 1, 0
            ] = 1
            exact = protocol._replace(detection_errors=(0.0, 0.0))
            masses, _ = simulate_distributions(self.graphs, self.cones, self.cones.weights, observables, exact)
            node_means, edge_means = masses[node_subgraphs, 1], masses[edge_subgraphs, 1]
        false_positive_rate, gain = protocol.detection_errors[0], 1 - sum(protocol.detection_errors)
        if any(protocol.detection_errors):
            edge_means = (
                false_positive_rate**2
                + false_positive_rate * gain * node_means[self.edges].sum(axis=1)
                + gain**2 * edge_means
            )
        return (false_positive_rate + gain * node_means).clip(0, 1), edge_means.clip(0, 1)

    def compute_histograms(
        self, protocol: PulseProtocol, bin_width: float | None, shots: ShotSampler | None
    ) -> Histograms:
        """Return, for each graph, a histogram of its nodes' excitation probabilities followed by one for its edges.

        An edge's value is the probability that both of its nodes are excited after the pulse sequence `protocol`.
        `bin_width` defaults to 1/32. Unless `shots` is None, that sampler adds shot noise to each probability.
        """
        n_steps = round(1 / check_number("For local features, bin_width", bin_width or LOCAL_BIN_WIDTH, 1e-3, 1))
        owners = self.graphs.owners, self.graphs.owners[self.edges[:, 0]]
        halves = [
            bin_values_by_graph(
                means if shots is None else shots.sample_means(means), graph_indices, len(self.graphs), n_steps
            )
            for means, graph_indices in zip(self.compute_means(protocol), owners, strict=True)
        ]
        return Histograms(np.hstack(halves))


class SpectrumFeatures:
    """The normalised Fourier magnitudes of each graph's mean excitation count, as a function of evolution time.

    The Ising evolution lies between two pulses of opposite angle, for which the spectrum has a closed form.
    """

    def __init__(self, graphs: GraphSet) -> None:
        self.graphs = graphs

    def compute_histograms(
        self, protocol: PulseProtocol, bin_width: float | None, shots: ShotSampler | None
    ) -> Histograms:
        """Return the normalised Fourier spectrum of each graph's mean excitation count, in bins of `bin_width`.

        Only the first pulse angle and the on-site energies of `protocol` affect the result. Raise ValueError if
        `shots` is not None or `protocol` has detection errors.
        """
        if shots is not None or any(protocol.detection_errors):
            raise ValueError('The closed form is exact, and takes no shots or detection errors. Use feature="local".')
        graphs, width = self.graphs, bin_width or 1.0
        adjacency = graphs.adjacency._replace(weights=graphs.adjacency.weights / width)
        fields = protocol.fields / width
        cumulative_bins = np.concatenate(
            [[0], np.cumsum(np.minimum(np.ceil(np.abs(adjacency.weights)), MAX_BIN_COUNT))]
        )
        max_frequency_bins = np.diff(cumulative_bins[adjacency.starts]) + np.ceil(np.abs(fields))
        if len(max_frequency_bins):
            check_bin_count(graphs, graphs.owners[max_frequency_bins.argmax()], max_frequency_bins.max() + 1)
        values = np.zeros((len(graphs), int(max_frequency_bins.max(initial=0)) + 1))
        accumulate_frequency_spectra(adjacency, fields, math.sin(protocol.pulses[0]) ** 2, graphs.owners, values)
        # The signal is a sum of 1 - cos(k t), so its mean is the total mass, and each frequency has half of its mass.
        oscillating_mass = values[:, 1:].sum(axis=1)
        values[:, 0] = np.where(oscillating_mass > 0, 2 * oscillating_mass, 1.0)
        return Histograms(values / values.sum(axis=1, keepdims=True))


Features = OutcomeFeatures | LocalFeatures | SpectrumFeatures
