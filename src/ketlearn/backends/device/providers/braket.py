"""The adapter for Amazon Braket, through `qiskit-braket-provider`."""

from collections.abc import Sequence
from importlib import import_module
from typing import Any

from qiskit.circuit import QuantumCircuit

from ketlearn.backends.device.experiments.circuit_packing import Counts, PubSpec
from ketlearn.backends.device.experiments.experiment import Experiment
from ketlearn.backends.device.experiments.mitigation import Mitigation
from ketlearn.backends.device.providers.base import JobOptions, ProviderAdapter, has_standard_gates
from ketlearn.backends.device.providers.errors import JobFailure
from ketlearn.backends.device.providers.redaction import redact_credentials

_PROGRAM_SET_ACTION = "braket.ir.openqasm.program_set"
# In US dollars. Braket's price list has one fee for every QPU, and the device's properties omit it.
_TASK_FEE = 0.30


def _is_client_side_error(error: Exception) -> bool:
    """Return whether the SDK raised `error` before it sent a request."""
    return type(error) is ValueError or type(error).__name__ in ("NoCredentialsError", "ParamValidationError")


class BraketAdapter(ProviderAdapter):
    """Braket bills a QPU by the shot and the task, and a managed simulator by a duration that cannot be limited."""

    currency = "USD"
    supports_queueing = True

    def __init__(self, backend: Any) -> None:
        super().__init__(backend)
        self._device = backend._device
        self._service_properties = self._device.properties.service
        self._program_set_limits = self._device.properties.action.get(_PROGRAM_SET_ACTION)
        self.is_simulator = self._device.type == "SIMULATOR"
        self.billing_unit = "seconds" if self.is_simulator else "shots"
        self.min_shots = max(1, self._service_properties.shotsRange[0])

    def get_variant(self) -> Any:
        """Return the device's ARN."""
        return self._device.arn

    def get_limits(self) -> dict[str, Any]:
        """Return the device's limits on the shots of a circuit, and on the circuits and shots of a program set."""
        limits = {"max_shots": self._service_properties.shotsRange[1], "max_circuits": 1}
        if self._program_set_limits:
            limits["max_circuits"] = self._program_set_limits.maximumExecutables
            limits["max_executions"] = self._program_set_limits.maximumTotalShots
        return limits

    def get_max_circuits(self, experiments: Sequence[Experiment], copy_count: int) -> int | None:
        """Return the most circuits in one job: the size of a Braket program set, if the device supports those.

        Otherwise return `copy_count`, the number of submissions that divide one circuit's shots, so that a job covers
        one input row. A batch of tasks returns no ID until most of them have run.
        """
        return self.calibration.max_circuits if self._program_set_limits else copy_count

    def _count_tasks(self, circuit_count: int) -> int:
        """Return the number of Braket tasks, each with a fee, for a job of `circuit_count` circuits: 1 if the device
        supports program sets, and otherwise `circuit_count`.
        """
        return 1 if self._program_set_limits else circuit_count

    def quote_charge(self, job: Sequence[PubSpec], shots: int, copy_count: int, mitigation: Mitigation) -> float | None:
        """Return the published price of `job` in USD, for its shots and tasks, or None if it is not priced
        by the shot.
        """
        rate = self._service_properties.deviceCost
        if rate is None or rate.unit != "shot":
            return None
        circuit_count = copy_count * sum(stop - start for _, start, stop in job)
        return rate.price * shots * circuit_count + _TASK_FEE * self._count_tasks(circuit_count)

    def _has_optimizing_compiler(self) -> bool:
        """Return whether this is a QPU on which circuits cannot be submitted verbatim, in its native gates."""
        return not self.is_simulator and not has_standard_gates(self.calibration)

    def _needs_provider_passes(self) -> bool:
        """Return False, since Braket's `backend.run` transpiles the circuits itself."""
        return False  # `backend.run` transpiles.

    def _run_circuits(self, circuits: list[QuantumCircuit], options: JobOptions) -> Any:
        """Call `backend.run` on `circuits`, in verbatim mode if possible. Barriers are removed if the
        target has none.
        """
        if "barrier" not in self.backend.target:
            for circuit in circuits:
                circuit.data = [instruction for instruction in circuit.data if instruction.name != "barrier"]
        # Braket may move a circuit that is not native to other qubits than those whose readout errors are corrected.
        is_native = not self.is_simulator and has_standard_gates(self.calibration)
        return self.backend.run(circuits, shots=options.shots, native=is_native)

    def is_rejection(self, error: Exception) -> bool:
        """Return whether `error` shows that the SDK or the service rejected the job."""
        return _is_client_side_error(error) or super().is_rejection(error)

    def may_bill_failed_submission(self, error: Exception, circuit_count: int) -> bool:
        """Return whether another task of the batch, or an earlier attempt of botocore's, may have been accepted."""
        if _is_client_side_error(error):
            return False
        response = getattr(error, "response", None)
        is_first_attempt = isinstance(response, dict) and not response.get("ResponseMetadata", {}).get("RetryAttempts")
        return self._count_tasks(circuit_count) > 1 or not is_first_attempt

    def _retrieve_job(self, job_id: str) -> Any:
        """Return the job whose task ARNs are joined in `job_id`.

        `backend.retrieve_job` is not used: it reads a program set as one circuit, and ignores the device's credentials.
        """
        task_class = import_module("braket.aws").AwsQuantumTask
        job_class = import_module("qiskit_braket_provider").BraketQuantumTask
        tasks = [task_class(arn, self._device.aws_session) for arn in job_id.split(";")]
        is_program_set = tasks[0].action_type == _PROGRAM_SET_ACTION
        return job_class(job_id, self.backend, tasks[0] if is_program_set else tasks)

    def get_failure(self, job: Any, error: Exception | None = None) -> JobFailure | None:
        """Return why a task of `job` failed, or None. One circuit can fail in a program set whose status is
        COMPLETED.
        """
        tasks = job._tasks if isinstance(job._tasks, list) else [job._tasks]
        for task in tasks:
            metadata = task.metadata()
            status = metadata["status"]
            if status in ("FAILED", "CANCELLED") or (status == "COMPLETED" and None in self.get_partial_counts(job)):
                reason = metadata.get("failureReason") or "no reason was given"
                return JobFailure(redact_credentials(reason), status == "CANCELLED")
        return None

    def get_partial_counts(self, job: Any) -> list[Counts | None]:
        """Return the counts of each circuit of the program set `job`, or None for one that failed. A batch has none."""
        if job is None or isinstance(job._tasks, list):
            return []
        partial_counts: list[Counts | None] = []
        for program_result in job._tasks.result() or ():
            counts = getattr(program_result[0], "counts", None)
            partial_counts.append({bits[::-1]: count for bits, count in counts.items()} if counts else None)
        return partial_counts
