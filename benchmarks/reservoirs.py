"""Noisy reservoirs compared with Qulacs and Aer, capacity with BLAS, and accuracy with classical models."""

import itertools
import tempfile
from functools import partial

import numpy as np
from qiskit.circuit import Parameter, QuantumCircuit
from sklearn.linear_model import Ridge

from benchmarks._peer_process import qulacs
from benchmarks.harness import get_data_directory, measure_peak_memory, run_command, time_best_run, time_single_run
from ketlearn.datasets.io.sequences import read_sequences
from ketlearn.datasets.synthetic.dynamics import narma
from ketlearn.noise import AmplitudeDamping, OnQubits
from ketlearn.reservoirs import (
    CircuitReservoir,
    FeedbackReservoir,
    NoiseInducedReservoir,
    ReservoirClassifier,
    ReservoirEnsemble,
    ReservoirRegressor,
    capacity,
    nrmse,
)
from ketlearn.studies.series.reservoir_baselines import fit_sequence_baselines


def make_inputs(n_steps):
    return np.random.default_rng(0).uniform(size=n_steps)


def draw_reservoir_params(n_qubits, seed=0):
    """Return (qubits, slope) for RX on each qubit and RZZ on every pair, and each qubit's damping rate."""
    rng = np.random.default_rng(seed)
    qubit_groups = [*itertools.combinations(range(n_qubits), 1), *itertools.combinations(range(n_qubits), 2)]
    return [(qubits, rng.uniform(0.5, 3)) for qubits in qubit_groups], rng.uniform(0.05, 0.3, n_qubits).tolist()


def add_rotations(circuit, rotations, u):
    for qubits, slope in rotations:
        (circuit.rx if len(qubits) == 1 else circuit.rzz)(slope * u, *qubits)


def build_reservoir(rotations, rates):
    step = QuantumCircuit(len(rates))
    add_rotations(step, rotations, Parameter("u"))
    return CircuitReservoir(step, noise=[OnQubits(AmplitudeDamping(rate), q) for q, rate in enumerate(rates)])


def prepare_aer_run(rotations, rates, u):
    """Return a function that runs all steps as one Aer circuit, which is built outside the timing."""
    from qiskit.quantum_info import SuperOp
    from qiskit_aer import AerSimulator
    from qiskit_aer.noise import amplitude_damping_error

    n_qubits = len(rates)
    circuit, errors = QuantumCircuit(n_qubits), [SuperOp(amplitude_damping_error(r)).to_instruction() for r in rates]
    for time, value in enumerate(u.tolist()):
        add_rotations(circuit, rotations, value)
        for qubit, error in enumerate(errors):
            circuit.append(error, [qubit])
        circuit.save_probabilities(label=str(time))
    signs = 1 - 2 * (np.arange(2**n_qubits)[:, None] >> np.arange(n_qubits) & 1)
    simulator = AerSimulator(method="density_matrix")

    def run_aer():
        data = simulator.run(circuit, shots=1).result().data()
        return np.array([data[str(time)] for time in range(len(u))]) @ signs

    return run_aer


def time_peer_steps(rotations, rates, expected, n_steps):
    """Return each peer's seconds per step, measured on the first `n_steps`."""
    u, seconds = make_inputs(n_steps), {}
    for name, run_peer in (
        ("Qulacs", partial(qulacs.run_reservoir, rotations, rates, u)),
        ("Aer", prepare_aer_run(rotations, rates, u)),
    ):
        timing = time_best_run(run_peer, 0.5)
        np.testing.assert_allclose(timing.result, expected[:n_steps], atol=1e-10)
        seconds[name] = timing.seconds / n_steps
    return seconds


def make_comparison_row(workload, seconds, peers, n_steps):
    totals = {f"{name} s": step * n_steps for name, step in peers.items()}
    return {"work": workload, "ketlearn s": seconds, **totals, "speed-up": min(totals.values()) / seconds}


def bench_connected():
    for n_qubits, n_steps, peer_slice in ((4, 5000, 1000), (4, 50_000, 1000), (6, 1000, 100), (8, 200, 20)):
        params = draw_reservoir_params(n_qubits)
        timing = time_best_run(partial(build_reservoir(*params).fit_transform, make_inputs(n_steps)), 0.5)
        peers = time_peer_steps(*params, timing.result, peer_slice)
        yield make_comparison_row(f"{n_qubits} qubits x {n_steps:,} steps", timing.seconds, peers, n_steps)


def bench_feedback():
    """Aer cannot feed an expectation value back inside a job, so Qulacs is the peer."""
    for n_qubits, n_steps, peer_slice in ((2, 50_000, 1000), (4, 5000, 500), (6, 1000, 50), (8, 200, 5)):
        params, gains = draw_reservoir_params(n_qubits), np.linspace(-0.1, 0.1, n_qubits)
        timing = time_best_run(
            partial(FeedbackReservoir(build_reservoir(*params), [gains]).fit_transform, make_inputs(n_steps)), 0.5
        )
        peer = time_best_run(partial(qulacs.run_reservoir, *params, make_inputs(peer_slice), gains.tolist()), 0.5)
        np.testing.assert_allclose(peer.result, timing.result[:peer_slice], atol=1e-9)
        workload = f"{n_qubits} qubits x {n_steps:,} steps"
        yield make_comparison_row(workload, timing.seconds, {"Qulacs": peer.seconds / peer_slice}, n_steps)


def run_ensemble():
    ensemble = ReservoirEnsemble([build_reservoir(*draw_reservoir_params(4, seed)) for seed in range(130)])
    build_reservoir(*draw_reservoir_params(4, 130)).fit_transform(
        make_inputs(8)
    )  # Loads the compiled code. Planning stays in the timing.
    timing = time_single_run(partial(ensemble.fit_transform, make_inputs(50_000)))
    return timing.seconds, timing.result[:1000, -4:].copy()


def bench_ensemble():
    memory, (seconds, last_member) = measure_peak_memory(run_ensemble)
    peers = time_peer_steps(*draw_reservoir_params(4, 129), last_member, 1000)
    yield {**make_comparison_row("130 x 4 qubits x 50,000 steps", seconds, peers, 130 * 50_000), "peak MiB": memory}


def bench_pairs():
    for n_qubits in (30, 60, 120, 240, 480):
        seconds = time_best_run(
            partial(NoiseInducedReservoir(n_qubits).fit_transform, make_inputs(20_000)), 0.3
        ).seconds
        yield {"qubits": n_qubits, "seconds": seconds, "ns a pair and step": 1e9 * seconds / (n_qubits * 10_000)}


def run_capacity():
    u = make_inputs(50_000)
    states = NoiseInducedReservoir(100, scale=np.linspace(0.5, 6, 50)[:, None]).fit_transform(u)
    timing = time_single_run(lambda: capacity(states, u, max_delay=10, max_terms=2000))
    assert (timing.result.n_terms, timing.result.rank) == (2000, 100)
    return timing.seconds


def bench_capacity():
    memory, seconds = measure_peak_memory(run_capacity)
    terms, states = np.random.default_rng(0).random((2000, 5000)), np.random.default_rng(1).random((5000, 100))
    blas = 10 * time_best_run(lambda: (terms @ terms.T, terms @ states)).seconds
    yield {"ketlearn s": seconds, "syrk and gemm s": blas, "ratio": seconds / blas, "peak MiB": memory}


def time_regressor_fit(n_steps):
    u, y = narma(n_steps)
    ReservoirRegressor().fit(u[:100], y[:100])
    return time_single_run(lambda: ReservoirRegressor().fit(u, y)).seconds


def bench_regressor():
    for n_steps in (50_000, 500_000):
        memory, seconds = measure_peak_memory(time_regressor_fit, n_steps)
        yield {"steps": n_steps, "fit s": seconds, "peak MiB": memory}


def bench_commands():
    for command, path, options in (
        ("forecast", "timeseries/monthly-sunspots.csv", "--column Sunspots --horizon 12"),
        ("forecast", "timeseries/ETTh1.csv", "--column OT --horizon 24"),
        ("fit", "sequences/JapaneseVowels/JapaneseVowels_TRAIN.ts", ""),
    ):
        with tempfile.TemporaryDirectory() as output_directory:
            seconds = run_command(
                command, get_data_directory() / path, *options.split(), "--out", output_directory
            ).seconds
        yield {"command": command, "data": path, "seconds": seconds}


def score_echo_state_network(u, y, n_train, n_nodes, seed):
    """Return ReservoirPy's test error, with hyperparameters selected on the last fifth of the training steps."""
    from reservoirpy.nodes import Reservoir

    scaled, split_index = (u[:, None] - u[:n_train].mean()) / u[:n_train].std(), n_train * 4 // 5
    bias, trials = np.random.default_rng(seed).uniform(-0.5, 0.5, n_nodes), []

    def compute_states(params, stop):
        radius, scale, leak = params
        return Reservoir(n_nodes, sr=radius, input_scaling=scale, lr=leak, bias=bias, seed=seed).run(scaled[:stop])

    for params in itertools.product((0.5, 0.9, 1.1), (0.1, 0.3, 1.0), (0.4, 0.7, 1.0)):
        X, alphas = compute_states(params, n_train), np.logspace(-9, 0, 10)
        fitted = Ridge(alphas, solver="svd").fit(X[100:split_index], np.tile(y[100:split_index, None], len(alphas)))
        errors = ((fitted.predict(X[split_index:]) - y[split_index:n_train, None]) ** 2).mean(axis=0)
        trials.append((errors.min(), params, alphas[errors.argmin()]))
    _, params, alpha = min(trials)
    X = compute_states(params, None)
    return nrmse(y[n_train:], Ridge(alpha, solver="svd").fit(X[100:n_train], y[100:n_train]).predict(X[n_train:]))


def bench_laser():
    series = np.load(get_data_directory() / "timeseries" / "santafe_laser.npy")[:, 0].astype(float)
    u, y = series[:-1], series[1:]
    for n_train, seed in itertools.product((5000, 8000), range(3)):
        model = ReservoirRegressor(random_state=seed).fit(u[:n_train], y[:n_train])
        error = nrmse(y[n_train:], model.predict(u[n_train:], history=u[:n_train]))
        yield {
            "training steps": n_train,
            "seed": seed,
            "ketlearn": error,
            "ReservoirPy": score_echo_state_network(u, y, n_train, model.readout_.coef.shape[2], seed),
        }


def bench_sequences():
    for name in ("BasicMotions", "JapaneseVowels", "GunPoint"):
        directory = get_data_directory() / "sequences" / name
        train, test = (read_sequences(directory / f"{name}_{part}.ts") for part in ("TRAIN", "TEST"))
        models = [ReservoirClassifier(random_state=seed).fit(train.X, train.y) for seed in range(5)]
        scores = [model.score(test.X, test.y) for model in models]
        baselines = fit_sequence_baselines(train.X, train.y, models[0].coef_.shape[1], 0)
        yield {
            "data": name,
            "quantum": scores[0],
            "over 5 seeds": f"{min(scores):.3f} to {max(scores):.3f}",
            **{name: model.score(test.X, test.y) for name, model in baselines.items()},
        }
