"""Braket's and IonQ's web services, in this process. The vendors' own clients run on top of them, unchanged."""

import io
import json
from types import SimpleNamespace

import numpy as np
from qiskit import QuantumCircuit
from qiskit.circuit.library import get_standard_gate_name_mapping
from qiskit.quantum_info import Statevector

KEY = "mock-k3y"
ARN = "arn:aws:braket:us-east-1::device/qpu/mock/Ring"
# Numbered from 1, as on IQM's chips.
COUPLERS = {"1": ["2"], "2": ["1", "3"], "3": ["2", "5"], "5": ["3"]}
PROGRAM_SET = "braket.ir.openqasm.program_set"


class MockServer:
    def __init__(self):
        self.jobs, self.executions, self.failing, self.injected_errors = [], 0, {}, {}

    def raise_injected_error(self, stage):
        """Raise the exception that `injected_errors` holds for `stage`, once."""
        if stage in self.injected_errors:
            raise self.injected_errors.pop(stage)


def compute_ionq_price(one_qubit_gates, two_qubit_gates, shots):
    return shots * (0.0002 * one_qubit_gates + 0.001 * two_qubit_gates)


class IonQ(MockServer):
    MIN_PRICE = 1.0

    def __init__(self):
        super().__init__()
        self.submission_statuses = []
        """The HTTP statuses with which the next submissions are answered, after they are accepted."""

    @property
    def bill(self):
        """The total, if the minimum price applies to each circuit."""
        total = 0
        for job in self.jobs:
            for gates in self.list_circuits(job):
                widths = [len(gate.get("targets", [0])) + len(gate.get("controls", [])) for gate in gates]
                total += max(self.MIN_PRICE, compute_ionq_price(widths.count(1), widths.count(2), job["shots"]))
        return total

    def respond(self, method, url, data=None, params=None, **_):
        import requests

        response = requests.Response()
        response.status_code, body = self._route_request(method.upper(), url.split("/")[3:], data, params)
        response._content, response.request = json.dumps(body).encode(), SimpleNamespace(method=method.upper())
        return response

    def _route_request(self, method, path, data, params):
        if path[-1] == "estimate" and "estimate" in self.failing:
            return 404, {"error": {"message": "No rate card"}}
        if path[-1] == "estimate":
            price = compute_ionq_price(params["1q_gates"], params["2q_gates"], params["shots"])
            return 200, {"estimated_total_cost": price, "rate_card": {"rates": [{"job_cost_minimum": self.MIN_PRICE}]}}
        if "backends" in path:
            return 200, {"qubits": 6}
        if method == "POST":
            job = json.loads(data)
            if job["shots"] > 10_000 or "refusal" in self.failing:
                return 403, {"error": {"type": "QuotaExhaustedError", "message": f"No credit is left for {KEY}"}}
            circuits = self.list_circuits(job)
            if len(circuits) > 5000 or sum(map(len, circuits)) > 150_000 or len(data) > 10_000_000:
                return 413, {"error": {"message": "The job is too large"}}
            self.jobs.append(job)
            self.executions += job["shots"] * len(self.list_circuits(job))
            self.raise_injected_error("accepted")
            status = self.submission_statuses.pop(0) if self.submission_statuses else 200
            return status, {"id": str(len(self.jobs) - 1)}
        job_index = int(path[path.index("jobs") + 1])
        job = self.jobs[job_index]
        if path[-1] == "probabilities":
            self.raise_injected_error("fetching")
            probabilities = {
                f"child{k}": self._compute_probabilities(job, gates) for k, gates in enumerate(self.list_circuits(job))
            }
            return 200, probabilities if "circuits" in job["input"] else probabilities["child0"]
        if job_index in self.failing:
            return 200, {"status": "failed", "failure": self.failing[job_index]}
        return 200, {
            "status": "completed",
            "metadata": job["metadata"],
            "stats": {"qubits": job["input"]["qubits"], "circuits": len(self.list_circuits(job))},
            "results": {"probabilities": {"url": f"/v0.4/jobs/{job_index}/results/probabilities"}},
        }

    @staticmethod
    def list_circuits(job):
        return [entry["circuit"] for entry in job["input"].get("circuits", [{"circuit": None, **job["input"]}])]

    @staticmethod
    def _compute_probabilities(job, gates):
        """Exact, so that the client's rounded counts miss the shots."""
        import qiskit_ionq as ionq

        names = {"not": "x", "v": "sx", "vi": "sxdg", "si": "sdg", "ti": "tdg", "xx": "rxx", "yy": "ryy", "zz": "rzz"}
        natives = {"gpi": ionq.GPIGate, "gpi2": ionq.GPI2Gate, "ms": ionq.MSGate}
        circuit, standard = QuantumCircuit(job["input"]["qubits"]), get_standard_gate_name_mapping()
        for gate in gates:
            name, controls = gate["gate"], gate.get("controls", [])
            angles = [*gate.get("phases", []), *(gate[key] for key in ("rotation", "phase", "angle") if key in gate)]
            operation = (natives.get(name) or standard[names.get(name, name)].base_class)(*angles)
            targets = gate["targets"] if "targets" in gate else [gate["target"]]
            circuit.append(operation.control(len(controls)) if controls else operation, controls + targets)
        return {str(k): p for k, p in enumerate(Statevector(circuit).probabilities().tolist()) if p > 1e-9}


def _make_schema(name, version="1", **fields):
    return {"braketSchemaHeader": {"name": f"braket.{name}", "version": version}, **fields}


class Braket(MockServer):
    """A chip of four qubits in a line. A program set holds 4 circuits and 700 shots, and a circuit 100 to 500."""

    def __init__(self, has_program_sets):
        super().__init__()
        self.has_program_sets, self.random = has_program_sets, np.random.default_rng(0)

    @property
    def bill(self):
        return 0.08 * self.executions + 0.30 * len(self.jobs)

    def call_operation(self, operation, request):
        return getattr(self, operation)(**request)

    def GetDevice(self, deviceArn):
        action_type = "braket.ir.openqasm.program"
        actions = {
            action_type: {
                "actionType": action_type,
                "version": ["1"],
                "supportedOperations": ["prx", "cz", "rz", "rx", "h"],
            }
        }
        if self.has_program_sets:
            limits = {"maximumExecutables": 4, "maximumTotalShots": 700}
            actions[PROGRAM_SET] = {"actionType": PROGRAM_SET, "version": ["1"], **limits}
        connectivity = {"fullyConnected": False, "connectivityGraph": COUPLERS}
        capabilities = _make_schema(
            "device_schema.iqm.iqm_device_capabilities",
            service={"executionWindows": [], "shotsRange": [100, 500], "deviceCost": {"price": 0.08, "unit": "shot"}},
            action=actions,
            paradigm={"qubitCount": 4, "nativeGateSet": ["cz", "prx"], "connectivity": connectivity},
            deviceParameters={},
        )
        return {"deviceName": "Ring", "deviceType": "QPU", "deviceCapabilities": json.dumps(capabilities)}

    def CreateQuantumTask(self, action, shots, **_):
        from botocore.exceptions import ClientError

        action = json.loads(action)
        programs = action.get("programs", [action])
        exceeds_limits = len(programs) > 4 or shots > 700 or not 100 <= shots // len(programs) <= 500
        if exceeds_limits or "refusal" in self.failing or len(self.jobs) == self.failing.get("max_tasks"):
            error = {"Code": "AccessDeniedException", "Message": "The spending limit is reached"}
            raise ClientError({"Error": error, "ResponseMetadata": {"HTTPStatusCode": 403}}, "CreateQuantumTask")
        self.jobs.append(SimpleNamespace(programs=programs, shots=shots, is_set="programs" in action))
        self.executions += shots
        self.raise_injected_error("accepted")
        return {"quantumTaskArn": f"arn:aws:braket:us-east-1:000000000000:quantum-task/{len(self.jobs) - 1}"}

    def GetQuantumTask(self, quantumTaskArn, **_):
        job_index = int(quantumTaskArn.rpartition("/")[2])
        return {
            "status": "FAILED" if job_index in self.failing else "COMPLETED",
            "quantumTaskArn": quantumTaskArn,
            "failureReason": self.failing.get(job_index),
            "actionMetadata": {
                "actionType": PROGRAM_SET if self.jobs[job_index].is_set else "braket.ir.openqasm.program"
            },
            "outputS3Bucket": "amazon-braket-mock",
            "outputS3Directory": str(job_index),
        }

    def _sample_program(self, program, shots):
        lines = program["source"].splitlines()
        assert "#pragma braket verbatim" in lines
        circuit, labels, measured = QuantumCircuit(4), list(COUPLERS), []
        for line in lines:
            qubit_labels = [part[0] for part in line.split("$")[1:]]
            qubits = [labels.index(label) for label in qubit_labels]
            if line.startswith("prx"):
                circuit.r(*map(float, line[4 : line.index(")")].split(",")), *qubits)
            elif line.startswith("cz"):
                assert qubit_labels[1] in COUPLERS[qubit_labels[0]]
                circuit.cz(*qubits)
            elif qubit_labels:
                assert "measure" in line
                measured += qubits
        probabilities = Statevector(circuit).probabilities(measured)
        bits = self.random.choice(len(probabilities), shots, p=probabilities)[:, None] >> np.arange(len(measured)) & 1
        return {"measurements": bits.tolist(), "measuredQubits": [int(labels[qubit]) for qubit in measured]}

    def GetObject(self, Bucket, Key):
        self.raise_injected_error("fetching")
        job = self.jobs[job_index := int(Key.partition("/")[0])]
        metadata, shots = {"id": str(job_index), "deviceId": ARN}, job.shots // len(job.programs)
        if not job.is_set:
            result = _make_schema(
                "task_result.gate_model_task_result",
                **self._sample_program(job.programs[0], shots),
                taskMetadata={**metadata, "shots": shots},
                additionalMetadata={"action": job.programs[0]},
            )
            return {"Body": io.BytesIO(json.dumps(result).encode())}
        outcomes = [
            _make_schema(
                "task_result.program_set_executable_result", inputsIndex=0, **self._sample_program(program, shots)
            )
            for program in job.programs
        ]
        if job_index in self.failing:  # Only its last circuit.
            failure = {"failureReason": self.failing[job_index], "retryable": True, "category": "DEVICE"}
            outcomes[-1] = _make_schema(
                "task_result.program_set_executable_failure", inputsIndex=0, failureMetadata=failure
            )
            self.executions -= shots * (not vars(job).get("is_refunded"))
            job.is_refunded = True
        totals = {"requestedShots": job.shots, "successfulShots": job.shots, "totalFailedExecutables": 0}
        result = _make_schema(
            "task_result.program_set_task_result",
            programResults=[
                _make_schema(
                    "task_result.program_result", executableResults=[outcome], source=program, additionalMetadata={}
                )
                for program, outcome in zip(job.programs, outcomes, strict=True)
            ],
            taskMetadata=_make_schema(
                "task_result.program_set_task_metadata",
                **metadata,
                **totals,
                programMetadata=[{"executables": [{}]} for _ in outcomes],
            ),
        )
        return {"Body": io.BytesIO(json.dumps(result).encode())}

    def GetCallerIdentity(self):
        return {"Account": "000000000000"}

    def CreateBucket(self, **_):
        return {}

    PutPublicAccessBlock = PutBucketPolicy = HeadBucket = CreateBucket
