import numpy as np
import pandas as pd
import pytest

from ketlearn.datasets import read_sequences, read_series
from ketlearn.datasets.io.series import read_dataset

OFFSETS = pd.offsets


def make_local_times(start, zone, periods=400):
    return pd.date_range(start, periods=periods, freq="h", tz=zone).tz_localize(None)


def infer_next_times(cells, count=3):
    series = read_series(pd.DataFrame({"when": cells, "y": np.sin(np.arange(len(cells)))}), "y")
    assert series.observed.all()
    return list(series.format_times(series.get_future_times(count)))


@pytest.mark.parametrize(
    "times",
    [
        *(pd.date_range("2005-01-01", periods=150, freq=rule) for rule in ("BME", "BMS", "BQE", "WOM-1FRI", "SMS")),
        pd.date_range("2005-01-01", periods=150, freq=OFFSETS.LastWeekOfMonth(weekday=3)),
        pd.date_range("2023-01-01", periods=61, freq=OFFSETS.CustomBusinessDay(weekmask="Sun Mon Tue Wed Thu")),
        pd.date_range("2023-01-02", periods=62, freq=OFFSETS.CustomBusinessDay(weekmask="Mon Tue Wed Thu Fri Sat")),
        pd.date_range("2023-01-02 09:00", periods=201, freq="bh"),
        pd.date_range("2023-01-02 09:00", periods=41, freq="bh"),
        pd.date_range(
            "2023-01-02", periods=161, freq=OFFSETS.BusinessHour(start=["8:00", "13:00"], end=["12:00", "17:00"])
        ),
        pd.date_range("2023-01-02", "2023-01-20 10:00", freq="30min").to_series().between_time("9:30", "15:30").index,
        make_local_times("2023-10-20", "Europe/Berlin"),
        make_local_times("2023-03-01", "America/New_York"),
        make_local_times("2023-03-20", "Europe/London", 5355),
    ],
    ids=lambda times: f"{times.freqstr}-{len(times)}",
)
def test_next_times_continue_each_calendar_frequency(times):
    text = list(times.astype(str))
    assert infer_next_times(text[:-3]) == text[-3:]


def test_business_month_end_tolerates_holiday_shift():
    days = pd.date_range("2015-01-01", "2019-07-01", freq="BME").astype(str).str.replace("2018-03-30", "2018-03-29")
    assert infer_next_times(days[:-3]) == ["2019-04-30", "2019-05-31", "2019-06-28"]


def test_next_times_keep_the_time_zone():
    times = pd.date_range("2023-10-25", "2023-10-29 04:00", freq="h", tz="Europe/Paris")
    assert infer_next_times(times[:-4], 4) == list(times[-4:].astype(str))


@pytest.mark.parametrize("spelling", ["%H:%M:%S", "%H:%M", "%I:%M %p"])
def test_times_of_day_continue_past_midnight(spelling):
    cells = pd.date_range("2020-01-01 22:00", periods=20, freq="10min").strftime(spelling)
    assert infer_next_times(cells, 2) == ["01:20:00", "01:30:00"]


def test_earlier_time_has_negative_step_on_later_time_grid():
    hours = pd.date_range("2023-01-02 09:00", periods=500, freq="bh")
    later = read_series(pd.DataFrame({"when": hours[333:], "y": 1.0}), "y")
    assert later.time_grid.find_step_index(str(hours[0])) == -333


def test_long_format_requires_id_and_groups_rows_by_it():
    days = np.tile(pd.date_range("2024-01-01", periods=5), 2)
    table = pd.DataFrame({"day": days, "cost": range(10), "shop": [*["NA"] * 5, "EU", *["eu "] * 4], "n": range(10)})
    with pytest.raises(ValueError, match="--id shop"):
        read_series(table, "n")
    assert {key: len(series.values) for key, series in read_dataset(table, "n", id="shop").series.items()} == {
        "NA": 5,
        "EU": 5,
    }


def test_a_ucr_file_may_have_one_row_for_each_class(tmp_path):
    (path := tmp_path / "a.tsv").write_text("".join(f"{label}\t0.5\t{label / 7}\t1.5\n" for label in range(3, 15)))
    X, y, _ = read_sequences(path)
    assert (y.tolist(), X[4][:, 0].tolist()) == (list(range(3, 15)), [0.5, 1, 1.5])


def test_spreadsheet_serial_dates_are_distinguished_from_seconds():
    hours = read_dataset(pd.DataFrame({"time": (44208 + np.arange(30) / 24).round(10), "v": 1.0}), "v").series[None]
    assert hours.values.index.equals(pd.date_range("2021-01-12", periods=30, freq="h"))
    seconds = read_dataset(pd.DataFrame({"time": 44208 + np.arange(30) / 10, "v": 1.0}), "v").series[None]
    assert seconds.time_grid.spacing == "0.1"


def test_two_dates_in_one_month_continue_by_day_count():
    assert infer_next_times(["2021-01-01", "2021-01-31"], 1) == ["2021-03-02"]


@pytest.mark.parametrize("cell", ["-?", "2?"])
def test_question_mark_inside_a_value_is_rejected(cell, tmp_path):
    (path := tmp_path / "a.ts").write_text(f"@classLabel true a\n@data\n1,?,3:a\n1,{cell},3:a\n")
    with pytest.raises(ValueError, match=f"Line 4.*'{cell[0]}.'"):
        read_sequences(path)
