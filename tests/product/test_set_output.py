"""scikit-learn's `set_output` and global `transform_output` change the container, and never the values."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from sklearn import config_context
from sklearn.base import clone

import ketlearn
from ketlearn.backends import Device
from ketlearn.datasets import MoleculeGraphs
from ketlearn.graphs import GraphRegressor
from ketlearn.kernels import QKRR, QSVC
from ketlearn.reservoirs import NoiseInducedReservoir
from tests.product.models import CONTINUOUS_TARGET, LABELS, MODEL_CASES, SERIES, X
from workloads.mock_ibm_service import make_chip

pytestmark = pytest.mark.filterwarnings("error:X (has|does not have valid) feature names")

TRANSFORMERS = [name for name, case in MODEL_CASES.items() if case.method == "transform"]


@pytest.mark.parametrize("name", MODEL_CASES)
def test_global_pandas_output_leaves_model_outputs_unchanged(name):
    case = MODEL_CASES[name]
    expected = case.compute_outputs(case.fit_model())
    with config_context(transform_output="pandas"):
        assert_allclose(case.compute_outputs(case.fit_model()), expected, atol=1e-9)


@pytest.mark.parametrize("name", TRANSFORMERS)
def test_set_output_returns_a_dataframe_and_is_saved(name, tmp_path):
    case = MODEL_CASES[name]
    inputs = pd.DataFrame(case.X, index=np.arange(len(case.X)) + 100)
    transformer = clone(case.model).set_output(transform="pandas").fit(inputs, case.y)
    ketlearn.save(transformer, tmp_path / "model")
    output = ketlearn.load(tmp_path / "model").transform(inputs)
    assert output.index.equals(inputs.index)
    assert list(output.columns) == list(transformer.get_feature_names_out())
    assert_allclose(output, case.compute_outputs(case.fit_model()), atol=1e-9)


def test_reservoir_feature_names_run_no_circuit():
    device = Device(make_chip(), shots=10, max_shots=1)
    assert len(NoiseInducedReservoir(4, backend=device).fit(SERIES).get_feature_names_out()) == 4


def test_molecule_graphs_return_one_graph_per_cell():
    smiles = pd.DataFrame({"smiles": ["CCO", "OCC", "CCN"]}, index=[7, 8, 9])
    output = MoleculeGraphs().set_output(transform="pandas").fit_transform(smiles)
    assert {index: graph.name for index, graph in output["graph"].items()} == {7: "CCO", 8: "CCO", 9: "CCN"}
    with pytest.raises(ValueError, match="one column, not 2"):
        GraphRegressor().fit(output.join(smiles), [1, 2, 3])


@pytest.mark.parametrize("model", [QSVC(), QKRR()])
def test_explain_is_unchanged_by_global_pandas_output(model):
    expected = str(ketlearn.explain(model, X)).splitlines()[0]
    with config_context(transform_output="pandas"):
        assert str(ketlearn.explain(model, X)).splitlines()[0] == expected


def test_compare_is_unchanged_by_global_pandas_output():
    table = pd.DataFrame(X).rename(columns=str).assign(label=np.where(CONTINUOUS_TARGET > 0.5, LABELS[0], "other"))
    expected = ketlearn.compare(table, "label")
    expected_probabilities = expected.model.predict_proba(table)
    with config_context(transform_output="pandas"):
        result = ketlearn.compare(table, "label")
        assert_allclose(result.model.predict_proba(table), expected_probabilities)
    assert result.summary["outcome"] == expected.summary["outcome"]


def test_forecast_is_unchanged_by_global_pandas_output():
    table = pd.DataFrame({"value": SERIES[:60]})
    expected = ketlearn.forecast(table, "value", 2).model.predict(2)
    with config_context(transform_output="pandas"):
        assert_allclose(ketlearn.forecast(table, "value", 2).model.predict(2), expected)
