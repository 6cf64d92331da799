"""Jobs fit the service's time limit, failures are recorded and explained, and estimates simulate nothing."""

import re
import traceback

import numpy as np
import pytest
from qiskit_ibm_runtime.fake_provider import FakeMiami
from sklearn.svm import SVC

import ketlearn
from ketlearn import ResourceError
from ketlearn.backends import Device, DryRun, Simulator, Twin, estimate_cost
from ketlearn.backends.device.providers.redaction import redact_credentials
from ketlearn.feature_maps import AlternatingMap, HeisenbergMap, ZZMap
from ketlearn.kernels import QSVC, FidelityKernel, FisherKernel, ProjectedKernel
from ketlearn.variational import QNNClassifier
from workloads.five_jobs import ROWS, SHOTS, TOTAL_SHOTS, measure_gram, set_stage_callback
from workloads.mock_ibm_service import TOKEN, JobOutcome

pytestmark = pytest.mark.filterwarnings("ignore::ketlearn.ConcentrationWarning", "ignore:These results replay")
LABELS = [0, 1, 0, 1, 1]


def test_a_slow_device_gets_jobs_of_an_hour_and_its_twin_agrees(tmp_path):
    miami, rows = FakeMiami(), np.random.default_rng(0).normal(size=(37, 2))
    cost = estimate_cost(FidelityKernel(ZZMap()), rows, backend=Device(miami))
    assert (cost.jobs, cost.seconds) == (4, pytest.approx(703 * 4096 * 4e-3, rel=0.01))
    ketlearn.save(FidelityKernel(ZZMap(), Twin(miami)), tmp_path / "twin.ketlearn")
    assert estimate_cost(ketlearn.load(tmp_path / "twin.ketlearn"), rows) == cost
    with pytest.raises(ResourceError, match=r"One circuit needs 12,0\d\d seconds"):
        estimate_cost(FidelityKernel(ZZMap()), rows, backend=Device(miami, 3_000_000))


def test_the_service_gets_a_time_limit_and_its_bill_is_counted(cloud):
    cloud.default_rep_delay, cloud.service.outcomes = 0.5, {"all": JobOutcome("DONE", seconds=1400)}
    FidelityKernel(ZZMap(), device := Device(cloud, SHOTS, max_seconds=None))(ROWS)
    (job,) = cloud.service.list_received_jobs()
    assert 2 * 0.5 * TOTAL_SHOTS < job.limit < 3 * 3600
    assert (device.spent.shots, device.spent.seconds) == (TOTAL_SHOTS, pytest.approx(1400))


@pytest.mark.parametrize("seconds", [None, 7])
def test_cancelled_jobs_use_up_the_budget(seconds, cloud):
    cloud.service.outcomes = {"all": JobOutcome("CANCELLED", seconds=seconds)}
    kernel = FidelityKernel(ZZMap(), Device(cloud, SHOTS, max_shots=2 * TOTAL_SHOTS))
    for error in (ConnectionError, ConnectionError, ResourceError):
        with pytest.raises(error, match=r"cancelled.*counts against the budget|6,000 are spent"):
            kernel(ROWS)
    assert cloud.service.executions == kernel.backend.spent.shots == 2 * TOTAL_SHOTS


@pytest.mark.parametrize("seconds", [None, 0])
def test_a_system_error_is_free_and_is_sent_again(seconds, cloud):
    cloud.service.outcomes = {"0000": JobOutcome("ERROR", "Error code 9999; Internal Error", seconds)}
    kernel = FidelityKernel(ZZMap(), Device(cloud, SHOTS, max_shots=TOTAL_SHOTS))
    with pytest.raises(ConnectionError, match=r"9999; Internal Error.*not billed"):
        kernel(ROWS)
    kernel(ROWS)
    assert kernel.backend.spent.shots == TOTAL_SHOTS


@pytest.mark.parametrize(
    "ending",
    [
        JobOutcome("ERROR", f"Error code 1305; RAN TOO LONG, for {TOKEN}"),
        JobOutcome("ERROR", "Error code 7001; no waveform", 3),
    ],
)
def test_permanent_failure_is_explained_and_not_resubmitted(ending, cloud):
    cloud.service.outcomes = {"0000": ending}
    for _ in range(2):
        with pytest.raises(ConnectionError, match=ending.reason[:25]) as error_info:
            measure_gram(cloud)
        assert not re.search(f"same call|{TOKEN}", str(error_info.value))
    assert cloud.service.executions == TOTAL_SHOTS
    assert TOKEN.encode() not in Device(cloud).journal_path.read_bytes()
    Device(cloud).abandon(re.search(r"abandon\('(.*)'\)", str(error_info.value))[1])
    assert measure_gram(cloud).shape == (5, 5)


def test_unexplained_failure_is_resubmitted_only_once(cloud):
    cloud.service.outcomes, kernel = {"all": JobOutcome("ERROR")}, FidelityKernel(ZZMap(), Device(cloud, SHOTS))
    for message in ("the same call sends", "would fail again", "would fail again"):
        with pytest.raises(ConnectionError, match=message):
            kernel(ROWS)
    assert cloud.service.executions == kernel.backend.spent.shots == 2 * TOTAL_SHOTS


def test_no_credential_reaches_a_traceback(cloud):
    def raise_gateway_error():
        raise OSError(f"The gateway is down for {cloud.token}")

    set_stage_callback(cloud, "fetching", 1, raise_gateway_error)
    with pytest.raises(ConnectionError, match="OSError: The gateway is down") as error_info:
        measure_gram(cloud)
    assert TOKEN not in "".join(traceback.format_exception(error_info.value))


@pytest.mark.parametrize(
    "text",
    [
        "https://me:SECRET@example.invalid/jobs",
        "Authorization: Bearer SECRET",
        "{'Authorization': 'apiKey SECRET'}",
        "api_key=SECRET",
        "crn:v1:public:SECRET::",
        "Zx81SECRETq0v7Lm2Tt9YwPq4",
    ],
)
def test_credentials_are_redacted_in_any_form(text):
    redacted = redact_credentials(f"Error code 1517; refused {text} today")
    assert re.fullmatch(r"Error code 1517; refused .*\[hidden\].* today", redacted)
    assert "SECRET" not in redacted


def test_no_estimate_or_dry_run_simulates(cloud, monkeypatch):
    for request in ("overlaps", "expectations", "fisher"):
        monkeypatch.setattr(Simulator, request, lambda *arguments: pytest.fail("A circuit was simulated."))
    wide = np.random.default_rng(0).normal(size=(30, 44))
    assert estimate_cost(QSVC(ProjectedKernel(HeisenbergMap(steps=1))), wide, LABELS * 6, wide[:2]).circuits == 30 + 2
    assert estimate_cost(QSVC(FidelityKernel(ZZMap())), wide, LABELS * 6, wide[:2]).circuits == 465 + 2 * 30
    assert FisherKernel(AlternatingMap(), backend=DryRun())(ROWS).shape == (5, 5)
    QSVC(FidelityKernel(ZZMap()), backend=Device(cloud, 10)).fit(ROWS, LABELS)


def test_an_estimate_bounds_work_that_depends_on_results():
    rows, model = np.vstack([ROWS, ROWS + 2]), QSVC(FidelityKernel(ZZMap(scale=0.1)), C=100)
    data = rows, rows[:, 0] > 1.5, rows[:1]
    n_support = len(SVC(kernel="precomputed", C=100).fit(model.kernel(rows), data[1]).support_)
    assert estimate_cost(model, *data, simulate=True).circuits == 55 + n_support < estimate_cost(model, *data).circuits
    one, many = (estimate_cost(QNNClassifier(max_epochs=n), ROWS, LABELS).shots for n in (1, 100))
    assert many >= 99 * one
