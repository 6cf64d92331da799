"""The calls that the journal fixtures hold. As a program, it records them in a new journal at the given path."""

import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import numpy as np
import qiskit_ibm_runtime
from qiskit_aer import AerSimulator
from qiskit_aer.noise import NoiseModel, ReadoutError

from ketlearn.backends import Device
from ketlearn.feature_maps import AlternatingMap, ZZMap
from ketlearn.kernels import FidelityKernel, FisherKernel, ProjectedKernel
from ketlearn.reservoirs import NoiseInducedReservoir
from workloads.five_jobs import set_stage_callback
from workloads.mock_ibm_service import Cloud, Sampler

# Multiples of 1/8 have the same bytes on every processor, which the keys of version 1 need.
ROWS = np.arange(1.0, 7.0).reshape(3, 2) / 8
SHOTS = 64


def run_seeded_calls(cloud, journal_path, rows=ROWS):
    """Return the results of calls that cover each kind of experiment and of setting, flattened."""
    device = Device(cloud, SHOTS, journal_path)
    mitigated = Device(cloud, SHOTS, journal_path, mitigate="zne", sampler_options={"execution": {"rep_delay": 1e-4}})
    noise = NoiseModel()
    noise.add_all_qubit_readout_error(ReadoutError([[0.75, 0.25], [0, 1]]))
    layered = AlternatingMap(1, weights=np.arange(4) / 4)
    results = [
        FidelityKernel(ZZMap(), device)(rows),
        FidelityKernel(ZZMap(), device)(rows),
        FidelityKernel(ZZMap(), mitigated)(rows[:1], rows),
        FidelityKernel(ZZMap(), Device(AerSimulator(noise_model=noise), SHOTS, journal_path))(rows),
        ProjectedKernel(layered, backend=device).readings(rows),
        FisherKernel(layered, device)(rows),
        NoiseInducedReservoir(backend=device).fit_transform(rows[:, 0]),
    ]
    return np.concatenate([result.ravel() for result in results])


def run_unseeded_call(cloud, journal_path, rows=ROWS):
    return FidelityKernel(ZZMap(), Device(cloud, SHOTS, journal_path, random_state=None))(rows[:2])


def raise_interrupt():
    raise KeyboardInterrupt


if __name__ == "__main__":
    qiskit_ibm_runtime.SamplerV2, path = Sampler, Path(sys.argv[1])
    with tempfile.TemporaryDirectory() as directory:
        cloud = Cloud(Path(directory))
        np.save(path.with_suffix(".npy"), run_seeded_calls(cloud, path))
        set_stage_callback(cloud, "sending", 1, raise_interrupt)
        with suppress(KeyboardInterrupt):
            run_unseeded_call(cloud, path)
