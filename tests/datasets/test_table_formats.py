"""Every storage format of a table gives the same columns."""

import gzip

import pandas as pd
import pyarrow as pa
import pytest

from ketlearn import ResourceError
from ketlearn.datasets import read_table
from ketlearn.datasets.io import raw_tables

TABLE = pd.DataFrame({"mass": [1.5, 2.5, None, 4.0], "colour": ["red", "blue", "red", None], "site": list("nnss")})


def assert_equals_table(source):
    table = read_table(source)
    assert table["mass"].dtype == float
    assert table.to_csv(index=False) == TABLE.to_csv(index=False)


@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
def test_gzip_file_is_decompressed(line_end, tmp_path):
    TABLE.to_csv(tmp_path / "table.csv.gz", index=False, encoding="utf-8-sig", lineterminator=line_end)
    assert_equals_table(tmp_path / "table.csv.gz")


def test_feather_file_and_arrow_table_are_read(tmp_path):
    TABLE.to_feather(tmp_path / "table.feather")
    assert_equals_table(tmp_path / "table.feather")
    assert_equals_table(pa.Table.from_pandas(TABLE))


def test_partitioned_parquet_directory_is_read(tmp_path):
    TABLE.to_parquet(tmp_path / "parts", partition_cols=["site"])
    assert_equals_table(tmp_path / "parts")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("table.csv.gz", b"a,b\n1,2\n", "as gzip"),
        ("table.csv.gz", gzip.compress(b"a,b\n1,2\n", mtime=0)[:-9], "as gzip"),
        ("table.feather", b"a,b\n1,2\n", "as Feather"),
    ],
    ids=["uncompressed", "truncated", "feather"],
)
def test_invalid_file_raises_value_error(name, content, message, tmp_path):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ValueError, match=message):
        read_table(tmp_path / name)


def test_size_limit_applies_after_decompression(tmp_path, monkeypatch):
    monkeypatch.setattr(raw_tables, "MAX_FILE_BYTES", 1000)
    (tmp_path / "table.csv.gz").write_bytes(gzip.compress(b"1,2\n" * 1000))
    with pytest.raises(ResourceError, match="decompresses"):
        read_table(tmp_path / "table.csv.gz")
