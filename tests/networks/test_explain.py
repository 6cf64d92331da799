"""`explain` predicts the method that runs, resource errors give feasible hints, and fitted models store their error."""

import re

import numpy as np
import pytest
from qiskit.circuit.library import real_amplitudes, zz_feature_map
from qiskit.quantum_info import SparsePauliOp
from qiskit.transpiler import CouplingMap
from sklearn.base import clone

import ketlearn
from ketlearn.backends import Device, Simulator
from ketlearn.backends.simulator.dispatch import record_simulations
from ketlearn.feature_maps import HeisenbergMap, LatticeMap, ZZMap
from ketlearn.kernels import (
    QSVC,
    FidelityKernel,
    KernelSearch,
    ProjectedKernel,
    RBFKernel,
    TruncatedFidelityKernel,
    concentration,
)
from ketlearn.runtime.threads import Workers
from ketlearn.variational import QuantumModel, minimize_energy
from tests.product.models import MODEL_CASES
from workloads.mock_ibm_service import make_chip

ROWS = np.random.default_rng(0).normal(0, 0.3, (16, 30))
LABELS = ROWS[:, 0] > 0
DEEP_MAP = HeisenbergMap(steps=16, scale=0.2)


@pytest.mark.parametrize(
    ("feature_map", "width", "tolerance", "method"),
    [
        (ZZMap(), 3, None, "state vectors"),
        (ZZMap(reps=1), 30, None, "closed form"),
        (real_amplitudes(30, reps=1), 60, None, "tensor network"),
        (DEEP_MAP, 30, 0.01, "truncated tensor network"),
    ],
)
def test_explained_method_matches_executed_method(feature_map, width, tolerance, method):
    rows, backend = np.hstack([ROWS, ROWS])[:, :width], Simulator(tolerance=tolerance)
    with record_simulations() as records:
        plan = ketlearn.explain(feature_map, rows, backend=backend)
        assert not records
        ProjectedKernel(feature_map, backend=backend)(rows)
    assert (plan.method, plan.detail, plan.exact) == (method, records[0].detail, tolerance is None)
    assert records[0].method == method
    assert 0 < plan.seconds < 60
    assert plan.memory > 0
    assert tolerance is None or 0 < plan.error <= tolerance
    assert method == "state vectors" or "state vectors" in plan.alternatives
    assert method in repr(plan)
    assert method in plan._repr_html_()


@pytest.mark.parametrize(
    "name",
    [
        "QSVC-landmarks",
        "QSVC-twin",
        "Pipeline",
        "KernelTransformer",
        "QNNRegressor",
        "KernelAligner",
        "CircuitReservoir",
        "ReservoirRegressor",
        "ReservoirForecaster",
    ],
)
def test_explain_handles_each_model_type_without_mutating_it(name):
    case = MODEL_CASES[name]
    model = clone(case.model)
    with record_simulations() as records:
        assert ketlearn.explain(model, case.X, case.y).exact
    assert not records
    assert vars(model).keys() == vars(clone(model)).keys()
    assert ketlearn.explain(case.fit_model(), case.X).exact


def test_explaining_quantum_model_lists_values_and_gradients():
    circuit = real_amplitudes(30, reps=1)
    names, parity = list(circuit.parameters), SparsePauliOp.from_sparse_list([("ZZ", [0, 29], 1)], 30)
    plan = ketlearn.explain(QuantumModel(circuit, names[:30], names[30:], [parity]), ROWS)
    assert {part.work for part in plan.parts} == {"expectation values", "gradients"}
    assert plan.seconds == sum(part.seconds for part in plan.parts)


def test_explain_consumes_no_shots_and_no_seeds():
    device, sampled = Device(make_chip(), journal=None), ProjectedKernel(ZZMap(), backend=Simulator(10, random_state=0))
    assert ketlearn.explain(QSVC(backend=device), ROWS[:, :3]).method == "state vectors"
    assert device.spent.shots == 0
    ketlearn.explain(sampled, ROWS[:, :3])
    assert np.array_equal(sampled(ROWS[:, :3]), clone(sampled)(ROWS[:, :3]))


@pytest.mark.parametrize("model", [RBFKernel(), "circuit", QSVC("rbf")])
def test_explain_rejects_models_without_circuits(model):
    with pytest.raises(ValueError, match="circuits"):
        ketlearn.explain(model, ROWS)


def test_explain_reports_resource_error_with_feasible_tolerance():
    kernel = ProjectedKernel(DEEP_MAP)
    plan = ketlearn.explain(kernel, ROWS)
    with pytest.raises(ketlearn.ResourceError) as error_info:
        kernel(ROWS)
    assert (plan.method, plan.exact, plan.refusal) == (None, False, str(error_info.value))
    assert {"state vectors", "tensor network"} <= plan.alternatives.keys()
    tolerance = float(re.search(r"tolerance=([\d.]+)", plan.refusal)[1])
    assert kernel.set_params(backend=Simulator(tolerance=tolerance))(ROWS).shape == (16, 16)


def test_fully_coupled_map_gets_projected_kernel_and_depth_hints():
    rows = np.hstack([ROWS, ROWS[:, :6]])
    assert "use ProjectedKernel" in ketlearn.explain(FidelityKernel(zz_feature_map(36, 1)), rows).refusal
    assert "the first half of its gates" in ketlearn.explain(zz_feature_map(36, 2), rows).refusal
    assert ketlearn.explain(zz_feature_map(36, 1), rows).exact


def test_simulation_error_survives_kernel_search_and_saving(tmp_path):
    search = KernelSearch(["projected"], HeisenbergMap(steps=16, scale=0.02), column_scales=False)
    model = QSVC(search, backend=Simulator(100, tolerance=0.02, random_state=0)).fit(ROWS, LABELS)
    assert 0 < model.simulation_error_ <= 0.02
    ketlearn.save(model, tmp_path / "model")
    assert ketlearn.load(tmp_path / "model").simulation_error_ == model.simulation_error_
    assert model.set_params(kernel="auto", backend=None).fit(ROWS[:, :3], LABELS).simulation_error_ is None
    assert concentration(ProjectedKernel(DEEP_MAP, backend=Simulator(tolerance=0.02)), ROWS).shots > 1


def test_fixed_bond_kernel_reports_positive_error():
    kernel = TruncatedFidelityKernel(HeisenbergMap(steps=4, scale=0.2), max_bond=2)
    assert ketlearn.explain(kernel, ROWS).error > 0
    with pytest.warns(ketlearn.TruncationWarning):
        assert QSVC(kernel).fit(ROWS, LABELS).simulation_error_ > 0


def test_exact_energy_has_no_simulation_error():
    assert minimize_energy(SparsePauliOp("ZZ"), max_iterations=1).simulation_error is None


def test_requests_on_worker_threads_are_recorded():
    with record_simulations() as records, Workers(2) as workers:
        workers.map(ProjectedKernel(LatticeMap(CouplingMap.from_line(3))), [ROWS[:, :3]] * 4)
    assert len(records) == 4
