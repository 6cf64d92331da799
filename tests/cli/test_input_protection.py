"""No command, and no `Result.save`, overwrites a file that it read."""

import re
import sys
from pathlib import Path

import pandas as pd
import pytest
from qiskit.providers.fake_provider import GenericBackendV2
from sklearn.datasets import load_iris

import ketlearn
from ketlearn.backends import Device
from ketlearn.report.input_protection import check_inputs_preserved, collect_input_paths
from ketlearn.studies import reproductions

PRICES = "A,B\n1.5,2.5\n1.6,2.4\n1.4,2.7\n1.7,2.6\n1.8,2.2\n"
FORECAST = ["forecast", "INPUT", "--column", "A", "--horizon", 1]
CASES = [
    *((FORECAST, name) for name in ("forecast.csv", "classical_forecast.csv", "model.ketlearn", "report.html")),
    (["fit", "INPUT", "--target", "A"], "summary.json"),
    (["fit", "other.csv", "--target", "A", "--test", "INPUT"], "report.html"),
    (["fit", "other.csv", "--target", "A", "--circuit", "INPUT"], "model.ketlearn"),
    (["screen", "INPUT", "--target", "A"], "maps.csv"),
    (["portfolio", "INPUT"], "holdings.csv"),
    (["portfolio", "INPUT"], "frontier.csv"),
    (["reproduce", "generative-optimization", "--data", "INPUT"], "risks.csv"),
    (["reproduce", "qae-regression", "--data", "INPUT"], "fits.csv"),
]


@pytest.fixture(autouse=True)
def output_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("out").mkdir()
    return Path("out")


def create_input(output_path, relation):
    """Create an input file that has this relation to `output_path`, and return its path."""
    input_path = output_path if relation == "same path" else Path("input.csv")
    if relation == "input is a symbolic link":
        input_path.symlink_to(output_path.absolute())
    input_path.write_text(PRICES)
    if relation == "output is a symbolic link":
        output_path.symlink_to(input_path.absolute())
    if relation == "hard link":
        output_path.hardlink_to(input_path)
    return input_path


@pytest.mark.parametrize(
    "relation", ["same path", "input is a symbolic link", "output is a symbolic link", "hard link"]
)
@pytest.mark.parametrize(("arguments", "output_name"), CASES)
def test_command_fails_before_the_study_if_an_output_is_an_input(
    arguments, output_name, relation, output_directory, command, monkeypatch
):
    monkeypatch.setattr("ketlearn.cli.terminal.on_cluster", lambda scheduler: pytest.fail("The study started."))
    input_path = create_input(output_directory / output_name, relation)
    outcome = command(*(input_path if argument == "INPUT" else argument for argument in arguments), "--out", "out")
    assert (outcome.code, "would overwrite the input" in outcome.err) == (1, True)
    assert input_path.read_text() == PRICES
    assert [path.name for path in output_directory.iterdir()] == [output_name]


@pytest.mark.parametrize("spelling", ["link", "out/missing/..", "out/../out"])
def test_other_spellings_of_the_output_directory_are_detected(spelling, output_directory):
    Path("link").symlink_to(output_directory.absolute())
    input_path = create_input(output_directory / "forecast.csv", "same path")
    with pytest.raises(ValueError, match="would overwrite the input"):
        check_inputs_preserved(Path(spelling), ["forecast.csv"], [input_path])


def test_files_of_an_input_directory_are_protected_but_earlier_outputs_are_not(output_directory):
    graphs = Path("graphs")
    graphs.mkdir()
    (graphs / "SET_A.txt").write_text("1, 2\n")
    (graphs / "summary.json").write_text("{}")
    check_inputs_preserved(graphs, ["summary.json"], [graphs])
    (output_directory / "summary.json").symlink_to((graphs / "SET_A.txt").absolute())
    with pytest.raises(ValueError, match=r"SET_A\.txt"):
        check_inputs_preserved(output_directory, ["summary.json"], [graphs])


def test_a_device_journal_counts_as_an_input(tmp_path):
    device = Device(GenericBackendV2(2, seed=0), journal="jobs.sqlite")
    paths = collect_input_paths(None, pd.DataFrame({"a": [1]}), "data.csv", device)
    assert paths == [tmp_path / "data.csv", tmp_path / "jobs.sqlite"]


def test_predict_rejects_standard_output_appended_to_its_input(command, monkeypatch):
    Path("data.csv").write_text(PRICES)
    with Path("data.csv").open("a") as file, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", file)
        outcome = command("predict", "model.ketlearn", "data.csv")
    assert (outcome.code, "redirected into the input" in outcome.err) == (1, True)
    assert Path("data.csv").read_text() == PRICES


@pytest.mark.parametrize("study", ["forecast", "compare"])
def test_result_save_rejects_its_input_after_a_change_of_directory(study, output_directory, monkeypatch):
    input_path = output_directory / "summary.json"
    load_iris(as_frame=True).frame[::3].to_csv(input_path, index=False)
    content = input_path.read_bytes()
    result = ketlearn.compare(input_path, "last") if study == "compare" else ketlearn.forecast(input_path, "first", 1)
    monkeypatch.chdir(output_directory)
    with pytest.raises(ValueError, match="would overwrite the input"):
        result.save(".")
    assert {path.name: path.read_bytes() for path in Path().iterdir()} == {"summary.json": content}
    assert Path("elsewhere", "summary.json") in result.save("elsewhere")


def test_every_reproduction_that_reads_data_declares_its_tables():
    directory = Path(reproductions.__file__).parent
    sources = {
        name: (directory / f"{name.replace('-', '_')}.py").read_text() for name in reproductions.list_reproductions()
    }
    declared = reproductions.TABLE_NAMES_OF_DATA_STUDIES
    assert set(declared) == {name for name, source in sources.items() if "request.data" in source}
    for name, table_names in declared.items():
        assert re.findall(r'"(\w+\.csv)":', sources[name]) == list(table_names)
