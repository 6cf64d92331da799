import json
import os
import pickle
import subprocess
import sys
import zipfile

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal
from qiskit import qpy
from qiskit.circuit.library import zz_feature_map
from sklearn.datasets import load_iris
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC

import ketlearn
from ketlearn.backends import Simulator
from ketlearn.feature_maps import AlternatingMap, AmplitudeMap, IQPMap
from ketlearn.files import open_atomic_writer
from ketlearn.kernels import QSVC, QSVR, FidelityKernel, FisherKernel, KernelTransformer, ProjectedKernel

pytestmark = pytest.mark.filterwarnings("ignore::ketlearn.ConcentrationWarning")
X, Y = load_iris(return_X_y=True, as_frame=True)


@pytest.fixture(scope="module")
def model_path(tmp_path_factory):
    path = tmp_path_factory.mktemp("archives") / "model.ketlearn"
    ketlearn.save(QSVC(FidelityKernel(zz_feature_map(4, 1))).fit(X[::10], Y[::10]), path)
    return path


def rewrite_archive(model_path, path, edit_manifest):
    with zipfile.ZipFile(model_path) as old, zipfile.ZipFile(path, "w") as new:
        manifest = json.loads(old.read("manifest.json"))
        edit_manifest(manifest)
        for name in old.namelist():
            new.writestr(name, json.dumps(manifest) if name == "manifest.json" else old.read(name))
    return path


@pytest.mark.parametrize(
    "model",
    [
        QSVC(class_weight={0: 2}, random_state=np.random.default_rng(0)),
        QSVR(C="auto", random_state=np.random.RandomState(0)),
        QSVC(FisherKernel(AlternatingMap(scale=0.3).circuit(4), centered=True, information="fit")),
        QSVC(FidelityKernel(IQPMap(lambda a, b: np.sin(a * b) / 9, single=lambda a: a))),
        QSVC(2 * FidelityKernel(AmplitudeMap()) + ProjectedKernel(zz_feature_map(4)), backend=Simulator(99, None, 1)),
        make_pipeline(StandardScaler(), KernelTransformer(FisherKernel(AlternatingMap()), 20)),
    ],
)
def test_round_trip(model, tmp_path):
    ketlearn.save(model.fit(X, Y), tmp_path / "a")
    loaded = ketlearn.load(tmp_path / "a")
    method = next(name for name in ("predict_proba", "predict", "transform") if hasattr(model, name))
    assert_array_equal(getattr(loaded, method)(X), getattr(model, method)(X))
    assert {name.rpartition(".")[2] for name in zipfile.ZipFile(tmp_path / "a").namelist()} <= {"json", "npy", "qpy"}
    loaded.fit(X, Y)


def test_archive_and_pickle_give_equal_outputs_in_another_process(tmp_path):
    model = QSVC().fit(X.to_numpy(), np.array(["a", "b", "c"], dtype=object)[Y])
    ketlearn.save(model, tmp_path / "archive")
    (tmp_path / "pickle").write_bytes(pickle.dumps(model))
    code = (
        "import ketlearn, pickle\n"
        "for model in ketlearn.load('archive'), pickle.load(open('pickle', 'rb')):\n"
        "    print(model.decision_function([[5, 3, 4, 1]]).tolist())"
    )
    process = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True, check=True)
    loaded = [json.loads(line) for line in process.stdout.splitlines()]
    np.testing.assert_allclose(loaded, [model.decision_function([[5, 3, 4, 1]])] * 2, atol=1e-12)


@given(st.data())
def test_corrupt_archive_raises_or_loads_unchanged(model_path, data):
    content = bytearray(model_path.read_bytes())
    offset = data.draw(st.integers(0, len(content) - 1))
    if data.draw(st.booleans()):
        del content[offset:]
    else:
        content[offset] ^= data.draw(st.integers(1, 255))
    damaged = model_path.with_name("damaged")
    damaged.write_bytes(content)
    try:
        loaded = ketlearn.load(damaged)
    except ValueError as error:
        assert "damaged" in str(error)  # noqa: PT017
    else:
        assert_array_equal(loaded.coefficients_, ketlearn.load(model_path).coefficients_)


@pytest.mark.parametrize("oldest_version", range(14, qpy.QPY_VERSION + 1))
def test_save_and_load_work_after_qiskit_stops_writing_qpy_13(oldest_version, model_path, tmp_path, monkeypatch):
    for module in (qpy, qpy.common):
        monkeypatch.setattr(module, "QPY_COMPATIBILITY_VERSION", oldest_version)
    model = ketlearn.load(model_path)
    ketlearn.save(model, tmp_path / "model")
    assert_array_equal(ketlearn.load(tmp_path / "model").decision_function(X[:5]), model.decision_function(X[:5]))


def test_newer_format_version_raises_with_upgrade_hint(model_path, tmp_path):
    with pytest.raises(ValueError, match=r"version 99.*Upgrade"):
        ketlearn.load(rewrite_archive(model_path, tmp_path / "new", lambda manifest: manifest.update(version=99)))


@pytest.mark.parametrize("name", ["os.system", "ketlearn.files.Path", "ketlearn.datasets.read_table"])
def test_only_allowed_classes_load(name, model_path, tmp_path):
    with pytest.raises(ValueError, match="not a class that ketlearn loads"):
        ketlearn.load(
            rewrite_archive(model_path, tmp_path / "odd", lambda manifest: manifest["model"].update(type=name))
        )


def test_failed_save_preserves_existing_file(tmp_path, monkeypatch):
    path = tmp_path / "model"
    ketlearn.save(AlternatingMap(), path)
    before = path.read_bytes()
    with pytest.raises(ValueError, match="SVC"):
        ketlearn.save(SVC(), path)

    def raise_disk_full(descriptor):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", raise_disk_full)
    with pytest.raises(OSError, match="No space"):
        ketlearn.save(AmplitudeMap(), path)
    assert path.read_bytes() == before
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize(
    ("offset", "forged", "message"),
    [(6, b"\x0a", "QPY version 10"), (25, b"\x7f", "may have 100,000"), (45, b"\x01", "shorter than its header")],
)
def test_invalid_qpy_header_is_rejected(offset, forged, message, model_path, tmp_path):
    with zipfile.ZipFile(model_path) as old, zipfile.ZipFile(tmp_path / "forged", "w") as new:
        for name in old.namelist():
            content = old.read(name)
            new.writestr(name, content[:offset] + forged + content[offset + 1 :] if name.endswith("qpy") else content)
    with pytest.raises((ValueError, ketlearn.ResourceError), match=message):
        ketlearn.load(tmp_path / "forged")


@pytest.mark.parametrize("bit_generator_name", ["MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64"])
def test_loaded_generator_continues_its_stream(bit_generator_name, tmp_path):
    generator = np.random.Generator(getattr(np.random, bit_generator_name)(5))
    generator.integers(9, size=3, dtype=np.uint32)
    generator.spawn(2)
    ketlearn.save(generator, tmp_path / "a")
    loaded = ketlearn.load(tmp_path / "a")
    assert_array_equal(loaded.random(4), generator.random(4))
    assert loaded.spawn(1)[0].random() == generator.spawn(1)[0].random()


def test_save_removes_partial_file_of_killed_process(tmp_path):
    path = tmp_path / "model[1]"
    code = "import os, sys, ketlearn.files as f\nwith f.open_atomic_writer(sys.argv[1]): os._exit(9)"
    subprocess.run([sys.executable, "-c", code, path], check=False)
    assert [file.suffix for file in tmp_path.iterdir()] == [".partial"]
    with open_atomic_writer(path) as open_file:
        ketlearn.save(AlternatingMap(), path)
        open_file.write(b"last")
    assert list(tmp_path.iterdir()) == [path]
    assert path.read_bytes() == b"last"
