"""Qiskit's Sampler."""

import warnings
from collections.abc import Iterable
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray
from qiskit.primitives import BaseSamplerV2, BitArray, DataBin, SamplerPubResult
from qiskit.primitives.containers.sampler_pub import SamplerPub

from ketlearn.arrays import Integers, Mask
from ketlearn.backends import as_backend
from ketlearn.backends.capabilities import get_shot_count, supports_method
from ketlearn.circuits.batches import CircuitBatch
from ketlearn.circuits.outcomes import MAX_OUTCOME_QUBITS, build_outcome_observables
from ketlearn.errors import ResourceError
from ketlearn.primitives.circuits import prepare_circuit
from ketlearn.primitives.pubs import FinishedJob, PubGroup, SeededPrimitive, group_pubs
from ketlearn.runtime.jit import jit_entry_point
from ketlearn.validation import check_shots

_DEFAULT_SHOTS = 1024


@jit_entry_point
def _pack_register_bits(bits: Mask, qubits: Integers, out: NDArray[np.uint8]) -> None:
    """Pack `bits`, of shape (n_shots, n_qubits), into `out` as a register's big-endian bytes.

    `qubits[k]` is the qubit measured into register bit k, or -1 if that bit was never measured.
    """
    for bit, qubit in enumerate(qubits):
        if qubit >= 0:
            byte_index, shift = out.shape[1] - 1 - bit // 8, bit % 8
            for shot in range(len(bits)):
                out[shot, byte_index] |= np.uint8(bits[shot, qubit]) << shift


class FastBitArray(BitArray):
    """A BitArray that counts its shots in NumPy. Qiskit's loop over them would take longer than the simulation."""

    def get_int_counts(self, loc: int | tuple[int, ...] | None = None) -> dict[int, int]:
        """Return the number of shots by integer outcome, at array index `loc` (default: all)."""
        shots = self.array if loc is None else self.array[loc]
        if not 0 < self.num_bits <= 64:
            return super().get_int_counts(loc)
        if self.num_bits <= 8:
            histogram = np.bincount(shots.ravel()).tolist()
            return {outcome: count for outcome, count in enumerate(histogram) if count}
        byte_weights = np.uint64(256) ** np.arange(shots.shape[-1], dtype=np.uint64)[::-1]
        outcomes, counts = np.unique(shots @ byte_weights, return_counts=True)
        return dict(zip(outcomes.tolist(), counts.tolist(), strict=True))

    def get_counts(self, loc: int | tuple[int, ...] | None = None) -> dict[str, int]:
        """Return the number of shots by bitstring, at array index `loc` (default: all)."""
        width = self.num_bits
        return {bin(outcome)[2:].zfill(width): count for outcome, count in self.get_int_counts(loc).items()}


class _SamplerResult(SamplerPubResult):
    """A pub result whose `join_data` returns a `FastBitArray`."""

    def join_data(self, names: Iterable[str] | None = None) -> BitArray:
        """Return the bits of the registers `names` (default: all), concatenated for each shot."""
        registers = list(self.data.values())
        joined = registers[0] if names is None and len(registers) == 1 else super().join_data(names)
        return FastBitArray(joined.array, joined.num_bits)


class Sampler(BaseSamplerV2, SeededPrimitive):
    """Qiskit's V2 Sampler on a ketlearn backend: each shot's bits, in each classical register.

    Measurements and resets may occur in mid-circuit. Control flow raises ValueError.

    Parameters
    ----------
    backend : Backend, optional
        A `Simulator`, a `Twin`, or your own. That needs the method `samples`, or, for up to 10 measured qubits,
        `expectations` without shots. For bits from hardware, use the provider's own Sampler.
    default_shots : int, optional
        Used if neither the pub nor the run has shots. By default, the backend's shots, or 1024.
    seed : int or Generator, optional
        As in Qiskit: with an int, every run repeats the same draw.
    random_state : int, RandomState or Generator, optional
        As in the rest of ketlearn: every run is a new draw, and the program repeats. With neither, the backend's
        own `random_state` applies.

    Examples
    --------
    >>> from qiskit.circuit import QuantumCircuit
    >>> circuit = QuantumCircuit(2)
    >>> _ = circuit.x(0), circuit.measure_all()
    >>> Sampler().run([circuit], shots=10).result()[0].data.meas.get_counts()
    {'01': 10}
    """

    def __init__(
        self, backend: Any = None, *, default_shots: int | None = None, seed: Any = None, random_state: Any = None
    ) -> None:
        self.backend = backend
        self.default_shots = default_shots
        self.seed = seed
        self.random_state = random_state

    @property
    def default_shots(self) -> int:
        """The number of shots if neither the pub (a circuit with its arguments) nor the call to `run` specifies one."""
        if self._default_shots is not None:
            return self._default_shots
        return get_shot_count(self.backend) or _DEFAULT_SHOTS

    @default_shots.setter
    def default_shots(self, shots: int | None) -> None:
        self._default_shots = shots

    def run(self, pubs: Iterable[Any], *, shots: int | None = None) -> FinishedJob:
        """Sample the measurement outcomes of each of `pubs`, Qiskit's (circuit, parameter values, shots) tuples, and
        return a finished job. Pubs on one circuit run as one batch.

        Parameters
        ----------
        pubs : iterable
            Each is a circuit, or a tuple of a circuit, its parameter values and optionally its shots.
        shots : int, optional
            Used for each pub that has no shots.

        Returns
        -------
        BasePrimitiveJob
            It has finished. Its result holds a BitArray for each register of each pub.
        """
        backend, rng = as_backend(self.backend), self._make_generator()
        if not supports_method(backend, "samples") and (
            get_shot_count(backend) or not supports_method(backend, "expectations")
        ):
            raise ValueError(
                f"A Sampler needs a backend with samples(), or with expectations() and no shots, and "
                f"{type(backend).__name__} has neither. For bits from hardware, use the provider's own Sampler."
            )
        shots = check_shots("default_shots", self.default_shots) if shots is None else shots
        results: dict[int, Any] = {}
        for group in group_pubs(pubs, lambda pub: SamplerPub.coerce(pub, shots), 1):
            pub = group.pub
            if not pub.circuit.cregs:
                warnings.warn("A circuit has no classical register, so its result is empty.", stacklevel=2)
            registers = _sample_registers(backend, group, rng)
            for index_in_group, pub_index in enumerate(group.pub_indices):
                data = {name: FastBitArray(packed[index_in_group], size) for name, size, packed in registers}
                metadata = {"shots": pub.shots, "circuit_metadata": pub.circuit.metadata}
                results[pub_index] = _SamplerResult(DataBin(**data, shape=pub.shape), metadata)
        return FinishedJob(results)


def _sample_bits(
    backend: Any, batch: CircuitBatch, measured_qubits: Iterable[int], shots: int, seed: int | None
) -> Mask:
    """Return sampled bits for `batch`, with shape (n_rows, shots, n_qubits).

    If `backend` has no `samples` method, they are drawn from expectation values, for `measured_qubits` only.
    """
    if supports_method(backend, "samples"):
        return np.asarray(backend.samples(batch, shots, seed), bool)
    qubits = tuple(sorted(set(measured_qubits)))
    bits = np.zeros((len(batch.rows), shots, batch.n_qubits), bool)
    if len(qubits) > MAX_OUTCOME_QUBITS:
        raise ResourceError(
            f"From expectation values, at most {MAX_OUTCOME_QUBITS} qubits are sampled, and this circuit measures "
            f"{len(qubits)}. Give {type(backend).__name__} the method samples(), or measure fewer."
        )
    if qubits:
        rng = np.random.default_rng(seed)
        projectors = build_outcome_observables(qubits)
        distributions = projectors.combine_expectations(backend.expectations(batch, projectors.paulis)).clip(0)
        for row_bits, probabilities in zip(bits, distributions, strict=True):
            outcomes = rng.choice(len(probabilities), shots, p=probabilities / probabilities.sum())
            row_bits[:, qubits] = outcomes[:, None] >> np.arange(len(qubits)) & 1
    return bits


def _sample_registers(backend: Any, group: PubGroup, rng: np.random.Generator | None) -> list[tuple[str, int, Any]]:
    """Sample `group`, one circuit with several sets of parameter values, on `backend`, and return (name, size, packed
    bits) for each classical register.

    The packed bits have shape (n_pubs, *pub.shape, n_shots, n_bytes).
    """
    pub = group.pub
    rows = np.concatenate(group.stack_values())
    prepared = prepare_circuit(pub.circuit, backend)
    samples = [np.empty((0, 0), bool)]
    if len(rows):
        sample_batch = partial(_sample_bits, backend, measured_qubits=prepared.qubit_by_clbit.values(), shots=pub.shots)
        samples = [
            sample_batch(batch, seed=int(rng.integers(2**63)) if rng else None).reshape(-1, batch.n_qubits)
            for batch in prepared.build_batches(rows)
        ]
    bits = samples[0] if len(samples) == 1 else np.concatenate(samples)
    registers = []
    for register in pub.circuit.cregs:
        n_bytes = -(-register.size // 8)
        packed = np.zeros((len(group.pub_indices), *pub.shape, pub.shots, n_bytes), np.uint8)
        qubits = [prepared.qubit_by_clbit.get(pub.circuit.find_bit(bit).index, -1) for bit in register]
        _pack_register_bits(bits, np.array(qubits, np.int64), packed.reshape(len(bits), n_bytes))
        registers.append((register.name, register.size, packed))
    return registers
