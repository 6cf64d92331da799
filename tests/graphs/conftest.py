import pytest

from ketlearn.studies.graphs import study


@pytest.fixture
def reduced_trial_count(monkeypatch):
    quantum_model = study.make_quantum_model
    monkeypatch.setattr(study, "make_quantum_model", lambda task, **params: quantum_model(task, n_trials=3, **params))
