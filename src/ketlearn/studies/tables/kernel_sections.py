"""Describe a fitted kernel model: its kernel, its Gram matrix and its circuit."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from qiskit.circuit import QuantumCircuit

from ketlearn.arrays import Floats
from ketlearn.feature_maps import AlternatingMap, CircuitMap
from ketlearn.kernels import ExponentialKernel, FidelityKernel, FisherKernel, Kernel, ProjectedKernel
from ketlearn.kernels.quantum.base import copy_with_exact_simulator
from ketlearn.model_selection.row_sampling import sample_rows
from ketlearn.plotting.models import plot_gram
from ketlearn.studies.findings import Section
from ketlearn.studies.number_formatting import format_count
from ketlearn.studies.tables.circuits import get_feature_map

_GRAM_ROW_COUNT = 200
_MAX_DRAWN_QUBITS = 6


def unwrap_exponential(kernel: Kernel) -> Any:
    """Return the kernel that an `ExponentialKernel` wraps, or any other `kernel` unchanged."""
    return kernel.kernel if isinstance(kernel, ExponentialKernel) else kernel


def describe_kernel(kernel: Any) -> str:
    """Return a noun phrase that names the type, feature map and hyperparameters of `kernel`."""
    quantum = unwrap_exponential(kernel)
    name = "a fidelity kernel" if isinstance(quantum, FidelityKernel) else f"a {type(kernel).__name__}"
    if isinstance(quantum, FisherKernel):
        name = (
            "a Fisher kernel" if quantum is kernel else f"the exponential of a Fisher kernel (gamma {kernel.gamma:.3g})"
        )
    elif isinstance(quantum, ProjectedKernel):
        name = f"a projected kernel (gamma {quantum.gamma:.3g})"
    feature_map = get_feature_map(kernel)
    design = "your circuit" if isinstance(feature_map, CircuitMap) else f"the {type(feature_map).__name__}"
    if isinstance(feature_map, AlternatingMap):
        design = f"a {feature_map.layers}-layer alternating map"
    scale = feature_map.get_params().get("scale")
    return f"{name} on {design}" + ("" if scale is None else f" with input scale {scale:.3g}")


def build_gram_section(kernel: Kernel, X: Floats, y: NDArray[Any], target: str) -> Section:
    """Return the report section that plots the exact Gram matrix of a sample of `X`, sorted by the targets `y`."""
    rows = sample_rows(len(X), _GRAM_ROW_COUNT, 0)
    rows = rows[np.argsort(y[rows], kind="stable")]
    gram = copy_with_exact_simulator(kernel)(X[rows])
    off_diagonal = gram[~np.eye(len(gram), dtype=bool)]
    text = (
        f"Noiseless kernel values between {len(rows)} rows. Off the diagonal they average {off_diagonal.mean():.3f}, "
        f"with a standard deviation of {off_diagonal.std():.3f}. A concentrated kernel would show only the diagonal."
    )
    return Section("Gram matrix", [text], draw=lambda f: plot_gram(f.subplots(), gram, target), size=(5.2, 4))


def build_circuit_section(circuit_map: CircuitMap, columns: list[str]) -> Section:
    """Return the report section that draws the first qubits of `circuit_map`, whose input k is `columns[k]`."""
    circuit = circuit_map.circuit.assign_parameters({w: round(v, 2) for w, v in (circuit_map.weights or {}).items()})
    drawn_circuit = QuantumCircuit(min(circuit.num_qubits, _MAX_DRAWN_QUBITS))
    for instruction in circuit.data:
        qubits = [circuit.find_bit(qubit).index for qubit in instruction.qubits]
        if max(qubits) < drawn_circuit.num_qubits:
            drawn_circuit.append(instruction.operation, qubits)
    counts = ", ".join(f"{n:,} {name.upper()}" for name, n in circuit.count_ops().items())
    text = [f"{format_count(circuit.num_qubits, 'qubit')}, depth {circuit.depth()}. Gates: {counts}."]
    if drawn_circuit.num_qubits < circuit.num_qubits:
        text[0] += f" The first {drawn_circuit.num_qubits} qubits are drawn."
    inputs = zip(circuit_map.inputs, columns[:_MAX_DRAWN_QUBITS], strict=False)
    text.append("Inputs: " + "; ".join(f"{parameter} is {name}" for parameter, name in inputs) + ".")
    return Section("Circuit", text, listing=str(drawn_circuit.draw("text", fold=-1)))
