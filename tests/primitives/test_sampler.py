"""The Sampler follows Qiskit's V2 interface, and samples from the correct distribution."""

import numpy as np
import pytest
from qiskit import ClassicalRegister, QuantumCircuit, QuantumRegister
from qiskit.circuit import Parameter
from qiskit.circuit.library import efficient_su2
from qiskit.primitives import BaseSamplerV2, BitArray, SamplerPubResult, StatevectorSampler
from qiskit.primitives.containers.sampler_pub import SamplerPub
from qiskit.providers.fake_provider import GenericBackendV2
from qiskit.quantum_info import DensityMatrix, Kraus, Statevector
from qiskit_aer import AerSimulator
from scipy.stats import chi2_contingency, chisquare

from ketlearn import ResourceError, load, save
from ketlearn.backends import Device, Simulator, Twin, to_qiskit
from ketlearn.noise import BitFlip, GateNoise, GlobalDepolarizing, ReadoutError
from ketlearn.primitives import Estimator, Sampler


def sample_counts(pub, sampler=None, **options):
    return (sampler or Sampler(seed=0)).run([pub], **options).result()[0].join_data().get_counts()


def assert_drawn_from(probabilities, bits):
    observed = np.zeros(len(probabilities))
    observed[list(bits.get_int_counts())] = list(bits.get_int_counts().values())
    expected = bits.num_shots * np.asarray(probabilities)
    assert not observed[expected < 1e-9].any()
    is_frequent = expected > 5
    assert (
        chisquare(
            observed[is_frequent], expected[is_frequent] * observed[is_frequent].sum() / expected[is_frequent].sum()
        ).pvalue
        > 1e-3
    )


def build_bell_circuit():
    circuit = QuantumCircuit(2)
    _ = circuit.h(0), circuit.cx(0, 1), circuit.measure_all()
    return circuit


@pytest.mark.parametrize("entanglement", ["linear", [(0, 8), (1, 2), (2, 3), (4, 6), (6, 7)]])
def test_each_row_is_sampled_from_its_distribution(rng, entanglement):
    circuit = efficient_su2(9, entanglement=entanglement, reps=1)
    values = rng.normal(size=(2, 1, circuit.num_parameters))
    (result,) = Sampler(seed=0).run([(circuit.measure_all(inplace=False), values, 20_000)]).result()
    assert (result.data.shape, result.data.meas.shape, result.data.meas.num_bits) == ((2, 1), (2, 1), 9)
    for row in range(2):
        state = Statevector(circuit.assign_parameters(values[row, 0]))
        assert_drawn_from(state.probabilities(), result.data.meas[row, 0])


def test_registers_are_filled_as_in_qiskit(rng):
    first, second, unused = ClassicalRegister(10, "a"), ClassicalRegister(2, "b"), ClassicalRegister(1, "c")
    circuit = QuantumCircuit(QuantumRegister(5), first, second, unused, metadata={"kind": "test"})
    circuit.add_register(ClassicalRegister(name="alias", bits=[second[1], first[9]]))
    _ = circuit.x([0, 3]), circuit.rx(Parameter("t"), 1), circuit.barrier()
    circuit.measure([0, 1, 2, 3, 3, 4, 0], [first[9], first[0], first[1], first[4], second[1], first[4], second[0]])
    bound = circuit.assign_parameters([np.pi])
    pubs = [(circuit, [[0.0], [np.pi]]), bound, (circuit, [np.pi], 3), (circuit, [0.0], 3), (circuit, {"t": 0.0})]
    pubs += [(bound,), (bound, None, 2), (bound, np.empty((2, 0))), SamplerPub(bound), (circuit, np.empty((0, 1)))]
    actual_results, expected_results = (
        sampler_class(default_shots=5).run(iter(pubs)).result() for sampler_class in (Sampler, StatevectorSampler)
    )
    assert isinstance(Sampler(), BaseSamplerV2)
    assert actual_results.metadata == expected_results.metadata
    for actual, expected in zip(actual_results, expected_results, strict=True):
        assert isinstance(actual, SamplerPubResult)
        assert (actual.metadata, actual.data.shape, list(actual.data)) == (
            expected.metadata,
            expected.data.shape,
            list(expected.data),
        )
        assert all(actual.data[name] == expected.data[name] for name in actual.data)
        assert actual.join_data().get_counts() == expected.join_data().get_counts()
        assert actual.join_data(["b", "a"]) == expected.join_data(["b", "a"])


@pytest.mark.parametrize("width", [1, 8, 9, 64, 70])
def test_counts_match_qiskit_bit_array(width):
    circuit = QuantumCircuit(width)
    _ = circuit.h({0, width // 2, width - 1}), circuit.rz(Parameter("t"), 0), circuit.measure_all()
    actual = Sampler(seed=0).run([(circuit, np.zeros((2, 3, 1)), 50)]).result()[0].data.meas
    expected = BitArray(actual.array, width)
    for index in (None, (1, 2)):
        assert actual.get_counts(index) == expected.get_counts(index)
        assert actual.get_int_counts(index) == expected.get_int_counts(index)


def test_most_specific_shots_argument_takes_precedence():
    backend = Simulator(shots=7)
    assert sum(sample_counts(build_bell_circuit()).values()) == Sampler().default_shots == 1024
    assert sum(sample_counts(build_bell_circuit(), Sampler(backend)).values()) == 7
    assert sum(sample_counts(build_bell_circuit(), Sampler(backend, default_shots=6)).values()) == 6
    assert sum(sample_counts(build_bell_circuit(), Sampler(default_shots=6), shots=5).values()) == 5
    assert sum(sample_counts((build_bell_circuit(), None, 4), shots=5).values()) == 4


def test_seed_repeats_each_run_and_random_state_advances():
    def run_twice(sampler):
        return [sampler.run([build_bell_circuit()]).result()[0].data.meas.array.tobytes() for _ in range(2)]

    first, second = run_twice(Sampler(seed=3))
    assert first == second != run_twice(Sampler(seed=4))[0]
    for make in (
        lambda: Sampler(seed=np.random.default_rng(0)),
        lambda: Sampler(random_state=0),
        lambda: Sampler(Simulator(random_state=0)),
    ):
        assert run_twice(make()) == run_twice(make())
        assert len(set(run_twice(make()))) == 2
    assert len(set(run_twice(Sampler()))) == 2
    left, right = Sampler(seed=0).run([build_bell_circuit(), build_bell_circuit()]).result()
    assert left.data.meas != right.data.meas


def test_invalid_input_raises():
    conditional = QuantumCircuit(1, 1)
    with conditional.if_test((0, 1)):
        conditional.x(0)
    for pubs, shots, error in [
        ([build_bell_circuit()], 0, "positive"),
        ([(build_bell_circuit(), None, -1)], None, "positive"),
        ([(build_bell_circuit(), [1.0])], None, "inconsistent"),
        (build_bell_circuit(), None, "wrap it"),
        ([conditional], None, "Control flow"),
    ]:
        with pytest.raises(ValueError, match=error):
            Sampler().run(pubs, shots=shots)
    with pytest.raises(TypeError, match="integer"):
        Sampler().run([build_bell_circuit()], shots=1.5)
    with pytest.raises(ResourceError, match="memory"):
        Sampler().run([build_bell_circuit()], shots=10**13)
    with pytest.raises(ValueError, match=r"samples\(\)"):
        Sampler(Device(GenericBackendV2(2))).run([build_bell_circuit()])
    with pytest.warns(UserWarning, match="no classical register"):
        assert len(Sampler().run([QuantumCircuit(1)]).result()[0].data) == 0


def test_mid_circuit_measurements_and_resets_run_without_noise():
    circuit = QuantumCircuit(1, 4)
    _ = circuit.h(0), circuit.measure(0, 0), circuit.x(0), circuit.measure(0, 1), circuit.reset(0)
    _ = circuit.measure(0, 2), circuit.x(0), circuit.measure(0, 3)
    assert set(sample_counts(circuit)) == {"1001", "1010"}
    with pytest.raises(ValueError, match="under noise"):
        sample_counts(circuit, Sampler(Simulator(noise=BitFlip(0.1))))


@pytest.mark.parametrize("is_twin", [False, True])
def test_initialize_in_mid_circuit_runs_under_noise(is_twin):
    circuit = QuantumCircuit(2)
    circuit.ry(1.0, 0)
    circuit.cx(0, 1)
    circuit.initialize([0, 1], 0)
    circuit.measure_all()
    if is_twin:
        backend = Twin(GenericBackendV2(2, seed=0), mitigate=True)
        reset_error = 0
    else:
        reset_error = 0.1
        backend = Simulator(noise=GateNoise({"reset": BitFlip(reset_error)}))
    bits = Sampler(backend, seed=0).run([circuit], shots=20_000).result()[0].data.meas.to_bool_array("little")
    assert bits.mean(axis=0) == pytest.approx([1 - reset_error, np.sin(0.5) ** 2], abs=0.012)


def test_60_qubit_ghz_state_gives_two_outcomes():
    circuit = QuantumCircuit(60)
    _ = circuit.h(0), circuit.cx(range(59), range(1, 60)), circuit.measure_all()
    assert set(sample_counts(circuit, shots=40)) == {"0" * 60, "1" * 60}


def test_noise_matches_a_density_matrix():
    circuit, state = QuantumCircuit(3), DensityMatrix.from_label("000")
    _ = circuit.ry(1.0, 0), circuit.cx(0, 1)
    flip = Kraus([0.9**0.5 * np.eye(2), 0.1**0.5 * np.eye(2)[::-1]])
    for instruction, qubits in zip(circuit.data, ([0], [0, 1]), strict=True):
        state = state.evolve(instruction.operation, qubits)
        for qubit in qubits:
            state = state.evolve(flip, [qubit])
    confusion_matrix = np.array([[0.95, 0.2], [0.05, 0.8]])
    expected = np.kron(np.kron(confusion_matrix, confusion_matrix), confusion_matrix) @ (
        0.7 * state.probabilities() + 0.3 / 8
    )
    backend = Simulator(noise=[BitFlip(0.1), GlobalDepolarizing(0.3), ReadoutError(0.05, 0.2)])
    (result,) = Sampler(backend, seed=0).run([circuit.measure_all(inplace=False)], shots=50_000).result()
    assert_drawn_from(expected, result.data.meas)


def test_twin_samples_match_aer():
    from qiskit_aer.primitives import SamplerV2

    chip, circuit = GenericBackendV2(3, coupling_map=[[0, 1], [1, 2]], seed=4), QuantumCircuit(3, 2)
    circuit.x(0), circuit.sx(1), circuit.cx(1, 2), circuit.cx(0, 1), circuit.measure([2, 0], [0, 1])
    expected = sample_counts(circuit, SamplerV2.from_backend(chip, seed=0), shots=20_000)
    actual = sample_counts(circuit, Sampler(Twin(chip, 20_000, [0, 1, 2], random_state=0, idle_decay=False)))
    assert sorted(actual) == sorted(expected) == ["00", "01", "10", "11"]
    assert chi2_contingency([[histogram[key] for key in actual] for histogram in (actual, expected)]).pvalue > 1e-3
    with pytest.raises(ValueError, match="extrapolated"):
        sample_counts(circuit, Sampler(Twin(chip, mitigate="zne")))


def test_twin_preserves_bit_order_after_routing():
    chip, circuit = GenericBackendV2(5, coupling_map=[[k, k + 1] for k in range(4)], seed=0), QuantumCircuit(4)
    circuit.x(0), circuit.cx(0, [1, 2, 3]), circuit.cx(3, 1), circuit.measure_all()
    actual = sample_counts(circuit, Sampler(Twin(chip), seed=0))
    assert 900 < actual["1101"] < 1024


class SamplesOnlyBackend:
    def samples(self, batch, shots, seed=None):
        return [[[bit == "1" for bit in shot[::-1]] for shot in Statevector(circuit).sample_memory(shots)]
                for circuit in to_qiskit(batch)]  # fmt: skip


class ExpectationsOnlyBackend:
    expectations = Simulator().expectations


@pytest.mark.parametrize("backend", [SamplesOnlyBackend(), ExpectationsOnlyBackend()])
def test_user_backend_needs_only_samples_or_expectations(backend):
    circuit = QuantumCircuit(3, 2)
    circuit.ry(Parameter("x"), 2), circuit.cx(2, 0), circuit.x(0), circuit.measure([2, 0], [0, 1])
    bits = Sampler(backend, seed=0).run([(circuit, [[0.0], [np.pi / 2]])], shots=400).result()[0].data.c
    assert bits.get_counts(0) == {"10": 400}
    assert sorted(bits.get_counts(1)) == ["01", "10"]
    assert 130 < bits.get_counts(1)["01"] < 270


def test_saved_primitives_continue_their_seed_sequence(tmp_path):
    sampler = Sampler(Twin(GenericBackendV2(2, seed=0)), default_shots=500, random_state=0)
    first = sample_counts(build_bell_circuit(), sampler)
    save([sampler, Estimator(default_precision=0.1, seed=3)], tmp_path / "primitives")
    loaded, estimator = load(tmp_path / "primitives")
    assert sample_counts(build_bell_circuit(), loaded) == sample_counts(build_bell_circuit(), sampler) != first
    assert (estimator.default_precision, estimator.seed) == (0.1, 3)


@pytest.mark.parametrize("nested", [False, True])
def test_initialize_in_mid_circuit_matches_aer(nested):
    body = QuantumCircuit(3, 3)
    body.h(0)
    body.cx(0, [1, 2])
    body.initialize([0.6, 0, 0.8j, 0], [0, 2])
    body.cx(2, 1)
    body.measure([0, 1, 2], [0, 1, 2])
    circuit = body.copy_empty_like()
    circuit.compose(body.to_instruction() if nested else body, range(3), range(3), inplace=True)
    actual = Sampler(seed=0).run([circuit], shots=4000).result()[0].data.c.get_counts()
    expected = AerSimulator(seed_simulator=0).run(body, shots=4000).result().get_counts()
    assert sorted(actual) == sorted(expected) == ["000", "010", "100", "110"]
    assert chi2_contingency([[counts[key] for key in actual] for counts in (actual, expected)]).pvalue > 1e-3
