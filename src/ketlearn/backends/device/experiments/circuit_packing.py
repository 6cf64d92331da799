"""Pack circuits onto disjoint qubits, split them into jobs within a provider's limits, and decode the measured bits."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property, reduce
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from qiskit.circuit import CircuitInstruction, ParameterVector, QuantumCircuit
from qiskit.primitives import BitArray

from ketlearn.arrays import Floats
from ketlearn.backends.device.cost import MAX_JOB_SECONDS
from ketlearn.backends.device.experiments.experiment import Experiment, MeasurementCircuit
from ketlearn.backends.device.experiments.transpilation import (
    START_INSTRUCTIONS,
    NativeBlock,
    PlacedRegister,
    to_qiskit_operation,
)
from ketlearn.errors import ResourceError

Counts = Mapping[str, int]


class JobLoad(NamedTuple):
    """The resources that a job uses, or the limits on them."""

    executions: int
    instructions: int
    """For the control system of the busiest qubit."""
    two_qubit_gates: int
    angles: int
    circuits: int
    seconds: float
    bytes_of_memory: float
    gates: int = 0
    """Counted only for a provider that limits them."""


# The first three are IBM's published limits. An hour is a third of the time after which IBM cancels a job.
JOB_LIMITS = JobLoad(10_000_000, 26_800_000, 5_000_000, 1 << 23, 10_000_000, MAX_JOB_SECONDS / 3, 1 << 30, 1 << 62)
# The client's memory use for each result bit, for each two-qubit gate with its adjacent gates, and for each angle.
_BIT_BYTES, _GATE_BYTES, _ANGLE_BYTES = 2, 5000, 1000


class CircuitPack:
    """Several circuits of one experiment that run as one circuit, on disjoint qubits. Their bits are concatenated."""

    def __init__(
        self,
        experiment_index: int,
        experiment: Experiment,
        circuit_indices: Sequence[int],
        placements: Sequence[PlacedRegister],
    ) -> None:
        self.experiment_index = experiment_index
        self.experiment = experiment
        self.circuit_indices = list(circuit_indices)
        circuits = [experiment.circuits[index] for index in circuit_indices]
        self._circuits = [(circuit, placements[circuit.register]) for circuit in circuits]

    def _sum_block_attribute(self, attribute: str) -> list[float]:
        """Return, for each packed circuit, the sum of a NativeBlock `attribute`, such as "n_bits", over the transpiled
        gate sequences that the circuit runs.
        """

        def sum_blocks(block_indices: Iterable[int], placement: PlacedRegister) -> float:
            return sum(getattr(placement.blocks[index], attribute) for index in block_indices)

        body_count = self.experiment.n_steps - 1
        return [
            sum_blocks(circuit.head + circuit.tail, placement) + body_count * sum_blocks(circuit.body, placement)
            for circuit, placement in self._circuits
        ]

    @cached_property
    def seconds(self) -> float:
        """The duration of one shot, which is that of the longest circuit."""
        return max(self._sum_block_attribute("seconds"))

    @cached_property
    def sizes(self) -> list[int]:
        """The number of two-qubit gates, of input-dependent angles and of bits in the packed circuit."""
        return [int(sum(self._sum_block_attribute(name))) for name in ("n_two_qubit", "n_varying", "n_bits")]

    @property
    def circuit_bytes(self) -> int:
        """The estimated memory use of the packed circuit as a Qiskit object."""
        n_gates, n_angles, _ = self.sizes
        return _GATE_BYTES * n_gates + _ANGLE_BYTES * n_angles

    def compute_row_load(self, shots: int, copy_count: int, rep_delay: float, binds_parameters: bool) -> JobLoad:
        """Return the job resources that running this packed circuit on one input row takes, with `shots` in total.

        The circuit is submitted `copy_count` times, each with a part of `shots`. `rep_delay` is the time between shots,
        in seconds. With `binds_parameters`, each of those copies is a separate circuit in memory.
        """
        n_gates, n_angles, n_bits = self.sizes
        instructions = START_INSTRUCTIONS + int(max(self._sum_block_attribute("n_instructions")))
        memory_bytes = _BIT_BYTES * shots * n_bits
        if binds_parameters:
            memory_bytes += copy_count * self.circuit_bytes
        seconds = shots * (rep_delay + self.seconds)
        return JobLoad(
            shots, copy_count * instructions, copy_count * n_gates, n_angles, copy_count, seconds, memory_bytes
        )

    def _iter_blocks(self) -> Iterator[tuple[NativeBlock, PlacedRegister, int]]:
        """Yield (transpiled gate sequence, its qubit register on the chip, time step of its inputs), for each packed
        circuit in execution order.
        """
        for circuit, placement in self._circuits:
            for block_index, step in circuit.list_scheduled_blocks(self.experiment.n_steps):
                yield placement.blocks[block_index], placement, step

    def list_readout_errors(self) -> list[tuple[float, float]]:
        """Return, for each bit, the probabilities that its qubit's 0 is read as 1 and its 1 as 0."""
        return [
            placement.noise.readout[qubit]
            for block, placement, _ in self._iter_blocks()
            for qubit in block.measured_qubits
        ]

    def build_circuit(self, n_qubits: int) -> QuantumCircuit:
        """Return the packed circuits as one Qiskit circuit on the device's `n_qubits`, with a free parameter for each
        input-dependent angle, in the column order of `evaluate_angles`.
        """
        _, n_angles, n_bits = self.sizes
        n_qubits = max(n_qubits, *(1 + max(placement.layout.qubits) for _, placement in self._circuits))
        circuit, unused_parameters = QuantumCircuit(n_qubits, n_bits), iter(ParameterVector("a", n_angles))
        qubits, clbits, bit_offset = circuit.qubits, circuit.clbits, 0
        append = circuit._append  # Qiskit's documented fast path, which skips validation.
        for block, placement, _ in self._iter_blocks():
            parameters = {angle: next(unused_parameters) for angle in block.varying_angles}
            for gate in block.gates:
                gate_qubits = [qubits[placement.layout.qubits[qubit]] for qubit in gate.qubits]
                bits = [clbits[bit_offset + gate.slot]] if gate.name == "measure" else []
                append(CircuitInstruction(to_qiskit_operation(gate, parameters), gate_qubits, bits))
            bit_offset += block.n_bits
        return circuit

    def evaluate_angles(self, start: int, stop: int) -> Floats:
        """Return the circuit's parameter values for input rows `start` to `stop`, with shape (n_rows, n_angles)."""
        rows = self.experiment.get_rows(start, stop)
        angles = [
            block.evaluate_angles(rows[:, step]) for block, _, step in self._iter_blocks() if block.varying_angles
        ]
        return np.hstack([np.empty((stop - start, 0)), *angles])


def group_packable_circuits(
    experiment: Experiment, circuit_indices: Iterable[int], placements: Sequence[PlacedRegister], max_width: int
) -> list[list[int]]:
    """Split `circuit_indices` into groups that can each run side by side on the chip, as one circuit.

    The circuits of a group have the same `round_index` in their layouts, and so have no physical qubit in common. A
    group of several circuits uses at most `max_width` qubits.
    """
    groups: dict[int, list[list[int]]] = defaultdict(list)
    used_widths: dict[int, int] = defaultdict(int)
    for circuit_index in circuit_indices:
        round_index, qubits, _ = placements[experiment.circuits[circuit_index].register].layout
        if not groups[round_index] or used_widths[round_index] + len(qubits) > max_width:
            groups[round_index].append([])
            used_widths[round_index] = 0
        groups[round_index][-1].append(circuit_index)
        used_widths[round_index] += len(qubits)
    return [group for round_groups in groups.values() for group in round_groups]


class PubSpec(NamedTuple):
    """One packed circuit and its range of input rows, which are submitted as one PUB (a Qiskit circuit with an array of
    parameter values).
    """

    pack: CircuitPack
    start: int
    stop: int


def split_jobs(
    pub_loads: Iterable[tuple[PubSpec, JobLoad]], limits: JobLoad, hard_limits: JobLoad
) -> Iterator[list[PubSpec]]:
    """Yield device jobs, each a list of PUBs whose total load is within `limits`. `pub_loads` pairs each PUB with the
    load of one of its input rows.

    A PUB is split by rows where needed. A row that exceeds `limits` gets a separate job, and one that exceeds
    `hard_limits` raises ResourceError. A PUB is one circuit with a range of input rows, and a load is the resources
    that it uses.
    """
    job: list[PubSpec] = []
    capacity = limits
    for (pack, start, stop), load in pub_loads:
        single_row_load = load._replace(bytes_of_memory=load.bytes_of_memory + pack.circuit_bytes)
        for name, required, limit in zip(JobLoad._fields, single_row_load, hard_limits, strict=True):
            if required > limit:
                raise ResourceError(
                    f"One circuit needs {required:,.0f} {name.replace('_', ' ')}, and a job may hold {limit:,.0f}. "
                    "Use fewer shots, a shallower circuit or a shorter window."
                )
        while start < stop:
            capacity = capacity._replace(bytes_of_memory=capacity.bytes_of_memory - pack.circuit_bytes)
            max_rows = stop - start if load.angles else 1  # IBM's client runs a PUB with no parameters once.
            row_count = int(
                min(
                    max_rows,
                    *(available // required for available, required in zip(capacity, load, strict=True) if required),
                )
            )
            if row_count > 0 or not job:
                row_count = max(row_count, 1)
                job.append(PubSpec(pack, start, start + row_count))
                capacity = JobLoad._make(
                    available - row_count * required for available, required in zip(capacity, load, strict=True)
                )
                start += row_count
            else:
                yield job
                job, capacity = [], limits
    if job:
        yield job


def merge_counts(copies: Iterable[Counts]) -> Counts:
    """Return the sum of the bitstring counts in `copies`, which has the counts of each submission of one circuit."""
    total: Counter[str] = Counter()
    for counts in copies:
        total.update(counts)
    return total


class PubSamples(NamedTuple):
    """The bit strings that were measured for one PUB (a circuit with rows of parameter values)."""

    outcomes: NDArray[np.uint8]
    """(rows, outcomes, bytes), packed as in Qiskit's BitArray."""
    counts: Floats | None = None
    """(rows, outcomes). With None, each outcome is one shot."""

    @classmethod
    def from_shots(cls, bits: BitArray) -> PubSamples:
        """Build samples from a sampler's `bits`, with one outcome for each shot."""
        return cls(bits.array.reshape(-1, *bits.array.shape[-2:]))

    @classmethod
    def from_counts(cls, rows: Sequence[Counts], n_bits: int) -> PubSamples:
        """Build samples from `rows`, each of which maps bitstrings of `n_bits` to their counts."""
        n_bytes, max_outcomes = (n_bits + 7) // 8, max(map(len, rows))
        outcomes, counts = np.zeros((len(rows), max_outcomes, n_bytes), np.uint8), np.zeros((len(rows), max_outcomes))
        for row, row_counts in enumerate(rows):
            packed = b"".join(int(bits.replace(" ", ""), 2).to_bytes(n_bytes) for bits in row_counts)
            outcomes[row, : len(row_counts)] = np.frombuffer(packed, np.uint8).reshape(-1, n_bytes)
            counts[row, : len(row_counts)] = list(row_counts.values())
        return cls(outcomes, counts)

    def has_shots(self, shots: int) -> bool:
        """Return whether each row has the expected number of `shots`.

        Counts are checked loosely. IonQ's are rounded probabilities, whose sum can be anything from 1 to twice `shots`.
        """
        if self.counts is None:
            return self.outcomes.shape[1] == shots
        totals = self.counts.sum(axis=1)
        return bool(((totals > 0) & (totals <= 2 * shots)).all())


def compute_outcome_table(
    circuit: MeasurementCircuit, readout_errors: Sequence[Sequence[float]], invert: bool
) -> Floats:
    """Return the value of each bit pattern of one outcome group of `circuit`, under the bits' `readout_errors`.

    Entry k is the expected value when the true pattern is k. With `invert`, it is the value to assign to a measured
    pattern k, so that the mean is free of readout error. An outcome group is `circuit.group_size` consecutive bits,
    which together give one number.
    """
    confusions = [
        np.array([[1 - error_0, error_0], [error_1, 1 - error_1]]) for error_0, error_1 in reversed(readout_errors)
    ]
    return reduce(np.kron, map(np.linalg.inv, confusions) if invert else confusions) @ circuit.outcomes


def _decode_products(
    circuit: MeasurementCircuit,
    bits: NDArray[np.uint8],
    counts: Floats | None,
    readout_errors: Sequence[Sequence[float]] | None,
) -> list[Floats]:
    """Return each result of `circuit` as an array of shape (n_rows,), from the measured `bits`.

    A result is the mean over shots of a product of the values of some bit groups, as `circuit.products` lists. `bits`
    has shape (n_rows, n_outcomes, n_bits), and `counts`, if not None, weights the outcomes. If `readout_errors` is not
    None, they are corrected.
    """
    size = circuit.group_size

    def decode_group(group: int) -> Floats:
        start = size * group
        if readout_errors is None:
            table = np.array(circuit.outcomes)
        else:
            table = compute_outcome_table(circuit, readout_errors[start : start + size], invert=True)
        return table[sum(bits[..., start + k] << k for k in range(size))]

    return [np.average(reduce(np.multiply, map(decode_group, groups)), -1, counts) for groups in circuit.products]


def count_circuit_bits(experiment: Experiment, circuit_indices: Sequence[int]) -> list[int]:
    """Return the number of bits that each of the circuits `circuit_indices` of `experiment` measures."""
    counts = []
    for index in circuit_indices:
        circuit = experiment.circuits[index]
        block_indices = (block_index for block_index, _ in circuit.list_scheduled_blocks(experiment.n_steps))
        counts.append(experiment.registers[circuit.register].count_bits(block_indices))
    return counts


def decode_samples(
    experiment: Experiment,
    circuit_indices: Sequence[int],
    samples: PubSamples,
    readout_errors: list[list[float]] | None,
) -> Floats:
    """Convert measured bitstrings to mean values, with a row for each input row and each circuit's columns in turn.

    `samples` comes from the circuits `circuit_indices` of `experiment`, run side by side as one circuit.
    `readout_errors`, if not None, has a pair of error probabilities for each bit, which are corrected.
    """
    circuits = [experiment.circuits[index] for index in circuit_indices]
    bit_offsets = np.cumsum([0, *count_circuit_bits(experiment, circuit_indices)]).tolist()
    chunk_size = max(1, (1 << 21) // samples.outcomes[0].size)
    chunks = []
    for start in range(0, len(samples.outcomes), chunk_size):
        bits = np.unpackbits(samples.outcomes[start : start + chunk_size, :, ::-1], axis=-1, bitorder="little")
        counts = None if samples.counts is None else samples.counts[start : start + chunk_size]
        columns = []
        for circuit, offset in zip(circuits, bit_offsets, strict=False):
            circuit_errors = None if readout_errors is None else readout_errors[offset:]
            columns += _decode_products(circuit, bits[..., offset:], counts, circuit_errors)
        chunks.append(np.column_stack(columns))
    return np.vstack(chunks)
