"""Plots of trainability and of training."""

from collections.abc import Mapping, Sequence

import numpy as np

from ketlearn.arrays import Floats
from ketlearn.plotting.style import ACCENT, CLASSICAL, QUANTUM, Axes, Figure, escape_label

_COLOURS = (QUANTUM, ACCENT, "#1b8a6b", CLASSICAL)
_ZERO_VARIANCE_THRESHOLD = 1e-25


def plot_derivative_variances(axes: Axes, sampled: Floats, predicted: float | None) -> None:
    """Plot the `sampled` variance of each weight's derivative, and a line at the `predicted` variance, if any."""
    (nonzero_indices,) = np.nonzero(sampled > _ZERO_VARIANCE_THRESHOLD)
    axes.plot(nonzero_indices, sampled[nonzero_indices], ".", color=QUANTUM, label="sampled")
    if predicted:
        axes.axhline(predicted, color=ACCENT, label="predicted for the middle weight of a deep circuit")
    axes.set(xlabel="weight", ylabel="variance of the derivative", yscale="log" if len(nonzero_indices) else "linear")
    axes.legend()


def plot_log_curves(axes: Axes, curves: Mapping[str, Sequence[tuple[Floats, Floats]]], style: str = "-") -> None:
    """Plot the (x, y) curves of each name in `curves` in one colour, on a logarithmic y axis."""
    for index, (name, runs) in enumerate(curves.items()):
        for k, (x, y) in enumerate(runs):
            label, colour = None if k else escape_label(name), _COLOURS[index % len(_COLOURS)]
            axes.semilogy(x, y, style, color=colour, label=label, alpha=0.6 if len(runs) > 1 else 1, linewidth=1)
    axes.legend()


def plot_maps(figure: Figure, rows: Mapping[str, Floats]) -> None:
    """Plot one row of images for each name in `rows`, on one colour scale. Each is (maps, input 1, input 2)."""
    grid = figure.subplots(len(rows), max(map(len, rows.values())), squeeze=False)
    limit = max(np.abs(maps).max() for maps in rows.values())
    for axes_row, (name, maps) in zip(grid, rows.items(), strict=True):
        for axes, values in zip(axes_row, maps, strict=True):
            image = axes.imshow(values.T, origin="lower", cmap="PuOr", vmin=-limit, vmax=limit)
            axes.set(xticks=[], yticks=[])
        axes_row[0].set_ylabel(escape_label(name))
    figure.colorbar(image, ax=grid, label="output")
