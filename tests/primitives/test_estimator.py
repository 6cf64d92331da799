"""The Estimator follows Qiskit's V2 interface, and matches StatevectorEstimator."""

import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis.extra.numpy import mutually_broadcastable_shapes
from qiskit import QuantumCircuit, transpile
from qiskit.circuit import Gate, Parameter
from qiskit.circuit.library import efficient_su2, real_amplitudes
from qiskit.primitives import BaseEstimatorV2, BasePrimitiveJob, PrimitiveResult, StatevectorEstimator
from qiskit.primitives.containers import BindingsArray, ObservablesArray
from qiskit.primitives.containers.estimator_pub import EstimatorPub
from qiskit.providers import JobStatus
from qiskit.providers.fake_provider import GenericBackendV2
from qiskit.quantum_info import DensityMatrix, Pauli, SparseObservable, SparsePauliOp

from ketlearn import ResourceError
from ketlearn.backends import Device, Simulator
from ketlearn.noise import GlobalDepolarizing
from ketlearn.primitives import Estimator

CIRCUIT = efficient_su2(2, reps=1)
ENERGY = SparsePauliOp(["II", "ZI", "XX", "YZ"], [0.5, 1.0, -2.0, 0.25])
VALUES = np.linspace(0.1, 2.0, 8)
LABELS = ["ZI", "XY", "II", {"ZZ": 2.0, "IX": -1.0}, ENERGY, Pauli("-YY")]


def estimate_values(pub, estimator=None, **options):
    return (estimator or Estimator()).run([pub], **options).result()[0].data.evs


def assert_matches_qiskit(pubs):
    actual_results, expected_results = Estimator().run(pubs).result(), StatevectorEstimator().run(pubs).result()
    assert actual_results.metadata == expected_results.metadata
    for actual, expected in zip(actual_results, expected_results, strict=True):
        assert (actual.data.shape, actual.metadata) == (expected.data.shape, expected.metadata)
        for field in ("evs", "stds"):
            np.testing.assert_allclose(actual.data[field], expected.data[field], atol=1e-12, strict=True)


@given(mutually_broadcastable_shapes(num_shapes=2, max_dims=3, max_side=3))
def test_observables_broadcast_against_values(shapes):
    rng, (first, second) = np.random.default_rng(0), shapes.input_shapes
    observables = np.empty(first, object)
    for index in np.ndindex(first):
        observables[index] = LABELS[rng.integers(len(LABELS))]
    assert_matches_qiskit([(CIRCUIT, observables, rng.normal(size=(*second, 8)))])


def test_mixed_pub_formats_match_qiskit(rng):
    one_qubit_circuit = QuantumCircuit(1, metadata={"name": "one"})
    one_qubit_circuit.rx(Parameter("b") * 2, 0)
    by_name = {("θ[7]", "θ[0]"): [1.0, 2.0], tuple(CIRCUIT.parameters[1:7]): VALUES[:6]}
    typed = EstimatorPub(CIRCUIT, ObservablesArray([ENERGY]), BindingsArray({tuple(CIRCUIT.parameters): VALUES}))
    bound, observable_list = CIRCUIT.assign_parameters(VALUES), [{"ZI": 1.0, "XY": float(k)} for k in range(400)]
    pubs = [(CIRCUIT, ENERGY, row.tolist()) for row in rng.normal(size=(3, 8))]
    pubs += [(CIRCUIT, label, VALUES) for label in LABELS] + [
        (CIRCUIT, ENERGY, by_name),
        typed,
        (bound, observable_list),
    ]
    pubs += [(one_qubit_circuit, "Z", values) for values in (0.3, [0.3], [0.4], [0.1, 0.2], [[0.1], [0.2]], [0.5, 0.6])]
    pubs += [(bound, ENERGY), (bound, LABELS, None), (bound, "ZZ", []), (CIRCUIT, "ZZ", np.empty((0, 8)))]
    assert_matches_qiskit([pubs[k] for k in rng.permutation(len(pubs))])
    assert len(Estimator().run(iter([])).result()) == 0


def test_pubs_from_generator_are_grouped_correctly():
    result = Estimator().run((CIRCUIT, {"ZI": float(k)}, VALUES) for k in range(1, 6)).result()
    np.testing.assert_allclose(
        [pub_result.data.evs for pub_result in result], np.arange(1, 6) * estimate_values((CIRCUIT, "ZI", VALUES))
    )


def test_projector_matches_its_pauli_expansion():
    expected = estimate_values((CIRCUIT, {"II": 0.25, "ZI": 0.25, "IX": -0.25, "ZX": -0.25}, VALUES))
    assert estimate_values((CIRCUIT, SparseObservable("0-"), VALUES)) == pytest.approx(expected)


def test_job_is_finished_and_picklable():
    job = Estimator().run([(CIRCUIT, ENERGY, VALUES)])
    assert isinstance(Estimator(), BaseEstimatorV2)
    assert isinstance(job, BasePrimitiveJob)
    assert isinstance(job.result(), PrimitiveResult)
    assert (job.status(), job.done(), job.in_final_state()) == (JobStatus.DONE, True, True)
    assert not any([job.running(), job.cancelled(), job.cancel()])
    assert pickle.loads(pickle.dumps(job)).result()[0].data.evs == job.result()[0].data.evs


@pytest.mark.parametrize(
    ("pubs", "error"),
    [
        ([(CIRCUIT, "Z", VALUES)], "number of qubits"),
        ([(CIRCUIT, ENERGY, VALUES), (CIRCUIT, ENERGY, VALUES[1:])], "inconsistent"),
        ([(CIRCUIT, ENERGY)], "number of values"),
        ([(CIRCUIT, ["ZZ"] * 2, [VALUES] * 3)], "broadcast"),
        ([(CIRCUIT, ENERGY, VALUES, -1.0)], "non-negative"),
        ([(CIRCUIT, SparsePauliOp("ZZ", 1j), VALUES)], "Hermitian"),
        ([(CIRCUIT, ENERGY, VALUES * np.nan)], "finite"),
        ((CIRCUIT, ENERGY, VALUES), "wrap it"),
    ],
)
def test_invalid_pubs_raise(pubs, error):
    with pytest.raises(ValueError, match=error):
        Estimator().run(pubs)


def test_exact_values_meet_any_precision():
    result = Estimator().run([(CIRCUIT, ENERGY, VALUES), (CIRCUIT, ENERGY, VALUES, 0.3)], precision=0.1).result()
    assert [pub_result.metadata["target_precision"] for pub_result in result] == [0.1, 0.3]
    assert [pub_result.data.evs for pub_result in result] == [estimate_values((CIRCUIT, ENERGY, VALUES))] * 2


def test_a_default_precision_adds_seeded_errors():
    pub, exact = (CIRCUIT, ENERGY, [VALUES] * 2000), estimate_values((CIRCUIT, ENERGY, VALUES))
    repeating, advancing = Estimator(default_precision=0.5, seed=1), Estimator(default_precision=0.5, random_state=1)
    assert np.std(estimate_values(pub, repeating) - exact) == pytest.approx(0.5, rel=0.1)
    assert np.std(estimate_values(pub, repeating, precision=0.1) - exact) == pytest.approx(0.1, rel=0.1)
    np.testing.assert_allclose(estimate_values(pub, repeating, precision=0), exact)
    assert (estimate_values(pub, repeating) == estimate_values(pub, repeating)).all()
    assert (
        estimate_values(pub, advancing) == estimate_values(pub, Estimator(default_precision=0.5, random_state=1))
    ).all()
    assert (estimate_values(pub, advancing) != estimate_values(pub, advancing)).all()


def test_shots_are_repeated_until_they_reach_the_precision():
    pub, estimator = (CIRCUIT, "XX", [VALUES] * 500), Estimator(Simulator(shots=100, random_state=0))
    for precision, shots in [(None, 100), (0.1, 100), (0.02, 2500)]:
        (result,) = estimator.run([pub], precision=precision).result()
        assert result.metadata["shots"] == shots
        assert np.std(result.data.evs - estimate_values(pub)) == pytest.approx(result.data.stds.mean(), rel=0.15)
    with pytest.raises(ResourceError, match="coarser precision"):
        estimator.run([pub], precision=1e-9)
    with pytest.raises(ValueError, match="backend draws the shots"):
        estimator.set_params(seed=0).run([pub])


@pytest.mark.filterwarnings("ignore:.*QubitProperties")
def test_noisy_simulator_and_device_give_expected_values():
    pub = CIRCUIT, ["ZI", "XX"], VALUES
    np.testing.assert_allclose(
        estimate_values(pub, Estimator(Simulator(noise=GlobalDepolarizing(0.25)))), 0.75 * estimate_values(pub)
    )
    np.testing.assert_allclose(
        estimate_values(pub, Estimator(Device(GenericBackendV2(2, noise_info=False)))), estimate_values(pub), atol=0.06
    )


def test_resets_and_early_measurements_are_exact():
    circuit = QuantumCircuit(2, 1)
    _ = circuit.reset(1), circuit.ry(1.0, 0), circuit.cx(0, 1), circuit.reset(0), circuit.h(0)
    labels = ["ZI", "XI", "IX", "XX"]
    np.testing.assert_allclose(
        estimate_values((circuit, labels)),
        [DensityMatrix(circuit).expectation_value(Pauli(label)) for label in labels],
        atol=1e-12,
    )
    _ = circuit.measure(0, 0), circuit.h(0)
    assert estimate_values((circuit, "IZ")) == pytest.approx(0)


def test_gate_that_needs_bound_parameters_runs_per_row():
    class Rounded(Gate):
        def _define(self):
            self.definition = QuantumCircuit(1)
            self.definition.ry(round(float(self.params[0])), 0)

    circuit = QuantumCircuit(1)
    circuit.append(Rounded("rounded", 1, [Parameter("t")]), [0])
    np.testing.assert_allclose(estimate_values((circuit, "Z", [[0.9], [2.2]])), np.cos([1, 2]))


def test_in_place_circuit_edit_takes_effect():
    circuit = QuantumCircuit(1)
    assert estimate_values((circuit, "Z")) == 1
    circuit.x(0)
    assert estimate_values((circuit, "Z")) == pytest.approx(-1)


def test_circuit_transpiled_to_100_qubits_matches_original():
    circuit = real_amplitudes(2, reps=3)
    chain = [[qubit, qubit + 1] for qubit in range(99)]
    wide = transpile(circuit, coupling_map=chain, basis_gates=["rz", "sx", "cz"], initial_layout=[41, 40])
    assert estimate_values((wide, ENERGY.apply_layout(wide.layout), VALUES)) == pytest.approx(
        estimate_values((circuit, ENERGY, VALUES))
    )
