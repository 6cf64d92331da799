"""Amplitude estimation compared with qiskit-algorithms, and the MDP solver compared with NumPy."""

import math
import warnings
from functools import partial

import numpy as np
from qiskit import QuantumCircuit
from qiskit.circuit.library import real_amplitudes
from qiskit.quantum_info import Statevector

from benchmarks._numpy_amplitude import run_with_numpy_baselines
from benchmarks.harness import time_best_run, time_single_run
from ketlearn.amplitude import QAELinearRegression, QAELogisticRegression, estimate_amplitude, solve_mdp
from ketlearn.amplitude.canonical import PhaseEstimationPlan
from ketlearn.backends.simulator.methods.statevector.state_plans import plan_state

SHOTS, DELTA = 100, 0.05


def _build_peer_estimator(method, epsilon, calls, sampler):
    """Return the peer's estimator, with the same schedule, shots and confidence as ketlearn's."""
    import qiskit_algorithms as peer

    if method == "iterative":
        return peer.IterativeAmplitudeEstimation(epsilon, DELTA, sampler=sampler(SHOTS))
    if method == "likelihood":
        depth = next(k for k in range(30) if SHOTS * (2 ** (k + 1) + k - 1) >= calls)
        return peer.MaximumLikelihoodAmplitudeEstimation(depth, sampler=sampler(SHOTS))
    size, runs = PhaseEstimationPlan.from_tolerance(epsilon, DELTA)
    return peer.AmplitudeEstimation(int(math.log2(size)), sampler=sampler(runs))


def _build_circuits():
    bernoulli_circuit = QuantumCircuit(1)
    bernoulli_circuit.ry(2 * math.asin(math.sqrt(0.3)), 0)
    return bernoulli_circuit, real_amplitudes(4, reps=2).assign_parameters(np.random.default_rng(0).uniform(0, 3, 12))


def _estimate_without_cache(*arguments):
    plan_state.cache_clear()
    return estimate_amplitude(*arguments)


def bench_estimation():
    """Time one estimate from a circuit, planning included. The peer runs on the faster of Qiskit's sampler
    and Aer's.
    """
    from qiskit.primitives import StatevectorSampler
    from qiskit.primitives.containers.sampler_pub import SamplerPub
    from qiskit.transpiler import generate_preset_pass_manager
    from qiskit_aer import AerSimulator
    from qiskit_aer.primitives import SamplerV2
    from qiskit_algorithms import EstimationProblem

    warnings.simplefilter("ignore")
    passes = generate_preset_pass_manager(0, AerSimulator())

    class Aer(SamplerV2):
        def run(self, pubs):  # The peer's own transpiler option fails for maximum likelihood.
            return super().run([passes.run(SamplerPub.coerce(pub, 1).circuit) for pub in pubs])

    samplers = [
        lambda shots: StatevectorSampler(default_shots=shots, seed=np.random.default_rng(0)),
        lambda shots: Aer(default_shots=shots),
    ]
    for circuit in _build_circuits():
        objective_qubit = circuit.num_qubits - 1
        problem, expected = (
            EstimationProblem(circuit, objective_qubit),
            Statevector(circuit).probabilities([objective_qubit])[1],
        )
        for method, epsilon in [(m, e) for m in ("iterative", "likelihood", "canonical") for e in (1e-2, 1e-3)]:
            if method == "canonical" and epsilon < 1e-2:
                continue  # The peer needs minutes.
            timing = time_best_run(partial(_estimate_without_cache, circuit, epsilon, DELTA, method, 0), 0.1)
            batch_timing = time_best_run(
                partial(estimate_amplitude, np.full(1000, expected), epsilon, DELTA, method, 0), 0.1
            )
            runs = []
            for sampler in samplers[method == "canonical" and objective_qubit > 0 :]:
                _build_peer_estimator(method, 0.3, 4 * SHOTS, sampler).estimate(problem)
                runs.append(
                    time_single_run(
                        partial(
                            _build_peer_estimator(
                                method, epsilon, batch_timing.result.oracle_calls.min(), sampler
                            ).estimate,
                            problem,
                        )
                    )
                )
            seconds, result = min(runs, key=lambda run: run.seconds)
            errors = abs(timing.result.estimate - expected), abs(result.estimation - expected)
            assert max(errors) < 3 * epsilon
            yield {
                "qubits": circuit.num_qubits,
                "method": method,
                "epsilon": epsilon,
                "ketlearn ms": 1e3 * timing.seconds,
                "peer ms": 1e3 * seconds,
                "speed-up": seconds / timing.seconds,
                "error": errors[0],
                "peer error": errors[1],
                "us each of 1,000 amplitudes": 1e3 * batch_timing.seconds,
            }


def bench_decisions():
    for method, n_states, n_actions, gamma, epsilon in [
        ("variance", 8, 4, 0.9, 0.1),
        ("variance", 80, 4, 0.9, 0.1),
        ("variance", 80, 40, 0.9, 0.1),
        ("search", 4, 4, 0.8, 0.5),
        ("search", 4, 64, 0.8, 0.5),
        ("search", 40, 64, 0.8, 0.5),
    ]:
        rng = np.random.default_rng(0)
        problem = rng.dirichlet(np.full(n_states, 0.3), (n_states, n_actions)), rng.random((n_states, n_actions))
        solve = partial(solve_mdp, *problem, gamma, epsilon, 0, method=method, delta=0.1)
        timing = time_best_run(solve, 0.3)
        numpy_timing = (time_best_run if timing.seconds < 0.05 else time_single_run)(
            partial(run_with_numpy_baselines, solve)
        )
        assert np.abs(timing.result.values - numpy_timing.result.values).max() < epsilon / 10
        assert abs(timing.result.oracle_calls / numpy_timing.result.oracle_calls - 1) < 0.05
        yield {
            "method": method,
            "states": n_states,
            "actions": n_actions,
            "ketlearn ms": 1e3 * timing.seconds,
            "NumPy ms": 1e3 * numpy_timing.seconds,
            "speed-up": numpy_timing.seconds / timing.seconds,
        }


def bench_fitting():
    """Time the simulation of a complete certified fit, and scikit-learn's classical fit of the same model."""
    from sklearn.linear_model import LinearRegression, LogisticRegression

    rng = np.random.default_rng(0)
    for n_rows, width in [(1000, 10), (200_000, 30)]:
        X = rng.uniform(-1, 1, (n_rows, width))
        y = X @ rng.normal(size=width) + rng.normal(size=n_rows)
        classical = LogisticRegression(alpha=1e-3 * n_rows, solver="newton-cholesky")
        for model, peer, target in [
            (QAELinearRegression(random_state=0), LinearRegression(), y),
            (QAELogisticRegression(random_state=0), classical, y > 0),
        ]:
            timing, peer_timing = (time_best_run(partial(estimator.fit, X, target), 0.2) for estimator in (model, peer))
            assert np.abs(model.coef_ - peer.coef_).max() < 0.02
            yield {
                "model": type(model).__name__,
                "rows": f"{n_rows:,}",
                "columns": width,
                "ketlearn ms": 1e3 * timing.seconds,
                "scikit-learn ms": 1e3 * peer_timing.seconds,
            }
