import numpy as np
import pytest
from sklearn.datasets import make_moons
from sklearn.pipeline import make_pipeline
from sklearn.svm import SVC

import ketlearn
from ketlearn.backends import Simulator
from ketlearn.feature_maps import AlternatingMap, ZZMap
from ketlearn.kernels import FidelityKernel, ProjectedKernel
from ketlearn.kernels.alignment import build_target_matrix, centered_alignment
from ketlearn.variational import KernelAligner
from ketlearn.variational.alignment import compute_alignment_and_gradient, compute_kernel_gradient
from tests import oracles
from tests.variational.test_gradients import OpaqueBackend


@pytest.mark.parametrize("backend", [None, OpaqueBackend()])
@pytest.mark.parametrize("kernel_class", [FidelityKernel, ProjectedKernel])
def test_gradients_equal_finite_differences_of_qiskit(kernel_class, backend, rng):
    mapped, X, y = oracles.make_random_map(3, 3, 14, n_weights=3), rng.normal(size=(5, 3)), np.array([0, 1, 2, 1, 0])
    direction, start, batch = rng.normal(size=3), dict(mapped.weights), mapped.encode(X)
    gradient = compute_kernel_gradient(
        kernel_class(mapped, backend=backend),
        batch,
        lambda K: compute_alignment_and_gradient(K, build_target_matrix(y, 5))[1],
    )

    def compute_alignment(step):
        mapped.weights = {name: value + step * d for (name, value), d in zip(start.items(), direction, strict=True)}
        gram = (
            oracles.compute_fidelity_kernel(mapped, X, X)
            if kernel_class is FidelityKernel
            else oracles.compute_projected_kernel(mapped, X, X, 1.0)
        )
        return centered_alignment(gram, y)

    assert gradient @ direction == pytest.approx((compute_alignment(1e-5) - compute_alignment(-1e-5)) / 2e-5, rel=1e-5)


@pytest.mark.parametrize(
    "kernel",
    [
        FidelityKernel(AlternatingMap(3)),
        ProjectedKernel(AlternatingMap(3).circuit(2)),
        FidelityKernel(AlternatingMap(3), Simulator(shots=200, random_state=0)),
    ],
)
def test_alignment_rises_on_new_rows(kernel, tmp_path):
    X, y = make_moons(160, noise=0.1, random_state=0)
    aligner = KernelAligner(kernel, n_steps=30, batch_size=24, learning_rate=0.1)
    model = make_pipeline(aligner, SVC(kernel="precomputed")).fit(X[:80], y[:80])
    assert centered_alignment(aligner.kernel_(X[80:]), y[80:]) > centered_alignment(kernel(X[80:]), y[80:]) + 0.1
    assert model.score(X[80:], y[80:]) > 0.85
    ketlearn.save(aligner, tmp_path / "aligner")
    np.testing.assert_allclose(ketlearn.load(tmp_path / "aligner").transform(X[:3]), aligner.transform(X[:3]))


def test_map_without_weights_raises_value_error():
    with pytest.raises(ValueError, match="no weights"):
        KernelAligner(FidelityKernel(ZZMap())).fit(np.eye(2), [0, 1])
