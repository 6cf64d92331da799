"""`predict` prints each prediction in the row position of its input."""

import io

import pandas as pd
import pytest
from sklearn.datasets import load_iris

import ketlearn
from ketlearn.kernels import QSVC

ROWS = ["5.1,3.5,first", '7.7,2.6,"two\nlines"', "5.7,2.8,third"]


@pytest.fixture(scope="module")
def model_path(tmp_path_factory):
    X, y = load_iris(return_X_y=True)
    path = tmp_path_factory.mktemp("model") / "model.ketlearn"
    ketlearn.save(QSVC(C=1.0, probability=True).fit(pd.DataFrame(X[::3, :2], columns=["a", "b"]), y[::3]), path)
    return path


@pytest.fixture
def predict_lines(model_path, command, tmp_path):
    def run_predict(lines, *options):
        (tmp_path / "data.csv").write_text("\n".join(lines) + "\n")
        outcome = command("predict", model_path, tmp_path / "data.csv", *options)
        assert (outcome.code, outcome.err) == (0, "")
        return outcome.out.splitlines()

    return run_predict


@pytest.mark.parametrize("position", [0, 1, 2])
@pytest.mark.parametrize(("input_row", "output_row"), [("", ""), (",,", ",,,"), ("a,b,note", ",,,")])
def test_row_without_data_gets_an_empty_output_row(position, input_row, output_row, predict_lines):
    header, *expected = predict_lines(["a,b,note", *ROWS])
    assert len(expected) == len(ROWS)
    expected.insert(position, output_row)
    assert predict_lines(["a,b,note", *ROWS[:position], input_row, *ROWS[position:]]) == [header, *expected]


def test_pandas_reads_equally_many_input_and_output_rows(predict_lines):
    lines = ["a,b,note", ROWS[0], "", ",,", ROWS[1], "  ", "", ROWS[2]]
    inputs, outputs = (pd.read_csv(io.StringIO("\n".join(text))) for text in (lines, predict_lines(lines)))
    assert outputs["prediction"].isna().tolist() == inputs["a"].isna().tolist()


def test_id_columns_are_copied_verbatim(predict_lines):
    lines = ["Order ID,a,b", "12345678901234567891,5.10,3.5", ",,", "007,7.7,2.6", "=1+1,5.7,2.8"]
    id_cells = [",Order ID,a", ",12345678901234567891,5.10", ",,", ",007,7.7", ",'=1+1,5.7"]
    expected = [line + cells for line, cells in zip(predict_lines(lines), id_cells, strict=True)]
    assert predict_lines(lines, "--id", "order id", "--id", "a") == expected


def test_title_and_trailing_empty_rows_add_no_output(predict_lines):
    assert predict_lines(["Flowers", "", "a,b,note", *ROWS, ",,", ""]) == predict_lines(["a,b,note", *ROWS])


def test_empty_spreadsheet_row_gets_an_empty_output_row(model_path, command, tmp_path):
    pd.DataFrame({"a": [5.1, None, 7.7], "b": [3.5, None, 2.6]}).to_excel(tmp_path / "data.xlsx", index=False)
    predictions = pd.read_csv(io.StringIO(command("predict", model_path, tmp_path / "data.xlsx").out))
    assert predictions["prediction"].isna().tolist() == [False, True, False]
