"""The Ising ansätze of the barren-plateau study."""

from qiskit.circuit import ParameterVector, QuantumCircuit
from qiskit.quantum_info import SparsePauliOp

from ketlearn.validation import check_count, check_flag


def ising_generators(n_qubits: int, longitudinal: bool = False, closed: bool = False) -> list[SparsePauliOp]:
    """List the generators of the transverse-field Ising ansatz (TFIM) on a chain.

    Parameters
    ----------
    n_qubits : int
        The length of the chain.
    longitudinal : bool, default=False
        Whether to add a longitudinal field (LTFIM).
    closed : bool, default=False
        Whether the chain is a ring.

    Returns
    -------
    list of SparsePauliOp
        The sum of ZZ on neighbours, the sum of X and, with `longitudinal`, the sum of Z.

    Examples
    --------
    >>> [generator.paulis.to_labels() for generator in ising_generators(3)]
    [['IZZ', 'ZZI'], ['IIX', 'IXI', 'XII']]
    """
    n = check_count("n_qubits", n_qubits, 2)
    longitudinal, closed = check_flag("longitudinal", longitudinal), check_flag("closed", closed)
    sums = [[("ZZ", [q, (q + 1) % n], 1) for q in range(n if closed else n - 1)]]
    sums += [[(axis, [q], 1) for q in range(n)] for axis in ("XZ" if longitudinal else "X")]
    return [SparsePauliOp.from_sparse_list(terms, n) for terms in sums]


def ising_ansatz(n_qubits: int, layers: int, longitudinal: bool = False, closed: bool = False) -> QuantumCircuit:
    """Build layers of exp(-i t H), with one angle t for each H of `ising_generators` in each layer.

    Parameters
    ----------
    n_qubits : int
        The length of the chain.
    layers : int
        The number of layers.
    longitudinal : bool, default=False
        Whether to add a longitudinal field (LTFIM).
    closed : bool, default=False
        Whether the chain is a ring.

    Returns
    -------
    QuantumCircuit
        All its parameters are weights.
    """
    generators = ising_generators(n_qubits, longitudinal, closed) * check_count("layers", layers)
    circuit = QuantumCircuit(n_qubits)
    for angle, generator in zip(ParameterVector("t", len(generators)), generators, strict=True):
        gate_angle = 2 * angle
        for axes, qubits, _ in generator.to_sparse_list():
            getattr(circuit, f"r{axes.lower()}")(gate_angle, *qubits)
    return circuit
