"""Experiments laid out on a chip and split into jobs. Cost estimates and real runs both use these counts."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import chain, pairwise
from typing import TYPE_CHECKING

from ketlearn.backends.device.cost import JOB_SECONDS, MAX_JOB_SECONDS, Cost
from ketlearn.backends.device.experiments import circuit_packing
from ketlearn.backends.device.experiments.circuit_packing import (
    CircuitPack,
    JobLoad,
    PubSpec,
    group_packable_circuits,
    split_jobs,
)
from ketlearn.backends.device.experiments.experiment import Block, Experiment, compute_circuit_shots
from ketlearn.backends.device.experiments.mitigation import Mitigation
from ketlearn.backends.device.experiments.pass_managers import place_with_pass_manager
from ketlearn.backends.device.experiments.transpilation import PlacedRegister
from ketlearn.backends.device.jobs.journal import PubRecord
from ketlearn.noise.calibration import DeviceNoise
from ketlearn.runtime.memory import resolve_memory_limit

if TYPE_CHECKING:
    from ketlearn.backends.device.providers.base import ProviderAdapter


def count_copies(shots: int, max_shots: int | None) -> int:
    """Return how many times to submit a circuit, so that `shots` are divided into parts of at most `max_shots`.

    A slightly larger count is returned if it divides `shots` exactly.
    """
    min_copies = -(-shots // (max_shots or shots))
    return next((copies for copies in range(min_copies, 2 * min(min_copies, 1000)) if shots % copies == 0), min_copies)


class Workload:
    """The circuits, jobs and cost of `experiments` on the device that `noise` describes.

    Timing and limits come from the calibration `noise`, so a twin and its device report the same cost. `qubits` fixes
    the physical qubits, `shots` is per circuit, and packed circuits use at most `max_width` qubits. `adapter` adds the
    provider's limits that the calibration lacks.
    """

    def __init__(
        self,
        experiments: Sequence[Experiment],
        noise: DeviceNoise,
        qubits: Sequence[int] | None,
        shots: int,
        max_width: int,
        mitigation: Mitigation,
        adapter: ProviderAdapter | None = None,
    ) -> None:
        self.experiments = experiments
        self.mitigation = mitigation.restrict_to_experiments(experiments)
        noise = self.mitigation.adjust_calibration(noise)
        shots = compute_circuit_shots(experiments, shots)
        min_shots = adapter.min_shots if adapter else 1
        max_shots_per_copy = self.mitigation.get_max_shots_per_copy(shots, noise.max_shots)
        if min_shots > 1 and max_shots_per_copy:  # Fewer twirled copies cost less than padding each to the minimum.
            max_shots_per_copy = min(max(max_shots_per_copy, 2 * min_shots), noise.max_shots or shots)
        self.copies = count_copies(shots, max_shots_per_copy)
        self.shots = self.copies * max(min_shots, -(-shots // self.copies))
        self.pinned = None if qubits is None else noise.checked(qubits)
        self._max_width, self._rep_delay, self._adapter = max_width, noise.rep_delay, adapter
        max_circuits = adapter.get_max_circuits(experiments, self.copies) if adapter else noise.max_circuits
        self._limits = circuit_packing.JOB_LIMITS._replace(
            # Twirls and decoupling pulses are added after a job is counted.
            instructions=circuit_packing.JOB_LIMITS.instructions // (3 if self.mitigation.adds_gates else 1),
            executions=min(
                noise.max_executions or circuit_packing.JOB_LIMITS.executions, circuit_packing.JOB_LIMITS.executions
            ),
            circuits=max_circuits or circuit_packing.JOB_LIMITS.circuits,
            bytes_of_memory=min(resolve_memory_limit(), circuit_packing.JOB_LIMITS.bytes_of_memory),
            gates=(adapter.max_gates if adapter else None) or circuit_packing.JOB_LIMITS.gates,
        )
        placements: dict[int, list[PlacedRegister]] = {}  # By identity, since hashing a register reads all its gates.
        for experiment in experiments:
            if id(experiment.registers) not in placements:
                placements[id(experiment.registers)] = place_with_pass_manager(
                    self.mitigation.pass_manager, noise, experiment.registers, self.pinned
                )
        self._placements = [placements[id(experiment.registers)] for experiment in experiments]

    def list_native_blocks(self) -> list[tuple[tuple[int, ...], Block]]:
        """Return (physical qubits, native gates) for each transpiled gate sequence of each qubit register of the
        experiments.
        """
        placements = chain.from_iterable(self._placements)
        return [(placement.layout.qubits, block.gates) for placement in placements for block in placement.blocks]

    def _iter_pending_pubs(self, completed_pubs: Sequence[PubRecord]) -> Iterator[PubSpec]:
        """Yield PUBs that cover each circuit and row that `completed_pubs` does not.

        A PUB is a set of circuits that run side by side, with a range of input rows. `completed_pubs` are the journal's
        records of those already submitted.
        """
        pubs_by_experiment = defaultdict(list)
        for pub in completed_pubs:
            pubs_by_experiment[pub.experiment_index].append(pub)
        for index, (experiment, placements) in enumerate(zip(self.experiments, self._placements, strict=True)):
            pubs = pubs_by_experiment[index]
            row_boundaries = {0, experiment.n_rows, *(row for pub in pubs for row in (pub.start, pub.stop))}
            for start, stop in pairwise(sorted(row_boundaries)):
                completed_indices = {k for pub in pubs if pub.start <= start < pub.stop for k in pub.circuit_indices}
                missing_indices = [k for k in range(len(experiment.circuits)) if k not in completed_indices]
                for circuit_indices in group_packable_circuits(
                    experiment, missing_indices, placements, self._max_width
                ):
                    yield PubSpec(CircuitPack(index, experiment, circuit_indices, placements), start, stop)

    def count_pending(self, completed_pubs: Sequence[PubRecord] = ()) -> Cost:
        """Return a Cost with the circuit and shot counts that the journal records `completed_pubs` do not cover.

        This transpiles nothing, so the Cost has no job count or time.
        """
        row_count = sum(stop - start for _, start, stop in self._iter_pending_pubs(completed_pubs))
        return Cost(row_count * self.copies, row_count * self.shots)

    def _compute_row_load(self, pack: CircuitPack) -> JobLoad:
        """Return the job resources that the packed circuit `pack` uses on this provider, for one input row."""
        if self._adapter is None:
            return pack.compute_row_load(self.shots, self.copies, self._rep_delay, binds_parameters=False)
        load = pack.compute_row_load(self.shots, self.copies, self._rep_delay, self._adapter.binds_parameters)
        return load._replace(gates=self.copies * self._adapter.count_gates(pack, self.mitigation))

    def plan_jobs(self, completed_pubs: Sequence[PubRecord] = ()) -> list[list[PubSpec]]:
        """Return jobs, within the provider's limits, for the work that the journal records `completed_pubs` lack.

        Each job is a list of PUBs, and a PUB is one packed circuit with a range of input rows.
        """
        hard_limits = self._limits._replace(seconds=0.8 * MAX_JOB_SECONDS, bytes_of_memory=resolve_memory_limit())
        pub_loads = ((pub, self._compute_row_load(pub.pack)) for pub in self._iter_pending_pubs(completed_pubs))
        jobs = list(split_jobs(pub_loads, self._limits, hard_limits))
        if jobs and self._adapter is not None:  # Results that a journal already holds can always be replayed.
            self._adapter.check_directives(self.experiments)
        return jobs

    def estimate_job_cost(self, job: Sequence[PubSpec]) -> Cost:
        """Return the estimated circuits, shots and device seconds of one device `job`, which is a list of packed
        circuits with their ranges of input rows.
        """
        row_count = sum(stop - start for _, start, stop in job)
        shot_seconds = sum((stop - start) * self._compute_row_load(pack).seconds for pack, start, stop in job)
        return Cost(row_count * self.copies, row_count * self.shots, 1, JOB_SECONDS + shot_seconds)

    def estimate_total_cost(self) -> Cost:
        """Return the circuits, shots, jobs and device time of the entire workload."""
        return sum(map(self.estimate_job_cost, self.plan_jobs()), Cost())
