"""How a journal identifies a call: a hash of all that is discrete, and a fingerprint of all that is floating point.

Stored journals depend on this encoding. Every field is therefore named here, and tests pin the results.
"""

import hashlib
import json
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ketlearn.arrays import Floats
from ketlearn.backends.device.experiments.experiment import Block, Experiment, MeasurementCircuit, Register
from ketlearn.backends.device.jobs.fingerprint import (
    SUM_COUNT,
    Fingerprint,
    compute_weighted_sums,
    count_significant_bits,
)
from ketlearn.backends.device.jobs.gate_values import GateValues, generate_probe_inputs

# A backend's setting may have any unit, so its logarithm is compared. The gain gives a relative tolerance of 1e-9.
_SETTING_GAIN = 1e5
_SEED_RESOLUTION = 2**-20


class Call(NamedTuple):
    """The inputs of one `Device.measure` call that determine its results, except the seed and a real device's noise."""

    experiments: Sequence[Experiment]
    backend_identity: Any
    backend_variant: Any
    """The backend's description, or None if the device has no journal."""
    shots: int
    qubits: Sequence[int] | None
    mitigates_readout: bool
    sampler_options: dict[str, Any]
    """Those that can change a result."""
    transpiled_blocks: Sequence[tuple[tuple[int, ...], Block]] | None
    """With a user's pass manager, the physical qubits and the gates of each block that it returned."""


class CallIdentity(NamedTuple):
    """What the job journal compares to recognise a `Device.measure` call: two calls are equal if their `structure`
    hashes are equal and their float `fingerprint`s agree within rounding errors.
    """

    structure: str
    fingerprint: Fingerprint
    seed_key: str
    """What a local simulator's seed is derived from. It is the same with and without a journal."""

    def compute_family_key(self) -> str:
        """Return a hash of `structure` and `fingerprint`, as the key of a new family in the journal.

        A family is the set of `Device.measure` calls that equal this one within rounding.
        """
        return hash_json(self.structure, self.fingerprint.to_bytes().hex())


def hash_json(*parts: Any) -> str:
    """Return the SHA-256 of `parts` as a JSON list, in hexadecimal."""
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()


def _identify_registers(registers: Sequence[Register], input_count: int) -> tuple[str, GateValues]:
    """Return a hash of the discrete fields (qubits and gate names, for example) of `registers`, and a GateValues with
    their gates' floats.
    """
    blocks = ((block, len(register.qubits), register.verbatim) for register in registers for block in register.blocks)
    gate_values = GateValues(blocks, input_count)
    fields = [
        {
            "qubits": register.qubits,
            "block_count": len(register.blocks),
            "verbatim": register.verbatim,
            "noise_factor": register.noise_factor,
        }
        for register in registers
    ]
    return hash_json(fields, gate_values.structure), gate_values


def _encode_circuit(circuit: MeasurementCircuit) -> dict[str, Any]:
    """Return the fields of `circuit` as JSON values."""
    return {
        "register": circuit.register,
        "products": circuit.products,
        "outcomes": circuit.outcomes,
        "head": circuit.head,
        "body": circuit.body,
        "tail": circuit.tail,
    }


def _list_input_rows(experiment: Experiment) -> Floats:
    """Return input vectors that contain each row of `experiment.data`, without forming all pairs or windows."""
    if not experiment.is_pairwise:
        (inputs,) = experiment.data
        return inputs.reshape(math.prod(inputs.shape[:-1]), inputs.shape[-1])
    left, right = experiment.data[0], experiment.data[-1]
    row_count = max(len(left), len(right))
    return np.hstack([np.resize(rows, (row_count, rows.shape[1])) for rows in (left, right)])


def _identify_experiments(experiments: Sequence[Experiment]) -> tuple[list[Any], Floats, Floats]:
    """Return the discrete fields of `experiments` as JSON values, and two arrays of weighted sums of their floats,
    which the job journal compares within a coarse and a fine tolerance.
    """
    structure, sums = [], np.zeros((2, SUM_COUNT))
    cache: dict[int, tuple[str, GateValues]] = {}  # A reservoir's hundreds of experiments share their registers.
    for index, experiment in enumerate(experiments):
        registers, inputs = experiment.registers, _list_input_rows(experiment)
        if id(registers) not in cache:
            cache[id(registers)] = _identify_registers(registers, inputs.shape[1])
        register_hash, gate_values = cache[id(registers)]
        structure.append(
            {
                "registers": register_hash,
                "circuits": [_encode_circuit(circuit) for circuit in experiment.circuits],
                "step_count": experiment.n_steps,
                "data_shapes": [array.shape for array in experiment.data],
                "on_pairs": experiment.is_pairwise,
                "shot_fraction": float(experiment.shot_multiplier),
            }
        )
        sums += gate_values.compute_sums(f"experiment {index}", inputs, len(experiments))
    return structure, sums[0], sums[1]


def _extract_floats(description: Any, floats: list[float]) -> Any:
    """Return `description` as JSON values with only the sign of each float, whose logarithm is appended to `floats`."""
    match description:
        case float() if math.isfinite(description) and description != 0:
            floats.append(math.log(abs(description)))
            return "positive float" if description > 0 else "negative float"
        case float():
            return str(description + 0.0)  # Adding 0.0 turns -0.0 into 0.0.
        case complex():
            return _extract_floats(np.array(description), floats)
        case np.ndarray() if np.iscomplexobj(description):
            # An operator's zero entries have rounding errors that are relative to its largest entry.
            scale = float(np.abs(description).max(initial=0))
            if not 0 < scale < math.inf:
                return _extract_floats([description.real, description.imag], floats)
            floats += (np.ravel([description.real, description.imag]) / scale).tolist()
            return ["complex array", description.shape, _extract_floats(scale, floats)]
        case np.ndarray():
            return _extract_floats(description.tolist(), floats)
        case list() | tuple():
            return [_extract_floats(item, floats) for item in description]
        case dict():
            return {name: _extract_floats(description[name], floats) for name in sorted(description)}
        case None | str() | int():
            return description
    return str(description)


def _identify_settings(label: str, description: Any) -> tuple[Any, Floats]:
    """Return the discrete part of the nested settings `description` as JSON values, and weighted sums of the logarithms
    of its floats, for a job journal fingerprint. `label` seeds the weights.
    """
    floats: list[float] = []
    structure = _extract_floats(description, floats)
    return structure, compute_weighted_sums(label, _SETTING_GAIN * np.array([floats]))


def _identify_transpiled_blocks(call: Call) -> tuple[Any, Floats]:
    """Return the discrete fields of `call.transpiled_blocks`, the gates from a user's pass manager, and weighted sums
    of their floats for a job journal fingerprint. Without a pass manager, return None and zeros.
    """
    if call.transpiled_blocks is None:
        return None, np.zeros(SUM_COUNT)
    input_count = max((_list_input_rows(experiment).shape[1] for experiment in call.experiments), default=0)
    gate_values = GateValues(((block, len(qubits), True) for qubits, block in call.transpiled_blocks), input_count)
    # The experiments' sums cover the data, so one generic input vector tells the angle expressions apart.
    coarse_sums, _ = gate_values.compute_sums("transpiled", generate_probe_inputs(input_count))
    return [[qubits for qubits, _ in call.transpiled_blocks], gate_values.structure], coarse_sums


def identify_call(call: Call) -> CallIdentity:
    """Return the identity of `call`: a hash of its discrete content, a fingerprint of its floats, and a seed key.

    `call` describes one `Device.measure` call. Its circuits are read before layout, so a new calibration leaves the
    identity unchanged.
    """
    settings = {
        "backend": call.backend_identity,
        "shots": call.shots,
        "qubits": call.qubits,
        "mitigates_readout": call.mitigates_readout,
        "sampler_options": call.sampler_options,
    }
    experiment_structure, coarse_sums, fine_sums = _identify_experiments(call.experiments)
    settings_structure, settings_sums = _identify_settings("settings", settings)
    transpiled_structure, transpiled_sums = _identify_transpiled_blocks(call)
    structure = hash_json(experiment_structure, settings_structure, transpiled_structure)
    coarse_sums += settings_sums + transpiled_sums
    # A seed is discrete, so it must round. Only one sum is rounded, and no seed decides whether a job is replayed.
    seed_key = hash_json(structure, round(coarse_sums[0] / _SEED_RESOLUTION))
    variant_structure, variant_sums = _identify_settings("variant", call.backend_variant)
    bit_count = count_significant_bits(array for experiment in call.experiments for array in experiment.data)
    fingerprint = Fingerprint(coarse_sums + variant_sums, fine_sums, bit_count)
    return CallIdentity(hash_json(structure, variant_structure), fingerprint, seed_key)
