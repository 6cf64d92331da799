"""Billed work needs a limit from the user, and the bill stays within `max_cost`."""

import math

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from sklearn.base import clone

import ketlearn
from ketlearn import ResourceError
from ketlearn.backends import Cost, Device, estimate_cost
from ketlearn.backends.device.providers.base import ProviderAdapter
from ketlearn.feature_maps import ZZMap
from ketlearn.kernels import QSVC, FidelityKernel
from ketlearn.variational import QNNClassifier
from tests.devices.test_providers import Provider
from workloads.budget_overruns import OUTCOMES, count_billed_seconds
from workloads.five_jobs import ROWS, SHOTS, TOTAL_SHOTS, measure_gram
from workloads.mock_ibm_service import JobOutcome, make_chip

pytestmark = pytest.mark.filterwarnings("ignore::ketlearn.ConcentrationWarning", "ignore:These results replay")
LABELS = [0, 1, 0, 1, 1]
PRICE = {"per_second": 1.6}


@pytest.fixture
def paid_cloud(cloud):
    cloud.service.pricing_type = "paygo"
    cloud.service.outcomes = {"all": JobOutcome("DONE", seconds=3)}
    return cloud


@pytest.mark.parametrize("pricing_type", ["paygo", "subscription", "trial", "unknown"])
@pytest.mark.parametrize("limits", [{}, {"max_shots": 10_000}, {"max_shots": None, "max_seconds": None}])
def test_plan_that_is_not_free_raises_with_the_estimate(cloud, pricing_type, limits):
    cloud.service.pricing_type = pricing_type
    with pytest.raises(ResourceError, match=r"15 circuits, 3,000 shots and about 2\.8 seconds.*max_seconds"):
        measure_gram(cloud, **limits)
    assert not cloud.service.list_received_jobs()


def test_plan_that_cannot_be_read_counts_as_paid(cloud):
    cloud.service.instances = None
    with pytest.raises(ResourceError, match="no spending limit"):
        measure_gram(cloud)


def test_direct_request_needs_a_limit(paid_cloud):
    with pytest.raises(ResourceError, match="no spending limit"):
        Device(paid_cloud, SHOTS).overlaps(ZZMap().encode(ROWS))
    assert not paid_cloud.service.list_received_jobs()


def test_estimate_and_journal_replay_need_no_limit(paid_cloud):
    cost = estimate_cost(FidelityKernel(ZZMap(), Device(paid_cloud, SHOTS, price=PRICE)), ROWS)
    assert cost.charge == pytest.approx(1.6 * cost.seconds)
    assert (measure_gram(paid_cloud, max_seconds=10) == measure_gram(paid_cloud)).all()
    assert paid_cloud.service.executions == TOTAL_SHOTS


@pytest.mark.parametrize(
    "limits",
    [
        {"max_shots": TOTAL_SHOTS},
        {"max_seconds": 60},
        {"max_shots": None, "max_seconds": None},
        {"max_cost": math.inf},
        {"max_cost": 30, "price": {"per_shot": 0.01}},
    ],
)
def test_unknown_provider_runs_only_with_a_limit(limits):
    provider = Provider()
    with pytest.raises(ResourceError, match="no spending limit"):
        measure_gram(provider)
    assert not provider.jobs
    measure_gram(provider, **limits)
    assert provider.executions == TOTAL_SHOTS


@pytest.mark.parametrize("price", [None, {"per_shot": 0.001}])
def test_max_cost_needs_the_rate_of_the_billed_unit(paid_cloud, price):
    with pytest.raises(ValueError, match=r'max_cost=50 cannot be enforced.*"per_second"'):
        measure_gram(paid_cloud, max_cost=50, price=price)
    assert not paid_cloud.service.list_received_jobs()


def test_max_cost_rejects_a_time_rate_without_a_job_timeout():
    with pytest.raises(ValueError, match="no timeout limits"):
        measure_gram(Provider(), max_cost=50, price=PRICE)


@pytest.mark.parametrize(
    "parameters",
    [{"max_cost": value} for value in (-1, math.nan, "5", True)]
    + [{"price": value} for value in (1.6, {"second": 1}, {"per_shot": -1})],
)
def test_invalid_max_cost_or_price_raises(parameters):
    with pytest.raises(ValueError, match=r"max_cost|price|per_shot"):
        measure_gram(make_chip(), **parameters)


def test_clones_share_max_cost_and_count_the_reported_bill(paid_cloud):
    kernel = FidelityKernel(ZZMap(), Device(paid_cloud, SHOTS, max_cost=10, price=PRICE))
    clone(kernel)(ROWS)
    clone(kernel)(ROWS)
    assert kernel.backend.spent.charge == pytest.approx(2 * 3 * 1.6)
    with pytest.raises(ResourceError, match=r"max_cost=10, of which 9\.60 are spent"):
        clone(kernel)(ROWS)


def test_training_of_many_jobs_raises_before_the_first(paid_cloud):
    device = Device(paid_cloud, 10, max_cost=12, price=PRICE)
    with pytest.raises(ResourceError, match="max_cost=12"):
        QNNClassifier(max_epochs=20, backend=device).fit(ROWS, LABELS)
    assert not paid_cloud.service.list_received_jobs()


@pytest.mark.parametrize(("min_shots", "max_cost"), [(1, 3), (100, 25), (1000, 200)])
def test_auto_shots_respect_max_cost_and_provider_minimum(min_shots, max_cost, monkeypatch):
    monkeypatch.setattr(ProviderAdapter, "min_shots", min_shots)
    provider, price = Provider(), {"per_shot": 0.01}
    model = QSVC(FidelityKernel(ZZMap()), backend=Device(provider, max_cost=max_cost, price=price)).fit(ROWS, LABELS)
    assert model.plan_.shots >= min_shots
    assert model.plan_.cost.charge == pytest.approx(0.01 * provider.executions)
    assert 0 < 0.01 * provider.executions <= max_cost


def test_auto_shots_raise_if_provider_minimum_exceeds_max_cost(monkeypatch):
    monkeypatch.setattr(ProviderAdapter, "min_shots", 1000)
    provider = Provider()
    device = Device(provider, max_cost=25, price={"per_shot": 0.01})
    with pytest.raises(ResourceError, match="max_cost=25"):
        QSVC(FidelityKernel(ZZMap()), backend=device).fit(ROWS, LABELS)
    assert not provider.jobs


def test_loaded_model_needs_a_new_limit(paid_cloud, tmp_path):
    model = QSVC(FidelityKernel(ZZMap()), backend=Device(paid_cloud, SHOTS, max_cost=50, price=PRICE))
    ketlearn.save(model.fit(ROWS, LABELS), tmp_path / "model.ketlearn")
    loaded = ketlearn.load(tmp_path / "model.ketlearn", backend=paid_cloud)
    with pytest.raises(ResourceError, match="no spending limit"):
        loaded.predict(ROWS[:1] + 1)
    loaded = ketlearn.load(tmp_path / "model.ketlearn", backend=paid_cloud, max_cost=10, price=PRICE)
    assert loaded.predict(ROWS[:1] + 1).shape == (1,)
    with pytest.raises(ResourceError, match=r"max_cost=10, of which 9\.60"):
        [loaded.predict(ROWS[:1] + shift) for shift in (2, 3)]
    with pytest.raises(ValueError, match="max_cost only with a Qiskit backend"):
        ketlearn.load(tmp_path / "model.ketlearn", max_cost=10)


def test_unknown_charge_is_the_identity_of_addition():
    assert (Cost(shots=1) + Cost(shots=2)) * 2 == Cost(shots=6)
    assert (Cost(shots=1) + Cost(charge=1.5)) * 2 == Cost(shots=2, charge=3.0)


@settings(max_examples=10, suppress_health_check=list(HealthCheck))
@given(st.lists(st.sampled_from(OUTCOMES), min_size=1, max_size=5), st.floats(10, 100))
def test_bill_stays_within_max_cost_for_any_job_outcomes(tmp_path_factory, outcomes, max_cost):
    billed_seconds = count_billed_seconds(outcomes, tmp_path_factory.mktemp("service"), max_cost=max_cost, price=PRICE)
    assert 1.6 * billed_seconds <= max_cost + 1e-9
