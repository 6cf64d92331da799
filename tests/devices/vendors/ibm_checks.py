"""IBM's client from login to decoded results, on a mock of its web APIs. Run as `python -m tests.devices.vendors`."""

import os
import re

import numpy as np
import pytest
from numpy.testing import assert_allclose

from ketlearn import ResourceError
from ketlearn.backends import Device, ReplayWarning
from ketlearn.backends.device import spending_limits
from ketlearn.feature_maps import ZZMap
from ketlearn.kernels import QSVC, FidelityKernel, ProjectedKernel

assert os.environ.get("KETLEARN_SOCKETS_BLOCKED"), __doc__
runtime = pytest.importorskip("qiskit_ibm_runtime")
ibm_mock = pytest.importorskip("tests.devices.vendors.ibm_mock")

pytestmark = pytest.mark.filterwarnings("ignore:These results replay")
ROWS, SHOTS = np.array([[0.1, 0.9], [0.5, 0.2], [1.2, 0.7]]), 1024
EXACT_GRAM = FidelityKernel(ZZMap())(ROWS)
PRICE = {"per_second": 1.6}


@pytest.fixture
def server(monkeypatch, tmp_path):
    mock = ibm_mock.IBMMock()
    monkeypatch.setattr("urllib3.HTTPConnectionPool._make_request", lambda *args, **kw: mock.respond(*args, **kw))
    monkeypatch.setattr(spending_limits, "_BILL_POLL_SECONDS", 0)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    monkeypatch.setenv("IAM_URL", ibm_mock.URL)
    monkeypatch.setenv("USAGE_DATA_OPT_OUT", "True")  # Otherwise the client inspects the stack at each request.
    return mock


def open_backend(plan="free", default_plan=None):
    """Open the device from the instance of `plan`, on a service that prefers the instance of `default_plan`."""
    service = runtime.QiskitRuntimeService(
        "ibm_quantum_platform",
        ibm_mock.API_KEY,
        ibm_mock.URL,
        instance="auto",
        url_resolver=lambda *_: ibm_mock.URL,
        plans_preference=[default_plan or plan, *ibm_mock.INSTANCES],
    )
    return service.backend(ibm_mock.BACKEND_NAME, instance=ibm_mock.INSTANCES[plan])


def measure_gram(backend, **parameters):
    return FidelityKernel(ZZMap(), Device(backend, SHOTS, **parameters))(ROWS)


@pytest.mark.parametrize(
    "sampler_options",
    [
        None,
        {"twirling": {"enable_gates": True, "enable_measure": True, "num_randomizations": 4}},
        {"dynamical_decoupling": {"enable": True}, "execution": {"rep_delay": 1e-4}},
    ],
)
def test_decoded_results_match_the_exact_values(server, sampler_options):
    device = Device(open_backend(), SHOTS, sampler_options=sampler_options)
    expectation_values = ProjectedKernel(ZZMap(), backend=device).readings(ROWS)
    assert_allclose(expectation_values, ProjectedKernel(ZZMap()).readings(ROWS), atol=4 / SHOTS**0.5)
    assert (device.spent.shots, device.spent.seconds) == (server.executions, 3)


def test_default_classifier_fits_and_predicts_on_the_free_plan(server):
    rows = np.random.default_rng(0).normal(scale=0.1, size=(12, 2)) + np.repeat([[0], [1]], 6, axis=0)
    labels = np.repeat(["a", "b"], 6)
    assert QSVC(backend=Device(open_backend())).fit(rows, labels).score(rows, labels) == 1
    assert server.executions > 0


def test_paid_plan_raises_until_time_or_cost_is_limited(server):
    backend = open_backend("paygo")
    backend.service.backends(instance=ibm_mock.INSTANCES["free"])  # The active instance is now the free one.
    with pytest.raises(ResourceError, match=r"6,144 shots and about 3\.\d seconds.*max_seconds"):
        measure_gram(backend, max_shots=10_000)
    assert not server.jobs
    assert_allclose(measure_gram(backend, max_seconds=10), EXACT_GRAM, atol=0.07)


def test_free_backend_of_a_service_that_prefers_a_paid_instance_needs_a_limit(server):
    backend = open_backend("free", default_plan="paygo")
    with pytest.raises(ResourceError, match="no spending limit"):
        measure_gram(backend)
    measure_gram(backend, max_seconds=10)
    assert [job.instance for job in server.jobs] == [ibm_mock.INSTANCES["paygo"]]


def test_timeout_is_not_below_the_estimate(server):
    with pytest.raises(ResourceError, match=r"4\.0 seconds.*max_seconds=3\.9"):
        measure_gram(open_backend(), max_seconds=3.9)
    measure_gram(open_backend(), max_seconds=4)
    assert [job.payload["cost"] for job in server.jobs] == [4]


def test_jobs_that_run_until_their_timeout_stay_within_max_cost(server):
    server.billed_seconds, server.pending_bill_reads = None, 3
    kernel = FidelityKernel(ZZMap(), Device(open_backend("paygo"), SHOTS, max_cost=40, price=PRICE))
    with pytest.raises(ResourceError, match="max_cost=40"):
        [kernel(ROWS) for _ in range(10)]
    assert 30 < 1.6 * sum(job.billed_seconds for job in server.jobs) <= 40


def test_call_waits_for_a_pending_bill_that_releases_budget(server):
    server.pending_bill_reads = 3
    kernel = FidelityKernel(ZZMap(), Device(open_backend("paygo"), SHOTS, max_seconds=8))
    kernel(ROWS)
    kernel(ROWS)
    assert [job.payload["cost"] for job in server.jobs] == [5, 4]


def test_max_cost_is_rejected_in_a_session(server):
    backend = open_backend("paygo")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("qiskit_ibm_runtime.utils.default_session.get_cm_session", object)
        with pytest.raises(ValueError, match="no timeout limits"):
            measure_gram(backend, max_cost=40, price=PRICE)
    assert not server.jobs


@pytest.mark.parametrize("rerun_plan", ["paygo", "free"])
def test_gateway_timeout_after_acceptance_creates_one_job(server, rerun_plan):
    server.submission_statuses = [504, 504]
    backend = open_backend("paygo")
    with pytest.raises(ConnectionError, match="504"):
        measure_gram(backend, max_seconds=60)
    backend = open_backend(rerun_plan)
    backend.service.backends(instance=ibm_mock.INSTANCES["free"])
    with pytest.warns(ReplayWarning):
        assert_allclose(measure_gram(backend, max_seconds=60), EXACT_GRAM, atol=0.07)
    assert len(server.jobs) == 1


def test_failed_download_is_repeated_without_a_new_job(server):
    server.drops_next_download = True
    with pytest.raises(ConnectionError, match="same call again"):
        measure_gram(open_backend())
    assert_allclose(measure_gram(open_backend()), EXACT_GRAM, atol=0.07)
    assert len(server.jobs) == 1


def test_deleted_private_results_are_reported_and_not_bought_again(server):
    server.drops_next_download = True
    backend, options = open_backend(), {"environment": {"private": True}}
    for _ in range(2):
        with pytest.raises(ConnectionError, match="private job") as error_info:
            measure_gram(backend, sampler_options=options)
    assert "same call" not in str(error_info.value)
    assert len(server.jobs) == 1
    Device(backend).abandon(re.search(r"abandon\('(.*)'\)", str(error_info.value))[1])
    assert_allclose(measure_gram(backend, sampler_options=options), EXACT_GRAM, atol=0.07)


def test_target_mismatch_is_not_resubmitted(server):
    server.billed_seconds = 0
    server.next_state = {"status": "Failed", "reason": "Circuits do not match the target", "reason_code": 1517}
    for _ in range(2):
        with pytest.raises(ConnectionError, match=r"1517.*would fail again"):
            measure_gram(open_backend())
    assert len(server.jobs) == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [({"execution": {"rep_delay": 0.01}}, "rep_delay_range"), ({"twirling": {"strategy": "none"}}, "strategy")],
)
def test_invalid_sampler_options_raise_before_submission(server, options, message):
    with pytest.raises(ValueError, match=message):
        measure_gram(open_backend(), sampler_options=options)
    assert not server.jobs
