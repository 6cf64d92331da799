"""Peers' classifiers, trained until they reach an accuracy. It imports no ketlearn, so any interpreter can run it.

Run as a script, it reads [peer, X, y, X_test, y_test, target_accuracy, max_seconds] as JSON, and prints [seconds,
accuracy]. It counts the smaller of wall and CPU time, excludes the time of accuracy checks, and checks on the test
rows. All three favour the peer.
"""

import contextlib
import json
import sys
import time

import numpy as np


def read_clocks():
    return np.array([time.perf_counter(), time.process_time()])


class StopTrainingError(Exception):
    pass


class TrainingTimer:
    def __init__(self, target_accuracy, max_seconds):
        self.target_accuracy, self.max_seconds = target_accuracy, max_seconds
        self.seconds = 0.0
        self.best_accuracy = 0.0
        self.resume_times = read_clocks()

    @property
    def has_timed_out(self):
        return self.seconds + min(read_clocks() - self.resume_times) > self.max_seconds

    def check_accuracy(self, compute_accuracy):
        self.seconds += min(read_clocks() - self.resume_times)
        self.best_accuracy = max(self.best_accuracy, compute_accuracy())
        if self.best_accuracy >= self.target_accuracy or self.seconds > self.max_seconds:
            raise StopTrainingError
        self.resume_times = read_clocks()


def train_qiskit_vqc(X, y, X_test, y_test, target_accuracy, max_seconds):
    from qiskit.circuit.library import efficient_su2, z_feature_map
    from qiskit_machine_learning.algorithms import VQC
    from qiskit_machine_learning.optimizers import COBYLA
    from qiskit_machine_learning.utils import algorithm_globals

    algorithm_globals.random_seed, losses = 0, []

    def record_loss(weights, loss):
        losses.append(loss)
        if len(losses) % 10 == 0 or timer.has_timed_out:
            timer.check_accuracy(
                lambda: (model.neural_network.forward(X_test / 2, weights).argmax(axis=1) == y_test).mean()
            )

    n_qubits = X.shape[1]
    circuits = {"feature_map": z_feature_map(n_qubits, reps=1), "ansatz": efficient_su2(n_qubits, reps=2)}
    model = VQC(**circuits, optimizer=COBYLA(maxiter=5000), callback=record_loss)
    timer = TrainingTimer(target_accuracy, max_seconds)
    with contextlib.suppress(StopTrainingError):
        model.fit(X / 2, y)
    return timer.seconds, timer.best_accuracy


def train_squlearn_classifier(X, y, X_test, y_test, target_accuracy, max_seconds):
    from squlearn import Executor
    from squlearn.encoding_circuit import LayeredEncodingCircuit
    from squlearn.observables import SummedPaulis
    from squlearn.optimizers import Adam
    from squlearn.qnn import QNNClassifier, SquaredLoss

    n_qubits = X.shape[1]
    circuit = LayeredEncodingCircuit.from_string("Ry(x)-Ry(p)-Rz(p)-cx-Ry(p)", num_qubits=n_qubits)
    observables = [SummedPaulis(n_qubits) for _ in np.unique(y)]
    training_params = {"batch_size": 32, "epochs": 1, "shuffle": True, "parameter_seed": 0, "callback": None}
    model = QNNClassifier(circuit, observables, Executor("qulacs"), SquaredLoss(), Adam({"lr": 0.1}), **training_params)
    timer = TrainingTimer(target_accuracy, max_seconds)
    try:
        while True:
            model.partial_fit(X, y)
            timer.check_accuracy(lambda: model.score(X_test, y_test))
    except StopTrainingError:
        return timer.seconds, timer.best_accuracy


if __name__ == "__main__":
    name, *arrays, target_accuracy, max_seconds = json.load(sys.stdin)
    train = {"vqc": train_qiskit_vqc, "squlearn": train_squlearn_classifier}[name]
    print(json.dumps(train(*map(np.array, arrays), target_accuracy, max_seconds)))
