"""Submitting, failing and resuming through the vendors' own packages. Run as `python -m tests.devices.vendors`."""

import json
import math
import os
import re

import numpy as np
import pytest
from numpy.testing import assert_allclose
from qiskit.circuit import Barrier, Delay, Parameter, QuantumCircuit
from sklearn.datasets import load_iris

from ketlearn import ResourceError
from ketlearn.backends import Device, ReplayWarning, estimate_cost
from ketlearn.backends.device.providers.base import UNFETCHED_JOBS, ProviderAdapter
from ketlearn.backends.device.providers.ionq import IonQAdapter
from ketlearn.feature_maps import ZZMap
from ketlearn.kernels import QSVC, FidelityKernel, ProjectedKernel
from tests.devices.vendors import mocks

pytestmark = pytest.mark.filterwarnings("ignore")
ROWS, SHOTS = np.array([[0.1, 0.9], [0.5, 0.2], [1.2, 0.7]]), 200
EXACT, TOTAL = FidelityKernel(ZZMap())(ROWS), 6 * SHOTS
FOR_EACH_VENDOR = pytest.mark.parametrize("vendor", ["ionq", "braket", "braket without program sets"], indirect=True)


def open_ionq_backend(patch, gateset):
    provider, server = pytest.importorskip("qiskit_ionq").IonQProvider, mocks.IonQ()
    patch.setattr("requests.api.request", server.respond)
    return provider(mocks.KEY, "https://ionq.invalid/v0.4").get_backend("qpu.aria-1", gateset), server


@pytest.fixture(scope="module")
def aws():
    """One session for all tests, since making a client is slow."""
    pytest.importorskip("qiskit_braket_provider", reason="`make test` installs Braket's packages")
    import boto3
    from braket.aws import AwsSession

    return AwsSession(boto3.Session("mock", mocks.KEY, region_name="us-east-1"), default_bucket="amazon-braket-mock")


def open_braket_backend(patch, session, has_program_sets):
    from braket.aws import AwsDevice, AwsSession
    from qiskit_braket_provider import BraketAwsBackend

    server = mocks.Braket(has_program_sets)
    patch.setattr("botocore.client.BaseClient._make_api_call", lambda _, *request: server.call_operation(*request))
    patch.setattr(AwsSession, "copy_session", lambda aws_session, *_, **__: aws_session)
    return BraketAwsBackend(device=AwsDevice(mocks.ARN, session)), server


@pytest.fixture
def vendor(request, monkeypatch, tmp_path):
    assert os.environ.get("KETLEARN_SOCKETS_BLOCKED"), __doc__
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    if request.param.startswith("ionq"):
        return open_ionq_backend(monkeypatch, "native" if "native" in request.param else "qis")
    return open_braket_backend(monkeypatch, request.getfixturevalue("aws"), "without" not in request.param)


def measure_gram(backend):
    """Return the Gram matrix of ROWS, measured as a new process would, without any job objects in memory."""
    UNFETCHED_JOBS.clear()
    return FidelityKernel(ZZMap(), Device(backend, SHOTS, max_shots=10 * TOTAL))(ROWS)


@pytest.mark.parametrize(
    ("vendor", "shots", "circuits"),
    [("ionq", 12_000, 6), ("ionq native", 501, 3), ("braket", 600, 12), ("braket without program sets", 600, 12)],
    indirect=["vendor"],
)
def test_packed_circuits_decode_correctly_within_provider_limits(vendor, shots, circuits):
    backend, server = vendor
    kernel = ProjectedKernel(ZZMap(), backend=Device(backend, shots, max_shots=100_000))
    estimate = estimate_cost(kernel, ROWS)
    assert_allclose(kernel.readings(ROWS), ProjectedKernel(ZZMap()).readings(ROWS), atol=4 / shots**0.5)
    assert (estimate.circuits, estimate.shots) == (circuits, server.executions)


@FOR_EACH_VENDOR
def test_a_new_process_fetches_what_was_paid_for(vendor):
    backend, server = vendor
    server.injected_errors["fetching"] = OSError("The line dropped.")
    with pytest.raises(ConnectionError, match="The line dropped"):
        measure_gram(backend)
    with pytest.warns(ReplayWarning):
        assert_allclose(measure_gram(backend), EXACT, atol=0.15)
    assert server.executions == TOTAL


@FOR_EACH_VENDOR
@pytest.mark.parametrize("is_failure_observed", [True, False])
def test_only_what_failed_is_sent_again(vendor, is_failure_observed, monkeypatch):
    backend, server = vendor
    is_ionq = isinstance(server, mocks.IonQ)
    server.failing[0] = {"code": "QuantumComputerError", "error": "An ion was lost"} if is_ionq else "An ion was lost"
    with monkeypatch.context() as patch:
        if not is_failure_observed:
            patch.setattr(ProviderAdapter, "fetch_samples", lambda *_: pytest.fail("Killed while waiting."))
        with pytest.raises((ConnectionError, pytest.fail.Exception), match=r"An ion was lost|Killed"):
            measure_gram(backend)
    assert_allclose(measure_gram(backend), EXACT, atol=0.15)
    assert server.executions == (2 * TOTAL if is_ionq else TOTAL if server.has_program_sets else TOTAL + SHOTS)


@pytest.mark.parametrize("vendor", ["ionq"], indirect=True)
def test_permanent_failure_is_not_resubmitted(vendor):
    backend, server = vendor
    server.failing[0] = {"code": "QuantumCircuitComplexityError", "error": "Use fewer gates"}
    for _ in range(2):
        with pytest.raises(ConnectionError, match=r"Use fewer gates.*would fail again"):
            measure_gram(backend)
    assert len(server.jobs) == 1


@FOR_EACH_VENDOR
def test_rejection_is_explained_and_costs_nothing(vendor):
    backend, server = vendor
    server.failing["refusal"] = True
    with pytest.raises(ConnectionError, match=r"(No credit|spending limit).*rejected job") as error_info:
        measure_gram(backend)
    assert mocks.KEY not in str(error_info.value)
    server.failing.clear()
    assert_allclose(measure_gram(backend), EXACT, atol=0.15)
    assert server.executions == TOTAL


@FOR_EACH_VENDOR
def test_job_whose_response_was_lost_is_paid_once(vendor):
    backend, server = vendor
    server.injected_errors["accepted"] = RuntimeError("The answer was cut short.")
    for _ in range(2):
        with pytest.raises(ConnectionError, match="may have reached") as error_info:
            measure_gram(backend)
    job_id = "0" if isinstance(server, mocks.IonQ) else "arn:aws:braket:us-east-1:000000000000:quantum-task/0"
    Device(backend).link(re.search(r"link\('(.*?)'", str(error_info.value))[1], job_id)
    assert_allclose(measure_gram(backend), EXACT, atol=0.15)
    assert server.executions == TOTAL


@FOR_EACH_VENDOR
@pytest.mark.parametrize("limits", [{}, {"max_seconds": 600}, {"max_shots": None, "max_seconds": None}])
def test_no_job_is_sent_without_a_limit_on_the_billed_unit(vendor, limits):
    backend, server = vendor
    with pytest.raises(ResourceError, match=r"1,200 shots.*which cost \d+\.\d\d.*max_cost.*max_shots"):
        FidelityKernel(ZZMap(), Device(backend, SHOTS, **limits))(ROWS)
    assert not server.jobs


@pytest.mark.parametrize("vendor", ["ionq", "braket"], indirect=True)
def test_default_classifier_sends_nothing(vendor):
    backend, server = vendor
    rows, labels = load_iris(return_X_y=True)
    with pytest.raises(ResourceError, match="no spending limit"):
        QSVC(backend=Device(backend)).fit(rows[::6], labels[::6])
    assert not server.jobs


@pytest.mark.parametrize("vendor", ["ionq", "ionq native", "braket", "braket without program sets"], indirect=True)
def test_estimated_charge_is_the_bill_and_max_cost_is_exact(vendor):
    backend, server = vendor
    charge = estimate_cost(FidelityKernel(ZZMap(), Device(backend, 400)), ROWS).charge
    with pytest.raises(ResourceError, match="max_cost"):
        FidelityKernel(ZZMap(), Device(backend, 400, max_cost=charge - 0.01))(ROWS)
    assert not server.jobs
    kernel = FidelityKernel(ZZMap(), Device(backend, 400, max_cost=charge))
    kernel(ROWS)
    assert (kernel.backend.spent.charge, server.bill) == pytest.approx((charge, charge))


@FOR_EACH_VENDOR
def test_failed_jobs_count_against_max_cost(vendor):
    backend, server = vendor
    reason = "Internal server error"
    failure = {"code": "InternalError", "error": reason} if isinstance(server, mocks.IonQ) else reason
    server.failing = dict.fromkeys(range(100), failure)
    max_cost = 1.5 * estimate_cost(FidelityKernel(ZZMap(), Device(backend, SHOTS)), ROWS).charge
    kernel = FidelityKernel(ZZMap(), Device(backend, SHOTS, max_cost=max_cost))
    for _ in range(4):
        with pytest.raises((ConnectionError, ResourceError)) as error_info:
            kernel(ROWS)
    assert "max_cost" in str(error_info.value)
    assert 0 < server.bill <= max_cost


@pytest.mark.parametrize("vendor", ["braket without program sets"], indirect=True)
def test_partly_accepted_batch_stays_in_spent(vendor, monkeypatch):
    backend, server = vendor
    monkeypatch.setattr("braket.aws.AwsQuantumTaskBatch.MAX_CONNECTIONS_DEFAULT", 1)
    server.failing["max_tasks"] = 1
    kernel = FidelityKernel(ZZMap(), Device(backend, 1000, max_cost=math.inf))
    with pytest.raises(ConnectionError, match="spending limit"):
        kernel(ROWS)
    assert 0 < server.bill <= kernel.backend.spent.charge


@pytest.mark.parametrize("vendor", ["braket"], indirect=True)
def test_auto_shots_respect_the_minimum_and_max_cost(vendor):
    backend, server = vendor
    with pytest.raises(ValueError, match="shots=64 is below the minimum of Ring, 100"):
        FidelityKernel(ZZMap(), Device(backend, 64, max_cost=1000))(ROWS)
    rows = np.random.default_rng(0).normal(scale=0.1, size=(12, 2)) + np.repeat([[0], [1]], 6, axis=0)
    model = QSVC(backend=Device(backend, max_cost=300)).fit(rows, [0] * 6 + [1] * 6)
    assert model.plan_.shots >= 100
    assert model.plan_.cost.charge == pytest.approx(server.bill)
    assert server.bill <= 300


@pytest.mark.parametrize("vendor", ["ionq"], indirect=True)
def test_gateway_timeout_after_acceptance_creates_one_ionq_job(vendor):
    backend, server = vendor
    server.submission_statuses = [504, 504]
    kernel = FidelityKernel(ZZMap(), Device(backend, SHOTS, max_cost=100))
    for _ in range(2):
        with pytest.raises(ConnectionError, match="may have reached"):
            kernel(ROWS)
    assert (len(server.jobs), kernel.backend.spent.jobs) == (1, 1)


@pytest.mark.parametrize("vendor", ["ionq"], indirect=True)
def test_max_cost_without_a_quote_sends_nothing(vendor):
    backend, server = vendor
    server.failing["estimate"] = True
    with pytest.raises(ValueError, match="gave no price"):
        FidelityKernel(ZZMap(), Device(backend, SHOTS, max_cost=100))(ROWS)
    assert not server.jobs


@pytest.mark.parametrize("vendor", ["ionq", "ionq native"], indirect=True)
def test_ionq_jobs_stay_within_the_gate_circuit_and_size_limits(vendor, monkeypatch):
    backend, server = vendor
    rows = np.random.default_rng(0).normal(size=(110, 4))
    assert estimate_cost(FidelityKernel(ZZMap(), Device(backend, 10)), rows[:60]).jobs >= 3
    assert estimate_cost(FidelityKernel(ZZMap(), Device(backend, 10)), rows[:, :1]).jobs >= 2
    monkeypatch.setattr(IonQAdapter, "max_gates", 2000)
    FidelityKernel(ZZMap(), Device(backend, 1000, max_cost=math.inf))(rows[:6])
    assert len(server.jobs) > 1
    for job in server.jobs:
        gate_count = sum(map(len, server.list_circuits(job)))
        assert gate_count <= 2000
        assert len(json.dumps(job)) <= 110 * gate_count


@pytest.mark.parametrize("vendor", ["ionq"], indirect=True)
def test_extrapolation_raises_where_the_provider_recompiles(vendor):
    backend, server = vendor
    with pytest.raises(ValueError, match='gateset="native"'):
        FidelityKernel(ZZMap(), Device(backend, SHOTS, mitigate="zne", max_cost=100))(ROWS)
    assert not server.jobs


def build_cancelling_circuit(directive):
    """Return a circuit whose two CX gates cancel, unless the barrier or delay `directive` separates them."""
    circuit = QuantumCircuit(2)
    circuit.ry(Parameter("x"), 0)
    circuit.cx(0, 1)
    circuit.append(directive, [0])
    circuit.cx(0, 1)
    return circuit


@pytest.mark.parametrize("vendor", ["ionq"], indirect=True)
@pytest.mark.parametrize(("directive", "message"), [(Barrier(1), "may ignore them"), (Delay(1, "us"), "reports no dt")])
def test_barrier_or_delay_raises_where_the_provider_recompiles(vendor, directive, message):
    backend, server = vendor
    with pytest.raises(ValueError, match=message):
        FidelityKernel(build_cancelling_circuit(directive), Device(backend, SHOTS, max_cost=100))(ROWS[:, :1])
    assert not server.jobs


@pytest.mark.parametrize("vendor", ["ionq native", "braket"], indirect=True)
def test_barrier_prevents_cancellation_where_the_provider_does_not_recompile(vendor):
    backend, server = vendor
    FidelityKernel(build_cancelling_circuit(Barrier(1)), Device(backend, SHOTS, max_cost=100))([[0.1]], [[0.5]])
    (job,) = server.jobs
    # Of the inversion test's four CX gates, only the middle two have no barrier between them.
    if isinstance(server, mocks.IonQ):
        assert [gate["gate"] for gate in server.list_circuits(job)[0]].count("ms") == 2
    else:
        assert job.programs[0]["source"].count("cz ") == 2


def test_brakets_local_simulator_is_free(aws):
    from qiskit_braket_provider import BraketLocalBackend

    device = Device(BraketLocalBackend(), 2000)
    assert (device.budget, device.journal_path) == (None, None)
    assert_allclose(FidelityKernel(ZZMap(), device)(ROWS[:2]), EXACT[:2, :2], atol=0.1)
