"""Plots of model scores and predictions."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ketlearn.arrays import Floats, Integers
from ketlearn.plotting.style import CLASSICAL, QUANTUM, Axes, escape_label

_MAX_POINTS = 2000
_MAX_LABELLED_CLASSES = 15


def plot_intervals(axes: Axes, scores: Mapping[str, tuple[float, float, float]], quantum: str, metric: Any) -> None:
    """Plot each model's (score, low, high) in `scores` as a dot and a bar, top down, highlighting `quantum`."""
    for row, (name, (score, low, high)) in enumerate(scores.items()):
        colour = QUANTUM if name == quantum else CLASSICAL
        axes.plot([low, high], [row, row], color=colour, marker="|")
        axes.plot(score, row, "o", color=colour)
    axes.set_yticks(range(len(scores)), [escape_label(name, 45) for name in scores])
    label = f"{metric.label} (lower is better)" if metric.sign < 0 else metric.label
    axes.set(xlabel=label, ylim=(len(scores) - 0.5, -0.5))
    if metric.is_percentage:
        axes.xaxis.set_major_formatter(lambda value, position: f"{100 * value:g}%")
    values, lows, _ = np.transpose(list(scores.values()))
    # On a linear axis, the best intervals would be too narrow to see.
    if metric.sign < 0 and lows.min() > 0 and values.max() > 10 * values.min():
        axes.set_xscale("log")
        axes.xaxis.set_major_formatter("{x:g}")
    axes.grid(axis="x", alpha=0.3)


def plot_importance(axes: Axes, losses: Any, metric: Any) -> None:
    """Plot each column's loss of `metric` in the Series `losses` as a bar, top down."""
    axes.barh(range(len(losses)), losses * (100 if metric.is_percentage else 1), color=CLASSICAL, height=0.6)
    axes.set_yticks(range(len(losses)), [escape_label(name) for name in losses.index])
    label = f"loss of {metric.label}, in points" if metric.is_percentage else f"loss of {metric.label}"
    axes.set(xlabel=label, ylim=(len(losses) - 0.5, -0.5))
    axes.set_xlim(left=0)
    axes.grid(axis="x", alpha=0.3)


def plot_gram(axes: Axes, gram: Floats, order: str) -> None:
    """Plot the kernel matrix `gram` as an image. `order` names the column by which its rows are sorted."""
    image = axes.imshow(gram, cmap="magma", interpolation="none")
    axes.set(xlabel=f"rows, sorted by {escape_label(order)}", xticks=[], yticks=[])
    axes.figure.colorbar(image, label="kernel value")


def plot_confusion(axes: Axes, counts: Integers, classes: Sequence[Any]) -> None:
    """Plot a confusion matrix, in which counts[i, j] rows of `classes[i]` were predicted as `classes[j]`."""
    axes.imshow(counts, cmap="Purples", interpolation="none", vmin=0)
    axes.set(xlabel="predicted", ylabel="true")
    if len(classes) <= _MAX_LABELLED_CLASSES:
        labels = [escape_label(label, 20) for label in classes]
        axes.set_xticks(range(len(classes)), labels, rotation=30, ha="right")
        axes.set_yticks(range(len(classes)), labels)
        for (row, column), count in np.ndenumerate(counts):
            colour = "white" if 2 * count > counts.max() else "black"
            axes.text(column, row, str(count), ha="center", va="center", color=colour)


def plot_residuals(axes: Axes, truth: Floats, predicted: Floats, name: str) -> None:
    """Scatter `truth - predicted` against `predicted` for the target `name`, with at most 2,000 points."""
    subsample = slice(None, None, -(-len(truth) // _MAX_POINTS))
    axes.scatter(predicted[subsample], (truth - predicted)[subsample], s=8, alpha=0.5, color=QUANTUM, rasterized=True)
    axes.axhline(0, color=CLASSICAL, linewidth=1)
    axes.set(xlabel=f"predicted {escape_label(name)}", ylabel="true minus predicted")
