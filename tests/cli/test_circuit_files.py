"""`fit --circuit` and `--tolerance`."""

import json

import numpy as np
import pandas as pd
import pytest
from qiskit import qasm3, qpy
from qiskit.circuit import ParameterVector, QuantumCircuit
from qiskit.circuit.library import zz_feature_map

import ketlearn
from ketlearn.feature_maps import HeisenbergMap, as_feature_map
from ketlearn.kernels import ProjectedKernel
from ketlearn.studies.tables.circuit_files import read_circuit_file
from ketlearn.studies.tables.simulation import list_affordable_families

HEADER = 'OPENQASM 3.0;\ninclude "stdgates.inc";\ninput float x0;\n'


def write_qpy(path, circuit, version=qpy.QPY_VERSION):
    with path.open("wb") as file:
        qpy.dump(circuit, file, version=version)
    return path


def make_table(n_columns):
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(70, n_columns))).add_prefix("x")
    return frame.assign(y=np.where(frame.x0 > 0, "up", "down"))


@pytest.mark.parametrize("file_format", ["qpy", "qpy 13", "utf-8", "utf-8-sig", "utf-16"])
def test_circuit_file_preserves_parameter_order(file_format, tmp_path, rng):
    circuit, path, rows = zz_feature_map(12, 1, "linear"), tmp_path / "MAP.TXT", rng.normal(size=(3, 12))
    measured = circuit.measure_all(inplace=False)
    if file_format.startswith("qpy"):
        write_qpy(path, measured, 13 if file_format == "qpy 13" else qpy.QPY_VERSION)
    else:
        path.write_text(qasm3.dumps(measured), encoding=file_format, newline="\r\n")
    assert np.allclose(ProjectedKernel(read_circuit_file(path))(rows), ProjectedKernel(circuit)(rows))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "Cannot read|no parameters"),
        (b"a,b\n1,2\n", "Cannot read"),
        (b"\x89PNG\x00", "Cannot read"),
        (b"OPENQASM 2.0;\nqreg q[1];", "OpenQASM 2"),
        (HEADER.encode() + b"qubit q;\nry(x0 q;", "line 5"),
        (HEADER.encode() + b'include "other.inc";', "Cannot read"),
        (HEADER.encode() + b"qubit[99999999999] q;", "100,000"),
        (b"OPENQASM 3.0;\nqubit q;", "no parameters"),
        (b"QISKIT\x0c" + bytes(99), "version 12"),
        (b"QISKIT\x0d", "Cannot read"),
    ],
)
def test_invalid_circuit_file_raises_error_naming_the_cause(content, message, tmp_path):
    (tmp_path / "map").write_bytes(content)
    with pytest.raises((ValueError, ketlearn.ResourceError), match=message):
        read_circuit_file(tmp_path / "map")


def test_file_with_two_circuits_is_rejected(tmp_path):
    with pytest.raises(ValueError, match="2 circuits"):
        read_circuit_file(write_qpy(tmp_path / "two.qpy", [zz_feature_map(2)] * 2))


def test_circuit_with_wrong_parameter_count_is_rejected():
    with pytest.raises(ValueError, match=r"3 parameters, but the table gives 2 columns.*Bind"):
        ketlearn.compare(make_table(2), "y", circuit=zz_feature_map(3))


def test_search_excludes_kernel_families_too_costly_to_simulate():
    rows = np.ones((8, 36))
    assert list_affordable_families(as_feature_map(zz_feature_map(36, 1)), rows, None) == ["projected"]
    with pytest.raises(ketlearn.ResourceError, match="To go on"):
        list_affordable_families(as_feature_map(zz_feature_map(36, 2)), rows, None)


def test_verdict_reports_simulation_cost_and_entanglement(command, tmp_path):
    x, circuit = ParameterVector("x", 2), QuantumCircuit(2)
    circuit.ry(x[0], 0)
    circuit.ry(x[1], 1)
    circuit.rzz(0.3, 0, 1)
    (tmp_path / "map.qasm").write_text(qasm3.dumps(circuit))
    make_table(2)[:50].to_csv(tmp_path / "train.csv", index=False)
    make_table(2)[50:].to_csv(tmp_path / "test.csv", index=False)
    files = tmp_path / "train.csv", "--test", tmp_path / "test.csv", "--circuit", tmp_path / "map.qasm"
    outcome = command("fit", *files, "--target", "y", "--tolerance", 0.01, "--out", tmp_path)
    assert outcome.code == 0, outcome.err
    assert "easy to simulate" in outcome.out
    assert "entanglement did not help" in outcome.out
    simulation = json.loads((tmp_path / "summary.json").read_text())["simulation"]
    assert (simulation["method"], simulation["exact"], simulation["error"]) == ("state vectors", True, None)
    assert 0 < simulation["entanglement_bits"] < 0.2
    assert ketlearn.load(tmp_path / "model.ketlearn")[-1].backend.tolerance == 0.01
    assert command("fit", *files, "--target", "y", "--tolerance", 0, "--out", tmp_path).code == 1


def test_tolerance_applies_to_every_surrogate_simulator():
    kernel, frame = ProjectedKernel(HeisenbergMap(steps=16, scale=0.01), gamma=20), make_table(30)
    summary = ketlearn.compare(frame[:40], "y", test=frame[40:], circuit=kernel, tolerance=0.02).summary
    assert summary["simulation"]["method"] == "truncated tensor network"
    assert 0 < summary["simulation"]["error"] <= 0.02
    assert summary["hardware"]["recommended"]["shots"] > 0
