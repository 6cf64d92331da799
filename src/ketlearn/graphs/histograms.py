"""Histograms of graphs on shared bins, and shot noise."""

from typing import NamedTuple

import numpy as np

from ketlearn.arrays import Floats, Indices


class Histograms(NamedTuple):
    """A histogram for each graph, on shared bins.

    Attributes
    ----------
    values : ndarray of shape (n_graphs, n_bins)
        `values[g, k]` is the mass that graph g has in bin number `first + k`.
    first : int
        The number of the first bin.
    """

    values: Floats
    first: int = 0

    @property
    def bins(self) -> tuple[int, int]:
        """The (start, stop) range of bin indices that the columns of `values` cover."""
        return self.first, self.first + self.values.shape[1]

    def on(self, bins: tuple[int, int]) -> Floats:
        """Return the histograms restricted to the (start, stop) range `bins`, with the remaining mass in a last column.

        Against a histogram that lies within the bins, that keeps the Jensen-Shannon divergence exact.

        Parameters
        ----------
        bins : (int, int)
            The number of the first bin, and of the one after the last.

        Returns
        -------
        ndarray of shape (n_graphs, n_bins + 1)
            The mass in each of these bins, and in a last column all the rest.
        """
        out = np.zeros((len(self.values), bins[1] - bins[0] + 1))
        columns = np.arange(*self.bins) - bins[0]
        inside = (columns >= 0) & (columns < bins[1] - bins[0])
        out[:, columns[inside]] = self.values[:, inside]
        out[:, -1] = self.values[:, ~inside].sum(axis=1)
        return out


class ShotSampler(NamedTuple):
    """Simulates the noise of `n_shots` shots for one batch of graphs, independently for each graph."""

    n_shots: int
    random: np.random.Generator

    def sample_histogram(self, probabilities: Floats) -> Floats:
        """Return the frequency of each outcome in `n_shots` draws from the distribution `probabilities`."""
        counts = np.zeros(len(probabilities))
        is_possible = probabilities > 1e-14
        weights = probabilities[is_possible].round(14)  # Rounding errors must not change the draw.
        counts[is_possible] = self.random.multinomial(self.n_shots, weights / weights.sum())
        return counts / self.n_shots

    def sample_means(self, probabilities: Floats) -> Floats:
        """Return an estimate of each of `probabilities` from `n_shots` independent binary trials."""
        return self.random.binomial(self.n_shots, probabilities.round(12)) / self.n_shots


def bin_values_by_graph(values: Floats, graph_indices: Indices, n_graphs: int, n_steps: int) -> Floats:
    """Return the histogram of each graph's `values` on the grid 0, 1 / n_steps, ..., 1: shape (n_graphs, n_steps + 1).

    Each value is split linearly between its two nearest grid points.
    """
    positions = values * n_steps
    lower_bins = np.minimum(positions.astype(np.int64), n_steps - 1)
    flat_indices, size = graph_indices * (n_steps + 1) + lower_bins, n_graphs * (n_steps + 1)
    counts = np.bincount(flat_indices, lower_bins + 1 - positions, size) + np.bincount(
        flat_indices + 1, positions - lower_bins, size
    )
    return counts.reshape(n_graphs, n_steps + 1).astype(float)
