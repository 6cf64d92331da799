"""Paid jobs are never lost or submitted twice, and no run exceeds its budget."""

import os
import shutil
import sqlite3
import subprocess
import sys
import threading
from contextlib import closing
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone

from ketlearn import ResourceError
from ketlearn.backends import Device, estimate_cost
from ketlearn.feature_maps import ZZMap
from ketlearn.kernels import QSVC, FidelityKernel, PegasosQSVC, ProjectedKernel
from ketlearn.reservoirs import NoiseInducedReservoir
from workloads.five_jobs import JOB_SHOTS, ROWS, SHOTS, STAGES, TOTAL_SHOTS, measure_gram, set_stage_callback
from workloads.mock_ibm_service import TOKEN, Cloud, JobOutcome, make_chip

pytestmark = pytest.mark.filterwarnings("ignore::ketlearn.ConcentrationWarning", "ignore:These results replay")
ROOT = Path(__file__).parents[2]
EXACT = FidelityKernel(ZZMap())(ROWS)
LABELS = [0, 1, 0, 1, 1]


def raise_connection_error():
    raise OSError(f"No route for https://user:{TOKEN}@example.invalid")


@pytest.fixture(autouse=True)
def split_into_five_jobs(limit_jobs):
    limit_jobs(JOB_SHOTS)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_process_killed_at_any_stage_resumes_without_duplicate_jobs(cloud, tmp_path):
    expected = measure_gram(cloud)
    assert_allclose(expected, EXACT, atol=0.15)
    subprocess.run([sys.executable, "-m", "workloads.five_jobs", tmp_path], cwd=ROOT, check=True, timeout=300)
    for stage, job in STAGES:
        cloud = Cloud(tmp_path / f"{stage}{job}", cloud.target)
        assert len(cloud.service.list_received_jobs()) == {"sending": job - 1, "accepted": job, "fetching": 5}[stage]
        assert_array_equal(measure_gram(cloud, tmp_path / f"{stage}{job}.sqlite"), expected)
        assert (len(cloud.service.list_received_jobs()), cloud.service.executions) == (5, TOTAL_SHOTS)


@pytest.mark.parametrize("stage", ["sending", "accepted", "fetching"])
def test_a_lost_connection_resumes_within_the_same_budget(stage, cloud):
    kernel = FidelityKernel(ZZMap(), Device(cloud, SHOTS, max_shots=TOTAL_SHOTS))
    set_stage_callback(cloud, stage, 3, raise_connection_error)
    with pytest.raises(ConnectionError, match="make the same call again") as error_info:
        kernel(ROWS)
    assert TOKEN not in str(error_info.value)
    assert_allclose(kernel(ROWS), EXACT, atol=0.15)
    assert cloud.service.executions == kernel.backend.spent.shots == TOTAL_SHOTS
    assert TOKEN.encode() not in kernel.backend.journal_path.read_bytes()


def test_only_a_failed_job_is_sent_again(cloud):
    cloud.service.outcomes = {"0002": JobOutcome("ERROR")}
    with pytest.raises(ConnectionError):
        measure_gram(cloud)
    assert_allclose(measure_gram(cloud), EXACT, atol=0.15)
    assert cloud.service.executions == TOTAL_SHOTS + JOB_SHOTS


def test_a_run_resumes_after_a_new_calibration(cloud):
    set_stage_callback(cloud, "sending", 3, raise_connection_error)
    with pytest.raises(ConnectionError):
        measure_gram(cloud)
    cloud.target = make_chip(noisy=True).target
    assert_allclose(measure_gram(cloud), EXACT, atol=0.15)
    assert cloud.service.executions == TOTAL_SHOTS


def test_training_that_depends_on_its_results_replays(cloud):
    model = PegasosQSVC(FidelityKernel(ZZMap()), n_steps=20, backend=Device(cloud, SHOTS))
    set_stage_callback(cloud, "accepted", 3, raise_connection_error)
    with pytest.raises(ConnectionError):
        model.fit(ROWS, LABELS)
    assert model.fit(ROWS, LABELS).n_shots_ == cloud.service.executions


def test_concurrent_identical_calls_submit_jobs_once(cloud):
    results = []
    threads = [threading.Thread(target=lambda: results.append(measure_gram(cloud))) for _ in range(2)]
    for step in ("start", "join"):
        for thread in threads:
            getattr(thread, step)()
    assert_array_equal(*results)
    assert cloud.service.executions == TOTAL_SHOTS


def test_any_changed_setting_submits_a_new_job(cloud):
    rows, kernel = ROWS[:2].copy(), FidelityKernel(ZZMap(), Device(cloud, SHOTS))

    def measure_on_new_device():
        kernel.set_params(backend=Device(**kernel.backend.get_params(deep=False)))
        return kernel(rows)

    assert_array_equal(measure_on_new_device(), measure_on_new_device())
    assert len(cloud.service.list_received_jobs()) == 1
    rows[1, 1] += 1e-3
    measure_on_new_device()
    changes = {"feature_map__reps": 1, "feature_map__scale": 0.5, "protocol": "swap", "backend__shots": 100}
    changes |= {"backend__random_state": 1, "backend__qubits": [3, 6], "backend__mitigate": True}
    for name, value in changes.items():
        kernel.set_params(**{name: value})
        measure_on_new_device()
    cloud.name = "ibm_other"
    measure_on_new_device()
    assert len(cloud.service.list_received_jobs()) == 3 + len(changes)


def test_a_version_1_journal_opens_and_resumes(cloud, tmp_path):
    """It holds a reservoir's run, and two finished jobs of five with a third that never arrived."""
    path = shutil.copy(ROOT / "tests" / "fixtures" / "journal-v1.sqlite", tmp_path)
    with closing(sqlite3.connect(path)) as connection:
        stored = np.frombuffer(connection.execute("SELECT readings FROM jobs WHERE shots = 600").fetchone()[0], "<f8")
    assert NoiseInducedReservoir(backend=Device(cloud, 50, path)).fit_transform([0.2, 0.7]).shape == (2, 4)
    resumed = measure_gram(cloud, path)
    assert_array_equal(resumed[0, :3], stored)
    assert_allclose(resumed, EXACT, atol=0.15)
    assert cloud.service.executions == 3 * JOB_SHOTS


@pytest.mark.parametrize(
    ("change", "message"),
    [("PRAGMA user_version = 3", "Upgrade"), ("PRAGMA application_id = 7", "not a ketlearn journal"), (None, "cannot")],
)
def test_unsupported_journal_file_raises_and_is_unchanged(change, message, cloud, tmp_path):
    path = Path(shutil.copy(ROOT / "tests" / "fixtures" / "journal-v1.sqlite", tmp_path))
    if change:
        with closing(sqlite3.connect(path)) as connection:
            connection.execute(change)
    else:
        path.write_text("a,b\n" * 99)
    before = path.read_bytes()
    with pytest.raises(ValueError, match=message):
        measure_gram(cloud, path)
    assert path.read_bytes() == before
    assert not cloud.service.list_received_jobs()


@pytest.mark.parametrize("path", ["file/journal.sqlite", "auto"])
def test_unusable_journal_path_raises_before_any_job(path, cloud, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("XDG_STATE_HOME")
    monkeypatch.setattr(Path, "home", Mock(side_effect=RuntimeError))
    with pytest.raises(ValueError, match="journal="):
        measure_gram(cloud, path)
    assert not cloud.service.list_received_jobs()


def test_corrupt_stored_results_raise(cloud, tmp_path):
    measure_gram(cloud, path := tmp_path / "jobs.sqlite")
    with closing(sqlite3.connect(path, isolation_level=None)) as connection:
        connection.execute("UPDATE jobs SET readings = substr(readings, 1, 13) WHERE rowid = 2")
    with pytest.raises(ValueError, match="cannot be used as a job journal"):
        measure_gram(cloud, path)
    assert cloud.service.executions == TOTAL_SHOTS


def test_default_limits_and_journal_apply_only_to_real_devices(cloud):
    real, local = Device(cloud), Device(make_chip())
    assert (real.budget, local.budget, local.journal_path) == (10_000_000, None, None)
    assert real.journal_path.name == "journal.sqlite"
    with pytest.raises(ResourceError, match="20,684,800 shots on ibm_mock, and the budget is max_shots=10,000,000"):
        FidelityKernel(ZZMap(), real)(np.random.default_rng(0).normal(size=(100, 2)))
    assert not cloud.service.list_received_jobs()


@pytest.mark.parametrize(
    "model",
    [
        QSVC(FidelityKernel(ZZMap()) + ProjectedKernel(ZZMap())),
        QSVC(FidelityKernel(ZZMap(), mitigation="fit")),
        PegasosQSVC(FidelityKernel(ZZMap(scale=3.0))),
    ],
)
def test_multi_call_fit_over_budget_raises_before_its_first_job(model, cloud):
    rows = np.vstack([ROWS, -ROWS - 1])
    required_shots = estimate_cost(model, rows, LABELS * 2, backend=Device(cloud, SHOTS)).shots
    with pytest.raises(ResourceError, match=f"at least {required_shots:,} shots"):
        clone(model).set_params(backend=Device(cloud, SHOTS, max_shots=required_shots - 1)).fit(rows, LABELS * 2)
    assert not cloud.service.list_received_jobs()
