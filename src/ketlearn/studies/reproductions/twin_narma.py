"""NARMA, and accuracy against shots, on simulated twins of two devices (Suzuki, 2024, Table 5.1)."""

from typing import Any

import numpy as np
import pandas as pd

from ketlearn.arrays import Floats
from ketlearn.noise import DeviceNoise
from ketlearn.plotting.kernels import plot_grouped_lines
from ketlearn.studies.findings import Findings, Section
from ketlearn.studies.reproductions import ReproductionRequest
from ketlearn.studies.reproductions._reservoirs import compute_sine_nmse, make_sine_task
from ketlearn.studies.reproductions._twins import (
    SHOTS,
    SIMULATION_NOTE,
    build_twin_reservoir,
    load_device_noise,
    select_coupled_pairs,
)

_ORDERS = (2, 5, 10)
_PRINTED = {
    ("Melbourne", 4): (1.3e-5, 1.3e-3, 1.9e-3),
    ("Melbourne", 5): (1.3e-5, 1.3e-3, 2.1e-3),
    ("Melbourne", 6): (8.9e-6, 1.3e-3, 2.0e-3),
    ("Toronto", 4): (2.9e-5, 2.7e-3, 3.6e-3),
    ("Toronto", 5): (2.5e-5, 2.2e-3, 3.1e-3),
    ("Toronto", 6): (2.2e-5, 1.9e-3, 2.3e-3),
}


def run_reproduction(request: ReproductionRequest) -> Findings:
    """Return findings on a reservoir's NMSE on each NARMA task, run on simulators with device noise models.

    The errors are shown beside the published values, and for a range of shot counts.
    """
    seeds = np.random.RandomState(request.seed).randint(2**31, size=2 if request.quick else 10).tolist()
    u, targets = make_sine_task(2)[0], np.column_stack([make_sine_task(order)[1] for order in _ORDERS])
    devices = {name: load_device_noise(name) for name in ("Melbourne", "Toronto")}

    def compute_errors(noise: DeviceNoise, n_pairs: int, shots: int | None, protocol: str = "restart") -> Floats:
        pairs = select_coupled_pairs(noise)[:n_pairs]
        records = [build_twin_reservoir(noise, pairs, shots, seed, protocol).fit_transform(u) for seed in seeds]
        return compute_sine_nmse(np.array(records), targets).mean(axis=0)

    linear_errors, rows = compute_sine_nmse(u[:, None], targets), []
    for (name, n_pairs), printed in request.progress(list(_PRINTED.items()), "Table 5.1"):
        columns = (
            _ORDERS,
            printed,
            compute_errors(devices[name], n_pairs, SHOTS),
            compute_errors(devices[name], n_pairs, None),
            linear_errors,
        )
        rows += [(f"NARMA{order}", name, n_pairs, *values) for order, *values in zip(*columns, strict=True)]
    names = ["task", "device", "pairs", "printed", "twin", "twin, exact means", "linear regression"]
    table = pd.DataFrame(rows, columns=names).sort_values(
        "task", key=lambda task_names: task_names.str[5:].astype(int), kind="stable"
    )

    shot_counts = [10**power for power in range(2, 9, 3 if request.quick else 1)]
    sweep = pd.DataFrame(
        [
            (name, protocol, shots, *compute_errors(noise, 6, shots, protocol))
            for name, noise in devices.items()
            for protocol in ("restart", "single-pass")
            for shots in shot_counts
        ],
        columns=["device", "protocol", "shots", *(f"NARMA{order}" for order in _ORDERS)],
    )

    def draw_figure(figure: Any) -> None:
        for axes, order, level in zip(figure.subplots(1, 3), _ORDERS, linear_errors, strict=True):
            axes.axhline(level, color="grey", linestyle=":", label="linear regression")
            plot_grouped_lines(
                axes, sweep, "shots", f"NARMA{order}", ["device", "protocol"], xscale="log", yscale="log"
            )

    ratios = table["twin"] / table["printed"]
    verdict = (
        f"At {SHOTS:,} shots, the twins' NMSE is {ratios.min():.2g} to {ratios.max():.2g} times the hardware's, and "
        f"is below linear regression's in {(table['twin'] < table['linear regression']).sum()} of {len(table)} cases."
    )
    method = f"NMSE (Eq. 5.13) of y(t) on steps 81 to 100, as the mean of {len(seeds)} draws of the shots."
    protocol_text = (
        "Six pairs. The restart protocol runs these shots for each of the 100 steps, and a single pass runs them once."
    )
    return Findings(
        "NARMA on simulated device twins",
        [verdict, SIMULATION_NOTE],
        [
            Section("Table 5.1, simulated", [method], table),
            Section("NMSE against shots", [protocol_text], sweep, draw_figure, (9, 3.2)),
        ],
        {"rows": table.to_dict("records"), "shots": sweep.to_dict("records")},
    )
