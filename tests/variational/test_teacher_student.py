import json

import numpy as np
import pytest
from scipy.stats import entropy

from ketlearn.studies.reproductions import ReproductionRequest, reproduce_study
from ketlearn.variational import dissipative_network, perceptron, relative_entropy, reuploading_model, teacher_student


@pytest.mark.parametrize(
    ("model", "expected"),
    [
        (perceptron(), 0.60958319),
        (reuploading_model(), 0.14619938),
        (perceptron(variant="figure"), 0.02023164),
        (reuploading_model(variant="figure"), 0.34889167),
    ],
)
def test_perceptron_outputs_match_reference_values(model, expected):
    assert model([[0.5, -1]], 0.3 * np.arange(1, 13)).item() == pytest.approx(expected, abs=1e-8)


@pytest.mark.parametrize(
    ("model", "highest"),
    [(perceptron(), 1), (reuploading_model(), 2), (dissipative_network(3), 1), (dissipative_network(copies=2), 2)],
)
def test_only_uploads_add_frequencies(model, highest, rng):
    rows = np.column_stack([np.arange(8) * np.pi / 4, np.full(8, 0.4)])
    spectrum = np.abs(np.fft.rfft(model(rows, rng.uniform(0, 6, model.n_weights))[:, 0]))
    assert np.flatnonzero(spectrum > 1e-10).max() == highest


def test_relative_entropy_equals_scipy(rng):
    first, second = rng.normal(size=(2, 100))
    assert relative_entropy(first, second) == pytest.approx(
        entropy(first - first.min() + 1e-4, second - second.min() + 1e-4)
    )


def test_reuploading_learns_the_perceptron_but_not_the_reverse():
    settings = {"n_teachers": 5, "n_starts": 6, "n_points": 100, "epochs": 15, "batch_size": 20}
    easy = teacher_student(perceptron(), reuploading_model(), **settings)
    hard = teacher_student(reuploading_model(), perceptron(), **settings)
    assert hard.relative_entropy.mean() > 3 * easy.relative_entropy.mean()
    assert easy.accuracy.mean() > 0.9
    corner = reuploading_model()([[-np.pi / 2, np.pi]], easy.student_weights[2]).item()
    assert easy.student_maps[2, 10, -1] == pytest.approx(corner)


def test_mismatched_models_raise_value_error():
    with pytest.raises(ValueError, match="one observable"):
        teacher_student(perceptron().set_params(observables=["ZII", "IZI"]), perceptron())


@pytest.mark.parametrize("name", ["teacher-student", "shot-optimizers", "barren-plateaus", "qnn-cost"])
def test_reproductions_write_their_reports(name, command, tmp_path):
    assert command("reproduce", name, "--quick", "--out", tmp_path).code == 0
    assert json.loads((tmp_path / "summary.json").read_text())
    assert "<img" in (page := (tmp_path / "report.html").read_text()) or "<svg" in page


def test_shot_optimizer_reproduction_reads_hamiltonian_file(tmp_path):
    (tmp_path / "h.txt").write_text("3 Z\n4 X\n")
    result = reproduce_study("shot-optimizers", ReproductionRequest(quick=True, data=tmp_path / "h.txt"))
    assert result.summary["ground_energy"] == pytest.approx(-5)
    assert result.summary["optimizers"][0]["reached"] == "2 of 2"
