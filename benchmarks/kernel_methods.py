"""Gaussian processes and kernel ridge regression compared with sQUlearn, and quantum states as rows."""

import json
import os
import subprocess
import sys
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np
from qiskit.circuit.library import efficient_su2

from benchmarks.harness import BenchmarkSkippedError, time_best_run
from ketlearn.feature_maps import StateMap, ZZMap
from ketlearn.kernels import QGPR, QKRR, FidelityKernel, ProjectedKernel, QuantumFeatures

SIZES = [(4, 100), (4, 500), (8, 300), (12, 100)]
ALPHA = 0.01


def _fit_and_predict(model, kernel, X, y, X_new):
    kernel = {"fidelity": FidelityKernel, "projected": ProjectedKernel}[kernel](ZZMap(entanglement="linear"))
    if model == "QKRR":
        return QKRR(kernel, ALPHA).fit(X, y).predict(X_new)
    return QGPR(kernel, ALPHA, normalize_y=False).fit(X, y).predict(X_new, return_std=True)


def bench_squlearn():
    """Time a fit and predictions for a fifth as many rows, since sQUlearn's process solves only when it predicts.

    sQUlearn gets the faster of its Qulacs and PennyLane executors, by a trial on four rows. The target is 20x.
    """
    if not (python := os.environ.get("SQULEARN_PYTHON")):
        raise BenchmarkSkippedError("set SQULEARN_PYTHON to the Python of an environment that has sQUlearn")
    command = [python, "-I", Path(__file__).with_name("_squlearn_fits.py")]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=sys.stderr, text=True) as peer:
        for (n_qubits, n_rows), kernel, model in product(SIZES, ("fidelity", "projected"), ("QGPR", "QKRR")):
            X, X_new = np.split(np.random.default_rng(0).uniform(0, 0.3, (n_rows * 6 // 5, n_qubits)), [n_rows])
            y = np.sin(10 * X[:, 0]) + X[:, 1]
            seconds, predictions = time_best_run(partial(_fit_and_predict, model, kernel, X, y, X_new), 0.2)
            print(
                json.dumps([model, kernel, ALPHA, X.tolist(), y.tolist(), X_new.tolist()]), file=peer.stdin, flush=True
            )
            peer_seconds, peer_predictions = json.loads(peer.stdout.readline())
            np.testing.assert_allclose(predictions, peer_predictions, atol=1e-7)
            yield {
                "model": model,
                "kernel": kernel,
                "qubits x rows": f"{n_qubits} x {n_rows}",
                "ketlearn ms": 1e3 * seconds,
                "sQUlearn ms": 1e3 * peer_seconds,
                "speed-up": peer_seconds / seconds,
            }


def bench_given_states():
    """Time every qubit's Bloch vector: of explicit complex states, of those after three CX rings, and of the rings
    alone.
    """
    for n_qubits, n_rows in ((4, 200), (8, 200), (10, 200), (14, 200), (20, 8)):
        rng, circuit = np.random.default_rng(0), efficient_su2(n_qubits, entanglement="circular")
        states = rng.normal(size=(n_rows, 2 << n_qubits)).view(complex)
        states /= np.linalg.norm(states, axis=1, keepdims=True)
        row = {"qubits": n_qubits, "rows": n_rows}
        for name, feature_map, X in (
            ("alone ms", StateMap(), states),
            ("before a circuit ms", StateMap(circuit), states),
            ("the circuit alone ms", circuit, rng.random((n_rows, circuit.num_parameters))),
        ):
            row[name] = 1e3 * time_best_run(partial(QuantumFeatures(feature_map).fit(X).transform, X)).seconds
        yield row
