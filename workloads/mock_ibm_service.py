"""A strict local mock of IBM's service. Its jobs are files, so they outlive a killed client."""

import pickle
from collections import namedtuple
from pathlib import Path
from types import SimpleNamespace

import numpy as np
from qiskit.primitives.containers.sampler_pub import SamplerPub
from qiskit.providers import BackendV2, Options
from qiskit.providers.fake_provider import GenericBackendV2
from qiskit_aer.primitives import SamplerV2 as AerSampler
from qiskit_ibm_runtime.utils.validations import validate_isa_circuits

TOKEN = "s3cr3t-t0ken"
# A ring with a tail, numbered out of order, so that no model sits on qubits 0, 1, 2. Couplers go one way only.
COUPLERS = [[6, 3], [3, 8], [1, 8], [1, 5], [5, 9], [0, 9], [0, 6], [7, 5], [7, 2], [4, 2]]


def make_chip(noisy=False, gate="cx"):
    """Return a ten-qubit fake backend with the couplers COUPLERS, and `gate` as its two-qubit gate."""
    return GenericBackendV2(10, ["id", "rz", "sx", "x", gate], coupling_map=COUPLERS, noise_info=noisy, seed=1)


JobOutcome = namedtuple("JobOutcome", "status reason seconds", defaults=(None, None))


class MockJob:
    def __init__(self, service, path):
        self.service, self.path = service, path

    def job_id(self):
        return self.path.name

    @property
    def outcome(self):
        job_index = self.path.name.partition("_")[0]
        return self.service.outcomes.get(job_index, self.service.outcomes.get("all", JobOutcome("DONE")))

    def status(self):
        return self.outcome.status

    def error_message(self):
        return self.outcome.reason

    def metrics(self):
        seconds = self.outcome.seconds
        return {"usage": {"status": "pending" if seconds is None else "complete", "qpu_charge_time_seconds": seconds}}

    def result(self):
        self.service.on_stage("fetching")
        if self.status() != "DONE":
            raise RuntimeError("The job has no result.")
        return pickle.loads(self.path.read_bytes()).result


class MockService:
    def __init__(self, directory, limit):
        self.directory, self.limit, self.outcomes = Path(directory), limit, {}
        self.directory.mkdir(exist_ok=True)
        self.on_stage = lambda stage: None
        self.pricing_type = "free"

    def instances(self):
        return [{"crn": Cloud._instance, "pricing_type": self.pricing_type}]

    def list_received_jobs(self):
        return [pickle.loads(path.read_bytes()) for path in sorted(self.directory.iterdir())]

    @property
    def executions(self):
        return sum(job.executions for job in self.list_received_jobs())

    def job(self, job_id):
        return MockJob(self, self.directory / job_id)

    def jobs(self, job_tags, instance):
        return [MockJob(self, path) for path in self.directory.glob(f"*_{job_tags[0]}")]


class Cloud(BackendV2):
    """A remote device's handle: it holds a token, and cannot be copied."""

    target = None
    max_circuits = None
    _instance = "instance"

    def __init__(self, directory, target=None, limit=10_000_000):
        super().__init__(name="ibm_mock")
        self.target, self.service, self.token = target or make_chip().target, MockService(directory, limit), TOKEN

    @classmethod
    def _default_options(cls):
        return Options()

    def run(self, *arguments, **options):
        raise AssertionError("Jobs must go through the sampler.")

    def __reduce_ex__(self, protocol):
        raise TypeError("A handle cannot be copied.")


class Sampler:
    """Replaces qiskit_ibm_runtime.SamplerV2. It rejects what the service would, and runs the rest without noise."""

    def __init__(self, mode, options):
        self.backend, (self.tag, *_) = mode, options["environment"]["job_tags"]
        self.limit = options["max_execution_time"]

    def run(self, pubs, shots):
        service, target = self.backend.service, self.backend.target
        service.on_stage("sending")
        pubs = [SamplerPub.coerce(pub, shots) for pub in pubs]
        validate_isa_circuits([pub.circuit for pub in pubs], target)
        for pub in pubs:
            assert pub.circuit.num_parameters or pub.size == 1
            assert np.isfinite(pub.parameter_values.as_array()).all()
            for instruction in pub.circuit.data:
                if instruction.name != "barrier":
                    qubits = tuple(pub.circuit.find_bit(qubit).index for qubit in instruction.qubits)
                    assert getattr(target[instruction.name][qubits], "error", None) != 1
        executions = shots * sum(pub.size for pub in pubs)
        assert 0 < executions <= service.limit
        job_index = len(list(service.directory.iterdir()))
        options = {"backend_options": {"max_parallel_threads": 1}}
        results = (AerSampler(seed=999 * job_index + k, options=options).run([p]).result() for k, p in enumerate(pubs))
        pub_results = [SimpleNamespace(data=SimpleNamespace(c=result[0].data.c)) for result in results]
        job = SimpleNamespace(
            result=pub_results, executions=executions, circuits=[p.circuit for p in pubs], limit=self.limit
        )
        path = service.directory / f"{job_index:04}_{self.tag}"
        path.write_bytes(pickle.dumps(job))
        service.on_stage("accepted")
        return MockJob(service, path)
