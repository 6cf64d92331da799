"""Every loadable class has an archive that a release wrote, and that archive still gives the same values.

`models-v1` and `models-v2` hold the common estimators. `classes-v2` holds the remaining classes, and the optional
fields. Running this module as a script with 0.2.0 installed writes the missing archives of `classes-v2`.
"""

import dataclasses
import re
import zipfile

import networkx as nx
import numpy as np
import pandas as pd
import pytest
from qiskit_ibm_runtime.fake_provider import FakeManilaV2
from sklearn.base import BaseEstimator
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MinMaxScaler, StandardScaler

import ketlearn
from ketlearn import (
    amplitude,
    backends,
    certification,
    datasets,
    feature_maps,
    generative,
    graphs,
    kernels,
    noise,
    photonic,
    primitives,
    reservoirs,
    variational,
)
from tests.compatibility.pins import PIN_DIRECTORY, add_pins, read_pins
from tests.compatibility.test_seeded_outputs import (
    HAMILTONIAN,
    LABELS,
    SERIES,
    TARGETS,
    WEIGHTS,
    X,
    build_ansatz,
    build_feature_map,
    build_reservoir,
)

pytestmark = pytest.mark.filterwarnings("ignore::ketlearn.ConcentrationWarning")

FIXTURE_DIRECTORY = PIN_DIRECTORY.parent
ARCHIVE_DIRECTORY = FIXTURE_DIRECTORY / "classes-v2"
DENSITY_MATRICES = [np.diag([0.75, 0.25]), np.diag([0.375, 0.625])]
TABLE = pd.DataFrame(X, columns=["a", "b"])


def build_kernel(backend=None):
    return kernels.FidelityKernel(build_feature_map(), backend)


def build_amplitude_results():
    newton_bounds = {"gradient_bound": 1, "hessian_bound": 1, "convexity": 1, "lipschitz": 1, "distance": 0.5}
    return [
        amplitude.estimate_amplitude(0.375, random_state=0),
        amplitude.find_maximum(TARGETS, random_state=0),
        amplitude.solve_mdp(np.ones((1, 1, 1)), [[1.0]], 0.5, 0.1, random_state=0),
        amplitude.newton_minimize(lambda x: x[None], lambda x: np.ones((1, 1, 1)), [0.1], **newton_bounds),
    ]


def build_kernel_results():
    gram = build_kernel()(X[:4])
    return [
        kernels.calibrate(gram - np.eye(4) / 4, "clip"),
        kernels.concentration(build_kernel(), X),
        kernels.ConcentrationScan({"qubits": [2, 3], "variance": [0.25, 0.125]}, {"fidelity": 2.0}),
        kernels.fourier_spectrum(build_kernel(), max_frequency=2, at=(0.0, 0.0)),
        kernels.generalization_bound(gram, [1, -1, 1, -1], 100, 2),
        kernels.haar_fidelity(2),
        kernels.minimum_accuracy(build_feature_map(), X, LABELS),
        kernels.plan_training(100, 0.1),
    ]


def build_variational_results():
    network = variational.perceptron()
    return [
        variational.diagnose(build_ansatz(), HAMILTONIAN, n_samples=8),
        variational.minimize_energy(HAMILTONIAN, build_ansatz(), max_iterations=2),
        variational.Epoch(1, 0.5, 0.75, 100, np.array(WEIGHTS)),
        variational.teacher_student(network, network, n_teachers=1, n_points=10, epochs=1),
    ]


def build_other_results():
    return [
        backends.FisherForm(np.eye(2), centered=True),
        backends.NetworkState([np.array([[1.0, 0.0, 0.0, 0.5]])], "0123456789abcdef", 2, 0.001, 0.0001),
        certification.identity_test(DENSITY_MATRICES, copies=16, random_state=0),
        certification.statistic_moments(DENSITY_MATRICES, copies=16),
        datasets.Market.from_history(["a", "b"], X[:4]),
        generative.minimize(np.sum, 4, budget=4, random_state=0),
        graphs.Histograms(np.array([[0.25, 0.75]]), 2),
        photonic.compile_unitary(photonic.phase(0.3), "gaussian", attempts=1, random_state=0),
        photonic.entangled_risk(4, 2, 1, draws=10, random_state=0),
        photonic.unitary_cost(photonic.squeeze(0.375)),
        reservoirs.capacity(np.c_[SERIES, np.roll(SERIES, 1)], SERIES, max_degree=1, max_delay=2),
        reservoirs.EchoState(True, np.array([0, 8]), np.array([1.0, 1e-9])),
    ]


def build_optimizers():
    return [
        variational.Adam(0.125, shots=64),
        variational.GCANS(min_shots=32, averaging=False),
        variational.ICANS(min_shots=32),
        variational.NaturalGradient(0.125),
        variational.SGDDS(shots=64),
        variational.SPSA(perturbation=0.25),
    ]


def build_noises():
    return [
        [noise.AsWritten(), noise.BitFlip(0.125)],
        noise.Entangler(0.125),
        noise.GlobalDepolarizing(0.125),
        noise.KrausChannel([np.diag([1.0, 0.6]), np.eye(2, k=1) * 0.8]),
        noise.OverRotation(0.125, random_state=0),
    ]


def build_kernels():
    return [
        build_kernel() + kernels.ConstantKernel(0.5),
        kernels.FidelityKernel(feature_maps.DiscreteLogMap(7, 3, 1)),
        kernels.FidelityKernel(feature_maps.ForrelationMap(2)),
        kernels.PrecomputedKernel(np.array([[1.0, 0.25], [0.25, 1.0]])),
        kernels.TruncatedFidelityKernel(build_feature_map(), 2),
    ]


def evaluate_kernels(stored_kernels):
    inputs = [X[:2], [[1], [3]], [[1, 0, 1, 0], [0, 1, 1, 0]], [[0], [1]], X[:2]]
    return [kernel(rows) for kernel, rows in zip(stored_kernels, inputs, strict=True)]


def build_used_kernels():
    """Return kernels whose backends have already drawn one sample, and so store their seed counters."""
    simulator = backends.Simulator(256, random_state=1)
    twin = backends.Twin(FakeManilaV2(), 256, [0, 1], random_state=1)
    used_kernels = [build_kernel(simulator), build_kernel(twin)]
    graph_kernel = graphs.EvolutionKernel(pulses=(0.75, -0.75), shots=128, random_state=0)
    evaluate_used_kernels([*used_kernels, graph_kernel])
    return [*used_kernels, graph_kernel]


def evaluate_used_kernels(stored_kernels):
    *circuit_kernels, graph_kernel = stored_kernels
    return [kernel(X[:2]) for kernel in circuit_kernels] + [graph_kernel([nx.path_graph(3), nx.cycle_graph(3)])]


def build_primitives():
    return [primitives.Estimator(default_precision=0.125, random_state=3), primitives.Sampler(default_shots=8, seed=3)]


def run_primitives(stored_primitives):
    estimator, sampler = stored_primitives
    values = estimator.run([(build_ansatz(), HAMILTONIAN, WEIGHTS)]).result()[0].data.evs
    bits = sampler.run([(build_ansatz().measure_all(inplace=False), WEIGHTS)]).result()[0].data.meas.array
    return [values, bits]


def build_reservoir_states():
    """Return pairs of a reservoir and its state after four steps."""
    feedback = reservoirs.FeedbackReservoir(build_reservoir(None), [[0.25, -0.125]])
    hamiltonian = reservoirs.IsingReservoir(2, n_virtual_nodes=1)
    return [[reservoir, reservoir.run(SERIES[:4])[1]] for reservoir in (feedback, hamiltonian)]


def continue_reservoirs(pairs):
    return [reservoir.run(SERIES[4:7], state)[0] for reservoir, state in pairs]


def build_device_objects():
    device = backends.Device(FakeManilaV2(), 64, journal=None, qubits=[0, 1], window=2)
    return [device, backends.NominalDevice(128, 20), backends.DeviceState(SERIES[None, :2, None])]


def build_planned_model():
    twin = backends.Twin(FakeManilaV2(), "auto", random_state=1, max_seconds=60)
    return kernels.QSVC(kernels.ProjectedKernel(build_feature_map()), backend=twin).fit(X, LABELS)


def build_table_pipeline():
    network = variational.QNNRegressor(max_epochs=2, early_stopping=variational.EarlyStopping(3))
    scalers = [MinMaxScaler(), StandardScaler(), kernels.BoundedScaler()]
    return make_pipeline(*scalers, network).set_output(transform="pandas").fit(TABLE, TARGETS)


def build_panel():
    frame = pd.DataFrame({"store": ["north"] * 30 + ["south"] * 30, "sales": SERIES})
    return ketlearn.forecast(frame, "sales", 2, id="store").model


# Each case is a function that builds the stored value, and one that computes outputs from it, if it has any.
CASES = {
    "amplitude_results": (build_amplitude_results, None),
    "device_objects": (build_device_objects, None),
    "kernel_results": (build_kernel_results, None),
    "other_results": (build_other_results, None),
    "variational_results": (build_variational_results, None),
    "kernels": (build_kernels, evaluate_kernels),
    "noises": (build_noises, lambda noises: [build_kernel(backends.Simulator(noise=item))(X[:2]) for item in noises]),
    "optimizers": (build_optimizers, None),
    "panel": (build_panel, lambda panel: panel.predict(2)),
    "planned_model": (build_planned_model, lambda model: model.predict(X)),
    "primitives": (build_primitives, run_primitives),
    "reservoir_states": (
        build_reservoir_states,
        continue_reservoirs,
    ),
    "table_pipeline": (build_table_pipeline, lambda pipeline: pipeline.predict(TABLE[:4])),
    "used_kernels": (build_used_kernels, evaluate_used_kernels),
}


def flatten_values(value, path=""):
    """Map the path of each scalar, or of each array's norm, in the public fields of `value` to that number or text."""
    if isinstance(value, BaseEstimator):
        children = value.get_params(deep=False)
    elif dataclasses.is_dataclass(value):
        children = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    elif isinstance(value, list | tuple):
        children = value._asdict() if hasattr(value, "_asdict") else dict(enumerate(value))
    elif isinstance(value, dict):
        children = value
    elif isinstance(value, np.ndarray) and value.dtype.kind in "biufc":
        return {path: float(np.linalg.norm(value.ravel().astype(complex)))}
    else:
        scalar = value.item() if isinstance(value, np.generic) else value
        return {path: scalar} if isinstance(scalar, int | float | str | None) else {}
    leaves = {}
    for name, child in children.items():
        if not isinstance(child, noise.DeviceNoise):  # A calibration has hundreds of values.
            leaves |= flatten_values(child, f"{path}/{name}")
    return leaves


def describe_archive(name, path):
    """Load the archive of case `name` from `path`, and return its field values and each element of its outputs."""
    stored = ketlearn.load(path)
    compute_outputs = CASES[name][1]
    fields = flatten_values(stored, "fields")
    if compute_outputs is None:
        return fields
    outputs = compute_outputs(stored)
    arrays = outputs.values() if isinstance(outputs, dict) else outputs
    return fields | flatten_values(np.concatenate([np.ravel(array) for array in arrays]).tolist(), "outputs")


@pytest.mark.parametrize("name", CASES)
def test_released_archive_keeps_its_values_when_loaded_and_saved_again(name, tmp_path):
    expected = read_pins("stored_classes")[name]
    released_path = ARCHIVE_DIRECTORY / f"{name}.ketlearn"
    ketlearn.save(ketlearn.load(released_path), tmp_path / "saved_again")
    for path in (released_path, tmp_path / "saved_again"):
        actual = describe_archive(name, path)
        assert {key: actual[key] for key in expected} == pytest.approx(expected, abs=1e-7, nan_ok=True)


def list_stored_type_names():
    type_names = set()
    for path in FIXTURE_DIRECTORY.glob("*/*.ketlearn"):
        with zipfile.ZipFile(path) as archive:
            type_names.update(re.findall(r'"type": "(\w+\.[\w.]+)"', archive.read("manifest.json").decode()))
    return type_names


def test_every_released_loadable_class_has_a_fixture():
    from ketlearn.persistence.class_registry import TYPE_NAMES
    from ketlearn.persistence.migrations import RENAMED_CLASSES

    # A class that is newer than the last release gets its fixture with the next one.
    released_names = {name.replace(":", ".") for name in read_pins("public_api")}
    expected = {name for name in TYPE_NAMES if name in released_names or name.startswith("sklearn.")}
    stored = {RENAMED_CLASSES.get(name, name) for name in list_stored_type_names()}
    assert expected - stored == set()


if __name__ == "__main__":
    ARCHIVE_DIRECTORY.mkdir(exist_ok=True)
    for case_name, (build_value, _) in CASES.items():
        archive_path = ARCHIVE_DIRECTORY / f"{case_name}.ketlearn"
        if not archive_path.exists():
            ketlearn.save(build_value(), archive_path)
        add_pins("stored_classes", {case_name: describe_archive(case_name, archive_path)})
