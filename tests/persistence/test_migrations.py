"""Migrations give the models in released archives the attributes and predictions that they need today."""

from functools import cache

import pytest
from numpy.testing import assert_allclose
from sklearn.base import BaseEstimator

import ketlearn
from tests.product.models import FIXTURES, MODEL_CASES, RELEASED_FILES


def collect_attribute_names(value, path="model"):
    """Return the path and the attribute names of each estimator inside `value`."""
    if isinstance(value, list | tuple):
        return {entry for item in value for entry in collect_attribute_names(item, path)}
    if not isinstance(value, BaseEstimator):
        return set()
    prefix = f"{path}:{type(value).__name__}"
    return {(prefix, frozenset(value.__getstate__()))}.union(
        *(collect_attribute_names(item, f"{prefix}.{name}") for name, item in vars(value).items())
    )


@cache
def fit_model(name):
    return MODEL_CASES[name].fit_model()


@pytest.mark.parametrize("name", RELEASED_FILES)
def test_a_released_model_has_the_attributes_of_a_new_one(name):
    released = dict(collect_attribute_names(ketlearn.load(RELEASED_FILES[name])["model"]))
    new = dict(collect_attribute_names(fit_model(RELEASED_FILES[name].stem)))
    differences = {path: set(new[path] ^ released[path]) for path in new.keys() & released.keys()}
    assert {path: names for path, names in differences.items() if names} == {}, "Add a row to migrations.py."


@pytest.mark.parametrize("name", ["no-gate", "no-qubit", "nested", "composite", "network", "reservoir"])
def test_version_1_model_keeps_its_noise_placement(name, tmp_path):
    """Version 0.1 ignored noise that matched nothing, and took a composite gate as one."""
    ketlearn.save(ketlearn.load(FIXTURES / "noise-v1" / f"{name}.ketlearn"), tmp_path / "again")
    stored = ketlearn.load(tmp_path / "again")
    assert_allclose(stored["model"].predict(stored["X"]), stored["predicted"], atol=1e-7)
