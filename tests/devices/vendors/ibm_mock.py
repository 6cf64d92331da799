"""IBM's web APIs in this process, below urllib3's retry logic. IBM's client runs on top of them, unchanged."""

import base64
import io
import json
import time
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import parse_qs, urlsplit

import numpy as np
import urllib3
from ibm_quantum_schemas.common import CompressedTensorModel
from ibm_quantum_schemas.executor import version_2_0 as schema
from qiskit_aer.primitives import SamplerV2 as AerSampler
from qiskit_ibm_runtime.fake_provider import FakeManilaV2
from qiskit_ibm_runtime.fake_provider.executor.broadcast_sample import broadcast_sample
from qiskit_ibm_runtime.quantum_program.params_converters import QUANTUM_PROGRAM_PARAMS_CONVERTERS

API_KEY = "mock-k3y"
URL = "https://ibm.invalid"
BACKEND_NAME = "ibm_mock"
INSTANCES = {plan: f"crn:v1:bluemix:public:quantum-computing:us-east:a/0:{plan}::" for plan in ("free", "paygo")}


def _read_manila_file(filename):
    return json.loads(Path(FakeManilaV2.dirname, filename).read_text()) | {"backend_name": BACKEND_NAME}


def _create_access_token():
    claims = {"iat": int(time.time()), "exp": int(time.time()) + 3600}
    parts = (json.dumps({"alg": "RS256"}), json.dumps(claims), "signature")
    return ".".join(base64.urlsafe_b64encode(part.encode()).decode().rstrip("=") for part in parts)


class IBMMock:
    """An account with a free and a paid instance, and one five-qubit device that runs without noise."""

    def __init__(self):
        self.jobs = []
        self.submission_statuses = []
        """The HTTP statuses with which the next submissions are answered, after they are accepted."""
        self.next_state = None
        """The final state of the next job, if it does not complete."""
        self.drops_next_download = False
        self.billed_seconds = 3
        """None bills each job's whole timeout."""
        self.pending_bill_reads = 0
        """How often each job's bill is reported as pending."""

    @property
    def executions(self):
        return sum(job.executions for job in self.jobs)

    def respond(self, pool, connection, method, url, body=None, headers=None, **_):
        """Replace `urllib3.HTTPConnectionPool._make_request`."""
        assert pool.host.endswith(".invalid")
        address = urlsplit(url)
        request = SimpleNamespace(
            method=method, body=body, query=parse_qs(address.query), instance=headers.get("Service-CRN")
        )
        status, content = self._route(address.path.removeprefix("/api/v1").strip("/").split("/"), request)
        data = content if isinstance(content, str) else json.dumps(content)
        content_type = {"Content-Type": "application/json"}
        return urllib3.HTTPResponse(io.BytesIO(data.encode()), content_type, status, preload_content=False)

    def _route(self, path, request):
        match path:
            case ["identity", "token"]:
                return 200, {"access_token": _create_access_token()}
            case ["v3", "resources", "search"]:
                shared = {"doc": {"extensions": ["backends"]}, "tags": []}
                items = [{"crn": crn, "name": k, "service_plan_unique_id": k, **shared} for k, crn in INSTANCES.items()]
                return 200, {"items": items}
            case [plan] if plan in INSTANCES:
                return 200, {"overview_ui": {"en": {"display_name": plan}}, "metadata": {"pricing": {"type": plan}}}
            case ["instances", "usage"]:
                return 200, {}
            case ["backends"]:
                return 200, {"devices": [{"name": BACKEND_NAME}]}
            case ["backends", _, "configuration"]:
                return 200, _read_manila_file(FakeManilaV2.conf_filename)
            case ["backends", _, "properties"]:
                return 200, _read_manila_file(FakeManilaV2.props_filename)
            case ["backends", _, "status"]:
                return 200, {"state": True, "status": "active"}
            case ["jobs"] if request.method == "POST":
                return self._accept_job(json.loads(request.body), request.instance)
            case ["jobs"]:
                visible_jobs = [job for job in self.jobs if job.instance == request.instance]
                matches = [job.description for job in visible_jobs if request.query["tags"][0] in job.payload["tags"]]
                return 200, {"jobs": matches, "count": len(matches)}
            case ["jobs", job_id, *resource] if self.jobs[int(job_id)].instance == request.instance:
                return self._read_job(self.jobs[int(job_id)], resource)
        return 404, {"errors": [{"message": f"No route for {path}"}]}

    def _accept_job(self, payload, instance):
        assert payload["program_id"] == "executor"
        converter = QUANTUM_PROGRAM_PARAMS_CONVERTERS[payload["params"]["schema_version"]]
        params = converter.model.model_validate(payload["params"])
        program, _ = converter.decoder(params)
        result = schema.QuantumProgramResultModel(
            data=[self._run_item(item, program.shots, seed) for seed, item in enumerate(program.items)],
            metadata=schema.MetadataModel(chunk_timing=[]),
            passthrough_data=params.quantum_program.passthrough_data,
            semantic_role=params.quantum_program.semantic_role,
        )
        description = {
            "id": str(len(self.jobs)),
            "backend": BACKEND_NAME,
            "program": {"id": "executor"},
            "state": self.next_state or {"status": "Completed"},
        }
        self.next_state = None
        job = SimpleNamespace(payload=payload, instance=instance, description=description, bill_read_count=0)
        job.result = result.model_dump_json()
        job.executions = program.shots * sum(item.size() for item in program.items)
        job.billed_seconds = payload["cost"] if self.billed_seconds is None else self.billed_seconds
        self.jobs.append(job)
        return (self.submission_statuses.pop(0) if self.submission_statuses else 200), description

    @staticmethod
    def _run_item(item, shots, seed):
        if hasattr(item, "samplex"):
            item.samplex.finalize()
            arrays = broadcast_sample(item.samplex, item.samplex_arguments, item.shape, np.random.default_rng(seed))
            angles = arrays.pop("parameter_values")
        else:
            arrays, angles = {}, item.circuit_arguments
        sampler = AerSampler(seed=seed, options={"backend_options": {"max_parallel_threads": 1}})
        (pub_result,) = sampler.run([(item.circuit, angles, shots)]).result()
        arrays |= {name: bits.to_bool_array(order="little") for name, bits in pub_result.data.items()}
        tensors = {name: CompressedTensorModel.from_numpy(array) for name, array in arrays.items()}
        return schema.QuantumProgramResultItemModel(results=tensors, metadata=schema.ItemMetadataModel())

    def _read_job(self, job, resource):
        if resource == ["metrics"]:
            job.bill_read_count += 1
            if job.bill_read_count <= self.pending_bill_reads:
                return 200, {"usage": {"status": "pending", "qpu_charge_time_seconds": 0}}
            return 200, {"usage": {"status": "complete", "qpu_charge_time_seconds": job.billed_seconds}}
        if resource != ["results"]:
            return 200, job.description
        result = job.result
        if job.payload.get("private"):
            job.result = ""
        if self.drops_next_download:
            self.drops_next_download = False
            return 200, result[: len(result) // 2]
        return 200, result
