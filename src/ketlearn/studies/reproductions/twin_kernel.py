"""Kernel calibration on a simulated twin of Melbourne (Wang et al., 2021)."""

import numpy as np
import pandas as pd

from ketlearn.backends import Twin
from ketlearn.kernels.calibration import CALIBRATION_METHODS
from ketlearn.studies.findings import Findings, Section
from ketlearn.studies.reproductions import ReproductionRequest
from ketlearn.studies.reproductions._twins import load_device_noise
from ketlearn.studies.reproductions.noisy_kernels import run_calibration_trial

_SHOTS = (50, 1000)


def run_reproduction(request: ReproductionRequest) -> Findings:
    """Return findings on the test accuracy of each kernel calibration method, at each shot count.

    The backend is a simulator with the noise model of IBM's Melbourne device.
    """
    n_trials, rows, methods = (1, 16, ("clip",)) if request.quick else (10, 100, CALIBRATION_METHODS)
    seeds, noise = (
        np.random.RandomState(request.seed).randint(2**31, size=n_trials).tolist(),
        load_device_noise("melbourne"),
    )
    trials = [
        (shots, *result)
        for shots, seed in request.progress([(shots, seed) for shots in _SHOTS for seed in seeds], "Trials")
        for result in run_calibration_trial(Twin(noise, shots, random_state=seed), rows, seed, (None, *methods))
    ]
    table = pd.DataFrame(trials, columns=["shots", "calibration", "test accuracy", "Frobenius error"])
    table = table.groupby(["shots", "calibration"], sort=False, as_index=False).mean().round(3)
    scores = table.set_index(["shots", "calibration"])["test accuracy"]
    verdict = [
        f"At {shots:,} shots, against no calibration, accuracy changes by these points: "
        + ", ".join(f"{method} {100 * (scores[shots, method] - scores[shots, 'none']):+.1f}" for method in methods)
        + "."
        for shots in _SHOTS
    ]
    verdict.append(
        "This is a simulation under one stored calibration, and no real device was used. Wang et al. (2021) "
        "report that calibration helps under noise extracted from Melbourne, and print no values for it."
    )
    method = f"The mean of {n_trials} generated sets of {rows} rows and 4 columns, on the best four qubits in a line."
    section = Section("Calibration, simulated", [method], table)
    return Findings("Noisy kernels on a simulated Melbourne", verdict, [section], {"rows": table.to_dict("records")})
