"""Each study's quick run meets its paper's values or trends. The tolerances allow for the small sizes."""

import json

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from qiskit_ibm_runtime.fake_provider import FakeBrisbane

from ketlearn.studies.reproductions.kicked_ising import list_eagle_edges


@pytest.fixture
def run_study(command, tmp_path):
    """Run a study through its command, and return its summary with each list of rows as a table."""

    def run_quick(name, has_plots=False):
        outcome = command("reproduce", name, "--quick", "--out", tmp_path)
        assert outcome.code == 0, outcome.err
        assert ("no real device was used" in outcome.out) == name.startswith("twin")
        page = (tmp_path / "report.html").read_text()
        assert not has_plots or "<img" in page or "<svg" in page
        summary = json.loads((tmp_path / "summary.json").read_text())
        return {key: pd.DataFrame(value) if isinstance(value, list) else value for key, value in summary.items()}

    return run_quick


def is_within_factor(actual, expected, factor):
    return bool((np.abs(np.log(actual / expected)) < np.log(factor)).all())


def test_barren_plateaus_variance_matches_lie_algebra_prediction(run_study):
    """Larocca et al. (2021): the variance falls polynomially for TFIM and exponentially for LTFIM."""
    summary = run_study("barren-plateaus", has_plots=True)
    predicted = summary["rows"].dropna(subset="predicted")
    assert len(predicted) == 6
    assert_allclose(predicted["sampled variance"], predicted["predicted"], rtol=0.3)
    for name, law in summary["laws"].items():
        assert (law["power of n"] < -2) == name.startswith("LTFIM")


def test_reuploading_student_learns_perceptron_but_not_conversely(run_study):
    """Gratsea and Huembeli (2021): re-uploading (RU) learns the perceptron (QP), and not the other way round."""
    pairs = run_study("teacher-student", has_plots=True)["pairs"].set_index(["teacher", "student", "starts"])
    entropy, accuracy = pairs["relative entropy"], pairs["accuracy"]
    assert entropy["QP", "RU", 12] < 0.02 < 0.08 < entropy["RU", "QP", 12]
    assert entropy["RU", "deep, one copy", 1] > 0.08
    assert_allclose([accuracy["RU", "QP", 1], accuracy["RU", "RU", 1]], [0.8, 0.9], atol=0.06)


def test_gcans_converges_in_fewest_iterations(run_study):
    """Arrasmith et al. (2021): gCANS reaches chemical accuracy in the fewest iterations."""
    summary = run_study("shot-optimizers", has_plots=True)
    optimizers = summary["optimizers"].set_index("optimiser")
    assert summary["ground_energy"] == pytest.approx(-1.137, abs=1e-3)
    assert optimizers["reached"]["gCANS"] == "2 of 2"
    assert optimizers["iterations"]["gCANS"] < optimizers["iterations"].drop("gCANS").min() / 2
    assert optimizers["error"][["gCANS", "iCANS"]].max() < optimizers["error"][["SGD-DS", "Adam"]].min()


def test_qnn_shot_exponent_is_below_conjectured_bound(run_study):
    """Thomsen et al. (2021) conjecture at most 1 / epsilon^3, and shot noise alone costs about 1 / epsilon^2."""
    summary = run_study("qnn-cost", has_plots=True)
    assert 1.5 < summary["exponent"] < 3
    assert summary["costs"]["all shots"].is_monotonic_increasing


def test_svm_shot_exponents_are_below_published_bounds(run_study):
    """Thomsen et al. (2021): the dual takes at most M^4.67 / epsilon^2 shots, and Pegasos at most 1 / epsilon^6."""
    powers = run_study("svm-scaling", has_plots=True)["exponents"].set_index("method")
    assert 1 < powers["power of rows"]["dual"] < 4.67
    assert powers["power of 1/epsilon"]["dual"] == pytest.approx(2, abs=0.7)
    assert 1 < powers["power of 1/epsilon"]["Pegasos"] < 6


def test_echo_state_errors_match_published_table(run_study):
    """Suzuki (2024), Table 5.2."""
    rows = run_study("narma-echo-state")["rows"]
    assert is_within_factor(rows["minimum"], rows["printed minimum"], 4)
    assert is_within_factor(rows["average"], rows["printed average"], 4)
    assert all(task["minimum"].iloc[-1] < task["minimum"].iloc[0] / 10 for _, task in rows.groupby("NARMA"))


def test_only_damping_gives_time_invariant_capacity(run_study):
    """Suzuki (2024), Fig. 5.10: only damping gives time-invariant capacity, and unital noise alone gives none."""
    rows = pd.concat(run_study("noise-capacity", has_plots=True).values(), ignore_index=True)
    assert list(rows["time-invariant"] > 0.05) == list(rows["Suzuki reports"] == "time-invariant")
    assert list(rows["time-invariant"] + rows["time-variant"] < 0.05) == list(rows["Suzuki reports"] == "nothing")


def test_capacity_profiles_contain_published_terms(run_study):
    """Suzuki (2024), Figs. 5.11 and 5.12: NARMA2 is mostly its last three inputs, which every system holds."""
    terms = run_study("capacity-profiles", has_plots=True)["rows"].set_index("term")
    latest = terms.loc[["P1(u[t])", "P1(u[t-1])", "P1(u[t-2])"]]
    assert latest["NARMA2"].sum() > 0.75
    assert latest["NARMA2"].is_monotonic_decreasing
    assert (latest[["5 reservoirs", "network"]] > 0.25).all(axis=None)
    assert terms["5 reservoirs"]["P2(u[t]) P1(u[t-1])"] > 0.05
    assert terms["NARMA2"]["all terms"] == pytest.approx(1, abs=0.03)


def test_multiplexing_more_reservoirs_lowers_narma_error(run_study):
    """Suzuki (2024), section 5.2.4: 130 reservoirs do about twice as well as 25."""
    rows = run_study("narma-multiplexing")["rows"]
    error_25, error_130, default_error, _ = rows["NRMSE"]
    assert is_within_factor(rows["NRMSE"][:2], rows["printed NRMSE"][:2], 2)
    assert default_error < error_130 < 0.75 * error_25


def test_selected_members_beat_random_subsets(run_study):
    rows = run_study("member-selection")["rows"]
    assert (rows["chosen"] < rows["random median"]).all()
    assert rows["draws beaten"].sum() >= 11


def test_twin_narma_errors_match_published_table(run_study):
    """Suzuki (2024), Table 5.1: Melbourne beats linear regression on NARMA2 and NARMA5, and loses on NARMA10."""
    summary = run_study("twin-narma", has_plots=True)
    melbourne = summary["rows"].query("device == 'Melbourne'")
    assert is_within_factor(melbourne["twin"], melbourne["printed"], 2)
    means = melbourne.groupby("task")[["twin", "linear regression"]].mean()
    assert dict(means["twin"] < means["linear regression"]) == {"NARMA2": True, "NARMA5": True, "NARMA10": False}
    errors = summary["shots"].query("protocol == 'restart'").groupby("shots")["NARMA5"].mean()
    assert errors.is_monotonic_decreasing


def test_noisier_twin_has_more_capacity(run_study):
    """Suzuki (2024), Table 5.4: the noisier Manhattan has more capacity than Kawasaki and Montreal."""
    summary = run_study("twin-capacity", has_plots=True)
    capacity = summary["rows"].groupby("device")["capacity"].mean()
    assert capacity[["Manhattan 1", "Manhattan 2"]].min() > capacity[["Kawasaki", "Montreal"]].max()
    assert summary["rows"]["shuffled"].mean() < capacity.mean() / 5
    assert summary["by_delay"].groupby("delay")[["degree 1", "degree 2"]].sum().sum(axis=1).idxmax() == 0


def test_clipping_reduces_twin_kernel_error(run_study):
    """Wang et al. (2021): fewer shots add error to the kernel, and clipping takes some away."""
    errors = run_study("twin-kernel")["rows"].set_index(["shots", "calibration"])["Frobenius error"]
    assert errors[1000, "none"] < errors[50, "clip"] < errors[50, "none"]
    assert errors[1000, "clip"] <= errors[1000, "none"]


def test_kicked_ising_magnetization_matches_published_values(run_study):
    """Begušić, Gray and Chan (arXiv:2308.05077), on the lattice of IBM's own 127-qubit chips."""
    assert set(list_eagle_edges()) == {tuple(sorted(edge)) for edge in FakeBrisbane().coupling_map.get_edges()}
    summary = run_study("kicked-ising", has_plots=True)
    assert_allclose(summary["five_steps"]["ours"], [0.97983565, 0.90484271, 0.45280387, 0.03726278], atol=1e-7)
    assert_allclose(summary["twenty_steps"]["ours"], [0.9788], atol=0.01)
    assert summary["twenty_steps"]["estimated error"].max() <= 0.01


def test_projected_kernel_wins_only_on_engineered_labels(run_study):
    """Huang et al. (2021): at 30 qubits the projected kernel leads on labels made for it, and not on natural ones."""
    rows = run_study("projected-kernel", has_plots=True)["rows"].set_index("labels")
    improvements = rows["projected kernel"] - rows[["RBF SVM", "random forest"]].max(axis=1)
    assert set(rows["qubits"]) == {30}
    assert improvements["engineered"] > 0.1 > 0 > improvements["odd or even digit"]
