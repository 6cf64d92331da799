"""The peer implementation of each job of the survey.

A `prepare_*` function takes the job, a partial whose `func` and `args` hold the model and the data, and returns the
callable to time. Circuits are translated and their angles are computed outside the timing, in the peer's favour.
"""

import pickle
from collections.abc import Callable
from functools import partial
from itertools import combinations
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from qiskit import transpile
from qiskit.quantum_info import SparsePauliOp
from scipy import linalg
from sklearn import gaussian_process, svm
from sklearn.kernel_ridge import KernelRidge
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import KernelCenterer, StandardScaler

from benchmarks import _peers
from benchmarks._features import make_classification_data
from benchmarks._peer_process import qulacs
from ketlearn.feature_maps import CircuitMap, as_feature_map

GAMMAS, PENALTIES = np.geomspace(0.01, 1, 5), np.geomspace(0.3, 300, 4)
RIDGE = 0.01


class Peer(NamedTuple):
    name: str
    prepare: Callable[[Any], Callable[[], Any]]
    compute_difference: Callable[[Any, Any, Any], float] = lambda job, result, peer_result: np.abs(
        result - peer_result
    ).max()
    """Return the difference between ketlearn's result and the peer's."""
    tolerance: float = 1e-8


def compute_rms_difference(job, result, peer_result):
    return np.sqrt(np.mean((result - peer_result) ** 2))


def get_job_model(job):
    return getattr(job.func, "__self__", job.func)


def to_circuit_map(feature_map, n_columns):
    circuit_map = as_feature_map(feature_map)
    return circuit_map if isinstance(circuit_map, CircuitMap) else circuit_map.circuit(n_columns)


def transpile_for_qulacs(circuit_map):
    basis = ["h", "rx", "ry", "rz", "rzz", "cx", "cz", "swap"]
    return CircuitMap(
        transpile(circuit_map.circuit, basis_gates=basis, optimization_level=0), circuit_map.inputs, circuit_map.weights
    )


def prepare_qulacs_states(feature_map, X):
    circuit_map = transpile_for_qulacs(to_circuit_map(feature_map, X.shape[1]))
    return qulacs.prepare_states(_peers.list_gates(circuit_map, X), circuit_map.circuit.num_qubits, len(X))


def prepare_fidelity_gram(job):
    states = prepare_qulacs_states(get_job_model(job).feature_map, *job.args)
    return lambda: _peers.compute_blas_gram(states())


def prepare_sampled_gram(job):
    compute_exact_gram, shots, rng = (
        prepare_fidelity_gram(job),
        get_job_model(job).backend.shots,
        np.random.default_rng(0),
    )

    def sample_gram():
        upper = rng.binomial(shots, np.triu(compute_exact_gram()).clip(0, 1)) / shots
        return upper + np.triu(upper, 1).T

    return sample_gram


def prepare_amplitude_gram(job):
    (X,) = job.args

    def compute_gram():
        unit_rows = X / np.linalg.norm(X, axis=1, keepdims=True)
        return np.square(np.square(unit_rows @ unit_rows.T))

    return compute_gram


def list_single_qubit_paulis(n_qubits):
    return [(axis, [qubit]) for qubit in range(n_qubits) for axis in "XYZ"]


def prepare_projected_gram(job):
    (X,) = job.args
    compute_expectations = qulacs.prepare_expectations(
        prepare_qulacs_states(get_job_model(job).feature_map, X), list_single_qubit_paulis(X.shape[1])
    )
    return lambda: rbf_kernel(compute_expectations(), gamma=0.5)


def prepare_pair_features(job):
    (X,) = job.args
    pairs = [(a + b, qubits) for qubits in combinations(range(X.shape[1]), 2) for a in "XYZ" for b in "XYZ"]
    return qulacs.prepare_expectations(
        prepare_qulacs_states(get_job_model(job).feature_map, X), list_single_qubit_paulis(X.shape[1]) + pairs
    )


def compute_sorted_difference(job, result, peer_result):
    return np.abs(np.sort(result) - np.sort(peer_result)).max()


def prepare_state_expectations(job):
    (X,), circuit_map = job.args, get_job_model(job).feature_map
    n_qubits, weighted = circuit_map.circuit.num_qubits, circuit_map.circuit.assign_parameters(circuit_map.weights)
    gates = _peers.list_gates(transpile_for_qulacs(CircuitMap(weighted, [])), np.empty((1, 0)))
    states = qulacs.prepare_evolved_states(gates, n_qubits, X)
    return qulacs.prepare_expectations(states, list_single_qubit_paulis(n_qubits))


def prepare_aer_expectations(method, job, noise=None, **options):
    """Return a function that binds every row in one Aer call, and reads <X>, <Y> and <Z> of each qubit."""
    from qiskit_aer import AerSimulator

    (X,) = job.args
    circuit_map = to_circuit_map(get_job_model(job).feature_map, X.shape[1])
    simulator = AerSimulator(method=method, noise_model=noise, max_parallel_threads=1, **options)
    circuit = circuit_map.circuit.assign_parameters(circuit_map.weights or {})
    circuit = transpile(
        circuit, basis_gates=["h", "p", "rx", "ry", "rz", "rzz", "rxx", "ryy", "cx", "cz"], optimization_level=0
    )
    for pauli_index, (axis, qubits) in enumerate(paulis := list_single_qubit_paulis(circuit.num_qubits)):
        circuit.save_expectation_value(SparsePauliOp(axis), qubits, str(pauli_index))
    values = [{parameter: column.tolist() for parameter, column in zip(circuit_map.inputs, X.T, strict=True)}]

    def compute_expectations():
        result = simulator.run(circuit, parameter_binds=values, shots=1).result()
        return np.array([[data[str(k)] for k in range(len(paulis))] for data in map(result.data, range(len(X)))])

    return compute_expectations


def prepare_aer_mps_gram(job, **options):
    compute_expectations = prepare_aer_expectations("matrix_product_state", job, **options)
    return lambda: rbf_kernel(compute_expectations(), gamma=0.5)


def prepare_aer_noisy_gram(job):
    from qiskit_aer.noise import NoiseModel, depolarizing_error

    (depolarizing, readout), noise = get_job_model(job).backend.noise, NoiseModel()
    error = depolarizing_error(depolarizing.p, 1)
    noise.add_all_qubit_quantum_error(error, ["h", "rx", "ry", "rz"])
    noise.add_all_qubit_quantum_error(error.tensor(error), ["cx", "cz"])
    compute_expectations = prepare_aer_expectations("density_matrix", job, noise)
    return lambda: rbf_kernel((1 - 2 * readout.p01) * compute_expectations(), gamma=0.5)


def prepare_landmark_features(job):
    (X,), transformer = job.args, get_job_model(job)
    states, landmark_rows = prepare_qulacs_states(transformer.kernel.feature_map, X), transformer.fit(X).basis_
    basis = prepare_qulacs_states(transformer.kernel.feature_map, landmark_rows)

    def compute_features():
        spectrum, vectors = linalg.eigh(_peers.compute_blas_gram(landmark_states := basis()))
        retained_mask = spectrum > 1e-11 * spectrum[-1]
        return np.abs(states() @ landmark_states.conj().T) ** 2 @ (
            vectors[:, retained_mask] / np.sqrt(spectrum[retained_mask])
        )

    return compute_features


def compute_gram_difference(job, result, peer_result):
    return np.abs(result[:300] @ result[:300].T - peer_result[:300] @ peer_result[:300].T).max()


def make_classical_peer(model, **grid):
    """Return a Peer that tunes the classical `model` over `grid`. Only its score is comparable with ketlearn's."""
    pipeline = make_pipeline(StandardScaler(), GridSearchCV(model, grid) if grid else model)

    def compute_score_difference(job, result, peer_result):
        return abs(result.score(*job.args) - peer_result.score(*job.args))

    return Peer(
        f"scikit-learn's RBF {type(model).__name__}",
        lambda job: partial(pipeline.fit, *job.args),
        compute_score_difference,
        0.15,
    )


def prepare_classical_prediction(job):
    return partial(make_pipeline(StandardScaler(), svm.SVC()).fit(*make_classification_data(200)).predict, *job.args)


def prepare_eigenvalue_clipping(job):
    from pennylane.kernels import threshold_matrix

    return partial(threshold_matrix, job.args[0])


def prepare_alignment(job):
    gram, y = job.args

    def compute_alignment():
        centred, signs = KernelCenterer().fit_transform(gram), y - y.mean()
        return signs @ centred @ signs / (np.linalg.norm(centred) * (signs @ signs))

    return compute_alignment


def _apply_matrix_function(gram, function):
    spectrum, vectors = linalg.eigh(gram * len(gram) / np.trace(gram), driver="evd")
    return vectors * function(spectrum.clip(0)) @ vectors.T


def prepare_geometric_difference(job):
    def compute_geometric_difference():
        root, inverse = (
            _apply_matrix_function(job.args[1], np.sqrt),
            _apply_matrix_function(job.args[0], lambda x: x / (x + RIDGE) ** 2),
        )
        return np.sqrt(linalg.eigvalsh(root @ inverse @ root)[-1])

    return compute_geometric_difference


def prepare_model_complexity(job):
    gram, y = job.args

    def compute_complexity():
        scaled = gram * len(gram) / np.trace(gram)
        coefficients = linalg.solve(scaled + RIDGE * np.eye(len(y)), (y - y.mean()) / y.std(), assume_a="pos")
        return coefficients @ scaled @ coefficients

    return compute_complexity


def prepare_effective_dimension(job):
    from qiskit_machine_learning.neural_networks import EffectiveDimension, SamplerQNN

    model, X, n_data, weights = job.args
    network_params = {"input_params": model.inputs, "weight_params": model.weights}
    network = SamplerQNN(circuit=model.circuit, **network_params, interpret=lambda k: k.bit_count() % 2, output_shape=2)
    return partial(EffectiveDimension(network, weights, X).get_effective_dimension, n_data)


def make_aer_preparer(class_name):
    def prepare_primitive(job):
        import qiskit_aer.primitives

        circuit, *pub_fields = job.args[1]
        # Aer binds the angles of controlled rotations incorrectly, so they are decomposed first.
        gates = transpile(circuit, basis_gates=["u", "ccx", "rxx", "swap", "cx"], optimization_level=0)
        primitive = getattr(qiskit_aer.primitives, class_name)(options={"backend_options": {"max_parallel_threads": 1}})
        return partial(job.func, primitive, (gates, *pub_fields))

    return prepare_primitive


def compute_bit_frequency_difference(job, result, peer_result):
    return compute_rms_difference(job, *(data.meas.to_bool_array().mean(axis=1) for data in (result, peer_result)))


def prepare_pickle_round_trip(job):
    path = Path("model.pickle")

    def dump_and_load():
        path.write_bytes(pickle.dumps(job.args[0]))
        return pickle.loads(path.read_bytes())

    return dump_and_load


def prepare_qutip_ground_states(job):
    import qutip

    fields, n_qubits = job()[2], job.args[1]

    def embed_operator(operator, *qubits):
        return qutip.tensor([operator if q in qubits else qutip.qeye(2) for q in range(n_qubits)])

    couplings = -sum(embed_operator(qutip.sigmaz(), q, (q + 1) % n_qubits) for q in range(n_qubits))
    fixed = couplings - embed_operator(qutip.sigmax(), *range(n_qubits))
    transverse = -sum(embed_operator(qutip.sigmax(), q) for q in range(n_qubits))
    return lambda: np.array([(fixed + h * transverse).groundstate(sparse=True)[1].full()[:, 0] for h in fields])


QULACS = Peer("Qulacs and BLAS", prepare_fidelity_gram)
MAPS = "own circuit", "ProductMap", "IQPMap", "ZZMap", "HeisenbergMap", "HardwareEfficientMap", "TensorProductMap"
_COVARIANCE = gaussian_process.kernels.ConstantKernel() * gaussian_process.kernels.RBF()

PEERS = {
    **{f"FidelityKernel, {name}": QULACS for name in (*MAPS, "BasisMap", "QRACMap", "LatticeMap", "single precision")},
    "FidelityKernel, AmplitudeMap": Peer("NumPy", prepare_amplitude_gram),
    "FidelityKernel, shots": Peer("Qulacs and NumPy", prepare_sampled_gram, compute_rms_difference, 0.04),
    "ProjectedKernel": Peer("Qulacs and scikit-learn", prepare_projected_gram),
    "ProjectedKernel, CX ladders": Peer("Aer", prepare_aer_mps_gram, tolerance=1e-6),
    "ProjectedKernel, tolerance": Peer(
        "Aer",
        partial(prepare_aer_mps_gram, matrix_product_state_truncation_threshold=1e-7, max_memory_mb=-1),
        compute_rms_difference,
        0.01,
    ),
    "ProjectedKernel, noise": Peer("Aer", prepare_aer_noisy_gram),
    "KernelTransformer, landmarks": Peer("Qulacs and SciPy", prepare_landmark_features, compute_gram_difference, 1e-6),
    "QuantumFeatures, pairs": Peer("Qulacs", prepare_pair_features, compute_sorted_difference),
    "QuantumFeatures, given states": Peer("Qulacs", prepare_state_expectations),
    "QSVC.fit": make_classical_peer(svm.SVC(), gamma=GAMMAS, C=PENALTIES),
    "QSVR.fit": make_classical_peer(svm.SVR(), gamma=GAMMAS, C=PENALTIES),
    "QKRR.fit": make_classical_peer(KernelRidge(kernel="rbf"), gamma=GAMMAS, alpha=1 / PENALTIES),
    "QGPR.fit": make_classical_peer(
        gaussian_process.GaussianProcessRegressor(
            _COVARIANCE + gaussian_process.kernels.WhiteKernel(), normalize_y=True
        )
    ),
    "QGPC.fit": make_classical_peer(gaussian_process.GaussianProcessClassifier(_COVARIANCE)),
    "QSVC.predict": Peer("scikit-learn's RBF SVC", prepare_classical_prediction, lambda _, a, b: np.mean(a != b), 0.3),
    "calibrate": Peer(
        "PennyLane", prepare_eigenvalue_clipping, lambda _, result, peer_result: np.abs(result.gram - peer_result).max()
    ),
    "centered_alignment": Peer("scikit-learn and NumPy", prepare_alignment),
    "geometric_difference": Peer("SciPy", prepare_geometric_difference, tolerance=1e-6),
    "model_complexity": Peer(
        "SciPy", prepare_model_complexity, lambda _, result, peer_result: abs(result / peer_result - 1)
    ),
    "effective_dimension": Peer("Qiskit Machine Learning", prepare_effective_dimension, tolerance=0.5),
    "Estimator": Peer("Aer", make_aer_preparer("EstimatorV2"), lambda _, a, b: np.abs(a.evs - b.evs).max()),
    "Sampler": Peer("Aer", make_aer_preparer("SamplerV2"), compute_bit_frequency_difference, 0.03),
    "make_ground_states": Peer(
        "QuTiP", prepare_qutip_ground_states, lambda _, a, b: np.abs(1 - np.abs((a[0] * b).sum(axis=1))).max(), 1e-6
    ),
    "save and load": Peer(
        "pickle", prepare_pickle_round_trip, lambda _, a, b: np.abs(a.coefficients_ - b.coefficients_).max()
    ),
}
PEERS["FidelityKernel, single precision"] = QULACS._replace(tolerance=1e-5)
