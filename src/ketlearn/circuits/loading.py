"""State-preparation circuits for arbitrary amplitudes (Mottonen et al., 2005).

Each qubit, starting from the highest, gets a rotation that is uniformly controlled by the higher qubits. Level k is
the qubit that has k higher qubits.
"""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray
from qiskit.circuit import ParameterVector, QuantumCircuit
from scipy.linalg import hadamard

from ketlearn.arrays import Floats
from ketlearn.circuits.angles import Angle
from ketlearn.errors import ResourceError

# Written as expressions, the angles of n qubits have about 4**n terms.
MAX_SYMBOLIC_QUBITS = 8
RAW_FEATURE_VECTOR = "ParameterizedInitialize"
# Added to a denominator, so that a zero amplitude causes no division by zero.
_DENOMINATOR_OFFSET = "1e-60"


def _list_gray_codes(level: int) -> list[int]:
    """Return the Gray code sequence on `level` bits."""
    return [k ^ k >> 1 for k in range(2**level)]


def _build_angle_transform(level: int) -> Floats:
    """Return the matrix that maps a uniformly controlled rotation's angles to those of its one-qubit rotations.

    The rotation has `level` controls, and one angle for each of their 2**level states.
    """
    return hadamard(2**level)[:, _list_gray_codes(level)] / 2**level


def iter_preparation_levels(n_qubits: int) -> Iterator[list[tuple[int, int | None]]]:
    """Yield the gate layout of a state-preparation circuit: one list for each qubit, from the highest to the lowest.

    Each list is a uniformly controlled rotation. It has (target qubit, control of the following CX or None) for each of
    its one-qubit rotations.
    """
    for level in range(n_qubits):
        codes, target = _list_gray_codes(level), n_qubits - 1 - level
        changed_bits = (code ^ next_code for code, next_code in zip(codes, codes[1:] + codes[:1], strict=True))
        yield [(target, target + changed_bit.bit_length() if level else None) for changed_bit in changed_bits]


@lru_cache(maxsize=4)
def build_preparation_circuit(n_qubits: int, is_complex: bool) -> tuple[QuantumCircuit, list[str]]:
    """Return the circuit that prepares a state on `n_qubits` qubits from its amplitudes, and the names of the
    parameters that take the preparation angles.

    The circuit is cached, so callers must not modify it. With `is_complex`, it also has RZ rotations for the phases.
    """
    axis_count = 2 if is_complex else 1
    angles = ParameterVector("a", (2**n_qubits - 1) * axis_count)
    circuit = QuantumCircuit(n_qubits)
    remaining = iter(angles)
    for steps in iter_preparation_levels(n_qubits):
        for rotate in (circuit.ry, circuit.rz)[:axis_count]:
            for target, control in steps:
                rotate(next(remaining), target)
                if control is not None:
                    circuit.cx(control, target)
    return circuit, [angle.name for angle in angles]


def compute_preparation_angles(amplitudes: NDArray[Any]) -> Floats:
    """Return the rotation angles of `build_preparation_circuit` that prepare each row of `amplitudes`, real or complex,
    up to a global phase.
    """
    is_complex, columns = np.iscomplexobj(amplitudes), []
    phases = np.angle(amplitudes)
    for level in range(amplitudes.shape[1].bit_length() - 1):
        halves, transform = amplitudes.reshape(len(amplitudes), 2**level, 2, -1), _build_angle_transform(level)
        keeps_signs = halves.shape[3] == 1 and not is_complex
        magnitudes = halves[..., 0] if keeps_signs else np.linalg.norm(halves, axis=3)
        columns.append(2 * np.arctan2(magnitudes[..., 1], magnitudes[..., 0]) @ transform)
        if is_complex:
            columns.append(np.diff(phases.reshape(halves.shape).mean(axis=3))[..., 0] @ transform)
    return np.hstack(columns)


def is_raw_feature_vector(operation: Any) -> bool:
    """Return whether `operation` is Qiskit Machine Learning's `raw_feature_vector` instruction, or a stored copy."""
    return operation.name == RAW_FEATURE_VECTOR and len(operation.params) == 2**operation.num_qubits


def iter_symbolic_preparation_angles(amplitudes: Sequence[Angle]) -> Iterator[Angle]:
    """Yield the rotation angles of the state-preparation circuit as expressions in `amplitudes`, which are real and may
    have any norm.
    """
    if (n_qubits := len(amplitudes).bit_length() - 1) > MAX_SYMBOLIC_QUBITS:
        raise ResourceError(
            f"raw_feature_vector may have {2**MAX_SYMBOLIC_QUBITS} amplitudes, and this one has {len(amplitudes):,}. "
            "Normalise the rows and use StateMap(circuit), or use AmplitudeMap."
        )

    def format_norm(variables: Any) -> str:
        return "(" + " + ".join(f"v{k}**2" for k in variables) + ")**0.5"

    def format_half_angle(low: Any, high: Any) -> str:
        if len(low) > 1:
            return f"atan({format_norm(high)}/({format_norm(low)} + {_DENOMINATOR_OFFSET}))"
        denominator = f"v{low[0]} + {_DENOMINATOR_OFFSET}"
        return f"(atan(v{high[0]}/({denominator})) + {np.pi / 2!r}*(1 - sign({denominator})))"

    for level in range(n_qubits):
        halves = np.arange(len(amplitudes)).reshape(2**level, 2, -1)
        terms = [Angle.parse(format_half_angle(*pair)).substitute(amplitudes.__getitem__) for pair in halves]
        if not level:  # An all-zero row is not a state, so this term makes its angle non-finite.
            guard = Angle.parse(f"0*log({format_norm(halves.ravel())})").substitute(amplitudes.__getitem__)
            terms = [Angle(f"{terms[0].shape} + {guard.shape}", terms[0].leaves + guard.leaves)]
        template = " + ".join(f"{{}}*({term.shape})" for term in terms)
        for factors in 2 * _build_angle_transform(level).T:
            pairs = zip(factors.tolist(), terms, strict=True)
            yield Angle(template, tuple([leaf for factor, term in pairs for leaf in (repr(factor), *term.leaves)]))
