"""The adapter for any Qiskit backend, which each provider's adapter extends."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import chain, count, islice
from typing import Any, Literal, NamedTuple

from qiskit.circuit import QuantumCircuit
from qiskit.transpiler import TranspilerError, generate_preset_pass_manager

from ketlearn.arrays import Floats
from ketlearn.backends.device.experiments.circuit_packing import CircuitPack, Counts, PubSamples, PubSpec, merge_counts
from ketlearn.backends.device.experiments.experiment import Experiment
from ketlearn.backends.device.experiments.mitigation import Mitigation
from ketlearn.backends.device.jobs.backend_description import describe_backend, get_backend_options
from ketlearn.backends.device.providers import errors
from ketlearn.backends.device.providers.error_suppression import apply_error_suppression, check_suppression_options
from ketlearn.backends.device.providers.errors import JobFailure
from ketlearn.backends.device.providers.redaction import format_error, redact_credentials
from ketlearn.circuits.directives import DIRECTIVE_NAMES
from ketlearn.noise.calibration import DeviceNoise

type Pub = tuple[QuantumCircuit, Floats]

UNFETCHED_JOBS: dict[str, Any] = {}
"""By tag, the job objects whose results are not in a journal yet. Some backends cannot retrieve a job by its ID."""

# Circuits for a target without standard gates use these gates, which the provider's passes then translate.
_PORTABLE_GATES = tuple((name, (), 0.0, 0.0) for name in ("rx", "ry", "rz", "cx"))


class JobOptions(NamedTuple):
    """How to run the circuits of one job."""

    shots: int
    """For each copy of a circuit."""
    tag: str
    seed: int
    timeout_seconds: int
    """The device time after which the provider cancels the job, if it supports a timeout."""
    copy_count: int
    mitigation: Mitigation


def get_backend_name(backend: Any) -> str:
    """Return the name of the Qiskit `backend`, or `backend` itself if it is a string, as in a loaded model."""
    return backend if isinstance(backend, str) else str(getattr(backend, "name", None) or type(backend).__name__)


def has_standard_gates(calibration: DeviceNoise) -> bool:
    """Return whether `calibration` lists any of Qiskit's standard gates."""
    return any(name not in ("measure", "reset") for name, *_ in calibration.gates)


def _defer_final_measurements(circuit: QuantumCircuit) -> QuantumCircuit:
    """Return `circuit` with its final measurements last. Most providers reject a gate after any measurement."""
    body, final_measurements, used_qubits = [], [], set()
    for instruction in reversed(circuit.data):
        if instruction.name == "measure" and instruction.qubits[0] not in used_qubits:
            final_measurements.append(instruction)
        else:
            body.append(instruction)
        used_qubits.update(instruction.qubits)
    reordered = circuit.copy_empty_like()
    for instruction in reversed(body):
        reordered._append(instruction)
    reordered.barrier(sorted(used_qubits, key=lambda qubit: circuit.find_bit(qubit).index))
    for instruction in reversed(final_measurements):
        reordered._append(instruction)
    return reordered


class ProviderAdapter:
    """Runs jobs through `backend.run`. Qiskit's generic sampler is not used, since it hides the job's ID."""

    is_local = False
    """Whether jobs run in this process."""
    is_simulator = False
    billing_unit: Literal["shots", "seconds"] | None = None
    """The quantity that determines the bill. None if it is unknown."""
    currency = ""
    """Of `quote_charge`."""
    supports_tag_lookup = False
    """Whether the provider can be asked if it has accepted the job with a given tag."""
    supports_queueing = False
    """Whether all jobs are submitted before the first is fetched. Otherwise a crash loses at most one job."""
    supports_timeout = False
    """Whether the provider cancels a job at `JobOptions.timeout_seconds`."""
    binds_parameters = True
    """Whether each row needs a bound circuit, as opposed to one circuit with an array of angles."""
    min_shots = 1
    """For each circuit."""
    max_gates: int | None = None
    """For each job, as `count_gates` counts them."""

    def __init__(self, backend: Any) -> None:
        self.backend = backend
        self.name = get_backend_name(backend)

    def get_identity(self) -> Any:
        """Return the backend's name and scalar options, which identify it in the journal keys of every release."""
        options = get_backend_options(self.backend)
        scalar_options = {name: value for name, value in options.items() if isinstance(value, str | int | float)}
        return [self.name, sorted(scalar_options.items())]

    def get_variant(self) -> Any:
        """Return a description of the backend's settings, and of a simulator's noise, for journal keys."""
        is_remote = getattr(self.backend, "provider", None) is not None or hasattr(self.backend, "retrieve_job")
        return describe_backend(self.backend, is_simulator=not is_remote)

    def get_limits(self) -> dict[str, Any]:
        """Return the provider's limits that `BackendV2` does not expose, keyed by `DeviceNoise` field name."""
        shot_range = getattr(self.backend.options, "validator", {}).get("shots")
        candidates = [getattr(self.backend, name, None) for name in ("max_shots", "MAX_SHOTS")]
        if isinstance(shot_range, tuple):
            candidates.append(shot_range[1])
        return {"max_shots": min((limit for limit in candidates if isinstance(limit, int)), default=None)}

    @cached_property
    def calibration(self) -> DeviceNoise:
        """The device's noise, timing and limits."""
        return replace(DeviceNoise.from_backend(self.backend), **self.get_limits())

    def get_transpilation_target(self) -> DeviceNoise:
        """Return the calibration to transpile for, with portable gates added if it lists no standard Qiskit gate."""
        if has_standard_gates(self.calibration):
            return self.calibration
        return replace(self.calibration, gates=self.calibration.gates + _PORTABLE_GATES)

    def get_max_circuits(self, experiments: Sequence[Experiment], copy_count: int) -> int | None:
        """Return the maximum circuit count of one job of `experiments`, or None if there is no limit.

        `copy_count` is how often each circuit is submitted, to divide its shots.
        """
        return self.calibration.max_circuits

    def count_gates(self, pack: CircuitPack, mitigation: Mitigation) -> int:
        """Return how many gates of the packed circuit `pack` count towards the limit `max_gates`: by default, 0."""
        return 0

    def is_free(self) -> bool:
        """Return whether the provider states that it bills nothing for this backend."""
        return self.is_local

    def quote_charge(self, job: Sequence[PubSpec], shots: int, copy_count: int, mitigation: Mitigation) -> float | None:
        """Return the provider's price for `job`, or None if it publishes none, as this base class assumes.

        Each circuit of `job` is submitted `copy_count` times, with `shots` each.
        """
        return None

    def is_time_bounded(self) -> bool:
        """Return whether a job's billed time cannot exceed the time that is reserved for it."""
        return self.is_local or self.supports_timeout

    def check_options(self, mitigation: Mitigation) -> None:
        """Raise ValueError if the provider does not support an option of `mitigation`."""
        check_suppression_options(mitigation, self.backend)
        if mitigation.extrapolates and self._has_optimizing_compiler():
            raise ValueError(
                f'mitigate="zne" repeats gates, and the compiler of {self.name} may cancel the repeats. Use '
                'mitigate="readout", or on IonQ a backend with gateset="native".'
            )

    def check_directives(self, experiments: Sequence[Experiment]) -> None:
        """Raise ValueError if a circuit of `experiments` has a barrier or delay that the provider may ignore."""
        if not self._has_optimizing_compiler():
            return
        distinct_registers = {id(experiment.registers): experiment.registers for experiment in experiments}
        blocks = (block for register in chain.from_iterable(distinct_registers.values()) for block in register.blocks)
        if any(gate.name in DIRECTIVE_NAMES for block in blocks for gate in block):
            raise ValueError(
                f"The circuit has barriers or delays, and the compiler of {self.name} may ignore them. Remove them, "
                'or on IonQ use a backend with gateset="native", which cancels no gates.'
            )

    def _has_optimizing_compiler(self) -> bool:
        """Return whether the provider optimises the submitted circuits for a noisy device, ignoring barriers."""
        return False

    def _needs_provider_passes(self) -> bool:
        """Return whether bound circuits must go through the backend's own transpiler stages."""
        has_plugin = any(hasattr(self.backend, f"get_{stage}_stage_plugin") for stage in ("translation", "scheduling"))
        return has_plugin or self.backend.target.has_angle_bounds() or not has_standard_gates(self.calibration)

    def prepare_circuits(self, pubs: Sequence[Pub], copy_count: int, mitigation: Mitigation, seed: int) -> list[Any]:
        """Return the input of `submit_job` for `pubs`. This sends nothing, so an error here has no cost.

        Each of `pubs` is a circuit with rows of parameter values. Each bound circuit is submitted `copy_count` times,
        to divide its shots.
        """
        template_count = copy_count if mitigation.twirls_gates else 1
        circuits = []
        for index, (circuit, rows) in enumerate(pubs):
            circuit = _defer_final_measurements(circuit)
            templates = apply_error_suppression(circuit, template_count, mitigation, self.backend.target, seed + index)
            circuits += [template.assign_parameters(row) for row in rows for template in templates]
        if self._needs_provider_passes():  # They need numeric angles. Optimisation level 0 moves no qubit.
            try:
                passes = generate_preset_pass_manager(0, self.backend, layout_method="trivial", seed_transpiler=0)
                circuits = passes.run(circuits, num_processes=1)
            except TranspilerError as error:
                raise ValueError(f"A circuit cannot be written in the gates of {self.name}: {error}") from error
        return [circuit for circuit in circuits for _ in range(copy_count // template_count)]

    def _run_circuits(self, circuits: list[QuantumCircuit], options: JobOptions) -> Any:
        """Call `backend.run`, with a seed if it takes one that the user has not set."""
        if self.is_local or get_backend_options(self.backend).get("seed_simulator", 0) is None:
            return self.backend.run(circuits, shots=options.shots, seed_simulator=options.seed)
        return self.backend.run(circuits, shots=options.shots)

    def submit_job(self, circuits: list[Any], options: JobOptions) -> Any:
        """Submit the result of `prepare_circuits`, and return the provider's job object."""
        job = self._run_circuits(circuits, options)
        UNFETCHED_JOBS[options.tag] = job
        return job

    def is_rejection(self, error: Exception) -> bool:
        """Return whether `error`, from `submit_job`, shows that the job was rejected and would be again."""
        return errors.is_rejection(error)

    def may_bill_failed_submission(self, error: Exception, circuit_count: int) -> bool:
        """Return whether part of a device job of `circuit_count` circuits may be billed although submitting it raised
        `error`. This base class returns False.
        """
        return False

    def _retrieve_job(self, job_id: str) -> Any:
        """Return the job with `job_id`, or None if the backend cannot retrieve jobs."""
        return self.backend.retrieve_job(job_id) if hasattr(self.backend, "retrieve_job") else None

    def find_job(self, tag: str, job_id: str | None) -> Any:
        """Return the provider's job that was submitted as `tag` and has `job_id`, or None if it is not found.

        None proves that the job was not accepted only if the adapter has `supports_tag_lookup`.
        """
        if job_id and tag not in UNFETCHED_JOBS:
            return self._retrieve_job(job_id)
        return UNFETCHED_JOBS.get(tag)

    def get_billed_seconds(self, job: Any) -> float | None:
        """Return the device time of a `job` that has ended, or None if the provider has not reported it."""
        return None

    def get_failure(self, job: Any, error: Exception | None = None) -> JobFailure | None:
        """Return why `job` failed or was cancelled, or None if neither happened.

        `error` is the exception that fetching its results raised, if any.
        """
        if error is not None and errors.is_job_failure_error(error):
            status = "ERROR"
        else:
            status = job.status()
            status = getattr(status, "name", status)
        if status not in ("ERROR", "CANCELLED"):
            return None
        return JobFailure(self._get_failure_reason(job, error), status == "CANCELLED", self.get_billed_seconds(job))

    def _get_failure_reason(self, job: Any, error: Exception | None) -> str:
        """Return the redacted error message of a failed `job`."""
        message = job.error_message() if hasattr(job, "error_message") else None
        if message:
            return redact_credentials(str(message), self.backend)
        if error is None:
            try:
                job.result()
            except Exception as result_error:
                error = result_error
        return "no reason was given" if error is None else format_error(error, self.backend)

    def is_unbilled(self, failure: JobFailure) -> bool:
        """Return whether the provider is known to bill nothing for a job that ended in `failure`."""
        return False

    def get_partial_counts(self, job: Any) -> list[Counts | None]:
        """Return the bit string counts of each circuit of a failed `job`, with None for a circuit that did not run.
        This base class returns an empty list.
        """
        return []

    def fetch_samples(self, job: Any, shapes: Sequence[tuple[int, int]], copy_count: int) -> Iterator[PubSamples]:
        """Wait for `job`, and yield the measured bit strings of each PUB (a circuit with rows of parameter values).
        `shapes` has each PUB's (row count, bit count). The counts of each circuit's `copy_count` submissions are
        merged.
        """
        counts = map(job.result().get_counts, count())
        for row_count, bit_count in shapes:
            yield PubSamples.from_counts(
                [merge_counts(islice(counts, copy_count)) for _ in range(row_count)], bit_count
            )


class SamplerAdapter(ProviderAdapter):
    """The base of adapters that submit Qiskit's PUBs to a sampler."""

    binds_parameters = False

    def get_identity(self) -> Any:
        """Return the backend's name. A sampler does not use the backend's run options."""
        return self.name

    def get_limits(self) -> dict[str, Any]:
        """Return no extra limits, since the calibration already has a sampler backend's."""
        return {}
