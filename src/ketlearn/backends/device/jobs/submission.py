"""The jobs of one call on a device: recover those in the journal, submit the rest, and fetch all results."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import accumulate, islice
from typing import Any

import numpy as np

from ketlearn.arrays import Floats
from ketlearn.backends.device.cost import Cost
from ketlearn.backends.device.experiments.circuit_packing import (
    PubSamples,
    PubSpec,
    count_circuit_bits,
    decode_samples,
    merge_counts,
)
from ketlearn.backends.device.experiments.workload import Workload
from ketlearn.backends.device.jobs.journal import JobRecord, Journal, PubRecord
from ketlearn.backends.device.jobs.keys import hash_json
from ketlearn.backends.device.jobs.measurement_registry import MeasurementKey
from ketlearn.backends.device.jobs.usage_ledger import UsageLedger
from ketlearn.backends.device.providers import errors
from ketlearn.backends.device.providers.base import UNFETCHED_JOBS, JobOptions, ProviderAdapter
from ketlearn.backends.device.providers.errors import JobFailure, PermanentJobError, ResultsDeletedError
from ketlearn.backends.device.providers.redaction import format_error

_RESUME_HINT = "With a journal, make the same call again: it fetches the accepted jobs and submits only the rest."


def _format_abandon_hint(tag: str) -> str:
    """Return the sentence that tells the user how to discard the job `tag`."""
    return f"To discard this job and pay for it again, first call abandon({tag!r}) on the Device."


def _locate_job(pubs: Sequence[PubRecord]) -> tuple[int, int, int]:
    """Return the first (experiment index, circuit index, input row) in `pubs`, the records of a job's contents.

    This identifies the job among those of one `Device.measure` call.
    """
    return pubs[0].experiment_index, pubs[0].circuit_indices[0], pubs[0].start


class JobSubmission:
    """Submits and fetches the jobs of `workload`, and records each in `journal` and `ledger` before it is sent."""

    def __init__(
        self, adapter: ProviderAdapter, workload: Workload, key: MeasurementKey, ledger: UsageLedger, journal: Journal
    ) -> None:
        self._adapter = adapter
        self._workload = workload
        self._key = key
        self._ledger = ledger
        self._journal = journal
        self._queued_jobs: dict[str, Any] = {}

    def recover_jobs(self) -> list[JobRecord]:
        """Resume the unfinished device jobs that the journal has for this measurement, delete those that must be
        resubmitted, and return the remaining records. Raise ConnectionError for a permanent failure or an unknown job
        status.
        """
        adapter = self._adapter
        for record in self._journal.get_jobs(self._key.call):
            tag = record.tag
            if record.failure is not None:
                raise self._build_permanent_error(tag, record.failure)
            if record.results is not None:
                continue
            job, failure = (None, None) if adapter.is_local else self._look_up_job(record)
            if failure is not None:
                error = self._record_failure(record, job, failure)
                if isinstance(error, PermanentJobError):
                    raise error
            elif job is not None:
                self._queued_jobs[tag] = job
                self._journal.store_job_id(tag, str(job.job_id()))
            elif adapter.is_local or adapter.supports_tag_lookup:
                self._discard_job(tag)
            else:
                raise ConnectionError(self._format_unknown_status(tag, record.job_id))
        return self._journal.get_jobs(self._key.call)

    def submit_job(self, job: Sequence[PubSpec], cost: Cost, timeout_seconds: int, price_per_second: float) -> None:
        """Record the device `job` and its estimated `cost` in the journal and the usage ledger, and submit it. If the
        provider does not queue jobs, also wait for the results. `timeout_seconds` is 0 if the provider supports no
        timeout.
        """
        adapter, workload = self._adapter, self._workload
        qubit_count = adapter.backend.target.num_qubits or 0
        pubs, pub_records = [], []
        for pack, start, stop in job:
            pubs.append((pack.build_circuit(qubit_count), pack.evaluate_angles(start, stop)))
            readout_errors = pack.list_readout_errors() if workload.mitigation.corrects_readout else None
            pub_records.append(PubRecord(pack.experiment_index, pack.circuit_indices, start, stop, readout_errors))
        seed = int(hash_json(self._key.seed, *_locate_job(pub_records))[:8], 16) >> 1
        circuits = adapter.prepare_circuits(pubs, workload.copies, workload.mitigation, seed)

        record = self._journal.add_job(self._key.call, adapter.name, cost.shots, pub_records)
        self._ledger.record_job(record.tag, cost, timeout_seconds, price_per_second)
        shots_per_copy = workload.shots // workload.copies
        options = JobOptions(shots_per_copy, record.tag, seed, timeout_seconds, workload.copies, workload.mitigation)
        try:
            provider_job = adapter.submit_job(circuits, options)
        except Exception as error:
            raise self._handle_submission_error(record.tag, error, len(circuits)) from None
        self._journal.store_job_id(record.tag, str(provider_job.job_id()))

        if adapter.supports_queueing:
            self._queued_jobs[record.tag] = provider_job
            UNFETCHED_JOBS.pop(record.tag, None)  # It can be retrieved by its ID, and it references all its circuits.
        else:
            self._fetch_job(record, provider_job)

    def fetch_results(self) -> list[Floats]:
        """Wait for all device jobs of this measurement, and return each experiment's results. If a job failed, raise
        ConnectionError after fetching the other jobs.
        """
        job_errors = []
        for record in self._journal.get_jobs(self._key.call):
            try:
                if record.results is None and record.tag in self._queued_jobs:
                    self._fetch_job(record, self._queued_jobs.pop(record.tag))
            except ConnectionError as error:
                job_errors.append(error)
        if job_errors:
            raise max(job_errors, key=lambda error: isinstance(error, PermanentJobError))
        results = assemble_results(self._workload, self._journal.get_jobs(self._key.call))
        if results is None:
            raise ConnectionError(f"Some of this call's jobs are missing from the journal. {_RESUME_HINT}")
        return results

    def _look_up_job(self, record: JobRecord) -> tuple[Any, JobFailure | None]:
        """Return (job, failure) for `record`: the provider's job or None if not found, and why it failed or None."""
        with self._redact_errors("looking for an earlier job", record.tag):
            try:
                job = self._adapter.find_job(record.tag, record.job_id)
                return job, None if job is None else self._adapter.get_failure(job)
            except Exception as error:
                if not errors.is_job_failure_error(error):
                    raise
                return None, JobFailure(format_error(error, self._adapter.backend))

    def _fetch_job(self, record: JobRecord, job: Any) -> None:
        """Wait for the provider's `job`, and store its results under `record` in the journal and its bill in the usage
        ledger. Raise ConnectionError if the job failed or its results are incomplete.
        """
        adapter, tag = self._adapter, record.tag
        shapes = [(pub.stop - pub.start, self._count_bits(pub)) for pub in record.pubs]
        failure, deletion_error = None, None
        with self._redact_errors("running a job", tag):
            try:
                pub_samples = list(adapter.fetch_samples(job, shapes, self._workload.copies))
            except ResultsDeletedError as error:
                deletion_error = error
            except Exception as error:
                failure = None if adapter.is_local else adapter.get_failure(job, error)
                if failure is None:
                    raise
        if failure is not None:
            raise self._record_failure(record, job, failure)
        # On a free plan no money depends on the bill, so a completed job counts at its estimate until then.
        self._ledger.close_job(tag, partial(adapter.get_billed_seconds, job), keeps_reservation=not adapter.is_free())
        if deletion_error is not None:
            raise PermanentJobError(
                f"{adapter.name} no longer stores the results of job {tag!r}: {deletion_error}. "
                + _format_abandon_hint(tag)
            )
        has_all_shots = all(samples.has_shots(self._workload.shots) for samples in pub_samples)
        row_counts = [len(samples.outcomes) for samples in pub_samples]
        if not has_all_shots or row_counts != [row_count for row_count, _ in shapes]:
            raise ConnectionError(
                f"{adapter.name} returned other circuits or shots than were submitted. {_format_abandon_hint(tag)}"
            )
        results = list(map(self._decode_samples, record.pubs, pub_samples, strict=True))
        self._journal.store_results(tag, np.concatenate(results))
        UNFETCHED_JOBS.pop(tag, None)

    def _count_bits(self, pub: PubRecord) -> int:
        """Return the number of classical bits in one shot of the circuits that the journal record `pub` lists, which
        run side by side.
        """
        return sum(count_circuit_bits(self._workload.experiments[pub.experiment_index], pub.circuit_indices))

    def _decode_samples(self, pub: PubRecord, samples: PubSamples) -> Floats:
        """Return the mean values decoded from the measured bit strings `samples`, for the circuits and input rows of
        the journal record `pub`, flattened row by row.
        """
        return decode_samples(
            self._workload.experiments[pub.experiment_index], pub.circuit_indices, samples, pub.readout_errors
        ).ravel()

    def _discard_job(self, tag: str) -> None:
        """Delete a job that never ran from the journal and the ledger."""
        self._journal.delete_unfinished_job(tag)
        self._ledger.refund_job(tag)
        UNFETCHED_JOBS.pop(tag, None)

    def _handle_submission_error(self, tag: str, error: Exception, circuit_count: int) -> Exception:
        """Return the exception to raise for `error`, which occurred while submitting the device job `tag`. Delete the
        job's journal record if the job is known not to have been accepted.
        """
        adapter = self._adapter
        if adapter.is_local or isinstance(error, ImportError):
            self._discard_job(tag)
            return error
        is_rejected = adapter.is_rejection(error)
        if adapter.supports_tag_lookup:  # The next call asks the provider whether it accepted the job.
            is_rejected = is_rejected or JobFailure(format_error(error)).is_permanent
        elif not is_rejected and not errors.is_undelivered(error):
            return self._build_error("sending a job", error, self._format_unknown_status(tag, None))
        elif adapter.may_bill_failed_submission(error, circuit_count):
            self._journal.delete_unfinished_job(tag)
        else:
            self._discard_job(tag)
        rejection_hint = f"It rejected job {tag!r}, and resubmitting the job unchanged will fail again."
        return self._build_error("sending a job", error, rejection_hint if is_rejected else _RESUME_HINT)

    def _record_failure(self, record: JobRecord, job: Any, failure: JobFailure) -> ConnectionError:
        """Record a failed job's cost and partial results, and return the exception to raise."""
        adapter, tag = self._adapter, record.tag
        failure_key = self._key.call, *_locate_job(record.pubs)
        self._store_partial_results(record, job)
        is_unbilled = adapter.is_unbilled(failure)
        if is_unbilled:
            self._ledger.refund_job(tag)
        else:
            self._ledger.close_job(tag, partial(adapter.get_billed_seconds, job), keeps_reservation=True)
            if not failure.is_cancelled and not failure.is_system_error:
                self._ledger.failure_counts[failure_key] += 1
        UNFETCHED_JOBS.pop(tag, None)
        if failure.is_permanent or self._ledger.failure_counts[failure_key] > 1:
            self._journal.store_failure(tag, failure.reason)
            return self._build_permanent_error(tag, failure.reason)
        self._journal.delete_unfinished_job(tag)
        outcome = "was cancelled" if failure.is_cancelled else "failed"
        billing = "It is not billed." if is_unbilled else "It may be billed, so it counts against the budget."
        return ConnectionError(
            f"A job {outcome} on {adapter.name} ({failure.reason}). {billing} When the cause is resolved, the same "
            "call sends what the journal lacks."
        )

    def _store_partial_results(self, record: JobRecord, job: Any) -> None:
        """Store in the journal, as a finished job, the results of the input rows that the failed `job` completed.

        A row's shots may be divided among several copies of its circuit, and it is complete only if all of them ran.
        """
        copy_count = self._workload.copies
        with self._redact_errors("fetching part of a failed job", record.tag):
            partial_counts = iter(self._adapter.get_partial_counts(job))
        pub_records, results = [], []
        for pub in record.pubs:
            for row in range(pub.start, pub.stop):
                row_counts = [counts for counts in islice(partial_counts, copy_count) if counts]
                if len(row_counts) == copy_count:
                    pub_records.append(pub._replace(start=row, stop=row + 1))
                    samples = PubSamples.from_counts([merge_counts(row_counts)], self._count_bits(pub))
                    results.append(self._decode_samples(pub, samples))
        if pub_records:
            shots = len(pub_records) * self._workload.shots
            self._journal.add_job(self._key.call, self._adapter.name, shots, pub_records, np.concatenate(results))

    @contextmanager
    def _redact_errors(self, operation: str, tag: str) -> Iterator[None]:
        """Replace a client's exception, which may quote credentials, by a ConnectionError without its traceback."""
        try:
            yield
        except Exception as error:
            if self._adapter.is_local or isinstance(error, ImportError):
                raise
            raise self._build_error(operation, error, f"{_RESUME_HINT} {_format_abandon_hint(tag)}") from None

    def _build_error(self, operation: str, error: Exception, hint: str) -> ConnectionError:
        """Return the redacted exception for the client's `error` during `operation`, ending with `hint`."""
        reason = format_error(error, self._adapter.backend)
        return ConnectionError(f"{self._adapter.name} failed while {operation} ({reason}). {hint}")

    def _build_permanent_error(self, tag: str, reason: str) -> PermanentJobError:
        """Return the exception for the job `tag`, which failed for a `reason` that resubmitting will not resolve."""
        return PermanentJobError(
            f"A job failed on {self._adapter.name} ({reason}). It would fail again, so it is not resubmitted. Change "
            f"the model or the shots; or, if an external cause is resolved, call abandon({tag!r}) on the Device."
        )

    def _format_unknown_status(self, tag: str, job_id: str | None) -> str:
        """Return the message for a job whose status the provider cannot be asked for."""
        name = self._adapter.name
        if job_id:
            status = f"A job for this call was accepted as {job_id} by {name}, which cannot look it up."
        else:
            status = (
                f"A job for this call may have reached {name}, which cannot look it up. If the provider's list of "
                f"jobs shows it, call link({tag!r}, job_id) on the Device, and the same call will fetch it."
            )
        return f"{status} {_format_abandon_hint(tag)}"


def assemble_results(workload: Workload, records: Sequence[JobRecord]) -> list[Floats] | None:
    """Return an (input rows, results) array for each experiment of `workload`, from the job journal's `records`, or
    None if any circuit or input row has no result yet.
    """
    finished_jobs = [(record.pubs, record.results) for record in records if record.results is not None]
    if workload.count_pending([pub for pubs, _ in finished_jobs for pub in pubs]).circuits:
        return None
    column_offsets, results = [], []
    for experiment in workload.experiments:
        offsets = [0, *accumulate(len(circuit.products) for circuit in experiment.circuits)]
        column_offsets.append(offsets)
        results.append(np.empty((experiment.n_rows, offsets[-1])))
    for pubs, remaining_values in finished_jobs:
        for pub in pubs:
            offsets, row_count = column_offsets[pub.experiment_index], pub.stop - pub.start
            columns = [column for index in pub.circuit_indices for column in range(offsets[index], offsets[index + 1])]
            values, remaining_values = np.split(remaining_values, [row_count * len(columns)])
            results[pub.experiment_index][pub.start : pub.stop, columns] = values.reshape(row_count, -1)
    return results
