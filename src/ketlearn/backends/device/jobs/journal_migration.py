"""Find the calls that a journal of version 1 holds. Stored journals depend on every byte that is hashed here.

A version 1 key is a hash of exact bytes, so it cannot be converted when the file is opened. It is found when its call
is made again with the same bytes. The journal then stores an alias, which a call that is equal within rounding finds.
"""

import hashlib
import json
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ketlearn.backends.device.experiments.experiment import MeasurementCircuit, Register
from ketlearn.backends.device.jobs.journal import JobRecord, Journal
from ketlearn.backends.device.jobs.keys import Call, hash_json


def _encode_register(register: Register) -> list[Any]:
    """Return `register` as the JSON values that journal version 1 hashed."""
    blocks = [
        [(gate.name, gate.qubits, list(map(str, gate.angles)), gate.unitary.hex(), gate.slot) for gate in block]
        for block in register.blocks
    ]
    encoded = [register.qubits, blocks, register.verbatim]
    return [*encoded, register.noise_factor] if register.noise_factor > 1 else encoded


def _encode_circuit(circuit: MeasurementCircuit) -> list[Any]:
    """Return `circuit` as the JSON values that journal version 1 hashed."""
    return [circuit.register, circuit.products, circuit.outcomes, circuit.head, circuit.body, circuit.tail]


def _encode_variant(description: Any) -> Any:
    """Return a backend's `description` as journal version 1 hashed it: with arrays in hexadecimal, and no dictionaries.

    The dictionaries hold the attributes that version 1 did not read.
    """
    if isinstance(description, list | tuple):
        return [_encode_variant(item) for item in description if not isinstance(item, dict)]
    return description.tobytes().hex() if isinstance(description, np.ndarray) else description


def _hash_call(call: Call, seed: int | None) -> str:
    """Return the SHA-256 key that job journal format 1 gave to `call`, the circuits and settings of one
    `Device.measure` call, with `seed`.
    """
    settings = [call.backend_identity, call.shots, seed, call.qubits, call.mitigates_readout]
    mitigation = dict(call.sampler_options)
    if call.transpiled_blocks is not None:
        transpiled = (Register(qubits, (block,)) for qubits, block in call.transpiled_blocks)
        mitigation["passes"] = hash_json(*map(_encode_register, transpiled))
    if mitigation:
        settings.append(mitigation)
    hasher, registers = hashlib.sha256(json.dumps(settings).encode()), None
    for experiment in call.experiments:
        if experiment.registers is not registers:
            registers = experiment.registers
            hasher.update(json.dumps([_encode_register(register) for register in registers]).encode())
        circuits = [_encode_circuit(circuit) for circuit in experiment.circuits]
        hasher.update(json.dumps([circuits, experiment.n_steps, [array.shape for array in experiment.data]]).encode())
        if experiment.shot_multiplier != 1:
            hasher.update(repr(experiment.shot_multiplier).encode())
        for array in experiment.data:
            hasher.update((array + 0.0).astype("<f8").tobytes())  # Adding 0.0 turns -0.0 into 0.0.
    return hasher.hexdigest()


class V1Lookup:
    """Looks up one call in a journal that was migrated from version 1.

    `call` holds the circuits as version 1 built them, and `family` is the call's key in version 2.
    """

    def __init__(self, journal: Journal, call: Call, family: str) -> None:
        self._journal, self._call, self._family = journal, call, family
        self._unseeded_key = _hash_call(call, None)
        self._v1_family = hash_json(self._unseeded_key, _encode_variant(call.backend_variant))

    def _is_available(self, v1_key: str) -> bool:
        """Return whether the job journal has device jobs under the format 1 key `v1_key` that no other configuration of
        the backend has already reused.
        """
        return self._journal.is_v1_call_available(v1_key, self._v1_family, self._family)

    def find_0_1_call(self, seed: int | None) -> str | None:
        """Return the job journal key under which ketlearn 0.1 recorded this `Device.measure` call with `seed`, or None.
        Version 0.1 used one key for every repetition.
        """
        if seed is None:
            is_unfinished = any(job.results is None for job in self._journal.get_jobs(self._unseeded_key))
            return self._unseeded_key if is_unfinished else None
        v1_key = _hash_call(self._call, seed)
        return v1_key if self._is_available(v1_key) else self._journal.find_v1_alias(self._family, seed, None)

    def find_0_2_call(self, seed: int, repeat: int) -> str | None:
        """Return the job journal key under which ketlearn 0.2 recorded repetition number `repeat` of this
        `Device.measure` call with `seed`, or None.
        """
        v1_key = hash_json(self._v1_family, seed, repeat)
        return v1_key if self._is_available(v1_key) else self._journal.find_v1_alias(self._family, seed, repeat)

    def list_unseeded_calls(self, is_complete: Callable[[Sequence[JobRecord]], bool]) -> list[str]:
        """Return the version 1 keys under which this `Device.measure` call ran without a seed and was interrupted.

        `is_complete` tests whether a list of job records holds all of the call's results.
        """
        keys = self._journal.list_interrupted_calls(self._v1_family)
        jobs = self._journal.get_jobs(self._unseeded_key)
        return [*keys, self._unseeded_key] if jobs and not is_complete(jobs) else keys
