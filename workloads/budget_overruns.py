"""Simulate a user who keeps retrying, on a service where every job runs until its timeout."""

import warnings
from contextlib import suppress
from unittest.mock import patch

import qiskit_ibm_runtime

from ketlearn import ResourceError
from ketlearn.backends import Device
from ketlearn.backends.device import spending_limits
from ketlearn.backends.device.experiments import circuit_packing
from ketlearn.feature_maps import ZZMap
from ketlearn.kernels import FidelityKernel
from workloads.five_jobs import JOB_SHOTS, ROWS, SHOTS
from workloads.mock_ibm_service import Cloud, JobOutcome, Sampler

OUTCOMES = (
    "done",
    "done without a bill",
    "cancelled",
    "cancelled without a bill",
    "too long",
    "system error",
    "reply lost",
)


def count_billed_seconds(outcomes, directory, call_count=6, **limits):
    """Return the seconds that a paid plan bills a Device with `limits`, if its jobs have `outcomes` in turn."""
    cloud, bills = Cloud(directory / "jobs"), []
    cloud.service.pricing_type = "paygo"

    def on_stage(stage):
        if stage != "accepted":
            return
        job_index, timeout = len(bills), cloud.service.list_received_jobs()[-1].limit
        outcome = outcomes[job_index % len(outcomes)]
        bills.append(0 if outcome == "system error" else timeout)
        cloud.service.outcomes[f"{job_index:04}"] = {
            "done without a bill": JobOutcome("DONE"),
            "cancelled": JobOutcome("CANCELLED", seconds=timeout),
            "cancelled without a bill": JobOutcome("CANCELLED"),
            "too long": JobOutcome("ERROR", "Error code 1305; RAN TOO LONG", timeout),
            "system error": JobOutcome("ERROR", "Error code 9999; Internal Error", 0),
        }.get(outcome, JobOutcome("DONE", seconds=timeout))
        if outcome == "reply lost":
            raise OSError("The line dropped.")

    cloud.service.on_stage = on_stage
    kernel = FidelityKernel(ZZMap(), Device(cloud, SHOTS, directory / "journal.sqlite", **limits))
    with (
        patch.object(qiskit_ibm_runtime, "SamplerV2", Sampler),
        patch.object(spending_limits, "BILL_TIMEOUT_SECONDS", 0),
        patch.object(circuit_packing, "JOB_LIMITS", circuit_packing.JOB_LIMITS._replace(executions=JOB_SHOTS)),
        warnings.catch_warnings(action="ignore"),
    ):
        for call in range(call_count):  # Each call is made twice, and then the user goes on to other rows.
            with suppress(ConnectionError, ResourceError):
                kernel(ROWS[:3] + call // 2)
    return sum(bills)
