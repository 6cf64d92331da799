"""The user's own circuit, and the same without its entangling gates."""

import os
from pathlib import Path
from typing import Any

from qiskit.circuit import QuantumCircuit
from qiskit.circuit.library import get_standard_gate_name_mapping
from qiskit.compiler import transpile
from qiskit.exceptions import QiskitError
from sklearn.base import clone

from ketlearn.feature_maps import CircuitMap, FeatureMap, as_feature_map
from ketlearn.feature_maps.base import get_parameter_names
from ketlearn.kernels import Kernel
from ketlearn.studies.number_formatting import format_count
from ketlearn.studies.tables.circuit_files import read_circuit_file


def as_map_or_kernel(circuit: Any) -> FeatureMap | Kernel:
    """Convert `circuit` (a feature map, a quantum kernel, a Qiskit circuit or its path) to a feature map or kernel."""
    if isinstance(circuit, str | os.PathLike):
        circuit = read_circuit_file(Path(circuit))
    if not isinstance(circuit, QuantumCircuit | FeatureMap | Kernel):
        raise ValueError(f"circuit must be a QuantumCircuit, a feature map, a kernel or a path, not {circuit!r}.")
    if isinstance(circuit, Kernel) and get_feature_map(circuit) is None:
        raise ValueError(f"circuit must be a quantum kernel, and {circuit!r} has no feature map.")
    return circuit if isinstance(circuit, Kernel) else as_feature_map(circuit)


def check_column_count(circuit: FeatureMap | Kernel, n_columns: int) -> None:
    """Raise ValueError, with a hint, if `circuit` is a `CircuitMap` whose input count differs from `n_columns`."""
    if isinstance(circuit, CircuitMap) and (n_inputs := len(get_parameter_names(circuit.inputs))) != n_columns:
        hint = "Bind its weights with assign_parameters" if n_inputs > n_columns else "Leave some out with --ignore"
        raise ValueError(
            f"The circuit has {format_count(n_inputs, 'parameter')}, but the table gives "
            f"{format_count(n_columns, 'column')} once categories and dates are encoded, and it needs one for each. "
            f"{hint}, or change the circuit."
        )


def _find_feature_maps(kernel: Kernel) -> dict[str, FeatureMap]:
    """Return the feature maps nested in `kernel`, keyed by their `set_params` names."""
    return {
        name: as_feature_map(value)
        for name, value in kernel.get_params().items()
        if name.rpartition("__")[2] == "feature_map" and value is not None
    }


def get_feature_map(kernel: Kernel) -> Any:
    """Return the first feature map nested in `kernel`, or None."""
    return next(iter(_find_feature_maps(kernel).values()), None)


def as_circuit_map(feature_map: Any, n_columns: int) -> CircuitMap | None:
    """Return `feature_map` as a `CircuitMap` of `n_columns` inputs, or None if it prepares states without gates."""
    if isinstance(feature_map, CircuitMap):
        return feature_map
    return feature_map.circuit(n_columns) if hasattr(feature_map, "circuit") else None


def _make_product_map(feature_map: FeatureMap, n_columns: int) -> CircuitMap | None:
    """Return `feature_map` as a `CircuitMap` of `n_columns` inputs with no entangling gates.

    The circuit is transpiled to one-qubit gates, CX and CZ, and only the one-qubit gates are kept. Return None if
    `feature_map` has no circuit or cannot be transpiled.
    """
    if (circuit_map := as_circuit_map(feature_map, n_columns)) is None:
        return None
    one_qubit_gates = [name for name, gate in get_standard_gate_name_mapping().items() if gate.num_qubits == 1]
    try:
        expanded = transpile(circuit_map.circuit, basis_gates=[*one_qubit_gates, "cx", "cz"], optimization_level=0)
    except QiskitError:
        return None
    product = expanded.copy_empty_like()
    for instruction in expanded.data:
        if len(instruction.qubits) == 1:
            product.append(instruction)
    return clone(circuit_map).set_params(circuit=product)


def remove_entanglement(circuit: FeatureMap | Kernel, n_columns: int) -> FeatureMap | Kernel | None:
    """Return a copy of `circuit` on `n_columns` inputs without its two-qubit gates, or None if a map has no
    gate form.
    """
    if isinstance(circuit, FeatureMap):
        return _make_product_map(circuit, n_columns)
    products = {
        name: _make_product_map(feature_map, n_columns) for name, feature_map in _find_feature_maps(circuit).items()
    }
    return None if None in products.values() else clone(circuit).set_params(**products)
