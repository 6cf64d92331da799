"""Which kinds of noise give a reservoir time-invariant capacity (Suzuki, 2024, Fig. 5.10)."""

from typing import Any

import numpy as np
import pandas as pd

from ketlearn.noise import AmplitudeDamping, CnotBias, Entangler
from ketlearn.plotting.capacities import plot_profiles
from ketlearn.reservoirs import Capacity, NoiseInducedReservoir, capacity, thesis_noises
from ketlearn.studies.findings import Findings, Section
from ketlearn.studies.reproductions import ReproductionRequest

_WASHOUT = 1000
# Rounding errors that no noise damps stay far below this.
_NOISE_FLOOR = 1e-9


def _list_systems_by_panel(rates: list[float]) -> dict[str, list[tuple[str, list[Any], float, str]]]:
    """Map each figure panel's title to its noisy reservoirs, for the reproduction of Suzuki (2024, Fig. 5.10).

    Each reservoir is (name, noise channels, minimum input value, published type of capacity). `rates` lists the
    strengths of amplitude damping and of unitary noise.
    """
    channels = thesis_noises()
    damping = channels["amplitude damping"]
    reported = {"amplitude damping": "time-invariant", "CNOT bias": "time-variant"}
    reported |= dict.fromkeys(("one-hop entangler", "two-hop entangler"), "time-variant")
    unitary = [
        (f"{name} {rate:g}", channel_class(rate))
        for name, channel_class in (("CNOT bias", CnotBias), ("entangler", Entangler))
        for rate in rates
    ]
    return {
        "One kind of noise, at 0.1": [
            ("none", [], 0, "nothing"),
            *((name, [noise], 0, reported.get(name, "nothing")) for name, noise in channels.items()),
        ],
        "Amplitude damping": [
            (f"damping {rate:g}, u from {low}", [AmplitudeDamping(rate)], low, "time-invariant")
            for low in (0, -1)
            for rate in rates
        ],
        "Unitary noise": [(name, [noise], 0, "time-variant") for name, noise in unitary],
        "Damping and another kind, at 0.1": [
            (f"damping + {name}", [noise, damping], 0, "time-invariant")
            for name, noise in channels.items()
            if noise != damping
        ],
    }


def _build_panel_section(title: str, profiles: dict[str, Capacity], reported: list[str]) -> Section:
    """Return the section that tabulates and plots `profiles`, beside the published result of each in `reported`."""
    rows = [
        (name, printed, profile.rank, *np.nansum([profile.time_invariant, profile.time_variant], axis=1).round(3))
        for (name, profile), printed in zip(profiles.items(), reported, strict=True)
    ]
    table = pd.DataFrame(rows, columns=["noise", "Suzuki reports", "rank", "time-invariant", "time-variant"])
    return Section(title, table=table, draw=lambda figure: plot_profiles(figure.subplots(), profiles), size=(7, 4.2))


def run_reproduction(request: ReproductionRequest) -> Findings:
    """Compute the time-invariant and time-variant capacity of a reservoir under each noise channel."""
    n_steps, rates, delay = (3000, [0.5], 3) if request.quick else (30_000, [0.05, 0.1, 0.3, 0.6, 0.9], 6)
    uniform = np.random.default_rng(request.seed).uniform(size=_WASHOUT + n_steps)
    sections = []
    for title, systems in request.progress(list(_list_systems_by_panel(rates).items()), "Panels"):
        profiles = {}
        for name, noise, low, _ in systems:
            u = low + (1 - low) * uniform
            states = NoiseInducedReservoir(noise=noise).fit_transform(u)
            profiles[name] = capacity(states[_WASHOUT:], u[_WASHOUT:], 3, delay, 1, 2, noise_floor=_NOISE_FLOOR)
        sections.append(_build_panel_section(title, profiles, [reported for *_, reported in systems]))
    tables = {section.title: section.table for section in sections if section.table is not None}
    single_noise_table = next(iter(tables.values()))
    useful_channels = ", ".join(single_noise_table.noise[single_noise_table["time-invariant"] > 0.05])
    verdict = (
        f"Alone, these give more than 0.05 of time-invariant capacity: {useful_channels}. Suzuki (2024) finds it only "
        f"with amplitude damping. Four qubits, scale pi, {n_steps:,} steps, input degrees to 3 and delays to {delay}, "
        "and one past state from up to two steps back. The text gives no values for this figure."
    )
    return Findings(
        "Capacity induced by noise", [verdict], sections, {t: table.to_dict("records") for t, table in tables.items()}
    )
