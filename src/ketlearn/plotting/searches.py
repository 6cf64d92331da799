"""Plots of the progress of searches for a minimum."""

from collections.abc import Mapping

import numpy as np

from ketlearn.arrays import Floats
from ketlearn.plotting.style import CLASSICAL, QUANTUM, Axes, escape_label


def plot_trials(axes: Axes, errors: Floats) -> None:
    """Plot the leave-one-out error of each trial in `errors`, and the running minimum."""
    trials = np.arange(1, len(errors) + 1)
    axes.scatter(trials, errors, s=14, color=CLASSICAL)
    axes.step(trials, np.minimum.accumulate(errors), where="post", color=QUANTUM)
    axes.set(xlabel="trial", ylabel="leave-one-out error")


def plot_progress(axes: Axes, costs: Mapping[str, Floats], cost_name: str) -> None:
    """Plot the running minimum of each solver's `costs`, in evaluation order. The first solver is highlighted."""
    for index, (name, values) in enumerate(costs.items()):
        style = {} if index else {"color": QUANTUM, "linewidth": 2.5}
        axes.plot(np.arange(1, len(values) + 1), np.minimum.accumulate(values), label=escape_label(name), **style)
    axes.set(xlabel="evaluations", ylabel=f"least {cost_name} so far", xscale="log")
    axes.legend()
