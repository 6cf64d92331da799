import csv

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from ketlearn.datasets import TableEncoder, read_table
from ketlearn.datasets.encoder import find_unusable_columns
from ketlearn.datasets.io.raw_tables import read_delimited
from ketlearn.datasets.io.tables import find_column
from ketlearn.datasets.targets import infer_task, read_target_values
from ketlearn.studies.tables.data import prepare_table

CLEAN = "mass,depth,kind,label\n1250.5,-0.25,\u732b,yes\n3,,b,no\n4.125,7,b,no\n8,9,b,yes\n"
EXPECTED = [[1250.5, -0.25], [3, np.nan], [4.125, 7], [8, 9]]


def write_and_read_table(tmp_path, text, name="data.csv", **options):
    (tmp_path / name).write_bytes(text.encode())
    return read_table(tmp_path / name, **options)


def assert_matches_clean_table(table):
    assert list(table.columns) == ["mass", "depth", "kind", "label"]
    assert_allclose(table[["mass", "depth"]], EXPECTED)
    assert table["kind"].tolist() == ["\u732b", "b", "b", "b"]


VARIANTS = {
    "clean": CLEAN,
    "tabs": CLEAN.replace(",", "\t"),
    "pipes": CLEAN.replace(",", " | "),
    "decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "grouped": CLEAN.replace(",", ";").replace(".", ",").replace("1250", "1.250"),
    "thousands": CLEAN.replace("1250.5", '"$1,250.5"'),
    "typeset minus": CLEAN.replace("-", "\u2212"),
    "trailing minus": CLEAN.replace("-0.25", "0.25-"),
    "full width": CLEAN.replace("-0.25", "\uff0d\uff10\uff0e\uff12\uff15"),
    "byte-order mark": "\ufeff" + CLEAN,
    "windows": CLEAN.replace("\n", "\r\n"),
    "title": "Survey of 2020, final\n\n" + CLEAN,
    "padded title": "Survey,,,\nExported:,today,,\n,,,\n" + CLEAN,
    "separator hint": "sep=;\n" + CLEAN.replace(",", ";"),
    "blank rows": CLEAN.replace("\n", "\n\n,,,\n"),
    "trailing separator": CLEAN.replace("\n", ",\n"),
    "note": CLEAN + "\nSource: a survey\n",
    "total": CLEAN + "Total,15.75,,\n",
    "repeated header": CLEAN.replace("4.125", "mass,depth,kind,label\n4.125"),
    "missing words": CLEAN.replace(",,", ",N/A,"),
    "spaces": CLEAN.replace(",,", ",?,").replace(",", "   "),
}


@pytest.mark.parametrize("name", VARIANTS)
def test_format_variants_give_the_clean_table(name, tmp_path):
    assert_matches_clean_table(write_and_read_table(tmp_path, VARIANTS[name]))


def test_excel_and_parquet_give_the_clean_table(tmp_path):
    table = write_and_read_table(tmp_path, CLEAN).reset_index(drop=True)
    table.to_parquet(tmp_path / "data.parquet")
    assert_matches_clean_table(read_table(tmp_path / "data.parquet"))
    with pd.ExcelWriter(tmp_path / "data.XLSX", engine="openpyxl") as book:
        pd.DataFrame(["About"]).to_excel(book, sheet_name="notes", index=False)
        table.to_excel(book, sheet_name="data", startrow=2, startcol=1, index=False)
    assert_matches_clean_table(read_table(tmp_path / "data.XLSX"))
    with pd.ExcelWriter(tmp_path / "two.xlsx") as book:
        for sheet in "ab":
            table.to_excel(book, sheet_name=sheet, index=False)
    with pytest.raises(ValueError, match="--sheet"):
        read_table(tmp_path / "two.xlsx")
    assert_matches_clean_table(read_table(tmp_path / "two.xlsx", sheet="b"))


def test_a_dataframe_is_read_like_a_file(tmp_path):
    frame = write_and_read_table(tmp_path, CLEAN).assign(mass=["$1,250.5", "3", "4.125", " 8"]).set_index("mass")
    before = frame.copy()
    assert_matches_clean_table(read_table(frame))
    pd.testing.assert_frame_equal(frame, before)


def test_headerless_columns_are_named_by_index(tmp_path):
    table = write_and_read_table(tmp_path, CLEAN.partition("\n")[2])
    assert_allclose(table[["0", "1"]], EXPECTED)
    assert [find_column(table, name) for name in ("last", "-2", "0")] == ["3", "2", "0"]


def test_column_lookup_ignores_case_and_suggests_close_names(tmp_path):
    table = write_and_read_table(tmp_path, CLEAN.replace("mass", "Body_Mass"))
    assert find_column(table, "body mass") == "Body_Mass"
    with pytest.raises(ValueError, match="Did you mean 'label'"):
        find_column(table, "lable")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "empty"),
        ("a,b\n", "no rows"),
        ("a,a\n1,2\n", "more than one column"),
        (CLEAN.replace("3,,", "3,"), "Line 3 .* 3 cells"),
        (CLEAN.replace("3,,", "3,5,5,"), "Line 3 .* 5 cells"),
        ("a;b\n1,234;x\n5;y\n", "--decimal"),
        (CLEAN.replace("3,,b,no", '3,,b,"no'), "Line 3 .* quote"),
    ],
)
def test_malformed_or_ambiguous_file_raises_descriptive_error(text, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        write_and_read_table(tmp_path, text)


def test_the_decimal_mark_can_be_given(tmp_path):
    assert [write_and_read_table(tmp_path, "a;b\n1,234;x\n5;y\n", decimal=mark)["a"].iloc[0] for mark in ",."] == [
        1.234,
        1234,
    ]


@given(st.text(st.sampled_from('ab1.,;\t "\n-%#'), max_size=60))
def test_any_text_is_read_or_raises_value_error(tmp_path_factory, text):
    try:
        table = write_and_read_table(tmp_path_factory.getbasetemp(), text)
    except ValueError as error:
        assert "data.csv" in str(error) or "Line" in str(error)  # noqa: PT017
    else:
        assert len(table) <= text.count("\n") + 1


def test_invalid_number_raises_instead_of_becoming_a_category(tmp_path):
    table = write_and_read_table(tmp_path, "a,b\n" + "".join(f"{k}.5,x\n" for k in range(20)) + "12 kg,y\n")
    with pytest.raises(ValueError, match=r"Line 22, column 'a': '12 kg'"):
        TableEncoder().fit(table)


def test_identifier_text_and_constant_columns_are_unusable(rng):
    columns = {"patient_id": rng.permutation(5000)[:40], "0": np.arange(40), "name": [f"p{k}" for k in range(40)]}
    useful = {"lipid": rng.permutation(5000)[:40], "mass_index": rng.normal(size=40), "kind": list("ab") * 20}
    assert set(find_unusable_columns(pd.DataFrame({**columns, **useful, "same": 1}))) == {*columns, "same"}


@pytest.mark.parametrize(
    ("values", "is_class"),
    [(["a", "b"], True), ([2, 4], True), (range(10), True), (range(3, 9), False), ([0.1, 0.5, 2, 7], False)],
)
def test_task_is_inferred_from_target_values(values, is_class):
    assert (infer_task(pd.Series(values)) == "classification") == is_class


def test_labels_merge_across_case():
    assert read_target_values(pd.Series(["Yes", "yes", None, "yes", "no"]), "classification").tolist() == [
        "yes"
    ] * 3 + ["no"]


def test_consecutive_years_are_kept_on_request():
    table = pd.DataFrame({"year": range(1990, 2020), "rain": np.sin(range(30)), "crop": np.cos(range(30))})
    assert list(prepare_table(table, "farm", "crop").features) == ["rain"]
    assert list(prepare_table(table, "farm", "crop", keep=["Year"]).features) == ["year", "rain"]
    with pytest.raises(ValueError, match="'crop' cannot be kept"):
        prepare_table(table, "farm", "crop", keep=["crop"])


@given(st.lists(st.lists(st.text('ab1, "\n', max_size=4), min_size=3, max_size=3), min_size=1), st.booleans())
def test_cells_survive_any_quoting(tmp_path_factory, rows, quotes_all):
    path = tmp_path_factory.getbasetemp() / "quoted.csv"
    rows = [["a", "b", "c"]] * 3 + rows
    with path.open("w") as file:
        csv.writer(file, quoting=csv.QUOTE_ALL if quotes_all else csv.QUOTE_MINIMAL).writerows(rows)
    raw_table = read_delimited(path)
    stripped = [[cell.strip() for cell in row] for row in rows]
    assert [raw_table.get_row(k) for k in range(len(raw_table.lines))] == [row for row in stripped if any(row)]


def test_non_ascii_digits_parse_as_numbers(tmp_path):
    table = write_and_read_table(tmp_path, "a,b\n\uff11\uff12,\u0661.\u0665\n\uff13,\u0662\n")
    assert_allclose(table, [[12, 1.5], [3, 2]])


@pytest.mark.parametrize(
    "header", ["size,,result\nmass,depth,label", "mass,depth,label\nkg,m,name", "mass,depth,label\n-,-,"]
)
def test_group_and_unit_header_rows_are_skipped(header, tmp_path):
    table = write_and_read_table(
        tmp_path, header + "".join(f"\n{k % 3},{k},yes" for k in range(12)), expected=["label"]
    )
    assert table.to_dict("list") == {"mass": [0, 1, 2] * 4, "depth": list(range(12)), "label": ["yes"] * 12}


def test_total_row_is_dropped_from_two_column_table(tmp_path):
    assert write_and_read_table(tmp_path, "month,sales\nMay,1\nJune,2\nJuly,4\nTotal,7\n")["sales"].tolist() == [
        1,
        2,
        4,
    ]


def test_sheet_option_on_text_file_raises_value_error(tmp_path):
    with pytest.raises(ValueError, match="not a spreadsheet"):
        write_and_read_table(tmp_path, CLEAN, sheet="May")


def test_overflowing_number_error_names_the_cell(tmp_path):
    with pytest.raises(ValueError, match="Line 3, column 'a'"):
        TableEncoder().fit(write_and_read_table(tmp_path, "a,b\n1.5,2\n1.8e300,3\n"))


def test_parquet_lists_are_text(tmp_path):
    pd.DataFrame({"tags": [[1], [1, 2], None], "more": [{"a": 1}] * 3}).to_parquet(tmp_path / "data.parquet")
    assert read_table(tmp_path / "data.parquet").nunique().tolist() == [2, 1]


@pytest.mark.parametrize(
    ("cell", "value"),
    [(" 7 ", 7), ("n/a", np.nan), ("-", np.nan), ("(7)", -7), ('"1,007.5"', 1007.5), ("7%", 7), ("\uff17", 7)],
)
def test_irregular_number_after_many_rows_is_parsed(cell, value, tmp_path):
    table = write_and_read_table(tmp_path, "a,b\n" + "1.5,x\n" * 3000 + f"\n{cell},y\n")
    assert_allclose(table["a"].iloc[-2:], [1.5, value])
    assert table.index[-1] == 3003


def test_cell_after_many_rows_determines_column_type(tmp_path):
    table = write_and_read_table(
        tmp_path, "code;mass;note\n" + "10;1.250;1\n" * 3000 + '007;2,5;"two\nlines"\n11;3;1\n'
    )
    assert table.iloc[0].tolist() == ["10", 1250, "1"]
    assert table.index[-2:].tolist() == [3002, 3004]
    with pytest.raises(ValueError, match=r"Line 3003 .* 3 cells"):
        write_and_read_table(tmp_path, "a,b\n\n" + "1,x\n" * 3000 + "2,y,z\n1,x\n")


def test_a_space_may_come_before_a_quoted_cell(tmp_path):
    table = write_and_read_table(tmp_path, 'a, b, c\n1, x, 2\n3, "y\nz", 4\n5, x, 6\n7, x, 8\n')
    assert table["b"].tolist() == ["x", "y\nz", "x", "x"]


def test_windows_nan_is_missing_in_any_row(tmp_path):
    table = write_and_read_table(tmp_path, "a,b\n1,2\n-nan(ind),3\n" + "4,5\n" * 6 + "6,nan(ind)\n")
    assert table.isna().sum().tolist() == [1, 1]
