"""--backend, --shots and --price."""

import io
import json
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import qiskit_ibm_runtime

from workloads.mock_ibm_service import TOKEN, JobOutcome


@pytest.fixture
def table(tmp_path, rng):
    rows = rng.normal(size=(30, 2))
    frame = pd.DataFrame(
        {"id": range(30), "a": rows[:, 0], "b": rows[:, 1], "kind": np.where(rows[:, 0] > 0, "p", "n")}
    )
    frame.to_csv(tmp_path / "table.csv", index=False)
    return tmp_path / "table.csv"


@pytest.fixture
def account(monkeypatch, cloud):
    service = SimpleNamespace(backend={"ibm_mock": cloud}.__getitem__)
    monkeypatch.setattr(qiskit_ibm_runtime, "QiskitRuntimeService", lambda: service)


def read_summary(directory):
    return json.loads((directory / "summary.json").read_text())


def test_fit_and_predict_send_the_reported_shots(command, table, cloud, account, tmp_path):
    fit = "fit", table, "--target", "kind", "--out", (out := tmp_path / "out"), "--backend", "ibm_mock", "--shots", 300
    over_budget = command(*fit, "--max-shots", 100)
    assert (over_budget.code, cloud.service.executions) == (1, 0)
    assert "max_shots=100" in over_budget.err

    assert command(*fit, "--price", "0.01/shot").code == 0
    hardware, sent_shots = read_summary(out)["hardware"], cloud.service.executions
    assert hardware["costs"]["training"]["shots"] == hardware["sent"]["shots"] == sent_shots == 30 * 300
    assert hardware["costs"]["training"]["price"] == pytest.approx(sent_shots / 100)
    assert all(TOKEN.encode() not in file.read_bytes() for file in out.iterdir())

    without_backend = command("predict", out, table)
    assert (without_backend.code, without_backend.out) == (1, "")
    assert "--backend ibm_mock" in without_backend.err
    simulated = command("predict", out, table, "--backend", "simulator")
    assert "fitted on ibm_mock" in simulated.err
    assert cloud.service.executions == sent_shots
    measured = command("predict", out, table, "--backend", "ibm_mock")
    assert cloud.service.executions == sent_shots  # The journal holds these rows, at the saved number of shots.
    for outcome in (simulated, measured):
        assert (pd.read_csv(io.StringIO(outcome.out)).prediction == pd.read_csv(table).kind).mean() > 0.85


def test_commands_on_a_paid_plan_need_a_limit_and_respect_max_cost(command, table, cloud, account, tmp_path):
    cloud.service.pricing_type, cloud.service.outcomes = "paygo", {"all": JobOutcome("DONE", seconds=3)}
    pd.DataFrame({"n": np.sin(np.arange(60) / 2)}).to_csv(tmp_path / "series.csv", index=False)
    pd.read_csv(table)[:3].to_csv(tmp_path / "new.csv", index=False)
    device, price = ("--backend", "ibm_mock", "--shots", 100), ("--price", "1.6/second")
    fit = "fit", table, "--target", "kind", "--out", tmp_path / "out", *device
    forecast = "forecast", tmp_path / "series.csv", "--column", "n", "--horizon", 1, "--out", tmp_path / "f", *device
    predict = "predict", tmp_path / "out", tmp_path / "new.csv", *device

    def assert_rejected(arguments, message):
        executions = cloud.service.executions
        outcome = command(*arguments)
        assert (outcome.code, cloud.service.executions) == (1, executions)
        assert message in outcome.err

    assert_rejected(fit, "no spending limit")
    assert_rejected([*forecast, *price, "--max-cost", 1], "max_cost=1")
    assert command(*fit, *price, "--max-cost", 20).code == 0
    assert read_summary(tmp_path / "out")["hardware"]["sent"]["charge"] == pytest.approx(3 * 1.6)
    assert_rejected(predict, "no spending limit")
    assert_rejected([*predict, "--max-cost", 20], "--price 1.6/second")
    assert_rejected([*predict, *price, "--max-cost", 1], "max_cost=1")
    assert command(*predict, *price, "--max-cost", 20).code == 0


@pytest.mark.parametrize("model", ["kernel", "qnn"])
def test_a_twin_saves_with_its_model(model, command, table, tmp_path):
    options = "--model", model, "--backend", "FakeManilaV2", "--keep", "id", "--device-time", "0.5min"
    outcome = command("fit", table, "--target", "kind", "--out", tmp_path, *options)
    assert f"a simulated twin of fake_manila at {read_summary(tmp_path)['hardware']['shots']:,} shots" in outcome.out
    assert read_summary(tmp_path)["hardware"]["recommended"]["seconds"] <= 30
    assert read_summary(tmp_path)["n_features"] == 3
    assert len(command("predict", tmp_path, table).out.splitlines()) == 31


def test_a_forecaster_keeps_its_shots_and_its_date_settings(command, tmp_path):
    days = pd.date_range("2024-01-01", periods=80)
    frame = pd.DataFrame({"entered": "2020-01-01", "sold": days.strftime("%d/%m/%Y"), "n": np.sin(np.arange(80) / 2)})
    frame.to_csv(tmp_path / "all.csv", index=False, sep=";", decimal=",")
    frame[:12].assign(n=lambda new_rows: new_rows.n.map("{:.3f}".format).str.replace(".", ",")).to_csv(
        tmp_path / "new.csv", index=False, sep=";"
    )
    options = "--column", "n", "--horizon", 2, "--date", "sold", "--day-first", "--shots", 1000
    assert command("forecast", tmp_path / "all.csv", "--out", tmp_path, *options).code == 0
    costs = read_summary(tmp_path)["hardware"]["costs"]
    assert costs["training"]["shots"] == (80 - 8 - 2) * costs["one forecast"]["shots"] == 70 * 4 * 1000
    outcome = command("predict", tmp_path, tmp_path / "new.csv", "--decimal", ",")
    assert pd.read_csv(io.StringIO(outcome.out)).date.tolist() == ["2024-01-13", "2024-01-14"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--backend", "toronto"], "--backend must be"),
        (["--backend", "fake_toronot"], "nearest are fake_toronto"),
        (["--backend", "ibm_absent"], "Could not open ibm_absent"),
        (["--price", "cheap"], "1.6/second"),
        (["--max-shots", 5], "nothing is sent"),
        (["--max-cost", 5, "--backend", "fake_manila"], "nothing is sent"),
    ],
)
def test_invalid_options_exit_with_message_and_no_traceback(options, message, command, table, account, tmp_path):
    outcome = command("fit", table, "--target", "kind", "--out", tmp_path, *options)
    assert (outcome.code, message in outcome.err, "Traceback" in outcome.err) == (1, True, False)
