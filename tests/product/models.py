"""One small test case for each type of model.

`python -m tests.product.models` writes a release's fixtures to the directory of its format version. An existing
fixture is never overwritten, because it represents a file that a user saved.
"""

from pathlib import Path
from typing import Any, NamedTuple

import networkx as nx
import numpy as np
import pandas as pd
from qiskit.circuit import Parameter, QuantumCircuit
from sklearn.base import clone
from sklearn.pipeline import make_pipeline

import ketlearn
from ketlearn import amplitude, datasets, generative, graphs, kernels, noise, reservoirs, variational
from ketlearn import feature_maps as maps
from ketlearn.backends import Simulator, Twin
from ketlearn.persistence.migrations import FORMAT_VERSION
from workloads.mock_ibm_service import make_chip

FIXTURES = Path(__file__).parent.parent / "fixtures"
RELEASED_FILES = {f"{path.parent.name}/{path.stem}": path for path in sorted(FIXTURES.glob("models-v*/*.ketlearn"))}

# Free of random draws, so that the fixtures keep their inputs whatever NumPy does.
X = np.sin(np.arange(72).reshape(24, 3) ** 1.5)
CONTINUOUS_TARGET = X[:, 0] + X[:, 1] ** 2
LABELS = np.array(["low", "middle", "high"])[np.digitize(CONTINUOUS_TARGET, [0, 1])]
BITS = (X > 0).astype(int)
TABLE = pd.DataFrame({"mass": X[:, 0], "site": ["north", "south", "east"] * 8})
STATES = np.exp(1j * np.c_[X, CONTINUOUS_TARGET]) / 2
SERIES = (1 + np.sin(np.arange(150) ** 1.2)) / 2
WAVES = [np.sin(speed * np.arange(length)) for length in range(12, 18) for speed in (0.3, 1.2)]
GRAPHS = [shape(size) for size in range(4, 10) for shape in (nx.path_graph, nx.star_graph)]


class ModelCase(NamedTuple):
    model: Any
    X: Any
    y: Any = None
    method: str = "predict"

    def fit_model(self):
        return clone(self.model).fit(self.X, self.y) if hasattr(self.model, "fit") else self.model

    def compute_outputs(self, model):
        return np.asarray(getattr(model, self.method)(5 if self.method == "predict_interval" else self.X))


def build_circuit(*names):
    built = QuantumCircuit(2)
    parameters = [Parameter(name) for name in names]
    first, last = parameters[0], parameters[-1]
    built.ry(2 * first.sin(), 0)
    built.crx(last, 0, 1)
    built.rzz(0.4, 0, 1)
    return built


def sum_fidelity_kernels(feature_maps):
    first, *others = map(kernels.FidelityKernel, feature_maps)
    return sum(others, first)


LAYERED = maps.AlternatingMap(scale=0.5)
FIDELITY = kernels.FidelityKernel(LAYERED)
NOISES = [
    noise.AmplitudeDamping(0.1),
    noise.BitFlip(0.01),
    noise.PhaseFlip(0.01),
    noise.PhaseDamping(0.01),
    noise.OnQubits(noise.ThermalRelaxation(80, 60, 0.3), 0),
    noise.GateNoise({"cz": noise.Depolarizing(0.01, n_qubits=2)}),
    noise.ReadoutError(0.01, 0.03),
]
SMALL_ENSEMBLE = reservoirs.diverse_ensemble(3)
SMOOTH_MAPS = [maps.AmplitudeMap(), maps.ProductMap(), maps.IQPMap("cosine"), maps.ZZMap(), maps.HeisenbergMap()]

MODEL_CASES = {
    "QSVC": ModelCase(kernels.QSVC(), X, LABELS, "predict_proba"),
    "QSVC-landmarks": ModelCase(kernels.QSVC(FIDELITY, n_landmarks=8), X, LABELS, "decision_function"),
    "QSVC-noise": ModelCase(kernels.QSVC(FIDELITY, backend=Simulator(noise=NOISES)), X, LABELS, "decision_function"),
    "QSVC-twin": ModelCase(kernels.QSVC(FIDELITY, backend=Twin(make_chip(noisy=True))), X, LABELS, "decision_function"),
    "QSVC-CircuitMap": ModelCase(
        kernels.QSVC(kernels.FisherKernel(maps.CircuitMap(build_circuit("a", "b"), ["a"], {"b": 0.7}))),
        X[:, :1],
        LABELS,
        "decision_function",
    ),
    "QSVR": ModelCase(kernels.QSVR(), X, CONTINUOUS_TARGET),
    "DualQSVC": ModelCase(kernels.DualQSVC(FIDELITY), X, LABELS, "decision_function"),
    "PegasosQSVC": ModelCase(kernels.PegasosQSVC(FIDELITY), X, LABELS, "decision_function"),
    "KernelTransformer": ModelCase(
        kernels.KernelTransformer(
            kernels.AlignedKernel(
                2 * kernels.FisherKernel(maps.HardwareEfficientMap(), centered=True).exp()
                + kernels.ProjectedKernel(maps.TensorProductMap()) * kernels.RBFKernel()
                + sum_fidelity_kernels(SMOOTH_MAPS) ** 2
            )
        ),
        X,
        LABELS,
        "transform",
    ),
    "FidelityKernel-bits": ModelCase(sum_fidelity_kernels([maps.BasisMap(), maps.QRACMap()]), BITS, method="__call__"),
    "FidelityKernel-circuit": ModelCase(kernels.FidelityKernel(build_circuit("a", "b")), X[:, :2], method="__call__"),
    "Pipeline": ModelCase(
        make_pipeline(datasets.TableEncoder(), kernels.BoundedScaler(), kernels.QSVR(FIDELITY)),
        TABLE,
        CONTINUOUS_TARGET,
    ),
    "CircuitReservoir": ModelCase(
        reservoirs.CircuitReservoir(build_circuit("u"), noise=NOISES[0]), SERIES, method="transform"
    ),
    "ReservoirEnsemble": ModelCase(
        reservoirs.ReservoirEnsemble([reservoirs.NoiseInducedReservoir(), reservoirs.IsingReservoir(3)]),
        SERIES[:20],
        method="transform",
    ),
    "EchoStateNetwork": ModelCase(reservoirs.EchoStateNetwork(5), SERIES[:20], method="transform"),
    "DelayLine": ModelCase(reservoirs.DelayLine(3), SERIES[:20], method="transform"),
    "ReservoirRegressor": ModelCase(reservoirs.ReservoirRegressor(SMALL_ENSEMBLE), SERIES, np.roll(SERIES, 1)),
    "ReservoirClassifier": ModelCase(
        reservoirs.ReservoirClassifier(SMALL_ENSEMBLE), WAVES, ["slow", "fast"] * 6, "decision_function"
    ),
    "ReservoirForecaster": ModelCase(
        reservoirs.ReservoirForecaster(SMALL_ENSEMBLE, horizon=5), SERIES, method="predict_interval"
    ),
    "QNNClassifier": ModelCase(variational.QNNClassifier(max_epochs=5), X, LABELS, "predict_proba"),
    "QNNRegressor": ModelCase(variational.QNNRegressor(max_epochs=5), X, CONTINUOUS_TARGET),
    "KernelAligner": ModelCase(variational.KernelAligner(n_steps=3), X, LABELS, "transform"),
    "EvolutionKernel": ModelCase(graphs.EvolutionKernel(graphs.Rydberg()), GRAPHS[:4], method="__call__"),
    "GraphClassifier": ModelCase(graphs.GraphClassifier(n_trials=2), GRAPHS, ["path", "star"] * 6, "decision_function"),
    "GraphRegressor": ModelCase(graphs.GraphRegressor(n_trials=2), GRAPHS, np.arange(12.0)),
    "BornMachine": ModelCase(generative.BornMachine(2), BITS, method="score_samples"),
    "QAELinearRegression": ModelCase(amplitude.QAELinearRegression(random_state=0), X, CONTINUOUS_TARGET),
    "QAELogisticRegression": ModelCase(
        amplitude.QAELogisticRegression(random_state=0), X, CONTINUOUS_TARGET > 0.5, "predict_proba"
    ),
    "FeedbackReservoir": ModelCase(
        reservoirs.FeedbackReservoir(
            reservoirs.HamiltonianReservoir("XZ", "ZX", [np.eye(4, k=1) / 2], protocol=reservoirs.WeakMeasurement(0.5)),
            [[0.3, -0.2]],
        ),
        SERIES[:20],
        method="transform",
    ),
    "QNN-states": ModelCase(
        variational.QNNRegressor(maps.StateMap(build_circuit("a", "b")), variational.ScipyOptimizer(), max_epochs=3),
        STATES,
        CONTINUOUS_TARGET,
    ),
    "QKRR": ModelCase(kernels.QKRR(kernels.ProjectedKernel(LAYERED, "scale", observables="XZ")), X, CONTINUOUS_TARGET),
    "QGPR": ModelCase(kernels.QGPR(FIDELITY, alpha=0.01), X, CONTINUOUS_TARGET),
    "QGPC": ModelCase(kernels.QGPC(FIDELITY), X, LABELS, "predict_proba"),
    # Separate rows exclude it from the tests of supervised models, since its score should fall outside the range.
    "QOneClassSVM": ModelCase(kernels.QOneClassSVM(), 0.5 * X, None, "decision_function"),
    "QuantumFeatures": ModelCase(kernels.QuantumFeatures(LAYERED, "pairs"), X, method="transform"),
    "StateMap": ModelCase(
        kernels.QKRR(kernels.ProjectedKernel(maps.StateMap(build_circuit("a", "b")))), STATES, CONTINUOUS_TARGET
    ),
    "LatticeMap": ModelCase(kernels.ProjectedKernel(maps.LatticeMap(make_chip())), X, method="__call__"),
    "Molecules": ModelCase(
        make_pipeline(datasets.MoleculeGraphs(), graphs.GraphRegressor(feature="local", n_trials=3)),
        ["C" * n + end for n in range(1, 7) for end in ("O", "N")],
        np.arange(12.0),
    ),
    "LogTargetRegressor": ModelCase(datasets.LogTargetRegressor(kernels.QSVR(FIDELITY)), X, np.exp(CONTINUOUS_TARGET)),
    "QSVC-search": ModelCase(
        kernels.QSVC(kernels.KernelSearch(["rbf"]), scoring="roc_auc"), X, LABELS, "predict_proba"
    ),
}


if __name__ == "__main__":
    directory = FIXTURES / f"models-v{FORMAT_VERSION}"
    directory.mkdir(exist_ok=True)
    for name, case in MODEL_CASES.items():
        path = directory / f"{name}.ketlearn"
        if not path.exists():
            model = case.fit_model()
            ketlearn.save({"model": model, "outputs": case.compute_outputs(model)}, path)
