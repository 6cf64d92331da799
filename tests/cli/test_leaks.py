import errno
import json

import numpy as np
import pandas as pd
import pytest

from ketlearn.report import writer
from ketlearn.studies.findings import Findings
from ketlearn.studies.tables.leakage_detection import find_leaking_columns, find_original_rows
from ketlearn.studies.verdict import make_split


def test_duplicated_noise_rows_do_not_inflate_scores(command, tmp_path, rng):
    noise = pd.DataFrame(rng.normal(size=(40, 3))).add_prefix("x").assign(y=[0, 1] * 20)
    pd.concat([noise] * 3).to_csv(tmp_path / "thrice.csv", index=False)
    outcome = command("fit", tmp_path / "thrice.csv", "--target", "y", "--out", tmp_path)
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert (summary["n_rows"], summary["n_held_out"]) == (120, 40)
    assert max(summary["score"], *summary["baselines"].values()) < 0.75
    assert "never scored: 80" in outcome.out


def test_duplicates_train_only_with_their_original():
    originals = np.arange(60) % 20
    for train, test in make_split(originals % 2, "classification", 0, originals=originals).folds:
        assert (len(train), len(test)) == (48, 4)
        assert set(originals[train]).isdisjoint(test)


@pytest.mark.parametrize("columns", [[0, 1, 2, 3], [0] * 12], ids=["independent", "alike"])
def test_random_repeats_are_not_duplicates(columns, rng):
    bits = rng.integers(2, size=(200, 4))
    assert find_original_rows(pd.DataFrame(bits[:, columns]), bits[:, 0]).tolist() == list(range(200))


def test_columns_that_determine_the_target_are_detected(rng):
    x, y = rng.normal(size=60), np.arange(60) % 3
    table = pd.DataFrame({"noise": x, "code": np.array(list("zaq"))[y], "near": y + x, "cents": 100 * np.exp(x)})
    assert find_leaking_columns(table.assign(band=y + 0.01 * x), y, "classification") == ["code", "band"]
    assert find_leaking_columns(table.drop(columns="noise"), -x, "regression") == ["cents"]


def test_full_disk_leaves_previous_outputs_unchanged(tmp_path, monkeypatch):
    writer.write_findings(Findings("old", [], [], {"run": 1}, model=[1]), tmp_path)
    before = {path.name: path.read_bytes() for path in tmp_path.iterdir()}
    original_writer = writer.open_atomic_writer

    def fail_on_summary(path):
        if path.name == "summary.json":
            raise OSError(errno.ENOSPC, "No space left on device")
        return original_writer(path)

    monkeypatch.setattr(writer, "open_atomic_writer", fail_on_summary)
    with pytest.raises(OSError, match="No space"):
        writer.write_findings(Findings("new", [], [], {"run": 2}, model=[2]), tmp_path)
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == before
