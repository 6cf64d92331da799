from functools import reduce

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.linalg import expm
from scipy.stats import unitary_group

import ketlearn
from ketlearn.photonic import (
    beamsplitter,
    displace,
    entangled_risk,
    fock_gate,
    interferometer,
    kerr,
    linear_optics_risk,
    phase,
    phase_space_map,
    squeeze,
    symplectic,
    unitary_cost,
)

COSTS = ["tmss", "local", "coherent"]


@pytest.mark.parametrize("in_fock_space", [[], [kerr(0)]])
@pytest.mark.parametrize(
    ("gate", "options", "value"),
    [
        (phase(0.3), {}, 0.029920),
        (displace(0.3), {}, 0.129665),
        (kerr(0.1), {}, 0.016507),
        (beamsplitter(-0.4), {}, 0.100715),
        (beamsplitter(-0.4), {"cost": "local"}, 0.096552),
        (kerr(0.1), {"cost": "coherent", "states": [1]}, 0.089928),
    ],
)
def test_costs_match_reference_values(gate, options, value, in_fock_space):
    result = unitary_cost(gate, in_fock_space, **options)
    assert result.value == pytest.approx(value, abs=6e-7)
    assert result.leakage < 1e-9


def build_dense_unitary(gates, levels):
    lower = np.diag(np.sqrt(np.arange(1, levels)), 1)
    modes = [np.kron(lower, np.eye(levels)), np.kron(np.eye(levels), lower)]

    def build_generator(gate):
        a, b, (x, y) = modes[gate.modes[0]], modes[gate.modes[-1]], (*gate.values, 0)[:2]
        half = {
            "phase": lambda: 0.5j * x * a.T @ a,
            "kerr": lambda: 0.5j * x * (a.T @ a) ** 2,
            "squeeze": lambda: x / 2 * a @ a,
            "displace": lambda: complex(x, y) * a.T,
            "beamsplitter": lambda: x * np.exp(1j * y) * b.T @ a,
        }[gate.name]()
        return half - half.conj().T

    return reduce(lambda total, gate: expm(build_generator(gate)) @ total, gates, np.eye(levels**2))


@pytest.mark.parametrize("extra", [[], [kerr(0.3, 1)]])
def test_costs_equal_the_dense_experiment(extra):
    levels, r, alphas = 13, 0.25, np.array([0.3 - 0.2j, 0.1j])
    target = [squeeze(0.1), displace(0.1 + 0.2j, 1), *extra, beamsplitter(0.7, 0.4), phase(0.5)]
    circuit = [beamsplitter(0.5, -0.3, (1, 0)), squeeze(-0.05, 1), displace(0.1j)]
    u, v = build_dense_unitary(target, levels), build_dense_unitary(circuit, levels)
    schmidt = np.tanh(r) ** np.arange(levels) / np.cosh(r)
    echo = (u @ v.conj().T * np.kron(schmidt, schmidt)).reshape([levels] * 4)  # Signals 0 and 1, then their idlers.
    pairs = [np.linalg.norm(np.einsum(path, echo, schmidt)) ** 2 for path in ("abad,a->bd", "abcb,b->ac")]
    coherent = build_dense_unitary([displace(alphas[0]), displace(alphas[1], 1)], levels)[:, 0]
    expected = [
        abs(np.einsum("abab,a,b", echo, schmidt, schmidt)) ** 2,
        np.mean(pairs),
        abs(np.vdot(v @ coherent, u @ coherent)) ** 2,
    ]
    results = [
        unitary_cost(target, circuit, cost, **({"states": [alphas]} if cost == "coherent" else {"squeezing": r}))
        for cost in COSTS
    ]
    np.testing.assert_allclose([1 - cost.value for cost in results], expected, atol=1e-7)


@settings(max_examples=12)
@given(st.lists(st.floats(-1, 1), min_size=4, max_size=4), st.sampled_from(COSTS))
def test_fock_space_agrees_with_phase_space(values, cost):
    a, b, c, d = values
    target = [
        squeeze(a / 5),
        interferometer(unitary_group.rvs(2, random_state=0), (2, 0)),
        displace(complex(b, c) / 3, 1),
    ]
    circuit = [beamsplitter(c, d, (0, 2)), phase(a, 1)]
    probe = {} if cost == "coherent" else {"squeezing": 0.3}
    gaussian, fock = (
        unitary_cost(target, circuit + extra_gates, cost, None, 0, **probe) for extra_gates in ([], [kerr(0)])
    )
    assert (gaussian.cutoff, gaussian.leakage) == (None, 0)
    assert fock.value == pytest.approx(gaussian.value, abs=1e-8)


def test_three_connected_modes_agree_in_fock_and_phase_space():
    unitary = unitary_group.rvs(3, random_state=1)
    costs = [unitary_cost(unitary, extra_gates, "local", squeezing=0.15).value for extra_gates in ([], [kerr(0)])]
    assert costs[1] == pytest.approx(costs[0], abs=1e-9)


def test_a_low_cutoff_reports_its_leakage():
    assert unitary_cost(kerr(0.1), squeezing=1.5, cutoff=20).leakage == pytest.approx(np.tanh(1.5) ** 40)
    expected = unitary_cost(squeeze(1.0)).value
    results = [unitary_cost([squeeze(1.0), kerr(0)], cutoff=cutoff) for cutoff in (16, 40, None)]
    assert results[0].leakage > 0.01 > results[1].leakage > 1e-10 > results[2].leakage
    assert results[2].value == pytest.approx(expected, abs=1e-9)


def test_matrix_targets_match_equivalent_gates():
    gates = [squeeze(0.4), beamsplitter(0.3, 0.2), phase(1.0, 1)]
    assert unitary_cost(phase_space_map(gates)[0], gates).value < 1e-14
    assert unitary_cost([[np.cos(0.3), -np.sin(0.3)], [np.sin(0.3), np.cos(0.3)]], beamsplitter(0.3)).value < 1e-14
    assert unitary_cost(fock_gate(np.diag(np.exp(0.2j * np.arange(30) ** 2))), kerr(0.2)).value < 1e-14


@pytest.mark.parametrize("cost", COSTS)
def test_shots_are_binomial(cost):
    options = {"states": [[1, 0], [0.2, 1j]]} if cost == "coherent" else {}
    exact = unitary_cost(beamsplitter(0.8), (), cost, **options).value
    sampled_costs = np.array(
        [unitary_cost(beamsplitter(0.8), (), cost, 50, seed, **options).value for seed in range(400)]
    )
    assert sampled_costs.mean() == pytest.approx(exact, abs=0.012)
    assert sampled_costs.var() == pytest.approx(exact * (1 - exact) / 50, rel=0.25)


def test_only_the_global_gradient_vanishes_exponentially(rng):
    m, r, derivatives = 4, 0.5, []
    for angles in rng.uniform(-np.pi, np.pi, (500, m)):
        gates = [phase(angle, mode) for mode, angle in enumerate(angles)]
        derivatives.append(
            [(unitary_cost(gates, phase(1e-6), c).value - unitary_cost(gates, (), c).value) / 1e-6 for c in COSTS[:2]]
        )
    expected = np.tanh(2 * r) ** 2 / np.pi * np.array([np.cosh(2 * r) ** (1 - m), 1 / m])
    np.testing.assert_allclose(np.abs(derivatives).mean(axis=0), expected, rtol=0.1)


@pytest.mark.parametrize(
    ("function", "arguments", "bound"),
    [
        (entangled_risk, (8, 2, 2), 0.653),
        (entangled_risk, (4, 3, 1), 0.3),
        (entangled_risk, (4, 2, 3), 0),
        (linear_optics_risk, (4, 2), 0.375),
        (linear_optics_risk, (1, 1), 0.25),
        (linear_optics_risk, (4, 2, "unitary"), 0.25),
        (linear_optics_risk, (1, 0, "unitary"), 0.5),
    ],
)
def test_simulated_risk_matches_no_free_lunch_bound(function, arguments, bound):
    risk = function(*arguments, random_state=0)
    assert risk.bound == pytest.approx(bound, abs=5e-4)
    assert abs(risk.simulated - risk.bound) < 4 * risk.standard_error + 1e-12


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: unitary_cost([[1, 1], [1, 1]]), "not unitary"),
        (lambda: unitary_cost(np.ones((2, 3))), "square"),
        (lambda: unitary_cost("kerr"), "optical gates"),
        (lambda: unitary_cost(phase(1), cost="best"), "cost"),
        (lambda: unitary_cost(phase(1), shots=0), "shots"),
        (lambda: unitary_cost(phase(1), squeezing=0), "squeezing"),
        (lambda: unitary_cost(beamsplitter(1), cost="coherent", states=[[1, 2, 3]]), "states"),
        (lambda: unitary_cost(symplectic(np.eye(2)), kerr(1)), "non-Gaussian"),
        (lambda: symplectic(2 * np.eye(2)), "symplectic"),
        (lambda: beamsplitter(1, 0, (1, 1)), "different modes"),
        (lambda: phase(np.nan), "angle"),
        (lambda: entangled_risk(4, 5, 1), "rank"),
    ],
)
def test_invalid_input_raises_descriptive_error(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_oversized_fock_space_raises_resource_error():
    with pytest.raises(ketlearn.ResourceError, match="Lower squeezing"):
        unitary_cost([beamsplitter(1), kerr(1)], squeezing=2)


def test_oversized_monte_carlo_raises_resource_error():
    with pytest.raises(ketlearn.ResourceError, match="fewer draws"):
        entangled_risk(10**5, 2, 2)


def test_large_mode_index_raises_resource_error():
    with pytest.raises(ketlearn.ResourceError, match="1,000,001 modes"):
        unitary_cost(phase(0.1, 10**6))


@pytest.mark.parametrize("unused", ["squeezing", "energy"])
def test_inapplicable_parameter_raises_value_error(unused):
    with pytest.raises(ValueError, match=unused):
        unitary_cost(phase(0.1), cost="coherent", states=[1.0], **{unused: 2})
