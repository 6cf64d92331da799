"""The mean of a function of a sampled kernel equals that function of the exact kernel."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone

from ketlearn.backends import Simulator, Twin
from ketlearn.feature_maps import AlternatingMap, ProductMap
from ketlearn.kernels import FidelityKernel, FisherKernel, ProjectedKernel
from ketlearn.noise import AmplitudeDamping
from workloads.mock_ibm_service import make_chip

LEFT, RIGHT = np.array([[0.3, 0.9]]), np.array([[0.7, 0.5]])
LAYERED_MAP = AlternatingMap()
TERM_WEIGHTS = np.array([8, 0, 1, 4, 1, 0, 1, 1]) / 16

PROJECTED_KERNEL = ProjectedKernel(ProductMap())
FISHER_KERNELS = {
    "default": FisherKernel(LAYERED_MAP),
    "centered": FisherKernel(LAYERED_MAP, centered=True),
    "weighted": FisherKernel(LAYERED_MAP, term_weights=TERM_WEIGHTS),
    "centered_weighted": FisherKernel(LAYERED_MAP, centered=True, term_weights=TERM_WEIGHTS),
}


def assert_unbiased(function, kernel, backend, row_count=200, call_count=1):
    """Assert that the mean is within 4 standard errors of the exact value."""
    exact_backend = clone(backend).set_params(shots=None)
    expected = function(clone(kernel).set_params(backend=exact_backend))(LEFT, RIGHT).item()
    sampled = function(clone(kernel).set_params(backend=backend))
    values = np.array([sampled(LEFT.repeat(row_count, 0), RIGHT.repeat(row_count, 0)) for _ in range(call_count)])
    # The entries of a row or of a column share that row's measurements.
    standard_error = np.sqrt((values.mean(axis=1).var() + values.mean(axis=2).var()) / (row_count * call_count))
    assert values.mean() == pytest.approx(expected, abs=4 * standard_error)
    assert standard_error < 0.03 * expected


@pytest.mark.parametrize(
    "function",
    [
        lambda k: k.exp(5),
        lambda k: (0.5 * k + 0.5).exp(5),
        lambda k: (0.5 * k) ** 3,
        lambda k: (k**2).exp(2),
        lambda k: k.exp(2) ** 2,
        lambda k: clone(k + k) ** 3,
        lambda k: clone(k * k).exp(2),
    ],
)
def test_functions_of_a_projected_kernel_are_unbiased(function):
    assert_unbiased(function, PROJECTED_KERNEL, Simulator(32, random_state=0), row_count=100, call_count=15)


def test_exponential_of_an_entangled_projected_kernel_corrects_correlated_shots():
    """The bias is 40% with no correction, and 7% with the variances alone."""
    expected = ProjectedKernel(LAYERED_MAP).exp(5)(LEFT, RIGHT).item()
    kernel = ProjectedKernel(LAYERED_MAP, backend=Simulator(32, random_state=0)).exp(5)
    mean = np.mean([kernel(LEFT.repeat(100, 0), RIGHT.repeat(100, 0)).mean() for _ in range(100)])
    assert mean == pytest.approx(expected, rel=0.045)


@pytest.mark.parametrize("function", [lambda k: k.exp(5), lambda k: k**4, lambda k: clone(k + k).exp(2)])
@pytest.mark.parametrize("name", FISHER_KERNELS)
def test_functions_of_a_fisher_kernel_are_unbiased(name, function):
    assert_unbiased(function, FISHER_KERNELS[name], Simulator(32, random_state=0))


@pytest.mark.parametrize(
    "function",
    [
        lambda k: clone(k * k) ** 2,
        lambda k: clone(k * k).exp(3),
        lambda k: (k**2).exp(3),
        lambda k: k.exp(2) ** 2,
        lambda k: (k**2 + 1) ** 3,
    ],
)
@pytest.mark.parametrize("params", [{}, {"protocol": "swap"}, {"mitigation": 0.2}])
def test_nested_functions_of_a_fidelity_kernel_are_unbiased(params, function):
    assert_unbiased(function, FidelityKernel(ProductMap(), **params), Simulator(32, random_state=0))


@pytest.mark.parametrize(
    "backend",
    [
        Simulator(32, AmplitudeDamping(0.02), random_state=0),
        Twin(make_chip(), 32, fisher_protocol="pairwise", random_state=0),
        Twin(make_chip(), 32, fisher_protocol="amplitudes", random_state=0),
    ],
    ids=["noisy", "pairwise", "amplitudes"],
)
def test_fisher_variance_estimate_matches_empirical_variance(backend):
    kernel = clone(FISHER_KERNELS["centered_weighted"]).set_params(backend=backend)
    estimate = kernel._compute_estimate(LEFT.repeat(150, axis=0), RIGHT.repeat(150, axis=0))
    assert estimate.variances.mean() == pytest.approx(estimate.values.var(), rel=0.25)
    assert_array_equal(estimate.values, clone(kernel)(LEFT.repeat(150, axis=0), RIGHT.repeat(150, axis=0)))


@pytest.mark.parametrize(("kernel", "call_count"), [(PROJECTED_KERNEL, 15), (FidelityKernel(LAYERED_MAP), 1)])
def test_zero_noise_extrapolation_adds_no_shot_bias(kernel, call_count):
    assert_unbiased(lambda k: k.exp(2), kernel, Twin(make_chip(), 128, mitigate="zne", random_state=0), 100, call_count)


def test_columns_on_demand_measure_each_row_once():
    rows = np.random.default_rng(0).normal(size=(6, 2))
    kernel = clone(PROJECTED_KERNEL).set_params(backend=Simulator(32, random_state=0)).exp(5)
    get_column = clone(kernel).on_demand(rows)
    assert_allclose(np.column_stack([get_column(np.arange(6), row) for row in range(6)]), kernel(rows))


def test_correction_removes_most_bias_with_correlated_qubits():
    """Entangled qubits that share shots have correlated errors, which their means alone cannot estimate."""
    kernel = ProjectedKernel(LAYERED_MAP, backend=Simulator(32, random_state=0))
    expected = ProjectedKernel(LAYERED_MAP).exp(5)(LEFT, RIGHT).item()
    estimates = [kernel._compute_estimate(LEFT.repeat(100, axis=0), RIGHT.repeat(100, axis=0)) for _ in range(20)]
    corrected = np.mean([estimate.estimate_exponential(5, 1) for estimate in estimates])
    plugged_in = np.mean([np.exp(5 * (estimate.values - 1)) for estimate in estimates])
    assert abs(corrected - expected) < 0.35 * (plugged_in - expected)
