"""Tensor networks on wide circuits, compared with Aer's matrix product states and quimb's simple update.

ketlearn's times are for a complete call on 200 rows, or fewer on lattices. The first call also plans, and is reported
separately. A peer simulates one row at a time, so it is timed on a few, at the smallest bond dimension that meets the
same accuracy.
"""

import networkx as nx
import numpy as np
import pandas as pd
from qiskit.circuit import Parameter, ParameterVector, QuantumCircuit
from qiskit.circuit.library import efficient_su2, zz_feature_map
from qiskit.quantum_info import SparsePauliOp
from qiskit.transpiler import CouplingMap

from benchmarks.harness import get_data_directory, time_best_run, time_single_run
from ketlearn import ResourceError, noise
from ketlearn.backends import Simulator, Twin
from ketlearn.backends.simulator.dispatch import record_simulations
from ketlearn.circuits.program import Pauli
from ketlearn.feature_maps import CircuitMap, HeisenbergMap, as_feature_map
from ketlearn.kernels import FidelityKernel
from ketlearn.variational import KernelAligner, QNNClassifier, QuantumModel
from workloads.network_circuits import build_lattice_circuit, list_edges, list_one_qubit_paulis
from workloads.structured_circuits import build_kicked_ising, check_case

ROWS, LATTICE_ROWS = 200, 48
PEER_BONDS = (2, 3, 4, 6, 8, 12, 16, 24, 32)
PAULI_MATRICES = {axis: SparsePauliOp(axis).to_matrix() for axis in "XYZ"}


def compute_rms(values):
    return float(np.sqrt(np.mean(np.square(values))))


def make_rows(n_columns, std=1.0, count=ROWS):
    return std * np.random.default_rng(7).normal(size=(count, n_columns))


def warm_up_networks():
    for backend in (Simulator(), Simulator(noise=noise.BitFlip(0.1))):
        backend.expectations(
            as_feature_map(efficient_su2(44, reps=1, entanglement="linear")).encode(make_rows(176, 1, 1)),
            list_one_qubit_paulis(44),
        )


def time_ketlearn(feature_map, X, paulis, backend=None):
    """Return the table columns that describe ketlearn's run, and its expectation values."""
    backend, feature_map = backend or Simulator(), as_feature_map(feature_map)
    with record_simulations() as records:
        cold_timing = time_single_run(lambda: backend.expectations(feature_map.encode(X), paulis))
    warm_timing = cold_timing
    if cold_timing.seconds <= 20:
        warm_timing = time_single_run(lambda: backend.expectations(feature_map.encode(X), paulis))
    if warm_timing.seconds < 0.2:
        warm_timing = time_best_run(lambda: backend.expectations(feature_map.encode(X), paulis), 0.3)
    columns = {
        "method": f"{records[-1].method}, {records[-1].detail}",
        "estimate": "exact" if records[-1].error is None else records[-1].error,
        "first call ms/row": 1e3 * cold_timing.seconds / len(X),
        "ms/row": 1e3 * warm_timing.seconds / len(X),
    }
    return columns, cold_timing.result


def compute_with_aer(circuits, axes, bond=None):
    from qiskit_aer import AerSimulator

    simulator = AerSimulator(method="matrix_product_state", matrix_product_state_max_bond_dimension=bond)
    circuits = [circuit.copy() for circuit in circuits]
    for circuit in circuits:
        for qubit in range(circuit.num_qubits):
            circuit.save_density_matrix([qubit], label=str(qubit))
    result, qubits = simulator.run(circuits, shots=1).result(), range(circuits[0].num_qubits)
    states = [[np.asarray(result.data(k)[str(qubit)]) for qubit in qubits] for k in range(len(circuits))]
    return np.array(
        [[np.trace(PAULI_MATRICES[a] @ density_matrix).real for density_matrix in row for a in axes] for row in states]
    )


def compute_with_quimb(circuits, axes, bond):
    import quimb.tensor as qtn

    values = []
    for circuit in circuits:
        gates = [
            (instruction.matrix, [circuit.find_bit(qubit).index for qubit in instruction.qubits[::-1]])
            for instruction in circuit.data
        ]
        edges = sorted({tuple(sorted(qubits)) for _, qubits in gates if len(qubits) == 2})
        state = qtn.CircuitPEPSSimpleUpdate(edges=edges, max_bond=bond)
        for matrix, qubits in gates:
            state.apply_gate_raw(matrix, qubits)
        qubits = range(circuit.num_qubits)
        values.append([state.local_expectation(PAULI_MATRICES[a], qubit).real for qubit in qubits for a in axes])
    return np.array(values)


def time_peer_at_tolerance(peer, circuits, axes, expected, tolerance):
    """Return the peer's milliseconds per row, error and bond dimension, at the first bond that meets `tolerance`."""
    peer(circuits[:1], axes, 2)
    for bond in PEER_BONDS:
        seconds, values = time_single_run(lambda: peer(circuits, axes, bond))
        if compute_rms(values - expected) <= tolerance:
            break
    return 1e3 * seconds / len(circuits), compute_rms(values - expected), bond


def bind_circuits(feature_map, X):
    """Return each row's circuit, with consecutive gates on one pair merged, which favours the peers."""
    from qiskit.transpiler import PassManager
    from qiskit.transpiler.passes import ConsolidateBlocks

    circuit_map = (
        feature_map.circuit(X.shape[1]) if isinstance(feature_map, HeisenbergMap) else as_feature_map(feature_map)
    )
    values = (
        dict(zip(circuit_map.inputs, circuit_map.scale * row, strict=True)) | dict(circuit_map.weights or {})
        for row in X
    )
    circuits = [circuit_map.circuit.assign_parameters(binding) for binding in values]
    return PassManager(ConsolidateBlocks(force_consolidate=True)).run(circuits, num_processes=1)


def bench_efficient_su2():
    """Time every one-qubit state. Aer is omitted on the ring of four repeats, where it needs a bond
    dimension of 256.
    """
    warm_up_networks()
    compute_with_aer([QuantumCircuit(2)], "Z")
    for entanglement in ("linear", "circular"):
        for n_qubits in (40, 100):
            for reps in (1, 2, 3, 4):
                circuit = efficient_su2(n_qubits, reps=reps, entanglement=entanglement)
                is_heavy = (entanglement, reps) == ("circular", 4)
                X = make_rows(circuit.num_parameters, count=16 if is_heavy else ROWS)
                columns, values = time_ketlearn(circuit, X, list_one_qubit_paulis(n_qubits))
                name = {"circuit": f"{entanglement}, {n_qubits} x {reps}", "rows": len(X)}
                if is_heavy:
                    yield name | columns
                    continue
                sample_rows = X[: 1 if entanglement == "circular" and reps > 2 else 8]
                seconds, expected = time_single_run(
                    lambda: compute_with_aer([circuit.assign_parameters(row) for row in sample_rows], "XYZ")
                )
                peer_milliseconds = 1e3 * seconds / len(sample_rows)
                yield {**name, **columns} | {
                    "Aer ms/row": peer_milliseconds,
                    "ratio": peer_milliseconds / columns["ms/row"],
                    "first call ratio": peer_milliseconds / columns["first call ms/row"],
                    "difference": float(np.abs(values[: len(sample_rows)] - expected).max()),
                }


def build_su2_model(n_qubits, reps, entanglement="linear"):
    x, ansatz = ParameterVector("x", n_qubits), efficient_su2(n_qubits, reps=reps, entanglement=entanglement)
    circuit = QuantumCircuit(n_qubits)
    for qubit in range(n_qubits):
        circuit.ry(x[qubit], qubit)
    observables = [SparsePauliOp.from_sparse_list([("Z", [qubit], 1)], n_qubits) for qubit in range(n_qubits)]
    return QuantumModel(circuit.compose(ansatz), x, ansatz.parameters, observables)


def bench_gradients():
    warm_up_networks()
    for shape in ((40, 1), (40, 4), (100, 2), (100, 4), (40, 2, "circular"), (100, 3, "circular")):
        model, X = build_su2_model(*shape), make_rows(shape[0])
        weights = make_rows(model.n_weights, count=1)[0]
        values = time_best_run(lambda: model(X, weights), 0.3).seconds
        gradient = time_best_run(lambda: model.gradient(X, weights, X), 0.3).seconds
        yield {
            "qubits, repeats": shape,
            "values s": values,
            "values and gradient s": gradient,
            "ratio": gradient / values,
        }


def build_covariant_map():
    """Build Glick et al.'s (2024) map: a graph state on a 27-qubit heavy-hex lattice, then two columns per qubit."""
    from qiskit_ibm_runtime.fake_provider import FakeTorontoV2

    x, weight, circuit = ParameterVector("x", 54), Parameter("w"), QuantumCircuit(27)
    circuit.ry(weight, circuit.qubits)
    for edge in list_edges(FakeTorontoV2().coupling_map):
        circuit.cz(*edge)
    for qubit in range(27):
        circuit.rz(x[2 * qubit], qubit)
        circuit.rx(x[2 * qubit + 1], qubit)
    return CircuitMap(circuit, x, {weight: 0.3})


def bench_training():
    from ketlearn.backends.gradients import compute_overlap_gradient

    warm_up_networks()
    labels = np.arange(2 * ROWS) % 2
    X = make_rows(100, 0.3, 2 * ROWS) + 0.15 * labels[:, None]
    seconds, model = time_single_run(
        lambda: QNNClassifier(build_su2_model(100, 2), max_epochs=20, random_state=0).fit(X[:ROWS], labels[:ROWS])
    )
    yield {"model": "100-qubit QNN", "fit s": seconds, "held-out accuracy": model.score(X[ROWS:], labels[ROWS:])}

    circuit_map, X = build_covariant_map(), make_rows(54, 0.1) + 0.2 * make_rows(54, count=2)[labels[:ROWS]]
    values = time_best_run(lambda: FidelityKernel(circuit_map)(X)).seconds
    gradient = time_best_run(
        lambda: compute_overlap_gradient(Simulator(), circuit_map.encode(X), np.cos, 0, "inversion")
    ).seconds
    seconds, aligner = time_single_run(
        lambda: KernelAligner(FidelityKernel(circuit_map), n_steps=30, random_state=0).fit(X, labels[:ROWS])
    )
    yield {
        "model": "27-qubit covariant kernel",
        "values s": values,
        "gradient ratio": gradient / values,
        "fit s": seconds,
    } | {"alignment": f"{aligner.history_[0]:.3f} to {aligner.history_[-1]:.3f}"}


def compare_with_peers(peers, feature_map, X, axes, tolerance, backend, reference):
    paulis = list_one_qubit_paulis(as_feature_map(feature_map).encode(X[:1]).n_qubits, axes)
    columns, values = time_ketlearn(feature_map, X, paulis, backend)
    expected = reference.expectations(as_feature_map(feature_map).encode(X[:2]), paulis)
    columns["error"] = compute_rms(values[:2] - expected)
    for name, peer in peers.items():
        ms, error, bond = time_peer_at_tolerance(peer, bind_circuits(feature_map, X[:2]), axes, expected, tolerance)
        columns[f"{name} ms/row (bond, error)"] = f"{ms:.0f} ({bond}, {error:.1g})"
        columns[f"{name} ratio (first call)"] = (
            f"{ms / columns['ms/row']:.0f} ({ms / columns['first call ms/row']:.0f})"
        )
    return columns


def bench_heisenberg():
    warm_up_networks()
    for std in (0.3, 1.0):
        arguments = HeisenbergMap(steps=6), make_rows(60, std), "XYZ", 1e-4, Simulator(tolerance=1e-4), Simulator()
        yield {
            "spread of the columns": std,
            **compare_with_peers({"Aer": compute_with_aer, "quimb": compute_with_quimb}, *arguments),
        }


def build_heavy_hex_circuit(distance):
    return build_lattice_circuit(list_edges(CouplingMap.from_heavy_hex(distance)), 8)


def bench_heavy_hex():
    """The reference is ketlearn at a fifth of the tolerance, to which quimb's result must also converge."""
    warm_up_networks()
    circuit, X = build_heavy_hex_circuit(7), make_rows(115, 0.3, LATTICE_ROWS)
    backends = Simulator(tolerance=1e-3), Simulator(tolerance=2e-4)
    yield {"qubits": 115, **compare_with_peers({"quimb": compute_with_quimb}, circuit, X, "Z", 1e-3, *backends)}


def bench_wide_heavy_hex():
    warm_up_networks()
    X, paulis = make_rows(409, 0.3, 16), list_one_qubit_paulis(409, "Z")
    yield {"qubits": 409, **time_ketlearn(build_heavy_hex_circuit(13), X, paulis, Simulator(tolerance=1e-3))[0]}


def bench_grid():
    warm_up_networks()
    circuit, backend = build_lattice_circuit(list_edges(CouplingMap.from_grid(7, 7)), 4), Simulator(tolerance=1e-2)
    X, reference = make_rows(49, 0.3, LATTICE_ROWS), Simulator(tolerance=4e-3)
    yield compare_with_peers({"quimb": compute_with_quimb}, circuit, X, "Z", 1e-2, backend, reference)


def bench_twin():
    """Time FakeFez's twin. Aer is omitted: it runs one trajectory per shot, and 0.01 needs about 10,000 shots."""
    from qiskit_ibm_runtime.fake_provider import FakeFez

    warm_up_networks()
    fez = FakeFez()
    coupling_graph = nx.Graph([pair for pair, gate in fez.target["cz"].items() if gate.error < 1])
    qubits = sorted(max(nx.connected_components(coupling_graph), key=len))
    edges = [(qubits.index(a), qubits.index(b)) for a, b in sorted(map(sorted, coupling_graph.subgraph(qubits).edges))]
    twin, circuit, n = Twin(fez, qubits=qubits, tolerance=1e-2), build_lattice_circuit(edges, 6), len(qubits)
    X = make_rows(n, 0.3, LATTICE_ROWS)
    yield {"working qubits": n, **time_ketlearn(circuit, X, list_one_qubit_paulis(n, "Z"), twin)[0]}


def bench_kicked_ising():
    from qiskit_ibm_runtime.fake_provider import FakeBrisbane

    warm_up_networks()
    edges, directory = list_edges(FakeBrisbane().coupling_map), get_data_directory() / "utility"
    published = pd.read_csv(directory / "kicked-ising-exact.csv")
    kicks = published[["theta_h"]].to_numpy()
    columns, values = time_ketlearn(build_kicked_ising(edges, 5), kicks, list_one_qubit_paulis(127, "Z"))
    yield {
        "work": "5 steps",
        **columns,
        "largest difference": float(np.abs(values.mean(axis=1) - published["4a"]).max()),
    }
    published = pd.read_csv(directory / "kicked-ising-mix.csv")
    for published_rows in (published[1:5], published[8:9]):
        workload, kicks = f"20 steps, h to {published_rows.theta_h.max():.3f}", published_rows[["theta_h"]].to_numpy()
        try:
            circuit = build_kicked_ising(edges, 20)
            columns, values = time_ketlearn(circuit, kicks, [Pauli((62,), "Z")], Simulator(tolerance=0.01))
            yield {
                "work": workload,
                **columns,
                "largest difference": float(np.abs(values[:, 0] - published_rows["5b"]).max()),
            }
        except ResourceError as resource_error:
            yield {"work": workload, "refused": " ".join(str(resource_error).splitlines()[-2:])}


def bench_error_estimates():
    """Check 1,000 structured circuits with the network forced. The error model was tuned on other seeds."""
    outcomes = pd.DataFrame([check_case(seed) for seed in range(18_000, 19_000)])
    for name, group in [*outcomes.groupby("family"), *outcomes.groupby("is_noisy"), ("all", outcomes)]:
        ratios = group["error_ratio"].dropna()
        yield {
            "circuits": {False: "without noise", True: "with noise"}.get(name, name),
            "count": len(group),
            "answered": len(ratios),
            "within the tolerance": int((ratios <= 1).sum()),
            "median error / tolerance": ratios.median(),
            "worst": ratios.max(),
        }


def bench_reservoirs():
    """Time one series of 500 steps on a damped chain."""
    from workloads.network_circuits import build_damped_reservoir

    warm_up_networks()
    series = np.random.default_rng(7).random(500)
    for n_qubits in (20, 100):
        with record_simulations() as records:
            seconds = time_single_run(lambda: build_damped_reservoir(n_qubits, tolerance=0.01).run(series)).seconds
        yield {"qubits": n_qubits, "method": records[0].detail, "estimate": records[0].error, "ms/step": 2 * seconds}


def bench_published_maps():
    warm_up_networks()
    yield {
        "map": "ZZ, 100 qubits, all pairs, 1 repeat",
        **time_ketlearn(zz_feature_map(100, reps=1), make_rows(100), list_one_qubit_paulis(100))[0],
    }
    one_hot = np.pi / 2 * np.eye(15)[np.random.default_rng(7).integers(15, size=(246, 4))].reshape(246, 60)
    for reps in (4, 8, 24):
        name, circuit = f"ZZ, 60 qubits, pairwise, {reps} repeats", zz_feature_map(60, reps, "pairwise")
        try:
            yield {
                "map": name,
                **time_ketlearn(circuit, one_hot, list_one_qubit_paulis(60), Simulator(tolerance=0.01))[0],
            }
        except ResourceError as resource_error:
            yield {"map": name, "refused": " ".join(str(resource_error).splitlines()[-2:])}
