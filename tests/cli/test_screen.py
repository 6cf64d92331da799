import json

import pandas as pd
import pytest

from ketlearn import feature_maps, kernels
from ketlearn.datasets import make_xor


def run_screen(command, tmp_path, table):
    table.to_csv(tmp_path / "data.csv", index=False)
    outcome = command("screen", tmp_path / "data.csv", "--target", "y", "--out", tmp_path)
    assert outcome.code == 0, outcome.err
    return outcome.out, json.loads((tmp_path / "summary.json").read_text())


def test_top_ranked_map_classifies_new_rows(command, tmp_path):
    X, y = make_xor(160, random_state=0)
    _, summary = run_screen(command, tmp_path, pd.DataFrame(X[:80], columns=["a", "b"]).assign(y=y[:80]))
    assert len(pd.read_csv(tmp_path / "maps.csv")) == len(summary["maps"]) >= 36
    assert summary["maps"][0]["above shuffled"] > 0.2
    kernel = eval(summary["best"], {**vars(kernels), **vars(feature_maps)})
    assert kernels.QSVC(kernel, standardize=True).fit(X[:80], y[:80]).score(X[80:], y[80:]) > 0.85


def test_screening_noise_reports_no_plausible_advantage(command, tmp_path, rng):
    output, summary = run_screen(command, tmp_path, pd.DataFrame(rng.normal(size=(100, 3)), columns=["a", "b", "y"]))
    assert not summary["advantage_plausible"]
    assert "may be noise" in output


@pytest.mark.parametrize(
    ("name", "is_expected"),
    [
        ("feature-maps", lambda s: all(row["minimum"] <= row["training"] for row in s["singles"])),
        (
            "vanishing-similarity",
            lambda s: all((r["decay per qubit"] > 2) == (r["kernel"] == "fidelity") for r in s["decay"]),
        ),
        ("expressivity", lambda s: min(row["Fisher"] for row in s["accuracy"]) > 0.85),
        (
            "noisy-kernels",
            lambda s: max(s["calibration"], key=lambda r: r["Frobenius error"])["calibration"] == "shift",
        ),
    ],
)
def test_kernel_reproductions_show_published_trends(name, is_expected, command, tmp_path):
    assert name in command("reproduce").out
    assert command("reproduce", name, "--quick", "--out", tmp_path).code == 0
    assert is_expected(json.loads((tmp_path / "summary.json").read_text()))
