"""A run of five jobs. As a program, it starts that run once for each stage, and kills it there."""

import os
import signal
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import qiskit_ibm_runtime

from ketlearn.backends import Device, estimate_cost
from ketlearn.backends.device.experiments import circuit_packing
from ketlearn.feature_maps import ZZMap
from ketlearn.kernels import FidelityKernel
from workloads.mock_ibm_service import Cloud, Sampler, make_chip

ROWS = np.arange(10.0).reshape(5, 2) / 8
SHOTS = 200
JOB_SHOTS = 3 * SHOTS
TOTAL_SHOTS = 15 * SHOTS
# Journalled but not sent; accepted but not recorded; and recorded, with the jobs before it fetched.
STAGES = [(stage, job) for stage in ("sending", "accepted", "fetching") for job in range(1, 6)]


def measure_gram(cloud, journal="auto", **device_params):
    """Return the Gram matrix of ROWS, measured on a new Device."""
    return FidelityKernel(ZZMap(), Device(cloud, SHOTS, journal, **device_params))(ROWS)


def set_stage_callback(cloud, stage, job_number, callback):
    """Call `callback` when the service reaches `stage` for the `job_number`-th time."""
    stage_counts = Counter()

    def on_stage(current_stage):
        stage_counts[current_stage] += 1
        if (current_stage, stage_counts[current_stage]) == (stage, job_number):
            callback()

    cloud.service.on_stage = on_stage


if __name__ == "__main__":
    qiskit_ibm_runtime.SamplerV2, circuit_packing.JOB_LIMITS = (
        Sampler,
        circuit_packing.JOB_LIMITS._replace(executions=JOB_SHOTS),
    )
    target = make_chip().target
    estimate_cost(FidelityKernel(ZZMap(), Device(make_chip(), SHOTS)), ROWS)  # Transpiled once, for every child.
    for stage, job in STAGES:
        if not os.fork():
            cloud = Cloud(Path(sys.argv[1], f"{stage}{job}"), target)
            set_stage_callback(cloud, stage, job, lambda: os.kill(os.getpid(), signal.SIGKILL))
            measure_gram(cloud, Path(sys.argv[1], f"{stage}{job}.sqlite"))
            os._exit(0)
        assert os.waitstatus_to_exitcode(os.wait()[1]) == -signal.SIGKILL
