"""A valid file with a few corrupted positions is either read, or rejected with an error that ketlearn raises."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ketlearn.datasets import TableEncoder, read_sequences, read_series, read_table

FILES = {
    "waves.ts": ("@classLabel true a b\n@data\n1,2,3:4,5,6:a\n2,?,1:0,1,2:b\n3,4:1,2:a\n", read_sequences),
    "waves.tsv": ("1\t0.5\t0.25\t3\n2\t0.1\t0.2\tNaN\n1\t4\t5\t6\n2\t1\t1\t1\n", read_sequences),
    "table.csv": ("a,b,c\n1.5,x,3\n2.25,y,4\n3,x,\n4,y,6\n", lambda path: TableEncoder().fit(read_table(path))),
    "days.csv": ("date,v\n2020-01-01,1\n2020-01-02,2.5\n2020-01-04,3\n", lambda path: read_series(path, "v")),
    "steps.csv": ("t;v\n1;1\n2;2,5\n3;3\n5;1\n6;1\n", lambda path: read_series(path, "v")),
}
CORRUPTIONS = [*'-?\n",:;\t %(', "", "1e999", "nan", "9" * 15, "@data", "2020-13-45", "9999-12-31", "\u0661", "\u2028"]


@pytest.mark.parametrize("name", FILES)
@settings(max_examples=60)
@given(st.lists(st.tuples(st.integers(0, 60), st.sampled_from(CORRUPTIONS), st.integers(0, 4)), min_size=1, max_size=3))
def test_corrupted_file_is_read_or_rejected_by_ketlearn(name, tmp_path_factory, edits):
    text, read = FILES[name]
    for offset, replacement, length in edits:
        text = text[:offset] + replacement + text[offset + length :]
    (path := tmp_path_factory.getbasetemp() / name).write_text(text, encoding="utf-8")
    try:
        read(path)
    except ValueError as error:
        origin = pytest.ExceptionInfo.from_exception(error).traceback[-1]
        assert "ketlearn" in origin.path.parts
        assert "raise" in str(origin.statement)
