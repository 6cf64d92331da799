"""The adapter for IBM Quantum, through `qiskit-ibm-runtime`."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import cached_property
from importlib import import_module
from numbers import Real
from typing import Any

from ketlearn.backends.device.experiments.circuit_packing import PubSamples
from ketlearn.backends.device.experiments.mitigation import Mitigation
from ketlearn.backends.device.providers.base import JobOptions, Pub, SamplerAdapter
from ketlearn.backends.device.providers.errors import JobFailure, ResultsDeletedError
from ketlearn.extras import import_optional

# Devices in different threads may share one HTTP session, whose retry policy a submission replaces.
_RETRY_POLICY_LOCK = threading.Lock()


def _import_runtime() -> Any:
    """Return the module `qiskit_ibm_runtime`, or raise ImportError with the extra to install."""
    return import_optional("qiskit_ibm_runtime", "ibm")


class IBMAdapter(SamplerAdapter):
    """IBM bills device time. Its API gives an instance's pricing type, and no rate."""

    billing_unit = "seconds"
    supports_tag_lookup = True
    supports_queueing = True
    supports_timeout = True

    @property
    def _instance(self) -> str | None:
        """The CRN of the instance that the backend was opened from. The service's active instance may be another."""
        return getattr(self.backend, "_instance", None)

    def get_variant(self) -> Any:
        """Return None, since the name alone identifies an IBM device."""
        return None

    @cached_property
    def _has_free_plan(self) -> bool:
        """Whether every instance that may receive the jobs is free. A plan that cannot be read counts as paid."""
        service = self.backend.service
        with suppress(Exception):
            pricing_types = {entry["crn"]: entry["pricing_type"] for entry in service.instances()}
            if set(pricing_types.values()) == {"free"}:
                return True
            # The client submits by the backend's name, which it resolves to the service's preferred instance.
            instances = self._instance, service.backend(self.name)._instance
            return all(pricing_types[instance] == "free" for instance in instances)
        return False

    def is_free(self) -> bool:
        """Return whether every instance that may receive the jobs is on the free plan."""
        return self._has_free_plan

    def is_time_bounded(self) -> bool:
        """Return False inside a `Session`, which is billed for its entire duration. A `Batch` is billed by the job."""
        session = import_module("qiskit_ibm_runtime.utils.default_session").get_cm_session()
        return session is None or isinstance(session, _import_runtime().Batch)

    def check_options(self, mitigation: Mitigation) -> None:
        """Raise ValueError if IBM's client rejects an option of `mitigation`, or `rep_delay` is out of range."""
        if not mitigation.options:
            return
        delay = _import_runtime().options_models.SamplerOptions(**mitigation.options).execution.rep_delay
        delay_range = getattr(self.backend, "rep_delay_range", None)
        if delay is not None and delay_range and not delay_range[0] <= delay <= delay_range[1]:
            raise ValueError(
                f"execution.rep_delay={delay:g} in sampler_options is outside the rep_delay_range of {self.name}, "
                f"{delay_range[0]:g} to {delay_range[1]:g} seconds."
            )

    def prepare_circuits(self, pubs: Sequence[Pub], copy_count: int, mitigation: Mitigation, seed: int) -> list[Any]:
        """Return `pubs` unchanged. IBM's sampler binds the parameters, and applies twirling and decoupling."""
        return list(pubs)

    @contextmanager
    def _disable_post_retries(self) -> Iterator[None]:
        """Stop the client from repeating a POST after HTTP 5xx: each repeat can create another billed job."""
        with _RETRY_POLICY_LOCK, ExitStack() as stack:
            for client in getattr(self.backend.service, "_api_clients", {}).values():
                transport = client._session.get_adapter(client._session.base_url)
                policy = transport.max_retries
                stack.callback(setattr, transport, "max_retries", policy)
                # urllib3's own policy repeats only idempotent requests, and requests that failed to connect.
                transport.max_retries = import_module("urllib3").Retry(
                    policy.total,
                    policy.connect,
                    other=0,
                    status_forcelist=policy.status_forcelist,
                    backoff_factor=policy.backoff_factor,
                )
            yield

    def submit_job(self, circuits: list[Any], options: JobOptions) -> Any:
        """Submit the PUBs `circuits` to IBM's sampler, with the tag, timeout and shots of `options`. Return the job."""
        mitigation = options.mitigation
        sampler_options: dict[str, Any] = {**mitigation.options, "max_execution_time": options.timeout_seconds}
        environment = sampler_options.setdefault("environment", {})
        environment["job_tags"] = [options.tag, *environment.get("job_tags", [])]
        if mitigation.twirls_gates or mitigation.twirls_measurements:
            # Without both values, the client would round the shots up.
            sampler_options["twirling"]["num_randomizations"] = options.copy_count
            sampler_options["twirling"]["shots_per_randomization"] = options.shots
        sampler = _import_runtime().SamplerV2(self.backend, sampler_options)
        with self._disable_post_retries():
            return sampler.run(circuits, shots=options.shots * options.copy_count)

    def fetch_samples(self, job: Any, shapes: Sequence[tuple[int, int]], copy_count: int) -> Iterator[PubSamples]:
        """Wait for `job`, and return each PUB's shots. Raise ResultsDeletedError if IBM no longer stores them."""
        try:
            result = job.result()
        except Exception:
            if not getattr(job, "private", False) or job.status() != "DONE":
                raise
            result = job.result()  # A second download shows whether the first one deleted the results.
        if result is None:
            raise ResultsDeletedError("IBM deletes a private job's results at their first download, even if it fails")
        return (PubSamples.from_shots(pub_result.data.c) for pub_result in result)

    def find_job(self, tag: str, job_id: str | None) -> Any:
        """Return the job with `job_id` or, without one, the job with `tag` on any instance. Return None if
        none exists.
        """
        service = self.backend.service
        if job_id:
            return service.job(job_id)
        # `service.jobs` searches one instance, and the job may have been submitted to any of them.
        for instance in dict.fromkeys([self._instance, *getattr(service, "_api_clients", ())]):
            if jobs := service.jobs(job_tags=[tag], instance=instance):
                return jobs[0]
        return None

    def get_billed_seconds(self, job: Any) -> float | None:
        """Return the device time that IBM's usage metrics report for `job`, or None if they are not final."""
        with suppress(Exception):  # A failed request must not lose the job's results. The ledger asks again.
            # `job.usage()` returns 0 both for an unbilled job and for a pending bill, so the status is read with it.
            usage = job.metrics()["usage"]
            seconds = usage["qpu_charge_time_seconds"]
            if usage["status"] != "pending" and isinstance(seconds, Real):
                return float(seconds)
        return None

    def is_unbilled(self, failure: JobFailure) -> bool:
        """Return whether IBM bills nothing for a job that ended in `failure`."""
        if failure.billed_seconds is None:
            return failure.is_system_error and self.is_free()
        return failure.billed_seconds == 0
