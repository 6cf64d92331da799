import json

import gymnasium
import numpy as np
import pytest

from ketlearn.amplitude import solve_mdp
from ketlearn.studies.reproductions.reinforcement_learning import make_frozen_lake


def test_regression_study_reads_a_users_table(command, tmp_path, rng):
    np.savetxt(tmp_path / "mine.csv", rng.random((40, 3)), delimiter=";", header="a;b;y", comments="")
    assert not command(
        "reproduce", "qae-regression", "--quick", "--data", tmp_path / "mine.csv", "--out", tmp_path
    ).code
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert summary["certificates_met"] == summary["fits"] == 30
    assert summary["slopes"]["mine"] == pytest.approx(-1, abs=0.25)


def test_reinforcement_learning_study_reports_expected_scaling(command, tmp_path):
    assert not command("reproduce", "reinforcement-learning", "--quick", "--out", tmp_path).code
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert summary["worst_error_over_epsilon"] < 1
    assert summary["epsilon_slopes"] == pytest.approx({"variance": -1, "search": -1, "classical": -2}, abs=0.3)


def test_built_in_frozen_lake_matches_gymnasium():
    actual, expected = (
        solve_mdp(*lake, 0.8, 1e-4, 0) for lake in (make_frozen_lake(), (gymnasium.make("FrozenLake-v1"), None))
    )
    np.testing.assert_allclose(actual.q_values, expected.q_values, atol=1e-4)
