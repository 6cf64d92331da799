"""Plots of feature maps and kernels."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd

from ketlearn.arrays import Floats
from ketlearn.plotting.style import ACCENT, CLASSICAL, QUANTUM, Axes, Figure


def plot_screening(axes: Axes, points: Sequence[tuple[float, float, bool]], classical_alignment: float) -> None:
    """Scatter the feature maps' `points`, each (alignment, excess minimum accuracy, is concentrated), best first."""
    alignment, excess, concentrated = map(np.array, zip(*points, strict=True))
    axes.scatter(alignment[~concentrated], excess[~concentrated], color=QUANTUM, label="usable")
    if concentrated.any():
        axes.scatter(alignment[concentrated], excess[concentrated], color=CLASSICAL, marker="x", label="concentrated")
    axes.scatter(alignment[0], excess[0], s=160, facecolor="none", edgecolor=ACCENT, label="first choice")
    axes.axvline(classical_alignment, color=CLASSICAL, linestyle=":", label="best classical kernel")
    axes.set(xlabel="alignment", ylabel="minimum accuracy above shuffled labels")
    axes.legend(frameon=False)


def plot_coefficient_maps(figure: Figure, coefficients: Mapping[str, Floats], limit: float = 1.0) -> None:
    """Plot a colour map for each Pauli string, from its `coefficients` on `square_grid(n, limit)`."""
    grid_size = math.isqrt(len(coefficients) - 1) + 1
    max_magnitude = max(np.abs(values).max() for values in coefficients.values())
    panels = figure.subplots(grid_size, grid_size, squeeze=False, subplot_kw={"xticks": [], "yticks": []}).ravel()
    for axes, (label, values) in zip(panels, coefficients.items(), strict=False):
        square = values.reshape(math.isqrt(len(values)), -1)
        image = axes.imshow(
            square, cmap="RdBu_r", vmin=-max_magnitude, vmax=max_magnitude, origin="lower", extent=(-limit, limit) * 2
        )
        axes.set_title(label, pad=2)
    figure.colorbar(image, ax=panels, shrink=0.6, label="coefficient")


def square_grid(n_points: int = 40, limit: float = 1.0) -> Floats:
    """Return `n_points`**2 rows of two columns that cover [-limit, limit]^2, with the first column varying fastest."""
    return np.column_stack([axis.ravel() for axis in np.meshgrid(*[np.linspace(-limit, limit, n_points)] * 2)])


def plot_grouped_lines(
    axes: Axes, table: pd.DataFrame, x: str, y: str, by: Sequence[str], **axes_properties: object
) -> None:
    """Plot column `y` of `table` against column `x`, with one line for each group of the columns `by`."""
    for names, group in table.groupby(list(by), sort=False):
        axes.plot(group[x], group[y], marker="o", markersize=3, label=", ".join(map(str, names)))
    axes.set(xlabel=x, ylabel=y, **axes_properties)
    axes.legend(frameon=False, fontsize=7)
