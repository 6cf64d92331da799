"""Plots of forecasts."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib.dates import ConciseDateFormatter

from ketlearn.arrays import Floats
from ketlearn.plotting.style import CLASSICAL, QUANTUM, Axes, escape_label


def plot_forecast(axes: Axes, past: Any, times: Any, band: Floats, baseline: tuple[str, Floats]) -> None:
    """Plot the time-indexed Series `past`, and the quantum and baseline forecasts at `times`.

    The rows of `band` are the quantum forecast and its lower and upper bounds. `baseline` is (label, forecast).
    """
    axes.plot(past.index, past.to_numpy(), color="0.3", linewidth=1)
    axes.plot(times, band[0], color=QUANTUM, marker=".", label="quantum reservoir")
    axes.fill_between(times, band[1], band[2], color=QUANTUM, alpha=0.2, linewidth=0)
    axes.plot(times, baseline[1], color=CLASSICAL, linestyle="--", marker=".", markersize=3, label=baseline[0])
    axes.set(ylabel=escape_label(past.name))
    if hasattr(past.index, "tz"):
        axes.xaxis.set_major_formatter(ConciseDateFormatter(axes.xaxis.get_major_locator(), past.index.tz))


def plot_errors_by_lead(axes: Axes, errors: Mapping[str, Floats]) -> None:
    """Plot each model's `errors` against the number of steps ahead. The first, quantum, model is highlighted."""
    for index, (name, values) in enumerate(errors.items()):
        style = {"linewidth": 1, "linestyle": "--"} if index else {"linewidth": 2, "color": QUANTUM}
        axes.plot(np.arange(1, len(values) + 1), values, marker=".", label=name, **style)
    axes.set(xlabel="steps ahead", ylabel="NRMSE", ylim=(0, None))
    axes.legend(fontsize="small", loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
    axes.locator_params(axis="x", integer=True)
