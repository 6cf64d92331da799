"""The service never bills more device time than `max_seconds`, whatever the outcomes of the jobs."""

from contextlib import suppress

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from ketlearn import ResourceError
from ketlearn.backends import Device
from ketlearn.feature_maps import ZZMap
from ketlearn.kernels import FidelityKernel
from workloads.budget_overruns import OUTCOMES, count_billed_seconds
from workloads.five_jobs import JOB_SHOTS, ROWS, SHOTS, set_stage_callback
from workloads.mock_ibm_service import JobOutcome, make_chip

pytestmark = pytest.mark.filterwarnings("ignore:These results replay")


def test_a_real_device_gets_ten_minutes_and_a_local_one_no_limit(cloud):
    assert (Device(cloud).time_budget, Device(make_chip()).time_budget) == (600, None)
    cloud.default_rep_delay = 0.5
    with pytest.raises(ResourceError, match=r"1,50\d\.\d seconds.*max_seconds=600.*--device-time"):
        FidelityKernel(ZZMap(), Device(cloud, SHOTS))(ROWS)
    assert not cloud.service.list_received_jobs()


@pytest.mark.parametrize("value", [-1, "10min", float("nan")])
def test_invalid_max_seconds_raises(value):
    with pytest.raises(ValueError, match="max_seconds"):
        FidelityKernel(ZZMap(), Device(make_chip(), max_seconds=value))(ROWS)


def test_timeouts_of_queued_jobs_sum_to_at_most_max_seconds(cloud, limit_jobs):
    limit_jobs(JOB_SHOTS)
    FidelityKernel(ZZMap(), device := Device(cloud, SHOTS, max_seconds=40))(ROWS)
    limits = [job.limit for job in cloud.service.list_received_jobs()]
    assert len(limits) == 5
    assert device.spent.seconds < sum(limits) <= 40


def test_a_late_bill_is_counted_before_the_next_job(cloud):
    kernel = FidelityKernel(ZZMap(), Device(cloud, SHOTS, max_seconds=12))
    kernel(ROWS)
    cloud.service.outcomes = {"0000": JobOutcome("DONE", seconds=7)}
    kernel(ROWS[:2])
    assert 9 < kernel.backend.spent.seconds < 10
    assert cloud.service.list_received_jobs()[1].limit <= 12 - 7


def test_dropped_connection_resumes_within_exact_budget(cloud, limit_jobs):
    def raise_connection_error():
        raise OSError("The line dropped.")

    limit_jobs(JOB_SHOTS)
    set_stage_callback(cloud, "accepted", 3, raise_connection_error)
    kernel = FidelityKernel(ZZMap(), Device(cloud, SHOTS, max_seconds=15))
    with suppress(ConnectionError):
        kernel(ROWS)
    assert kernel(ROWS).shape == (5, 5)
    assert len(cloud.service.list_received_jobs()) == 5


@settings(max_examples=8, deadline=None, derandomize=True, suppress_health_check=list(HealthCheck))
@given(st.lists(st.sampled_from(OUTCOMES), min_size=1, max_size=5), st.integers(5, 60))
def test_bill_stays_within_max_seconds_for_any_job_outcomes(tmp_path_factory, outcomes, seconds):
    assert 0 <= count_billed_seconds(outcomes, tmp_path_factory.mktemp("service"), max_seconds=seconds) <= seconds
