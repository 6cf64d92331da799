import json

import numpy as np
import pytest
from scipy.stats import unitary_group

import ketlearn
from ketlearn.photonic import (
    beamsplitter,
    compile_unitary,
    displace,
    kerr,
    phase,
    phase_space_map,
    squeeze,
    standard_ansatz,
    unitary_cost,
)
from ketlearn.photonic.gates import OpticalCircuitBatch
from ketlearn.photonic.gaussian import GaussianLoss, compute_gaussian_fidelities
from ketlearn.photonic.probes import make_probe

TARGETS = {
    "gaussian": [phase(2.0), squeeze(0.7), phase(-1.1), displace(0.8 - 0.5j)],
    "beamsplitter": [phase(0.4), beamsplitter(1.1, 2.5), phase(-2.0, 1)],
    "interferometer": unitary_group.rvs(4, random_state=0),
    "kerr": kerr(0.5),
}


@pytest.mark.parametrize("cost", ["tmss", "local", "coherent"])
@pytest.mark.parametrize("name", TARGETS)
def test_every_target_is_recovered(name, cost):
    result = compile_unitary(TARGETS[name], name, cost, random_state=0)
    assert result.converged
    assert result.history[-1] == result.cost < 1e-8 < result.history[0]
    if name == "kerr":
        assert np.exp(1j * result.parameters[0]) == pytest.approx(np.exp(0.5j), abs=1e-5)
    else:
        np.testing.assert_allclose(
            *(np.column_stack(phase_space_map(c)) for c in (result.gates, TARGETS[name])), atol=1e-4
        )


@pytest.mark.parametrize("name", TARGETS)
def test_shots_reach_their_noise_floor(name):
    for shots in (1000, 100_000):
        result = compile_unitary(TARGETS[name], name, shots=shots, random_state=0)
        assert 0 < result.exact_cost < len(result.parameters) / shots
        assert result.cost * shots == pytest.approx(round(result.cost * shots))


@pytest.mark.parametrize("cost", ["tmss", "local", "coherent"])
def test_adjoint_gradient_matches_finite_differences(cost, rng):
    gates, probe = standard_ansatz("gaussian", 3), make_probe(cost, 3, 0.6, 1.0, None, rng)
    target, values = (
        OpticalCircuitBatch(gates, rng.normal(0, 0.4, (1, len(gates), 2))).get_circuit(0),
        rng.normal(0, 0.4, (len(gates), 2)),
    )
    offsets = 1e-6 * np.eye(values.size).reshape(-1, *values.shape)
    ahead, behind = (
        -np.log(compute_gaussian_fidelities(target, OpticalCircuitBatch(gates, values + s * offsets), probe))
        for s in (1, -1)
    )
    loss, gradient = GaussianLoss(target, gates, probe)(values)
    assert loss == pytest.approx(ahead[0], abs=1e-4)
    np.testing.assert_allclose(gradient.ravel(), (ahead - behind) / 2e-6, atol=1e-7)


def test_the_schedule_escapes_the_kerr_minima(rng):
    starts = rng.uniform(-np.pi, np.pi, 20)
    staged, direct = (
        sum(compile_unitary(kerr(0.5), "kerr", initial=start, squeezing=r, attempts=1).converged for start in starts)
        for r in (None, 1.5)
    )
    assert (staged, direct <= 8) == (20, True)


def test_a_mixed_circuit_is_recovered_in_fock_space():
    result = compile_unitary(
        [squeeze(0.2), kerr(0.3), displace(0.3j)], [squeeze(0), kerr(0), displace(0)], random_state=0
    )
    np.testing.assert_allclose(result.parameters, [0.2, 0.3, 0, 0.3], atol=1e-4)
    assert result.cost < 1e-8
    assert result.leakage < 1e-9


def test_a_fock_matrix_is_a_kerr_target():
    result = compile_unitary(np.diag(np.exp(0.4j * np.arange(8) ** 2)), "kerr", random_state=0)
    assert (result.parameters[0], result.cutoff, result.converged) == (pytest.approx(0.4, abs=1e-5), 8, True)
    assert result.leakage == pytest.approx(np.tanh(0.5) ** 16)


def test_function_ansatz_can_share_a_parameter():
    result = compile_unitary([phase(0.6), phase(1.2, 1)], lambda x: [phase(x[0]), phase(2 * x[0], 1)], initial=[0])
    assert result.parameters == pytest.approx([0.6], abs=1e-5)


def test_unreachable_target_reports_no_convergence():
    result = compile_unitary(squeeze(0.5), "phase", attempts=2, random_state=0)
    assert not result.converged
    assert 0.5 < result.cost <= unitary_cost(squeeze(0.5), squeezing=1.5).value


def test_compilation_is_reproducible_and_survives_save_and_load(tmp_path):
    first, second = (compile_unitary(TARGETS["gaussian"], "gaussian", shots=500, random_state=3) for _ in range(2))
    np.testing.assert_array_equal(first.history, second.history)
    ketlearn.save(first, tmp_path / "found.ketlearn")
    assert unitary_cost(ketlearn.load(tmp_path / "found.ketlearn").gates, first.gates).value < 1e-14


@pytest.mark.parametrize(
    ("ansatz", "options", "message"),
    [
        ("lens", {}, "ansatz"),
        ("beamsplitter", {}, "two modes"),
        (np.eye(3), {}, "no values"),
        (lambda x: phase(x[0]), {}, "initial"),
        ("phase", {"initial": [0]}, "3 values"),
        ("phase", {"cost": "coherent", "squeezing": 1}, "squeezing"),
        ("phase", {"attempts": 0}, "attempts"),
    ],
)
def test_invalid_input_raises_descriptive_error(ansatz, options, message):
    with pytest.raises(ValueError, match=message):
        compile_unitary(np.eye(3), ansatz, **options)


def test_the_study_recovers_its_targets(command, tmp_path):
    assert not command("reproduce", "photonic-compiling", "--quick", "--out", tmp_path).code
    assert json.loads((tmp_path / "summary.json").read_text())["worst_cost"] < 1e-8
