"""Adapters for simulators that run in this process."""

from collections.abc import Iterator, Sequence
from itertools import batched
from typing import Any

from qiskit.primitives import BackendSamplerV2, BitArray

from ketlearn.backends.device.experiments.circuit_packing import PubSamples
from ketlearn.backends.device.experiments.mitigation import Mitigation
from ketlearn.backends.device.jobs.backend_description import describe_backend
from ketlearn.backends.device.providers.base import JobOptions, ProviderAdapter, Pub, SamplerAdapter
from ketlearn.backends.device.providers.error_suppression import apply_error_suppression
from ketlearn.runtime.threads import call_interruptibly


class LocalAdapter(SamplerAdapter):
    """For Aer, `BasicSimulator` and the fake backends."""

    is_local = True
    is_simulator = True

    def get_variant(self) -> Any:
        """Return a description of the simulator's settings and noise."""
        return describe_backend(self.backend)

    def prepare_circuits(self, pubs: Sequence[Pub], copy_count: int, mitigation: Mitigation, seed: int) -> list[Any]:
        """Return `copy_count` copies of each of `pubs`, twirled and decoupled as `mitigation` specifies."""
        return [
            (circuit_copy, rows)
            for index, (circuit, rows) in enumerate(pubs)
            for circuit_copy in apply_error_suppression(
                circuit, copy_count, mitigation, self.backend.target, seed + index
            )
        ]

    def submit_job(self, circuits: list[Any], options: JobOptions) -> Any:
        """Run the PUBs `circuits` on Qiskit's BackendSamplerV2, with the seed and shots of `options`.
        Return the job.
        """
        sampler = BackendSamplerV2(backend=self.backend, options={"seed_simulator": options.seed})
        return sampler.run(circuits, shots=options.shots)

    def fetch_samples(self, job: Any, shapes: Sequence[tuple[int, int]], copy_count: int) -> Iterator[PubSamples]:
        """Wait for `job`, and yield each PUB's shots, with those of its `copy_count` copies concatenated."""
        # Windows cannot interrupt a wait that has no timeout.
        bit_arrays = [pub_result.data.c for pub_result in call_interruptibly(job.result, is_long=True)]
        for copies in batched(bit_arrays, copy_count, strict=True):
            yield PubSamples.from_shots(BitArray.concatenate_shots(copies))


class ProviderSimulatorAdapter(ProviderAdapter):
    """For a provider's local simulator, which has that provider's limits and gates."""

    is_local = True
    is_simulator = True
