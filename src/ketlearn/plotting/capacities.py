"""Plots of the results of `ketlearn.reservoirs.capacity`."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np

from ketlearn.plotting.style import QUANTUM, Axes, escape_label

if TYPE_CHECKING:
    from ketlearn.reservoirs import Capacity


def plot_profiles(axes: Axes, profiles: Mapping[str, Capacity]) -> None:
    """Plot a bar for each of `profiles`, stacked by degree, with time-variant parts hatched and a dash at the rank."""
    positions, bottoms = np.arange(len(profiles)), np.zeros(len(profiles))
    for component, hatch in (("time_invariant", None), ("time_variant", "///")):
        for degree in range(max(len(profile.time_invariant) for profile in profiles.values())):
            heights = np.array(
                [np.nansum(getattr(profile, component)[degree : degree + 1]) for profile in profiles.values()]
            )
            if heights.any():
                label = f"degree {degree}, time-variant" if hatch else f"degree {degree}"
                axes.bar(
                    positions, heights, bottom=bottoms, color=f"C{degree}", hatch=hatch, edgecolor="white", label=label
                )
                bottoms += heights
    axes.plot(positions, [profile.rank for profile in profiles.values()], "k_", markersize=14, label="rank")
    axes.set_xticks(positions, [escape_label(name) for name in profiles], rotation=40, ha="right")
    axes.set(ylabel="capacity")
    axes.legend(fontsize="x-small", loc="upper left", bbox_to_anchor=(1, 1))


def plot_terms(axes: Axes, profile: Capacity, count: int = 15) -> None:
    """Plot the capacities of the `count` largest terms of `profile` as labelled bars."""
    terms = profile.terms[:count]
    axes.barh([term.label for term in terms], [term.capacity for term in terms], color=QUANTUM)
    axes.invert_yaxis()
    axes.set(xlabel="capacity")


def plot_memory(axes: Axes, profile: Capacity) -> None:
    """Plot the time-invariant capacity of each degree of `profile` against the delay."""
    for degree, row in enumerate(profile.by_delay[1:], 1):
        axes.plot(row, marker=".", color=f"C{degree}", label=f"degree {degree}")
    axes.set(xlabel="delay of the oldest input", ylabel="capacity")
    axes.legend()
