"""Find every public class and function from `__all__`, and run each on a small input."""

import inspect
from importlib import import_module
from pkgutil import walk_packages

import numpy as np
import pandas as pd
from qiskit.circuit import Parameter, QuantumCircuit
from qiskit.quantum_info import SparsePauliOp
from sklearn.base import is_classifier

import ketlearn
from ketlearn import feature_maps, graphs, kernels, noise, photonic, primitives, reservoirs, variational
from ketlearn.backends import DryRun, NominalDevice, Simulator
from tests.product.models import BITS, CONTINUOUS_TARGET, GRAPHS, LABELS, SERIES, TABLE, WAVES, X
from workloads.mock_ibm_service import make_chip

# These have no parameters to validate: they store results or fitted state, or are tools for writing a model.
EXCLUDED_EXPORTS = {
    "Adjustment",
    "Capacity",
    "ColumnEncoding",
    "Compilation",
    "Cost",
    "DeviceNoise",
    "DeviceState",
    "Diagnosis",
    "Estimate",
    "Explanation",
    "FeedbackState",
    "Gate",
    "IdentityResult",
    "IntervalScale",
    "LayeredMap",
    "Lessons",
    "LieAlgebra",
    "MDPSolution",
    "Maximum",
    "MinimumAccuracy",
    "ModelComparison",
    "NewtonResult",
    "Plan",
    "Trial",
    "OperatorSpace",
    "Panel",
    "Restriction",
    "Result",
    "ScaledReservoir",
    "NetworkState",
    "SimulatedState",
    "Smoothing",
    "SupportsExpectations",
    "SupportsFisher",
    "SupportsGradients",
    "SupportsOverlaps",
    "SupportsSamples",
    "SupportsStates",
    "SupportsTrajectories",
    "as_backend",
    "budgeted",
    "replace_backends",
    "to_qiskit",
}


def find_exports():
    """Map each public name, such as "kernels.QSVC", to its class or function."""
    # The studies implement the commands, and their public functions are exported by the top-level package.
    names = [
        module.name
        for module in walk_packages(ketlearn.__path__, "ketlearn.")
        if (module.ispkg or module.name.count(".") == 1)
        and not module.name.startswith(("ketlearn.studies", "ketlearn.__main__", "ketlearn.torch"))
    ]
    exports = {}
    for package in map(import_module, ["ketlearn", *names]):
        for name in getattr(package, "__all__", ()):
            export = getattr(package, name)
            if is_configurable(export) and name not in EXCLUDED_EXPORTS and export not in exports.values():
                exports[f"{package.__name__}.{name}".removeprefix("ketlearn.")] = export
    return exports


def is_configurable(export):
    if inspect.isclass(export):
        return not issubclass(export, tuple | BaseException)
    return inspect.isroutine(export)


def build_circuit():
    circuit, x, w = QuantumCircuit(2), Parameter("x"), Parameter("w")
    circuit.ry(x, 0)
    circuit.rx(w, 1)
    circuit.cx(0, 1)
    return circuit


def build_reservoir_step():
    return build_circuit().assign_parameters({"w": 0.3})


ROWS, CLASSES = X[:12, :2], np.where(CONTINUOUS_TARGET[:12] > 0.5, 1, -1)
GRAM = np.exp(-((ROWS[:, None] - ROWS) ** 2).sum(axis=2))
Z = np.diag([1.0, -1.0])
HAMILTONIAN = SparsePauliOp(["ZZ", "XI"])


def make_layered_map():
    return feature_maps.AlternatingMap(scale=0.5)


def make_fidelity_kernel():
    return kernels.FidelityKernel(make_layered_map())


def make_ensemble():
    return reservoirs.diverse_ensemble(2)


# The value of a required parameter by name, unless ARGUMENTS overrides it. A function is called for a new value.
DEFAULT_ARGUMENTS = {
    **dict.fromkeys(["kernel", "k1", "k2", "model", "model_or_kernel"], make_fidelity_kernel),
    **dict.fromkeys(["n_states", "dimension", "n_qubits", "n_modes", "layer", "layers", "n_members", "rank"], 2),
    **dict.fromkeys(["n_steps", "n_rows", "shots", "copies", "n_terms", "n_iterations", "n_bits"], 8),
    **dict.fromkeys(["p", "p01", "gamma", "epsilon", "theta", "alpha", "chi", "angle", "r", "time", "problem"], 0.1),
    **dict.fromkeys(["gram", "classical", "quantum"], GRAM),
    **dict.fromkeys(["states", "unitary", "matrix", "operators"], np.eye(2)),
    **dict.fromkeys(["y_true", "y_pred", "values"], CONTINUOUS_TARGET),
    **dict.fromkeys(["teacher", "student"], variational.perceptron),
    **dict.fromkeys(["teacher_map", "student_map"], GRAM),
    **dict.fromkeys(["device", "backend"], make_chip),
    **dict.fromkeys(["t1", "t2"], 50.0),
    "feature_map": make_layered_map,
    "X": ROWS,
    "y": CLASSES,
    "hamiltonian": HAMILTONIAN,
    "circuit": build_circuit,
    "step": build_reservoir_step,
    "target": photonic.phase(0.3),
}

# Required arguments that DEFAULT_ARGUMENTS lacks, and parameters that keep a run fast or enable another one.
ARGUMENTS = {
    "compare": {"data": TABLE.assign(y=CONTINUOUS_TARGET), "target": "y"},
    "compare_models": {"models": {"SVM": kernels.QSVC(make_fidelity_kernel())}, "datasets": {"rows": (ROWS, CLASSES)}},
    "forecast": {"data": pd.DataFrame({"y": SERIES[:40]}), "column": "y", "horizon": 2},
    "on_cluster": {"scheduler": None},
    "amplitude.solve_mdp": {"transitions": np.ones((1, 1, 1)), "rewards": [[1.0]], "gamma": 0.5, "epsilon": 0.1},
    "amplitude.newton_minimize": {
        "gradients": lambda: lambda x: x[None],
        "hessians": lambda: lambda x: np.ones((1, 1, 1)),
        "start": [0.1],
        **dict.fromkeys(["gradient_bound", "hessian_bound", "convexity", "lipschitz"], 1),
        "distance": 0.5,
    },
    "backends.exact_simulator": {"backend": None},
    "backends.estimate_cost": {"model": lambda: kernels.QSVC(make_fidelity_kernel()), "y": CLASSES},
    "backends.Device": {"journal": None},
    "feature_maps.CircuitMap": {"inputs": ["x", "w"]},
    "feature_maps.LatticeMap": {"coupling": [(0, 1), (1, 2), (2, 3)]},
    "generative.Portfolio": {"returns": [0.1, 0.2, 0.1], "covariance": np.eye(3), "cardinality": 2},
    "generative.minimize": {"cost": lambda: np.sum, "budget": 10},
    "graphs.GraphClassifier": {"n_trials": 2},
    "graphs.GraphRegressor": {"n_trials": 2},
    "kernels.concentration_scan": {"qubits": (2, 3), "n_rows": 5, "repeats": 2},
    "kernels.fourier_spectrum": {"at": (0.0, 0.0), "max_frequency": 3},
    "kernels.AlignedKernel": {"kernel": lambda: make_fidelity_kernel() + kernels.RBFKernel()},
    "noise.GateNoise": {"table": {"cz": noise.BitFlip(0.1)}},
    "noise.KrausChannel": {"operators": [np.eye(2)]},
    "noise.OnQubits": {"noise": noise.BitFlip(0.1), "qubits": 0},
    "photonic.compile_unitary": {"ansatz": "gaussian", "attempts": 1},
    "photonic.phase_space_map": {"circuit": photonic.phase(0.3)},
    "photonic.standard_ansatz": {"name": "gaussian"},
    "reservoirs.FeedbackReservoir": {"reservoir": lambda: reservoirs.IsingReservoir(2, 1.0, 1), "gains": [[0.1, 0.2]]},
    "reservoirs.HamiltonianReservoir": {"h0": "XZ", "drives": "ZX", "trotter_steps": 1},
    "reservoirs.WeakMeasurement": {"strength": 0.5},
    "reservoirs.ReservoirEnsemble": {"members": lambda: make_ensemble().members},
    "reservoirs.ReservoirClassifier": {"reservoir": make_ensemble},
    "reservoirs.ReservoirForecaster": {"reservoir": make_ensemble, "horizon": 2},
    "reservoirs.ReservoirRegressor": {"reservoir": make_ensemble},
    "reservoirs.capacity": {"states": np.c_[SERIES, np.roll(SERIES, 1)], "inputs": SERIES, "max_delay": 2},
    "reservoirs.diverse_ensemble": {"n_members": 2},
    "reservoirs.select_members": {"ensemble": make_ensemble, "u": SERIES, "y": SERIES, "n_members": 1, "max_delay": 2},
    "variational.KernelAligner": {"n_steps": 1},
    "variational.QNNClassifier": {"max_epochs": 1},
    "variational.QNNRegressor": {"max_epochs": 1},
    "variational.QuantumModel": {"inputs": ["x"], "weights": ["w"], "observables": [HAMILTONIAN]},
    "variational.controllable_variance": {"generator": Z, "observable": Z, "density": np.diag([1.0, 0.0])},
    "variational.diagnose": {
        "circuit": lambda: variational.ising_ansatz(2, 2),
        "observable": HAMILTONIAN,
        "n_samples": 8,
    },
    "variational.effective_dimension": {
        "model": lambda: variational.QuantumModel(build_circuit(), ["x"], ["w"], [HAMILTONIAN]),
        "X": ROWS[:, :1],
        "n_data": 100,
    },
    "variational.lie_algebra": {"generators": [HAMILTONIAN]},
    "variational.minimize_energy": {"max_iterations": 1},
    "variational.teacher_student": {"n_teachers": 1, "n_points": 10, "epochs": 1},
}
for name in ("QSVC", "QSVR", "DualQSVC", "PegasosQSVC", "QKRR", "QGPR", "QGPC", "QOneClassSVM"):
    ARGUMENTS[f"kernels.{name}"] = {"kernel": make_fidelity_kernel}

# The training data of each estimator that does not take a table.
TRAINING_DATA = {
    "TableEncoder": (TABLE, CONTINUOUS_TARGET),
    "BornMachine": (BITS, None),
    "GraphClassifier": (GRAPHS, ["path", "star"] * 6),
    "GraphRegressor": (GRAPHS, np.arange(12.0)),
    "ReservoirClassifier": (WAVES, ["slow", "fast"] * 6),
    "ReservoirForecaster": (SERIES, None),
    "ReservoirRegressor": (SERIES, np.roll(SERIES, 1)),
}


def write_inputs(directory):
    """Write a small file for each reader, and return the readers' arguments."""
    table = "date,a,b\n" + "".join(f"2020-01-{day:02},{10 + day % 3},{20 + day % 4}\n" for day in range(1, 29))
    (directory / "table.csv").write_text(table)
    ketlearn.save(make_fidelity_kernel(), directory / "model")
    return {
        "datasets.read_table": {"path": directory / "table.csv"},
        "datasets.read_market": {"path": directory / "table.csv"},
        "datasets.read_series": {"path": directory / "table.csv", "columns": "a"},
        "load": {"path": directory / "model"},
    }


def call_export(name, export, kwargs):
    """Call `export` with `kwargs`, and with valid values for its other required parameters."""
    arguments = {**ARGUMENTS.get(name, {})}
    for parameter in inspect.signature(export).parameters.values():
        if parameter.default is parameter.empty and parameter.name not in {**arguments, **kwargs}:
            assert parameter.name in DEFAULT_ARGUMENTS, (
                f"Give {name} a value for {parameter.name} in tests/product/exports.py."
            )
            arguments[parameter.name] = DEFAULT_ARGUMENTS[parameter.name]
    return export(**{key: value() if inspect.isroutine(value) else value for key, value in arguments.items()} | kwargs)


def get_training_data(model):
    if isinstance(model, reservoirs.Reservoir):
        return SERIES[:20], None
    return TRAINING_DATA.get(type(model).__name__, (X, LABELS if is_classifier(model) else CONTINUOUS_TARGET))


def fit_model(model):
    rows, target = get_training_data(model)
    return model.fit(rows, LABELS if isinstance(model, variational.KernelAligner) else target)


def apply_model(model):
    """Run the fitted `model` on new data."""
    if isinstance(model, reservoirs.ReservoirForecaster):
        return model.predict(2)
    method = next(name for name in ("predict", "transform", "score_samples") if hasattr(model, name))
    rows = get_training_data(model)[0]
    return getattr(model, method)(rows * 0.9 if rows is X else rows)


def run_object(instance):
    """Run `instance` once. Constructors only store their parameters, so this is what validates them."""
    if hasattr(instance, "fit"):
        apply_model(fit_model(instance))
    elif isinstance(instance, graphs.EvolutionKernel):
        instance(GRAPHS[:2])
    elif isinstance(instance, kernels.AlignedKernel | kernels.KernelSearch):
        fit_model(kernels.QSVC(instance))
    elif isinstance(instance, kernels.Kernel):
        instance(ROWS[:2])
    elif isinstance(instance, feature_maps.FeatureMap):
        kernels.FidelityKernel(instance)(np.eye(2) if isinstance(instance, feature_maps.StateMap) else BITS[:2, :2])
    elif isinstance(instance, noise.Noise):
        kernels.FidelityKernel(make_layered_map(), Simulator(noise=instance))(ROWS[:2])
    elif isinstance(instance, NominalDevice):
        run_object(DryRun(instance))
    elif hasattr(instance, "overlaps"):
        kernels.FidelityKernel(make_layered_map(), instance)(ROWS[:1])
    elif isinstance(instance, graphs.Rydberg):
        run_object(graphs.EvolutionKernel(instance))
    elif isinstance(instance, variational.Optimizer):
        variational.minimize_energy(HAMILTONIAN, optimizer=instance, max_iterations=1)
    elif isinstance(instance, variational.ScipyOptimizer):
        fit_model(variational.QNNRegressor(max_epochs=1, optimizer=instance))
    elif isinstance(instance, variational.EarlyStopping):
        fit_model(variational.QNNRegressor(max_epochs=1, early_stopping=instance))
    elif isinstance(instance, variational.LayeredAnsatz):
        instance.model(n_features=2)
    elif isinstance(instance, primitives.Estimator):
        instance.run([(build_circuit(), "ZZ", [0.1, 0.2])])
    elif isinstance(instance, primitives.Sampler):
        instance.run([(build_circuit().measure_all(inplace=False), [0.1, 0.2])])
    elif isinstance(instance, variational.QuantumModel):
        instance(np.zeros((1, 1)), [0.0])
    elif hasattr(instance, "ask"):
        instance.ask()
    elif hasattr(instance, "__enter__"):
        with instance:
            pass
