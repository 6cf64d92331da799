"""Encodings without entangling gates: basis, random access codes, product and amplitude."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray
from qiskit.circuit import QuantumCircuit

from ketlearn.arrays import Floats
from ketlearn.circuits.batches import CircuitBatch, StateBatch
from ketlearn.feature_maps.base import FeatureMap, check_rows
from ketlearn.feature_maps.template import CircuitTemplate, TemplateMap
from ketlearn.validation import check_count


def check_bits(X: Floats, name: str) -> Floats:
    """Return `X` as a float array, or raise ValueError, naming the map `name`, if an entry is not 0 or 1."""
    X = check_rows(X)
    invalid_values = X[(X != 0) & (X != 1)]
    if len(invalid_values):
        raise ValueError(
            f"{name} takes columns of 0 and 1, but X contains {invalid_values[0]:g}. Use one column for each bit."
        )
    return X


def _build_basis_circuit(inputs: list[Any], weights: list[Any]) -> QuantumCircuit:
    """Return a circuit that prepares qubit k in the basis state `inputs[k]`. `weights` is unused."""
    return _build_product_circuit([math.pi / 2 * bit for bit in inputs], weights, "y")


def _build_product_circuit(inputs: list[Any], weights: list[Any], axes: str) -> QuantumCircuit:
    """Return a circuit that rotates qubit k by `2 * inputs[k]` about each of `axes`. `weights` is unused."""
    circuit = QuantumCircuit(len(inputs))
    for qubit, x in enumerate(inputs):
        for axis in axes:
            getattr(circuit, "r" + axis)(2 * x, qubit)
    return circuit


def _build_qrac_circuit(inputs: list[Any], weights: list[Any], bits_per_qubit: int) -> QuantumCircuit:
    """Return the circuit of a quantum random access code, with `bits_per_qubit` bits of `inputs` in each qubit.

    The bits set the signs of the Z, X and Y components of the qubit's Bloch vector. `weights` is unused.
    """
    circuit = QuantumCircuit(-(-len(inputs) // bits_per_qubit))
    signs = [1 - 2 * bit for bit in inputs] + [1] * bits_per_qubit
    for qubit in range(circuit.num_qubits):
        z, x, *y_signs = signs[qubit * bits_per_qubit : (qubit + 1) * bits_per_qubit]
        # For a sign s, the angle is linear in s: arccos(s c) = pi / 2 - s arcsin(c).
        polar = math.pi / 2 - z * math.asin(bits_per_qubit**-0.5)
        if y_signs:
            circuit.ry(polar, qubit)
            circuit.rz(y_signs[0] * (math.pi / 2 - x * math.pi / 4), qubit)
        else:
            circuit.ry(x * polar, qubit)
    return circuit


class BasisMap(TemplateMap):
    """Columns of 0 and 1 become a basis state, column k on qubit k (Suzuki, 2024, Eq. 3.1).

    Examples
    --------
    >>> BasisMap().circuit(5).circuit.num_qubits
    5
    """

    def _make_template(self, n_features: int) -> CircuitTemplate:
        """Return the template of a circuit that sets each qubit to its column's bit. It has no weights."""
        return CircuitTemplate(_build_basis_circuit)

    def encode(self, X: Floats) -> CircuitBatch:
        return super().encode(check_bits(X, "BasisMap"))


class QRACMap(TemplateMap):
    """A quantum random access code: two or three columns of 0 and 1 on each qubit.

    A qubit's bits b set the signs (-1)**b of its Bloch vector's Z, X and Y parts, in that order.
    Missing bits on the last qubit are 0.

    Parameters
    ----------
    bits_per_qubit : {2, 3}, default=3
        The columns that share a qubit.

    Examples
    --------
    >>> QRACMap(bits_per_qubit=3).circuit(7).circuit.num_qubits
    3
    """

    def __init__(self, bits_per_qubit: int = 3) -> None:
        self.bits_per_qubit = bits_per_qubit

    def _make_template(self, n_features: int) -> CircuitTemplate:
        """Validate `bits_per_qubit`, and return the template of the random access code's circuit."""
        if check_count("bits_per_qubit", self.bits_per_qubit) not in (2, 3):
            raise ValueError(f"bits_per_qubit must be 2 or 3, not {self.bits_per_qubit!r}.")
        return CircuitTemplate(_build_qrac_circuit, (int(self.bits_per_qubit),))

    def encode(self, X: Floats) -> CircuitBatch:
        return super().encode(check_bits(X, "QRACMap"))


class ProductMap(TemplateMap):
    """Rotate qubit k by 2 * scale * x_k, with no entanglement.

    The default gives cos(x)|0> + sin(x)|1>.

    Parameters
    ----------
    axes : str, default="y"
        The axes of the rotations, in turn, such as "yz".
    scale : float, default=1.0
        Multiplies the columns before they enter the circuit.

    Examples
    --------
    >>> dict(ProductMap(axes="yz").circuit(3).circuit.count_ops())
    {'ry': 3, 'rz': 3}
    """

    def __init__(self, axes: str = "y", scale: float = 1.0) -> None:
        self.axes = axes
        self.scale = scale

    def _make_template(self, n_features: int) -> CircuitTemplate:
        """Validate `axes`, and return the template of a circuit that rotates each qubit about those axes."""
        if not isinstance(self.axes, str) or not self.axes or self.axes.lower().strip("xyz"):
            raise ValueError(f'axes must be made of the letters x, y and z, such as "yz", not {self.axes!r}.')
        return CircuitTemplate(_build_product_circuit, (self.axes.lower(),))


class AmplitudeMap(FeatureMap):
    """Encodes each row, padded with zeros and normalised, as a state's amplitudes (Suzuki, 2024, Eqs. 3.2 and 3.3).

    `encode` takes complex rows too. Kernels and estimators take real ones.

    Parameters
    ----------
    copies : int, default=1
        The number of registers in the same state. The fidelity is raised to this power.

    Examples
    --------
    >>> AmplitudeMap(copies=2).encode(np.array([[3.0, 0.0, 4.0]])).rows
    array([[0.6, 0. , 0.8, 0. ]])
    """

    def __init__(self, copies: int = 1) -> None:
        self.copies = copies

    def encode(self, X: NDArray[Any]) -> StateBatch:
        X = check_rows(X, allow_complex=True)
        largest = np.abs(X).max(axis=1, keepdims=True)
        if not largest.all():
            raise ValueError(f"Row {largest.argmin()} is all zeros, which is no state. Add a constant column.")
        amplitudes = np.zeros((len(X), max(2, 1 << (X.shape[1] - 1).bit_length())), X.dtype)
        amplitudes[:, : X.shape[1]] = X / largest  # Rescaled, so that the squares cannot overflow.
        amplitudes /= np.linalg.norm(amplitudes, axis=1, keepdims=True)
        return StateBatch(amplitudes, check_count("copies", self.copies))
