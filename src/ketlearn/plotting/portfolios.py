"""Plots of portfolios."""

from collections.abc import Mapping

import pandas as pd
from matplotlib.ticker import MaxNLocator, PercentFormatter
from numpy.typing import ArrayLike

from ketlearn.plotting.style import ACCENT, CLASSICAL, QUANTUM, Axes


def plot_frontier(axes: Axes, frontier: pd.DataFrame, cardinality: int, selected_point: tuple[float, float]) -> None:
    """Plot the efficient frontiers with `cardinality` assets and with any number, and mark the (risk, return)
    `selected_point`.

    `frontier` has the columns "return", "risk" and "risk with any number of assets".
    """
    unconstrained_risk = frontier["risk with any number of assets"]
    axes.plot(unconstrained_risk, frontier["return"], color=CLASSICAL, label="any number of assets")
    axes.plot(frontier["risk"], frontier["return"], "o", color=QUANTUM, label=f"{cardinality} assets")
    axes.plot(*selected_point, "*", color=ACCENT, markersize=14, label="these holdings")
    axes.set(xlabel="risk (standard deviation in a period)", ylabel="mean return in a period")
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.legend()


def plot_growth(axes: Axes, values: Mapping[str, ArrayLike]) -> None:
    """Plot the value of 1 invested over time. `values` holds the portfolio and then its baseline, by label."""
    for (label, value), colour in zip(values.items(), (QUANTUM, CLASSICAL), strict=True):
        axes.plot(value, color=colour, label=label)
    axes.set(xlabel="held-out period", ylabel="value of 1 invested")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.legend()
