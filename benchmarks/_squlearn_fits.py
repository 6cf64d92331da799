"""The sQUlearn peer of `kernel_methods`. It runs in a separate environment, and reads and prints JSON."""

import json
import sys
import time

import numpy as np
from qiskit.circuit.library import zz_feature_map
from squlearn import Executor
from squlearn.encoding_circuit import QiskitEncodingCircuit
from squlearn.kernel import QGPR, QKRR, FidelityKernel, ProjectedQuantumKernel

EXECUTORS = ("qulacs", "pennylane")


def fit_and_predict(executor, model, kernel, alpha, X, y, X_new):
    encoding = QiskitEncodingCircuit(zz_feature_map(X.shape[1], entanglement="linear"))
    if kernel == "fidelity":
        kernel = FidelityKernel(encoding, Executor(executor))
    else:
        kernel = ProjectedQuantumKernel(encoding, Executor(executor), gamma=0.5)
    estimator = QGPR(kernel, alpha, full_regularization=False) if model == "QGPR" else QKRR(kernel, alpha)
    options = {"return_std": True} if model == "QGPR" else {}
    # Warm up on different rows, since sQUlearn caches the result for each row.
    estimator.fit(X[:3] + 1, y[:3]).predict(X_new[:2] + 1, **options)
    start = time.perf_counter()
    predicted = estimator.fit(X, y).predict(X_new, **options)
    return time.perf_counter() - start, np.asarray(predicted).tolist()


if __name__ == "__main__":
    for line in sys.stdin:
        *model_params, X, y, X_new = json.loads(line)
        data = np.array(X), np.array(y), np.array(X_new)
        trial_seconds = {
            name: fit_and_predict(name, *model_params, *(part[:4] for part in data))[0] for name in EXECUTORS
        }
        print(json.dumps(fit_and_predict(min(trial_seconds, key=trial_seconds.get), *model_params, *data)), flush=True)
