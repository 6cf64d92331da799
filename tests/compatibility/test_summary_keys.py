"""Each command still writes every summary.json key that it wrote in 0.2.0. Additions pass."""

import contextlib
import json
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from ketlearn.cli import main
from tests.compatibility.pins import PIN_DIRECTORY, add_pins, read_pins

INPUT_DIRECTORY = PIN_DIRECTORY.parent / "commands-v1"
TABLE_FIT = ["fit", "table.csv", "--target", "label", "--ignore", "amount"]
COMMANDS = {
    "fit-classification": TABLE_FIT,
    "fit-regression": ["fit", "table.csv", "--target", "amount", "--ignore", "label"],
    "fit-qnn": [*TABLE_FIT, "--model", "qnn"],
    "fit-twin": [*TABLE_FIT, "--backend", "fake_manila", "--shots", "256", "--price", "0.01/shot"],
    "fit-sequences": ["fit", str(INPUT_DIRECTORY / "waves.ts")],
    "fit-graphs": ["fit", str(INPUT_DIRECTORY / "graphs")],
    "forecast": ["forecast", "cycle.csv", "--column", "a", "--horizon", "2"],
    "portfolio": ["portfolio", "prices.csv", "--assets", "2", "--budget", "10"],
    "screen": ["screen", "table.csv", "--target", "label", "--ignore", "amount"],
}


def write_inputs():
    """Write table.csv, prices.csv and cycle.csv to the working directory."""
    table = pd.DataFrame((np.arange(60).reshape(30, 2) ** 2 * 7 % 61 - 30) / 32, columns=["a", "b"])
    table["amount"] = table.a + table.b**2
    table["label"] = np.where(table.amount > table.amount.median(), "high", "low")
    table.to_csv("table.csv", index=False)
    prices = 64 + (np.arange(240).reshape(60, 4) ** 2 * 5 % 97) / 32
    dates = pd.date_range("2020-01-01", periods=60, name="date")
    pd.DataFrame(prices, dates, list("abcd")).to_csv("prices.csv")
    # A forecast recommends hardware only for a series with signal.
    pd.DataFrame({"a": prices[:, 0] + 8 * np.sin(0.7 * np.arange(60))}, dates).to_csv("cycle.csv")


def list_key_paths(node, prefix=""):
    """Return the dotted path of every key in a JSON tree. The items of a list share the list's path."""
    paths = set()
    if isinstance(node, list):
        for item in node:
            paths |= list_key_paths(item, prefix)
    elif isinstance(node, dict):
        for key, value in node.items():
            paths.add(prefix + key)
            if key != "holdings":  # Its keys are the names of the selected assets, which are results.
                paths |= list_key_paths(value, f"{prefix}{key}.")
    return paths


def collect_summary_keys(name):
    with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
        write_inputs()
        with pytest.raises(SystemExit) as exit_info:
            main([*COMMANDS[name], "--out", "output"])
        assert exit_info.value.code == 0
        return list_key_paths(json.loads(Path("output/summary.json").read_text()))


@pytest.mark.parametrize("name", COMMANDS)
def test_summary_has_every_released_key(name):
    missing_keys = set(read_pins("summary_keys")[name]) - collect_summary_keys(name)
    assert missing_keys == set()


if __name__ == "__main__":
    for command_name in COMMANDS.keys() - read_pins("summary_keys").keys():
        add_pins("summary_keys", {command_name: sorted(collect_summary_keys(command_name))})
