"""Capacity on simulated device twins (Suzuki, 2024, Table 5.4 and Figs. 5.14-5.16)."""

from typing import Any

import numpy as np
import pandas as pd

from ketlearn.backends.model_api import get_chip
from ketlearn.plotting.kernels import plot_grouped_lines
from ketlearn.plotting.style import CLASSICAL, QUANTUM
from ketlearn.reservoirs import capacity
from ketlearn.studies.findings import Findings, Section
from ketlearn.studies.reproductions import ReproductionRequest
from ketlearn.studies.reproductions._twins import (
    SHOTS,
    SIMULATION_NOTE,
    build_twin_reservoir,
    load_device_noise,
    select_coupled_pairs,
)

# The device, its first pair, and the printed CNOT error, readout error and capacity for u from -1 and from 0.
_SYSTEMS = {
    "Kawasaki": ("kawasaki", 0, (0.0070, 0.0095, 0.1112), (0.0070, 0.0095, 0.0703)),
    "Toronto": ("toronto", 0, (0.0083, 0.0300, 0.1306), (0.0083, 0.0300, 0.1480)),
    "Montreal": ("montreal", 0, (0.0095, 0.0140, 0.1019), (0.0097, 0.0138, 0.2130)),
    "Manhattan 1": ("manhattan", 0, (0.0259, 0.1499, 0.6248), (0.0252, 0.1499, 0.6433)),
    "Manhattan 2": ("manhattan", 6, (0.0161, 0.0183, 0.4883), (0.0163, 0.0183, 0.5352)),
}
_STEPS, _THRESHOLD, _DELAY = 200, 0.14, 4
_COLUMNS = ["inputs", "device", "printed CNOT", "CNOT", "printed readout", "readout", "printed capacity"]


def _measure_capacities(request: ReproductionRequest) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return two tables on reservoirs run on device twins, which are simulators with a device's noise model.

    The first has the error rates and total information processing capacities, and the second the capacity by
    delay.
    """
    random, rows, delays = np.random.RandomState(request.seed), [], []
    for name, (device, first_pair, *printed) in request.progress(list(_SYSTEMS.items()), "Devices"):
        noise = load_device_noise(device)
        pairs = select_coupled_pairs(noise)[first_pair : first_pair + 6]
        cnot = np.median([get_chip(noise).neighbours[a][b] for a, b in pairs])
        readout = np.median([np.mean(noise.readout[qubit]) for pair in pairs for qubit in pair])
        for low, (published_cnot, published_readout, published_capacity) in zip((-1, 0), printed, strict=True):
            inputs = random.uniform(low, 1, (2 if request.quick else 10, _STEPS, 1))
            records = build_twin_reservoir(noise, pairs, SHOTS, request.seed).fit_transform(inputs)
            profiles, shuffled_profiles = (
                [capacity(x, u, 2, _DELAY, threshold=_THRESHOLD) for x, u in zip(states, inputs, strict=True)]
                for states in (records, records[:, random.permutation(_STEPS)])
            )
            means = np.mean(
                [
                    (a.time_invariant.sum(), b.time_invariant.sum(), a.total)
                    for a, b in zip(profiles, shuffled_profiles, strict=True)
                ],
                axis=0,
            )
            rows.append(
                (f"[{low}, 1]", name, published_cnot, cnot, published_readout, readout, published_capacity, *means)
            )
            by_delay = np.mean([profile.by_delay for profile in profiles], axis=0)
            delays += [(f"[{low}, 1]", name, delay, *by_delay[1:, delay]) for delay in range(_DELAY + 1)]
    table = pd.DataFrame(rows, columns=[*_COLUMNS, "capacity", "shuffled", "with time-variant"])
    memory = pd.DataFrame(delays, columns=["inputs", "device", "delay", "degree 1", "degree 2"])
    return table.sort_values("inputs", kind="stable").round(4), memory


def run_reproduction(request: ReproductionRequest) -> Findings:
    """Return findings on a reservoir's information processing capacity on each simulated device (twin).

    The capacities and their correlation with the CNOT error rate are shown beside the published values.
    """
    table, memory = _measure_capacities(request)

    def draw_totals(figure: Any) -> None:
        for axes, (inputs, part) in zip(figure.subplots(1, 2, sharey=True), table.groupby("inputs"), strict=True):
            part.plot.bar("device", ["printed capacity", "capacity", "with time-variant"], ax=axes, rot=30)
            axes.set(title=f"u in {inputs}", xlabel="")

    def draw_memory(figure: Any) -> None:
        for row, (inputs, part) in zip(figure.subplots(2, 2, sharey=True), memory.groupby("inputs"), strict=True):
            for axes, degree in zip(row, ("degree 1", "degree 2"), strict=True):
                plot_grouped_lines(
                    axes, part, "delay", degree, ["device"], title=f"u in {inputs}", xticks=range(_DELAY + 1)
                )

    def draw_errors(figure: Any) -> None:
        axes = figure.subplots(subplot_kw={"xlabel": "median CNOT error", "ylabel": "time-invariant capacity"})
        axes.scatter(table["printed CNOT"], table["printed capacity"], color=CLASSICAL, label="hardware (published)")
        axes.scatter(table["CNOT"], table["capacity"], color=QUANTUM, marker="x", label="simulated twins")
        axes.legend(frameon=False)

    published_correlation, correlation = (
        table["printed CNOT"].corr(table["printed capacity"]),
        table["CNOT"].corr(table["capacity"]),
    )
    verdict = (
        f"The twins' time-invariant capacity is {table['capacity'].min():.2f} to {table['capacity'].max():.2f}, and "
        f"the hardware's was 0.07 to 0.64. Its correlation with the CNOT error is {correlation:.2f} here, and "
        f"{published_correlation:.2f} in Table 5.4. The stored Kawasaki is a later device of 127 qubits with ECR "
        "gates, and is only a stand-in."
    )
    method = (
        f"Twelve qubits, {_STEPS} steps and {SHOTS:,} shots; terms up to degree 2 and delay {_DELAY}, kept above "
        f"{_THRESHOLD}. Errors are medians over the qubits in use. Shuffled steps show what chance gives."
    )
    sections = [
        Section("Table 5.4, simulated", [method], table),
        Section("Fig. 5.14, simulated", draw=draw_totals, size=(8, 3.6)),
        Section("Fig. 5.15, simulated", draw=draw_memory, size=(8, 5.5)),
        Section("Fig. 5.16, simulated", draw=draw_errors),
    ]
    summary = {"rows": table.to_dict("records"), "by_delay": memory.to_dict("records"), "correlation": correlation}
    return Findings("Capacity on simulated device twins", [verdict, SIMULATION_NOTE], sections, summary)
