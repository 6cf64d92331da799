"""Curves on logarithmic axes, labelled with their fitted exponents."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from ketlearn.plotting.style import ACCENT, CLASSICAL, QUANTUM, Axes, escape_label


def fit_power_law_exponent(x: Any, y: Any) -> float:
    """Return the least-squares slope of log `y` on log `x`."""
    return float(np.polyfit(np.log(np.asarray(x, float)), np.log(np.asarray(y, float)), 1)[0])


def plot_power_laws(axes: Axes, curves: Mapping[str, tuple[Any, Any]], xlabel: str, ylabel: str) -> None:
    """Plot each named (x, y) pair of `curves` on logarithmic axes, with its fitted exponent in the legend."""
    axes.set_prop_cycle(color=[QUANTUM, CLASSICAL, ACCENT])
    for name, (x, y) in curves.items():
        axes.loglog(
            np.asarray(x, float),
            np.asarray(y, float),
            "o-",
            label=f"{escape_label(name)}: {fit_power_law_exponent(x, y):.2f}",
        )
    axes.set(xlabel=xlabel, ylabel=ylabel)
    axes.tick_params(which="minor", labelbottom=False, labelleft=False)
    axes.legend(title="slope", fontsize="small")
