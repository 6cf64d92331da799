import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from numpy.testing import assert_allclose
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.svm import SVC

from ketlearn.feature_maps import AlternatingMap, ZZMap
from ketlearn.kernels import FidelityKernel, FisherKernel, ProjectedKernel, RBFKernel

FIDELITY, FISHER, PROJECTED = (
    FidelityKernel(ZZMap(scale=0.1)),
    FisherKernel(AlternatingMap()),
    ProjectedKernel(AlternatingMap()),
)


@given(arrays(float, array_shapes(min_dims=2, max_dims=2, max_side=6), elements=st.floats(-50, 50)))
def test_gram_matrices_are_correlation_matrices(X):
    for kernel in (FIDELITY, FISHER, PROJECTED, FIDELITY * FISHER, FISHER.exp(2)):
        gram = kernel(X)
        assert_allclose(gram, kernel(X, X.copy()), atol=1e-10)
        assert_allclose(np.diag(gram), 1, atol=1e-10)
        assert np.linalg.eigvalsh(gram)[0] > -1e-10


def test_kernel_arithmetic_matches_matrix_arithmetic(rng):
    X, Y = rng.normal(size=(4, 3)), rng.normal(size=(5, 3))
    combined = np.float64(2) * FIDELITY + FISHER * PROJECTED + 1 + sum([FIDELITY**3, FISHER.exp(0.5)])
    A, B, C = FIDELITY(X, Y), FISHER(X, Y), PROJECTED(X, Y)
    assert_allclose(combined(X, Y), 2 * A + B * C + 1 + A**3 + np.exp(0.5 * (B - 1)))
    with pytest.raises(ValueError, match="factor"):
        -1 * FIDELITY


def test_rbf_kernel_is_accurate_far_from_origin(rng):
    X = rng.normal(size=(300, 3))
    assert_allclose(RBFKernel(0.3)(X + 1e6, X[:9] + 1e6), rbf_kernel(X, X[:9], 0.3), atol=1e-8)


def test_unseeded_weights_are_drawn_once_for_both_operands(rng):
    X = rng.normal(size=(3, 2))
    assert_allclose(np.diag(FisherKernel(AlternatingMap(random_state=None))(X, X.copy())), 1)


def test_kernel_works_as_scikit_learn_svc_callable(rng):
    X = rng.normal(size=(60, 2))
    assert SVC(kernel=FISHER, C=10).fit(X / 4, X[:, 0] > 0).score(X / 4, X[:, 0] > 0) > 0.9


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: FIDELITY([1.0, 2.0]), "2D array"),
        (lambda: FIDELITY([[np.nan]]), "NaN"),
        (lambda: FIDELITY([[1.0]], [[1.0, 2.0]]), "columns"),
        (lambda: FisherKernel(ZZMap())([[1.0]]), "weights"),
        (lambda: FisherKernel(AlternatingMap(), information="fit")([[1.0]]), "training rows"),
        (lambda: FisherKernel(AlternatingMap(), term_weights=[1])([[1.0]]), "4 finite numbers"),
        (lambda: FidelityKernel(ZZMap(), backend="aer")([[1.0]]), "backend"),
    ],
)
def test_invalid_input_raises_value_error(call, message):
    with pytest.raises(ValueError, match=message):
        call()
