import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings

from ketlearn import ResourceError
from ketlearn.datasets import read_frontier, read_market
from tests.graphs.damage import corrupt_text, read_unless_rejected

OR_LIBRARY = " 2\n .01 .2\n .02 .1\n 1 1 1.0\n 1 2 -.5\n 2 2 1.0\n"
PRICES = "Date,A,B\n" + "".join(f"2024-01-0{day},{10.5 + day},{20.25 - day % 2}\n" for day in range(1, 6))


@pytest.mark.parametrize(
    "write",
    [
        lambda table, path: table.to_csv(path),
        lambda table, path: table[::-1].to_csv(path, sep=";", decimal=",", date_format="%d.%m.%Y"),
        lambda table, path: (
            table.sample(frac=1, random_state=0).rename_axis("When").to_csv(path, date_format="%b %d, %Y")
        ),
        lambda table, path: table.rename_axis("").to_csv(path, date_format="%Y%m%d"),
        lambda table, path: table.reset_index().assign(Currency="EUR").to_csv(path),
        lambda table, path: table.to_csv(path, index=False),
    ],
)
def test_price_file_variants_give_the_same_market(write, prices, tmp_path):
    write(prices, tmp_path / "prices.csv")
    market = read_market(tmp_path / "prices.csv")
    assert market.names == list(prices.columns)
    np.testing.assert_allclose(market.returns, prices.pct_change().mean())
    np.testing.assert_allclose(market.covariance, prices.pct_change().cov())


@pytest.mark.parametrize(
    ("times", "expected"),
    [
        (pd.bdate_range("2024-01-01", periods=40), 269),
        (pd.date_range("2020-01-01", periods=40, freq="MS").strftime("%d/%m/%Y"), 12),
        (pd.date_range("2020-01-01", periods=12, freq="MS").strftime("%d/%m/%Y"), None),
        (pd.RangeIndex(1980, 2020, name="Year"), 1),
        (pd.RangeIndex(40, name="period"), None),
    ],
)
def test_periods_per_year_is_inferred_from_times(times, expected, prices, tmp_path):
    prices[: len(times)].set_index(times).to_csv(tmp_path / "prices.csv")
    assert read_market(tmp_path / "prices.csv").periods_per_year == (expected and pytest.approx(expected, rel=0.01))


def test_a_missing_price_drops_its_two_periods(prices, tmp_path):
    prices.iloc[9, 2] = np.nan
    prices.to_csv(tmp_path / "prices.csv")
    assert "Left out 2 of 39 periods" in read_market(tmp_path / "prices.csv").notes[0]


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda table: table.pct_change(), "not returns"),
        (lambda table: pd.concat([table, table]), "repeats a time"),
        (lambda table: table.assign(B=table["B"].where(np.arange(40) > 30)), "'B' lacks the most"),
        (lambda table: table.astype(object).replace(table.iat[4, 1], "1O1.5"), "Line 6, column 'B'"),
        (lambda table: table[:3], "at least 3"),
        (lambda table: table.iloc[:, :4].set_axis(["Open", "High", "Low", "Close"], axis=1), "one asset"),
        (lambda table: table.replace(table.iat[4, 1], 1e-300), "Line 7, column 'B'"),
    ],
)
def test_invalid_prices_raise_descriptive_error(corrupt, message, prices, tmp_path):
    corrupt(prices).to_csv(tmp_path / "prices.csv")
    with pytest.raises(ValueError, match=message):
        read_market(tmp_path / "prices.csv")


def test_a_ticker_may_be_named_like_a_time(prices, tmp_path):
    prices.rename(columns={"B": "DAY"}).to_csv(tmp_path / "prices.csv")
    assert "DAY" in read_market(tmp_path / "prices.csv").names


@pytest.mark.parametrize(
    "reformat",
    [
        lambda text: "\ufeff" + text.replace("\n", "\r\n\r\n"),
        lambda text: "Hang Seng, v. 2\n\n" + text.replace(" ", ","),
        lambda text: text.replace(" ", ";").replace(".", ","),
    ],
)
def test_or_library_variants_give_the_same_covariance(reformat, tmp_path):
    (tmp_path / "port.txt").write_bytes(reformat(OR_LIBRARY).encode())
    np.testing.assert_allclose(read_market(tmp_path / "port.txt").covariance, [[0.04, -0.01], [-0.01, 0.01]])


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (" 1 2 -.5", "", "assets 1 and 2"),
        ("-.5", "5", "Line 5"),
        ("-.5", "nan", "Line 5"),
        ("1 2 -.5", "1 4000000000 -.5", "Line 5"),
        ("2 2 1.0", "2 1 0.3", "already -0.5"),
        (" 2\n", "1999\n", "ends before"),
    ],
)
def test_corrupted_or_library_file_raises_descriptive_error(old, new, message, tmp_path):
    (tmp_path / "port.txt").write_text(OR_LIBRARY.replace(old, new))
    with pytest.raises(ValueError, match=message):
        read_market(tmp_path / "port.txt")


def test_too_many_assets_raise_resource_error(tmp_path):
    (tmp_path / "port.txt").write_text("4000000000" + OR_LIBRARY[2:])
    with pytest.raises(ResourceError, match="4,000,000,000 assets, and the limit is 2,000"):
        read_market(tmp_path / "port.txt")


@settings(max_examples=50)
@given(text=corrupt_text(OR_LIBRARY) | corrupt_text(PRICES))
def test_corrupted_market_is_read_or_rejected(text, tmp_path_factory):
    (path := tmp_path_factory.getbasetemp() / "damaged.csv").write_bytes(text.encode())
    if market := read_unless_rejected(read_market, path):
        assert market.covariance.shape == (len(market.names),) * 2
        assert np.isfinite([market.returns, *market.covariance]).all()


@given(text=corrupt_text(".02 .04\n.01 .01\n"))
def test_corrupted_frontier_is_read_or_rejected(text, tmp_path_factory):
    (path := tmp_path_factory.getbasetemp() / "damaged.txt").write_bytes(text.encode())
    if frontier := read_unless_rejected(read_frontier, path):
        assert np.isfinite(frontier).all()
