"""`compare(model=estimator)` runs the table study on the user's own model."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from qiskit.providers.fake_provider import GenericBackendV2
from sklearn.base import BaseEstimator, ClassifierMixin, clone
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.model_selection import GridSearchCV
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import ketlearn
from ketlearn.backends import Device
from ketlearn.feature_maps import ProductMap
from ketlearn.kernels import QSVC, ProjectedKernel
from ketlearn.studies.tables import baselines

pytestmark = pytest.mark.filterwarnings("ignore:.*has no QubitProperties")

X = np.random.default_rng(0).uniform(-1, 1, (60, 2))
LABELS = np.where(X.sum(axis=1) > 0, "up", "down")
TABLE = pd.DataFrame(X, columns=["a", "b"]).assign(y=LABELS)


@pytest.fixture(autouse=True)
def use_cheap_baselines(monkeypatch):
    def fit_small_forest(training):
        is_regression = training.task == "regression"
        cls = baselines.RandomForestRegressor if is_regression else baselines.RandomForestClassifier
        return cls(3, random_state=0).fit(training.X, training.y)

    def get_default_baselines(task):
        return {baselines.TRIVIAL_BASELINE_NAMES[task]: baselines.fit_trivial_model, "forest": fit_small_forest}

    monkeypatch.setattr(baselines, "get_default_baselines", get_default_baselines)
    monkeypatch.setattr(baselines, "get_extended_baselines", lambda: {"extra_trees": fit_small_forest})


def test_score_equals_that_of_compare_models_and_report_saves_without_archive(tmp_path):
    model = GridSearchCV(make_pipeline(StandardScaler(), KNeighborsClassifier(1)), {}, cv=2)
    result = ketlearn.compare(TABLE, "y", model=model)
    expected = ketlearn.compare_models({"model": model}, {"table": (X, LABELS)}).estimates.iloc[0]
    assert_allclose([result.summary["score"], result.summary["score_margin"]], [expected.score, expected.margin])
    assert set(result.summary["baselines"]) == {"majority", "forest"}
    assert_array_equal(result.model.predict(TABLE), LABELS)
    assert not hasattr(model, "best_estimator_")
    assert "not written to model.ketlearn" in result.verdict
    assert {path.name for path in result.save(tmp_path)} >= {"report.html", "summary.json"}
    assert not (tmp_path / "model.ketlearn").exists()


def test_regressor_sets_the_task_and_a_lead_triggers_the_extended_search():
    table = TABLE.assign(y=np.round(3 + 1.5 * X.sum(axis=1)).clip(1, 5))
    assert ketlearn.compare(table, "y", model=LinearRegression()).summary["task"] == "regression"
    summary = ketlearn.compare(TABLE.assign(y=X.sum(axis=1)), "y", model=LinearRegression(), metric="mae").summary
    assert summary["score"] == pytest.approx(0, abs=1e-9)
    assert "extra_trees" in summary["baselines"]


@pytest.mark.parametrize("is_in_estimator", [True, False])
def test_device_runs_only_the_final_fit(is_in_estimator, tmp_path):
    device, reference = (Device(GenericBackendV2(2, noise_info=False), shots=16) for _ in range(2))
    model = QSVC(ProjectedKernel(ProductMap()), C=1.0)
    clone(model).set_params(backend=reference).fit(X, LABELS)
    if is_in_estimator:
        result = ketlearn.compare(TABLE, "y", model=model.set_params(backend=device))
    else:
        result = ketlearn.compare(TABLE, "y", model=model, backend=device)
    assert device.spent.shots == reference.spent.shots > 0
    assert tmp_path / "model.ketlearn" in result.save(tmp_path)


class OverwritingClassifier(ClassifierMixin, BaseEstimator):
    def fit(self, X, y):
        X[:] = 0

    def predict(self, X):
        predictions = np.where(X.sum(axis=1) > 0, "up", "down")
        X[:] = 0
        return predictions


def test_estimator_that_overwrites_its_input_does_not_affect_the_baselines():
    summary = ketlearn.compare(TABLE, "y", model=OverwritingClassifier()).summary
    assert summary["score"] == 1
    assert summary["baselines"]["forest"] > 0.75


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model": LogisticRegression}, "instance"),
        ({"backend": "simulator"}, "no backend parameter"),
        ({"circuit": ProductMap()}, "circuit does not apply"),
        ({"tolerance": 0.1}, "tolerance does not apply"),
        ({"model": LinearRegression(), "task": "classification"}, "model for regression"),
    ],
)
def test_inapplicable_option_raises(options, message):
    with pytest.raises(ValueError, match=message):
        ketlearn.compare(TABLE, "y", **{"model": LogisticRegression(), **options})
