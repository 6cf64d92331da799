"""Backends that are not IBM's and not known to be local: another provider's, or a user's own subclass."""

import re
import subprocess
import sys
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from qiskit.circuit import Measure, Parameter
from qiskit.circuit.library import RGate, RXXGate, RZGate
from qiskit.providers import BackendV2, JobStatus, JobV1, Options
from qiskit.providers.basic_provider import BasicSimulator
from qiskit.transpiler import PassManager, Target, TransformationPass
from qiskit.transpiler.preset_passmanagers.plugin import PassManagerStagePluginManager

from ketlearn.backends import Device, ReplayWarning, estimate_cost
from ketlearn.backends.device.providers.base import UNFETCHED_JOBS
from ketlearn.feature_maps import ZZMap
from ketlearn.kernels import FidelityKernel, ProjectedKernel
from workloads.five_jobs import ROWS, SHOTS, TOTAL_SHOTS

pytestmark = pytest.mark.filterwarnings("ignore:These results replay")
EXACT = FidelityKernel(ZZMap())(ROWS)


def measure_gram(backend, journal="auto"):
    return FidelityKernel(ZZMap(), Device(backend, SHOTS, journal, max_shots=10 * TOTAL_SHOTS))(ROWS)


class Job(JobV1):
    submit = None

    def result(self):
        self.backend().on_stage("fetching", int(self.job_id()))
        return self.metadata["result"]

    def status(self):
        return JobStatus.ERROR if self.job_id() in self.backend().failed else JobStatus.DONE


class Provider(BackendV2):
    """A backend with no name and three circuits per job. It returns only counts, and raises `error` once at job 3."""

    target, max_circuits = BasicSimulator().target, 3

    def __init__(self, stage=None, error=OSError, drift=0.0):
        super().__init__()
        self.drift = drift
        self.stage, self.error, self.jobs, self.failed, self.executions = stage, error, [], [], 0

    @classmethod
    def _default_options(cls):
        return Options(shots=1024, seed_simulator=None, noise="none")

    def on_stage(self, stage, job_number):
        if (stage, job_number) == (self.stage, 3):
            self.stage = None
            raise self.error

    def run(self, circuits, **options):
        self.on_stage("sending", job_number := len(self.jobs) + 1)
        self.executions += len(circuits) * options["shots"]
        self.jobs.append(Job(self, str(job_number), result=BasicSimulator().run(circuits, **options).result()))
        self.on_stage("accepted", job_number)
        return self.jobs[-1]


@pytest.mark.parametrize(
    ("stage", "error"), [("sending", ConnectionRefusedError), ("fetching", OSError), ("fetching", KeyboardInterrupt)]
)
def test_repeated_call_resumes_without_duplicate_jobs(stage, error):
    provider = Provider(stage, error)
    with pytest.raises((ConnectionError, KeyboardInterrupt)):
        measure_gram(provider)
    resumed = measure_gram(provider)
    assert provider.executions == TOTAL_SHOTS
    assert_allclose(resumed, EXACT, atol=0.15)
    assert_array_equal(resumed, measure_gram(Provider(), None))


def test_only_a_failed_job_is_sent_again():
    provider = Provider("fetching")
    provider.failed = ["3"]
    with pytest.raises(ConnectionError):
        measure_gram(provider)
    assert_allclose(measure_gram(provider), EXACT, atol=0.15)
    assert len(provider.jobs) == 6


def test_a_new_process_retrieves_an_accepted_job():
    provider = Provider("fetching")
    with pytest.raises(ConnectionError):
        measure_gram(provider)
    UNFETCHED_JOBS.clear()
    with pytest.raises(ConnectionError, match="accepted as 3 by Provider, which cannot look it up"):
        measure_gram(provider)
    provider.retrieve_job = lambda job_id: provider.jobs[int(job_id) - 1]
    assert_allclose(measure_gram(provider), EXACT, atol=0.15)
    assert provider.executions == TOTAL_SHOTS


@pytest.mark.parametrize("error", [TimeoutError, OSError, KeyboardInterrupt])
def test_job_of_unknown_status_is_resubmitted_only_after_abandon(error):
    provider = Provider("sending", error)
    with pytest.raises((ConnectionError, KeyboardInterrupt)):
        measure_gram(provider)
    with pytest.raises(ConnectionError, match="may have reached") as error_info:
        measure_gram(provider)
    assert len(provider.jobs) == 2
    Device(provider).abandon(re.search(r"abandon\('(.*)'\)", str(error_info.value))[1])
    assert_allclose(measure_gram(provider), EXACT, atol=0.15)


@pytest.mark.parametrize("error", [RuntimeError, ValueError])
def test_a_job_that_is_accepted_before_an_error_is_paid_once(error):
    provider = Provider("accepted", error)
    provider.retrieve_job = lambda job_id: provider.jobs[int(job_id) - 1]
    for _ in range(2):
        with pytest.raises(ConnectionError, match="may have reached") as error_info:
            measure_gram(provider)
    with pytest.raises(ValueError, match="No unfinished job"):
        Device(provider).link("mistyped", "3")
    Device(provider).link(re.search(r"link\('(.*?)'", str(error_info.value))[1], "3")
    assert_allclose(measure_gram(provider), EXACT, atol=0.15)
    assert provider.executions == TOTAL_SHOTS


def test_journal_key_covers_options_attributes_and_class_of_backend():
    measure_gram(provider := Provider())
    provider.set_options(shots=2 * SHOTS)
    with pytest.warns(ReplayWarning, match="5 jobs that were sent to Provider"):
        measure_gram(provider)
    provider.set_options(noise="some")
    measure_gram(provider)
    assert provider.executions == 2 * TOTAL_SHOTS
    for other in (*map(partial(Provider, None, OSError), (0.1, 1, True, "fast")), type("Other", (Provider,), {})()):
        other.name = "Provider"
        measure_gram(other)
        assert other.executions == TOTAL_SHOTS


def test_journal_key_changes_with_backend_setting_but_not_with_token():
    class Remote(Provider):
        def __init__(self, token, **settings):
            super().__init__(**settings)
            self.token = token

    measure_gram(provider := Remote("old"))
    provider.token = "new"
    measure_gram(provider)
    assert provider.executions == TOTAL_SHOTS
    provider.drift = "fast"
    measure_gram(provider)
    assert provider.executions == 2 * TOTAL_SHOTS


class WrapAngles(TransformationPass):
    def run(self, dag):
        for node in dag.named_nodes("r"):
            theta, phi = float(node.op.params[0]) % (2 * np.pi), float(node.op.params[1])
            dag.substitute_node(node, RGate(theta, phi) if theta <= np.pi else RGate(2 * np.pi - theta, phi + np.pi))
        return dag


class IonTrap(Provider):
    """As AQT's: options that are no mapping, few shots and circuits, and angles that only its own plugin gives."""

    MAX_SHOTS, max_circuits, target = 2000, 50, Target(num_qubits=6)
    for gate in (RZGate(Parameter("a")), RGate(Parameter("a"), Parameter("b")), RXXGate(Parameter("a")), Measure()):
        target.add_instruction(gate)

    @classmethod
    def _default_options(cls):
        return SimpleNamespace(shots=100)

    def get_scheduling_stage_plugin(self):
        return "ion_trap"

    def run(self, circuits, shots):
        assert (shots <= self.MAX_SHOTS, len(circuits) <= self.max_circuits) == (True, True)
        for circuit in circuits:
            names = [instruction.name for instruction in circuit.data]
            assert set(names[names.index("measure") :]) == {"measure"}
            assert all(0 <= gate.params[0] <= np.pi for gate in circuit.get_instructions("r"))
        return super().run(circuits, shots=shots, seed_simulator=len(self.jobs))


@pytest.mark.parametrize(("shots", "sent", "copies"), [(4096, 4096, 4), (2003, 2004, 2)])
def test_limits_and_transpiler_plugins_are_honoured(shots, sent, copies, monkeypatch):
    stage = PassManagerStagePluginManager.get_passmanager_stage
    monkeypatch.setattr(
        PassManagerStagePluginManager,
        "get_passmanager_stage",
        lambda *args, **kwargs: PassManager(WrapAngles()) if args[2] == "ion_trap" else stage(*args, **kwargs),
    )
    kernel = ProjectedKernel(ZZMap(), 0.3, device := Device(trap := IonTrap(), shots, max_seconds=60))
    estimate = estimate_cost(kernel, ROWS[:3])
    assert_allclose(kernel(ROWS[:3]), ProjectedKernel(ZZMap(), 0.3)(ROWS[:3]), atol=0.06)
    assert estimate == device.spent
    assert (estimate.circuits, estimate.shots, trap.executions) == (3 * copies, 3 * sent, 3 * sent)


def test_provider_clients_pass_on_local_mocks():
    """Use a separate process, so that sockets are blocked first and the gate rules of IonQ affect no other test."""
    command = [sys.executable, "-m", "tests.devices.vendors"]
    process = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, timeout=280)
    assert process.returncode == 0, process.stdout + process.stderr
    if "skipped" in process.stdout:
        pytest.skip(process.stdout)
