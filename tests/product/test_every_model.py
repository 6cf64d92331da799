"""Every model can be saved and loaded, and handles degenerate data."""

import copy
import inspect
import pickle
from importlib import import_module
from pkgutil import iter_modules

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import BaseEstimator, clone, is_classifier

import ketlearn
from tests.product.models import MODEL_CASES, RELEASED_FILES, X

TABULAR = [name for name, case in MODEL_CASES.items() if case.X is X and hasattr(case.model, "predict")]


def test_every_estimator_has_a_model_case():
    packages = [import_module(f"ketlearn.{module.name}") for module in iter_modules(ketlearn.__path__) if module.ispkg]
    exports = [getattr(package, name) for package in packages for name in getattr(package, "__all__", ())]
    estimators = {e for e in exports if inspect.isclass(e) and issubclass(e, BaseEstimator) and hasattr(e, "fit")}
    parts = [part for case in MODEL_CASES.values() for part in (case.model, *case.model.get_params().values())]
    parts += [member for part in parts if isinstance(part, list) for member in part]
    assert [estimator for estimator in estimators if not any(isinstance(part, estimator) for part in parts)] == []


@pytest.mark.parametrize("name", MODEL_CASES)
def test_stored_models_give_the_same_outputs(name, tmp_path):
    case = MODEL_CASES[name]
    model = case.fit_model()
    ketlearn.save(model, tmp_path / "model")
    for stored in (ketlearn.load(tmp_path / "model"), pickle.loads(pickle.dumps(model)), copy.deepcopy(model)):
        assert_allclose(case.compute_outputs(stored), case.compute_outputs(model), atol=1e-12)
    assert len(pickle.dumps(model)) < 50_000


@pytest.mark.parametrize("name", RELEASED_FILES)
def test_released_files_load_with_equal_outputs(name):
    saved = ketlearn.load(RELEASED_FILES[name])
    assert_allclose(
        MODEL_CASES[RELEASED_FILES[name].stem].compute_outputs(saved["model"]), saved["outputs"], rtol=1e-6, atol=1e-7
    )


@pytest.mark.parametrize("name", TABULAR)
def test_predictions_change_little_outside_training_range(name):
    case = MODEL_CASES[name]
    model = case.fit_model()
    inside, outside = (np.asarray(getattr(model, case.method)(rows)) for rows in (X, 1.2 * X))
    assert np.abs(outside - inside).mean() < 0.5 * inside.std()


@pytest.mark.filterwarnings("ignore::ketlearn.ConcentrationWarning")
@pytest.mark.parametrize("name", [name for name in TABULAR if name not in ("QAELinearRegression", "QSVC-noise")])
@pytest.mark.parametrize(
    "rows", [X[:, :1], np.c_[X[:, :2], np.ones(24)], np.repeat(X[:12], 2, axis=0)], ids=["one", "constant", "twins"]
)
def test_degenerate_tables_give_finite_row_independent_outputs(name, rows):
    """Two models are excluded because they raise: one for a singular system, one for noise that matches no gate."""
    case = MODEL_CASES[name]
    model = clone(case.model).fit(rows, case.y)
    single_output, batch_output = (getattr(model, case.method)(batch) for batch in (rows[:1], rows))
    assert np.isfinite(batch_output).all()
    assert_allclose(single_output, batch_output[:1], atol=1e-9)


@pytest.mark.parametrize("name", [name for name in TABULAR if is_classifier(MODEL_CASES[name].model)])
@pytest.mark.parametrize("names", [["b", "a"], [1, -1], [False, True]])
def test_separable_clusters_are_classified_with_any_label_type(name, names):
    rows, labels = 0.1 * X + np.repeat([[-1], [1]], 12, axis=0), np.repeat(names, 12)
    assert_array_equal(clone(MODEL_CASES[name].model).fit(rows, labels).predict(rows), labels)


@pytest.mark.parametrize("name", TABULAR)
def test_in_place_data_edit_takes_effect(name):
    case, rows = MODEL_CASES[name], X.copy()
    model = clone(case.model).fit(rows, case.y)
    expected = getattr(model, case.method)(rows)
    rows[:] = rows[::-1].copy()
    assert_allclose(getattr(model, case.method)(rows), expected[::-1], atol=1e-9)
