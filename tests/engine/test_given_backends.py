"""A model runs every circuit on the backend that it is configured with, and never falls back to the simulator."""

import numpy as np
import pytest
from qiskit.circuit.library import efficient_su2
from qiskit.quantum_info import SparsePauliOp

from ketlearn.backends import Simulator
from ketlearn.feature_maps import AlternatingMap, HeisenbergMap, ZZMap
from ketlearn.kernels import FidelityKernel, FisherKernel, ProjectedKernel
from ketlearn.reservoirs import ReservoirClassifier, ReservoirRegressor, diverse_ensemble, select_members
from ketlearn.variational import KernelAligner, LayeredAnsatz, QNNClassifier, minimize_energy

X = np.random.default_rng(0).uniform(size=(12, 2))
Y = np.arange(12) % 2


class UserBackend:
    """A user's backend: not an estimator, with only the named `methods`, and impossible to copy."""

    def __init__(self, *methods, implementation=None):
        self.calls = 0
        for name in methods:
            setattr(self, name, self._count_calls(implementation or getattr(Simulator(), name)))

    def _count_calls(self, method):
        def call_and_count(*arguments):
            self.calls += 1
            return method(*arguments)

        return call_and_count

    def __deepcopy__(self, memo):
        raise TypeError("A connection cannot be copied.")


MODELS = {
    "QNN": (lambda: QNNClassifier(LayeredAnsatz(1).model(2), max_epochs=1), "ansatz", "expectations"),
    "aligner": (lambda: KernelAligner(FidelityKernel(AlternatingMap(layers=1)), n_steps=1), "kernel", "overlaps"),
    "regressor": (lambda: ReservoirRegressor(diverse_ensemble(2, 2)), "reservoir", "trajectories"),
    "classifier": (lambda: ReservoirClassifier(diverse_ensemble(2)), "reservoir", "trajectories"),
}


@pytest.mark.parametrize("is_nested", [False, True])
@pytest.mark.parametrize("name", MODELS)
def test_model_uses_currently_configured_backend(name, is_nested):
    make_model, component, method = MODELS[name]
    parameter_name, first, second = (
        f"{component}__backend" if is_nested else "backend",
        UserBackend(method),
        UserBackend(method),
    )
    model = make_model().set_params(**{parameter_name: first}).fit(X, Y)
    evaluate, n_fit_calls = model.predict if hasattr(model, "predict") else model.transform, first.calls
    for backend in (second, None):
        model.set_params(**{parameter_name: backend})
        evaluate(X)
    assert first.calls == n_fit_calls > 0
    assert second.calls > 0


def test_kernels_and_ensembles_do_not_copy_backend():
    user_backend = UserBackend("overlaps", "trajectories")
    (FidelityKernel(ZZMap(), user_backend) ** 2).resolve(X).on_demand(X)(np.arange(3), 0)
    assert user_backend.calls == 1
    u = np.random.default_rng(0).uniform(size=200)
    assert select_members(diverse_ensemble(3).set_params(backend=user_backend), u, u, 2, 1, 1).backend is user_backend
    with pytest.raises(ValueError, match=rf"expectations\(\), which {UserBackend.__name__} lacks"):
        ProjectedKernel(ZZMap(), backend=user_backend)(X)


def test_circuits_too_wide_to_simulate_reach_their_backend():
    user_backend = UserBackend(
        "expectations", implementation=lambda batch, strings: np.cos(batch.rows[:, -2:-1]).repeat(len(strings), axis=1)
    )
    rows = np.random.default_rng(0).normal(size=(4, 44))
    (ProjectedKernel(HeisenbergMap(steps=1), backend=user_backend) ** 2).resolve(rows)(rows)
    hamiltonian, ansatz = SparsePauliOp("Z" * 44), efficient_su2(44, ["ry"], reps=1)
    assert minimize_energy(hamiltonian, ansatz, "adam", max_iterations=1, backend=user_backend).n_iterations == 1
    with pytest.raises(ValueError, match="not measured"):
        FisherKernel(AlternatingMap(layers=20), UserBackend("fisher"), information="fit").resolve(rows)
