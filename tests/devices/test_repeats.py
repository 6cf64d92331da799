"""A repeated call is a new measurement. A rerun or a retry replays the earlier one, with a ReplayWarning."""

import os
import shutil
import sqlite3
import warnings
from contextlib import closing
from datetime import UTC, datetime
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from qiskit_aer import AerSimulator
from qiskit_aer.noise import NoiseModel, ReadoutError
from qiskit_ibm_runtime.fake_provider import FakeManilaV2
from sklearn.base import clone

from ketlearn.backends import Device, ReplayWarning
from ketlearn.backends.device.jobs import journal
from ketlearn.feature_maps import ProductMap, ZZMap
from ketlearn.kernels import QSVC, FidelityKernel, ProjectedKernel
from workloads.five_jobs import JOB_SHOTS, ROWS, SHOTS, measure_gram, set_stage_callback
from workloads.mock_ibm_service import make_chip

pytestmark = pytest.mark.filterwarnings("ignore::ketlearn.ConcentrationWarning", "ignore:These results replay")
LABELS = [0, 1, 0, 1, 1]
V1_JOURNAL = Path(__file__).parents[1] / "fixtures" / "journal-v1.sqlite"
TWO_CALLS = QSVC(FidelityKernel(ZZMap()) + ProjectedKernel(ZZMap()))


def raise_interrupt():
    raise KeyboardInterrupt


def measure_kernel_bytes(device):
    return FidelityKernel(ProductMap(), device)(ROWS[:, :1], [[1.0]]).tobytes()


def test_unseeded_repeat_submits_a_new_job(cloud):
    device = Device(cloud, SHOTS, random_state=None)
    with warnings.catch_warnings(action="error"):
        results = {
            measure_kernel_bytes(backend) for backend in (device, device, Device(cloud, SHOTS, random_state=None))
        }
    assert len(results) == len(cloud.service.list_received_jobs()) == 3


@pytest.mark.parametrize("is_local", [False, True])
def test_seeded_calls_are_independent_and_a_rerun_reproduces_them(is_local, cloud):
    def run_program():
        device = Device(make_chip() if is_local else cloud, SHOTS)
        return [measure_kernel_bytes(device), measure_kernel_bytes(clone(device)), measure_kernel_bytes(device)]

    first = run_program()
    assert len(set(first)) == 3
    assert run_program() == first
    assert len(cloud.service.list_received_jobs()) == (0 if is_local else 3)


def test_row_in_both_fit_and_predict_is_measured_twice(cloud):
    QSVC(ProjectedKernel(ZZMap()), backend=Device(cloud, SHOTS)).fit(ROWS, LABELS).predict(ROWS)
    assert cloud.service.executions == 2 * len(ROWS) * SHOTS


def test_every_replay_warns_with_the_job_date(cloud, tmp_path):
    days = {f"{datetime.now(UTC):%Y-%m-%d}"}
    with warnings.catch_warnings(record=True, action="default") as caught:
        for _ in range(3):
            measure_kernel_bytes(Device(cloud, SHOTS, tmp_path / "jobs.sqlite"))
    days.add(f"{datetime.now(UTC):%Y-%m-%d}")
    assert [(warning.category, warning.filename) for warning in caught] == [(ReplayWarning, __file__)] * 2
    assert any(day in str(caught[0].message) for day in days)


@pytest.mark.parametrize("is_same_device", [True, False])
@pytest.mark.parametrize("seed", [lambda: 0, lambda: None, lambda: np.random.default_rng(0), np.random.RandomState])
def test_a_retried_fit_pays_once(seed, is_same_device, cloud):
    device = Device(cloud, SHOTS, random_state=seed())
    set_stage_callback(cloud, "fetching", 2, raise_interrupt)
    with pytest.raises(KeyboardInterrupt):
        clone(TWO_CALLS).set_params(backend=device).fit(ROWS, LABELS)
    model = clone(TWO_CALLS).set_params(backend=device if is_same_device else Device(**device.get_params(deep=False)))
    with pytest.warns(ReplayWarning, match="2 jobs"):
        model.fit(ROWS, LABELS)
    assert len(cloud.service.list_received_jobs()) == 2
    model.fit(ROWS, LABELS)
    assert len(cloud.service.list_received_jobs()) == 4


def test_a_retry_may_start_from_an_earlier_call(cloud):
    kernel = FidelityKernel(ZZMap(), Device(cloud, SHOTS))
    set_stage_callback(cloud, "fetching", 3, raise_interrupt)
    with pytest.raises(KeyboardInterrupt):
        [kernel(ROWS[:size]) for size in (1, 2, 3, 4)]
    [kernel(ROWS[:size]) for size in (1, 2, 3, 4)]
    assert len(cloud.service.list_received_jobs()) == 4


def test_retried_repeat_is_independent_of_other_repeats(cloud):
    device = Device(cloud, SHOTS)
    set_stage_callback(cloud, "fetching", 2, raise_interrupt)
    first = measure_kernel_bytes(device)
    with pytest.raises(KeyboardInterrupt):
        measure_kernel_bytes(device)
    assert (
        len({first, measure_kernel_bytes(device), measure_kernel_bytes(device)})
        == len(cloud.service.list_received_jobs())
        == 3
    )


@pytest.mark.parametrize(("is_alive", "n_jobs"), [(False, 1), (True, 2)])
def test_an_unseeded_call_is_taken_over_only_from_a_dead_process(is_alive, n_jobs, cloud, monkeypatch):
    set_stage_callback(cloud, "fetching", 1, raise_interrupt)
    with monkeypatch.context() as killed:
        killed.setattr(journal.Journal, "release_calls", lambda *arguments: None)
        if not is_alive:
            killed.setattr(journal, "_identify_process", lambda pid: f"{os.getpid()}:0.0")
        with pytest.raises(KeyboardInterrupt):
            measure_kernel_bytes(Device(cloud, SHOTS, random_state=None))
    measure_kernel_bytes(Device(cloud, SHOTS, random_state=None))
    assert len(cloud.service.list_received_jobs()) == n_jobs


def test_changed_noise_model_is_not_replayed(tmp_path):
    def measure_noisy_fidelity(flip_probability):
        noise = NoiseModel()
        noise.add_all_qubit_readout_error(ReadoutError([[1 - flip_probability, flip_probability], [0, 1]]))
        device = Device(AerSimulator(noise_model=noise), 1000, tmp_path / "jobs.sqlite")
        return FidelityKernel(ProductMap(), device)([[0.0]])[0, 0]

    assert [measure_noisy_fidelity(0.1), measure_noisy_fidelity(0.6)] == pytest.approx([0.9, 0.4], abs=0.06)
    with pytest.warns(ReplayWarning):
        measure_noisy_fidelity(0.1)


@pytest.mark.parametrize("make", [lambda: make_chip(noisy=True), FakeManilaV2])
def test_fake_backend_has_same_journal_key_after_its_first_run(make, tmp_path):
    backend = make()
    first = measure_kernel_bytes(Device(backend, 20, tmp_path / "jobs.sqlite"))
    with pytest.warns(ReplayWarning):
        assert measure_kernel_bytes(Device(backend, 20, tmp_path / "jobs.sqlite")) == first


def test_a_released_journal_keeps_its_jobs_and_answers_repeats_as_it_did(cloud, tmp_path, limit_jobs):
    def read_finished_jobs(path):
        with closing(sqlite3.connect(path)) as connection:
            return set(connection.execute("SELECT * FROM jobs WHERE readings NOT NULL"))

    limit_jobs(JOB_SHOTS)
    before = read_finished_jobs(path := shutil.copy(V1_JOURNAL, tmp_path))
    with pytest.warns(ReplayWarning, match="2027-01-04 11:55:22"):
        first = measure_gram(cloud, path)
    kernel = FidelityKernel(ZZMap(), Device(cloud, SHOTS, path))
    assert_array_equal([kernel(ROWS), kernel(ROWS)], [first, first])
    assert (cloud.service.executions, before < read_finished_jobs(path)) == (3 * JOB_SHOTS, True)
