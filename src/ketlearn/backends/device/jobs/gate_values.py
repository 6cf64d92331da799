"""Split blocks of gates into discrete fields and floats, so that a rounding error changes only the floats."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from ketlearn.arrays import Floats
from ketlearn.backends.device.experiments.experiment import Block
from ketlearn.backends.device.jobs.fingerprint import COARSE_TOLERANCE, FINE_TOLERANCE, compute_weighted_sums
from ketlearn.circuits.angles import Angle, AngleTable
from ketlearn.circuits.program import DELAY_NAMES, Gate, decode_square_matrix

_CHUNK_ROW_COUNT = 256
# A bound on the relative rounding error of an angle, with a margin for the weights of the sums.
_ANGLE_RELATIVE_ERROR = 32 * 2.0**-52
# An input is compared by absolute difference up to tolerance / _INPUT_RESOLUTION, and by relative difference above.
_INPUT_RESOLUTION = 1e-10
# A duration in seconds is compared by relative difference down to _DURATION_SCALE.
_DURATION_SCALE, _DURATION_GAIN = 1e-12, 1e6
# These two thresholds decide discrete fields, so neither is a round number that a user would enter.
_IDENTITY_THRESHOLD, _MAX_FUSED_ANGLE = math.e * 1e-12, math.e * 1e3
_QUATERNION_AXES = {"rx": (1, 0, 0), "ry": (0, 1, 0), "rz": (0, 0, 1)}
_PAULI_ROTATION_NAMES = ("rxx", "ryy", "rzz", "rzx")

type _Quaternion = tuple[float, float, float, float]
_IDENTITY: _Quaternion = (1.0, 0.0, 0.0, 0.0)


def _encode_gate(gate: Gate) -> dict[str, Any]:
    """Return the discrete fields of `gate` as JSON values. A duration in units of dt is an integer."""
    fields = {"name": gate.name, "qubits": gate.qubits, "angle_count": len(gate.angles)}
    if gate.name == "delay":
        return fields | {"duration": round(float(gate.angles[0]))}
    if gate.preparation:
        fields["preparation"] = gate.preparation.is_inverse, gate.preparation.qubit_indices
    return fields | {"bit": gate.slot if gate.name == "measure" else None}


def _is_constant_below(angle: Angle, limit: float) -> bool:
    """Return whether `angle` is a constant whose magnitude is less than `limit`."""
    return angle.is_constant and abs(float(angle)) < limit


def _is_near_identity(gate: Gate) -> bool:
    """Return whether `gate` acts on several qubits, and differs from the identity by a rounding error."""
    if gate.unitary:
        matrix = decode_square_matrix(gate.unitary, complex)
        return bool(np.abs(matrix - np.eye(len(matrix))).max() < _IDENTITY_THRESHOLD)
    return gate.name in _PAULI_ROTATION_NAMES and _is_constant_below(gate.angles[0], _IDENTITY_THRESHOLD)


def _apply_rotation(gate: Gate, quaternion: _Quaternion) -> _Quaternion:
    """Return the product of the constant one-qubit rotation `gate` and the earlier rotation `quaternion`."""
    half_angle = float(gate.angles[0]) / 2
    a, (b, c, d) = math.cos(half_angle), (math.sin(half_angle) * entry for entry in _QUATERNION_AXES[gate.name])
    w, x, y, z = quaternion
    return (
        a * w - b * x - c * y - d * z,
        a * x + b * w + c * z - d * y,
        a * y - b * z + c * w + d * x,
        a * z + b * y - c * x + d * w,
    )


def _drop_synthesised_rotations(block: Block) -> list[Gate]:
    """Return the gate sequence `block` without the rotations synthesised for a state preparation, on each qubit where a
    CX gate of that preparation already records its amplitudes.
    """

    def identify_wire(gate: Gate, qubit: int) -> Any:
        return gate.preparation and (qubit, gate.preparation._replace(qubit_indices=()))

    entangled = {identify_wire(gate, qubit) for gate in block if gate.name == "cx" for qubit in gate.qubits} - {None}
    return [gate for gate in block if not (gate.angles and identify_wire(gate, gate.qubits[0]) in entangled)]


def _fuse_constant_rotations(block: Block, qubit_count: int) -> tuple[list[Gate], list[_Quaternion]]:
    """Merge consecutive constant one-qubit rotations in the gate sequence `block`. Return the remaining gates, and the
    merged rotation in each gap between those gates as a quaternion.

    Lowering omits a rotation by exactly 0, and a matrix's Euler angles are discontinuous. The products are continuous,
    and the transpiler merges the same rotations, so equal products give the same native gates.
    """
    gates, products = [], []
    pending: dict[int, _Quaternion] = {}
    for gate in _drop_synthesised_rotations(block):
        if gate.name in _QUATERNION_AXES and _is_constant_below(gate.angles[0], _MAX_FUSED_ANGLE):
            pending[gate.qubits[0]] = _apply_rotation(gate, pending.get(gate.qubits[0], _IDENTITY))
        elif not _is_near_identity(gate):
            gates.append(gate)
            products += [pending.pop(qubit, _IDENTITY) for qubit in gate.qubits]
    return gates, products + [pending.get(qubit, _IDENTITY) for qubit in range(qubit_count)]


def generate_probe_inputs(input_count: int) -> Floats:
    """Return one row of distinct irrational inputs between 0.25 and 0.75, on which unequal expressions differ."""
    return 0.25 + (np.arange(1, input_count + 1)[None] * math.sqrt(2) % 1) / 2


def _compute_input_sums(label: str, inputs: Floats, tolerance: float) -> Floats:
    """Return pseudo-randomly weighted sums of `inputs` for a job journal fingerprint, with weights seeded by `label`.
    Large values are compressed by arcsinh, so that their rounding errors stay below `tolerance`.
    """
    scale = tolerance / _INPUT_RESOLUTION
    return compute_weighted_sums(label, scale * np.arcsinh(inputs / scale))


class GateValues:
    """Gate sequences with `input_count` inputs, split into discrete JSON values (`structure`) and floats, so that the
    job journal can compare circuits within rounding errors.

    Each of `blocks` is (gates, qubit count, whether the gates run verbatim).
    """

    def __init__(self, blocks: Iterable[tuple[Block, int, bool]], input_count: int) -> None:
        self.structure: list[Any] = []
        gates: list[Gate] = []
        products: list[_Quaternion] = []
        for block, qubit_count, verbatim in blocks:
            block_gates, block_products = (block, []) if verbatim else _fuse_constant_rotations(block, qubit_count)
            self.structure.append([_encode_gate(gate) for gate in block_gates])
            gates += block_gates
            products += block_products

        slots: dict[Angle, int] = {}
        angles = (angle for gate in gates if gate.name not in DELAY_NAMES for angle in gate.angles)
        self._slots = [slots.setdefault(angle, len(slots)) for angle in angles]
        self._angles = AngleTable(list(slots), input_count)
        self._probe_inputs = generate_probe_inputs(input_count)
        seconds = np.array([[float(gate.angles[0]) for gate in gates if gate.name == "delay_seconds"]])
        self._durations = _DURATION_GAIN * np.arcsinh(seconds / _DURATION_SCALE)
        preparations = [gate.preparation._replace(qubit_indices=()) for gate in gates if gate.preparation]
        indices = {preparation: index for index, preparation in enumerate(dict.fromkeys(preparations))}
        self.structure.append([indices[preparation] for preparation in preparations])
        arrays = [gate.unitary for gate in gates] + [preparation.amplitudes for preparation in indices]
        self._matrix_entries = np.frombuffer(b"".join(arrays))[None]
        # A quaternion and its negative are the same rotation, and have the same outer product.
        quaternions = np.reshape(products, (-1, 4))
        self._rotations = 2 * (quaternions[:, :, None] * quaternions[:, None]).reshape(-1, 16)

    def _compute_angle_sums(self, label: str, inputs: Floats, tolerance: float, row_count: int) -> Floats:
        """Return pseudo-randomly weighted sums of the gate angles at `inputs`, for a job journal fingerprint. The
        rounding error over `row_count` input rows stays below `tolerance`.

        An angle's rounding error grows with its magnitude. Above `limit`, each angle is therefore attenuated by its own
        magnitude, so that it neither exceeds the tolerance nor hides a change of another angle.
        """
        angles = np.nan_to_num(self._angles.gather_values(self._angles.evaluate(inputs, np.empty(0))).T)
        limit = tolerance / (_ANGLE_RELATIVE_ERROR * math.sqrt(max(1, row_count * len(self._slots))))
        attenuation = np.maximum(1, np.abs(angles) / limit)
        features = {
            "cosines": 2 * np.cos(angles / 2) / attenuation,
            "sines": 2 * np.sin(angles / 2) / attenuation,
            # The logarithm of a float is below 1000, so its rounding error is below that of `limit`.
            "magnitudes": np.sign(angles) * np.log(attenuation) * (limit / 1000),
        }
        return np.sum([compute_weighted_sums(f"{label}/{name}", x, self._slots) for name, x in features.items()], 0)

    def compute_sums(self, label: str, inputs: Floats, experiment_count: int = 1) -> tuple[Floats, Floats]:
        """Return two arrays of pseudo-randomly weighted sums of the gates' floats at `inputs`, which the job journal
        compares within COARSE_TOLERANCE and FINE_TOLERANCE. `label` seeds the weights, and `experiment_count` is the
        number of experiments whose sums are added.

        The angles on `inputs` are included because a circuit may scale tiny inputs up. They are in the coarse sums
        only, because a function such as arccos amplifies rounding errors at the end of its domain.
        """
        constants = compute_weighted_sums(f"{label}/matrices", self._matrix_entries)
        constants += compute_weighted_sums(f"{label}/rotations", self._rotations)
        coarse = constants + compute_weighted_sums(f"{label}/durations", self._durations)
        fine = constants + self._compute_angle_sums(label, self._probe_inputs, FINE_TOLERANCE, experiment_count)
        for start in range(0, len(inputs), _CHUNK_ROW_COUNT):
            chunk_label, rows = f"{label}/{start}", np.nan_to_num(inputs[start : start + _CHUNK_ROW_COUNT])
            coarse += self._compute_angle_sums(chunk_label, rows, COARSE_TOLERANCE, experiment_count * len(inputs))
            coarse += _compute_input_sums(f"{chunk_label}/inputs", rows, COARSE_TOLERANCE)
            fine += _compute_input_sums(f"{chunk_label}/inputs", rows, FINE_TOLERANCE)
        return coarse, fine
