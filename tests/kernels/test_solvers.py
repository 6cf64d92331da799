import _thread
import threading
import time

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import nnls
from sklearn.datasets import make_friedman1
from sklearn.svm import SVC, SVR, LinearSVC

from ketlearn.kernels import DualQSVC, RBFKernel
from ketlearn.kernels.svm import newton
from ketlearn.kernels.svm.newton import solve_nonnegative
from ketlearn.kernels.svm.solvers import HingeSolver, RegressionSolver, SquaredHingeSolver
from ketlearn.runtime.threads import Workers

X, TARGET = make_friedman1(200, 5, noise=1, random_state=0)
TARGET, LABELS = TARGET / TARGET.std(), (np.median(TARGET) < TARGET).astype(int)
GRAM, WEIGHTS = RBFKernel(1)(X), np.linspace(0.5, 2, 200)


def test_newtons_method_equals_libsvm_at_a_large_c(monkeypatch):
    svr = SVR(kernel="precomputed", C=100, tol=1e-5).fit(GRAM, TARGET, WEIGHTS)
    svc = SVC(kernel="precomputed", C=100, tol=1e-5).fit(GRAM, LABELS, WEIGHTS)
    monkeypatch.setattr("ketlearn.kernels.svm.solvers._fit_libsvm", lambda *arguments: pytest.fail("libsvm ran."))
    regression = RegressionSolver(0.1).solve(GRAM, TARGET, WEIGHTS, 100)
    assert_allclose(regression.compute_outputs(GRAM)[:, 0], svr.predict(GRAM), atol=0.01)
    assert np.count_nonzero(regression.coefficients) == pytest.approx(len(svr.support_), abs=3)
    classification = HingeSolver(np.ones(2)).solve(GRAM, LABELS, WEIGHTS, 100)
    assert_allclose(classification.compute_outputs(GRAM)[:, 0], svc.decision_function(GRAM), atol=0.02)


def test_indefinite_matrix_falls_back_to_libsvm():
    gram = GRAM - 0.1 * np.eye(200)
    expected = SVC(kernel="precomputed", C=100).fit(gram, LABELS).decision_function(gram)
    assert_allclose(
        HingeSolver(np.ones(2)).solve(gram, LABELS, np.ones(200), 100).compute_outputs(gram)[:, 0], expected
    )


def test_the_primal_solver_equals_liblinear():
    expected = LinearSVC(C=5, fit_intercept=False, tol=1e-10).fit(X - 0.5, LABELS, WEIGHTS).coef_.T
    with Workers() as workers:
        actual = SquaredHingeSolver(np.ones(2)).solve_linear(X - 0.5, LABELS, WEIGHTS, 10, workers)
    assert_allclose(actual.coefficients, expected, atol=0.02)


@pytest.mark.parametrize("C", [0.1, 10, 1e4])
def test_pivoting_equals_non_negative_least_squares(C):
    signs = 2.0 * LABELS - 1
    hessian = signs[:, None] * GRAM * signs + np.eye(200) / C
    root = np.linalg.cholesky(hessian)
    expected = nnls(root.T, np.linalg.solve(root, np.ones(200)), maxiter=10_000)[0]
    assert_allclose(solve_nonnegative(hessian), expected, atol=1e-5 * expected.max())


def test_ctrl_c_stops_the_dual_solver(monkeypatch, rng):
    rows, factor, interrupt_times = rng.normal(size=(3000, 4)), newton.cho_factor, []

    def interrupt_and_factorize(*arguments, **options):
        interrupt_times.append(time.process_time())
        threading.Thread(target=_thread.interrupt_main).start()
        return factor(*arguments, **options)

    monkeypatch.setattr(newton, "cho_factor", interrupt_and_factorize)
    with pytest.raises(KeyboardInterrupt):
        DualQSVC(RBFKernel(), probability=False).fit(rows, rows[:, 0] > 0)
    assert len(interrupt_times) == 1


def test_many_class_margins_match_pairwise_outputs():
    from ketlearn.kernels.svm.solvers import HingeSolver, compute_class_margins

    random, y = np.random.default_rng(0), np.arange(60) % 15
    X = random.normal(size=(100, 5))
    gram, solver = np.exp(X @ X[:60].T / 5), HingeSolver(np.ones(15))
    pairs = -SVC(kernel="precomputed", decision_function_shape="ovo").fit(gram[:60], y).decision_function(gram[60:])
    table = np.full((40, 15, 15), np.inf)
    first, second = np.triu_indices(15, 1)
    table[:, first, second], table[:, second, first] = -pairs, pairs
    actual = compute_class_margins(solver.predict_held_out(gram[:60], y, np.ones(60), 1.0, gram[60:]), 15)
    np.testing.assert_allclose(actual, table.min(axis=2), atol=1e-12)
