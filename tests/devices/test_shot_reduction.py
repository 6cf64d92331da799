"""Protocols that need fewer shots: the Fisher kernel's amplitude protocol, and classical shadows."""

import shutil
from itertools import combinations, product

import numpy as np
import pytest
from numpy.testing import assert_allclose

from ketlearn.backends import Device, NominalDevice, Simulator, Twin, estimate_cost
from ketlearn.circuits.program import Pauli
from ketlearn.feature_maps import AlternatingMap, HardwareEfficientMap
from ketlearn.kernels import FisherKernel
from tests.devices.test_models import build_shared_weight_map
from tests.product.models import FIXTURES
from workloads.mock_ibm_service import make_chip

X = np.cos(np.arange(120.0) ** 2).reshape(40, 3)
# The journal in twins-v1 holds only a hash of these rows' bytes, and the last bits of np.cos vary by processor.
RECORDED_ROWS = np.array(
    [
        1.0,
        -0.9111302618846769,
        -0.12796368962740468,
        0.7766859820216312,
        0.8711474010323434,
        0.36731936773024515,
        -0.9147301779353751,
        0.3836706077176726,
        -0.4637754567475154,
        0.9886955804866999,
        0.06624670220315812,
        -0.42426089982481757,
    ]
)[:, None]
PAIRS = [Pauli(qubits, a + b) for qubits in combinations(range(6), 2) for a, b in product("XYZ", repeat=2)]


@pytest.mark.parametrize("centered", [False, True])
@pytest.mark.parametrize("mapped", [HardwareEfficientMap(3), build_shared_weight_map()], ids=["layered", "shared"])
def test_amplitudes_give_the_exact_kernel_without_noise(mapped, centered):
    rows = X[:3]
    exact, measured = (
        FisherKernel(mapped, backend, centered) for backend in (None, Twin(make_chip(), fisher_protocol="amplitudes"))
    )
    assert_allclose(measured(rows), exact(rows), atol=1e-10)
    assert_allclose(measured(rows[:1], rows), exact(rows[:1], rows), atol=1e-10)


def test_amplitude_protocol_is_unbiased_with_variance_of_hadamard_tests():
    rows, feature_map = np.tile(2 * X[:, :1], (4, 1)), AlternatingMap()
    amplitudes, pairwise = (
        FisherKernel(feature_map, Twin(make_chip(), 16, random_state=0, fisher_protocol=protocol))(rows)
        - FisherKernel(feature_map)(rows)
        for protocol in ("amplitudes", "pairwise")
    )
    assert max(abs(np.diag(amplitudes).mean()), abs(amplitudes.mean())) < 0.025
    assert 0.7 < amplitudes.std() / pairwise.std() < 1.25


def test_a_row_has_the_same_kernel_values_alone_as_among_others():
    kernel = FisherKernel(AlternatingMap(), Twin(make_chip(noisy=True)))
    rows = X[:12, :1]
    assert_allclose(kernel(rows[:1], rows), kernel(rows)[:1], atol=1e-9)


def test_amplitude_protocol_is_default_and_costs_the_same_on_all_backends(cloud):
    def estimate_gram_cost(backend, n_rows):
        return estimate_cost(FisherKernel(AlternatingMap(1)), X[:n_rows, :1], backend=backend)

    assert estimate_gram_cost(Twin(make_chip()), 3) == estimate_gram_cost(
        Twin(make_chip(), fisher_protocol="amplitudes"), 3
    )
    assert estimate_gram_cost(NominalDevice(), 40).shots == 2 * estimate_gram_cost(NominalDevice(), 20).shots
    kernel, rows = FisherKernel(AlternatingMap(1), device := Device(cloud, 1000)), X[:12, :1]
    quotes = [estimate_gram_cost(device, 12), estimate_gram_cost(Twin(cloud, 1000), 12), kernel.usage(rows, 78)]
    assert_allclose(kernel(rows), FisherKernel(AlternatingMap(1))(rows), atol=0.08)
    assert (quotes, device.spent.shots) == ([device.spent] * 3, cloud.service.executions)


@pytest.mark.filterwarnings("ignore::ketlearn.backends.ReplayWarning")
def test_pairs_that_a_released_journal_holds_are_not_measured_again(cloud, tmp_path):
    directory = FIXTURES / "twins-v1"
    device = Device(cloud, 64, shutil.copy(directory / "journal.sqlite", tmp_path), random_state=3)
    kernel = FisherKernel(AlternatingMap(1), device)
    assert estimate_cost(kernel, RECORDED_ROWS).shots == 0
    assert_allclose(kernel(RECORDED_ROWS), np.load(directory / "measured.npy"), atol=1e-12)
    assert cloud.service.executions == 0


def test_shadows_read_all_pairs_of_qubits_for_fewer_shots(cloud):
    batch = AlternatingMap(1).encode(X[:2].reshape(1, 6))
    exact, devices = (
        Simulator().expectations(batch, PAIRS),
        [Device(cloud, 800, shadows=shadows) for shadows in (True, False)],
    )
    errors = [np.sqrt(np.mean((device.expectations(batch, PAIRS) - exact) ** 2)) for device in devices]
    assert max(errors) < 1.1 / 800**0.5
    assert devices[0].spent.shots < 0.8 * devices[1].spent.shots
