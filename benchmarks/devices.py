"""Twins compared with Aer's density matrices, job preparation compared with Qiskit Machine Learning, and cost
estimates.
"""

from contextlib import suppress
from unittest.mock import patch

import numpy as np
from qiskit import transpile
from qiskit.circuit import Parameter, QuantumCircuit
from qiskit.circuit.library import zz_feature_map
from qiskit.primitives import StatevectorSampler
from qiskit.quantum_info import Pauli
from qiskit.transpiler import generate_preset_pass_manager
from qiskit_aer import AerSimulator
from qiskit_aer.noise import NoiseModel
from qiskit_ibm_runtime.fake_provider import FakeFez, FakeTorontoV2

from benchmarks.harness import time_best_run, time_single_run
from ketlearn.backends import Device, NominalDevice, Twin, estimate_cost
from ketlearn.backends.device import twin
from ketlearn.backends.device.experiments import kernels, reservoirs, transpilation
from ketlearn.backends.device.providers.local import LocalAdapter
from ketlearn.backends.simulator.methods.density import trajectories
from ketlearn.datasets.synthetic.dynamics import narma
from ketlearn.feature_maps import AlternatingMap, ZZMap
from ketlearn.kernels import FidelityKernel, FisherKernel, ProjectedKernel
from ketlearn.reservoirs import NoiseInducedReservoir, ReservoirRegressor

PAIRS = [(0, 1), (2, 3), (4, 7), (5, 8), (10, 12), (11, 14)]


def clear_caches_before(function):
    """Wrap `function` so that each call first clears the cached plans and transpiled circuits."""

    def run_without_caches():
        for module in (transpilation, reservoirs, twin, kernels, trajectories):
            for value in vars(module).values():
                getattr(value, "cache_clear", lambda: None)()
        return function()

    return run_without_caches


def build_aer_pair_job(backend, device_noise, pair, u):
    """Return an Aer simulator and the native circuit for `pair`. Both are restricted to two qubits, which is fastest
    for Aer.
    """
    angle, start, step = Parameter("s"), QuantumCircuit(2), QuantumCircuit(2)
    start.h([0, 1])
    step.rx(angle, [0, 1])
    step.cx(0, 1)
    step.rz(angle, 1)
    step.cx(0, 1)
    circuit, step = (
        transpile(logical_circuit, basis_gates=["rz", "sx", "x", "cx"], optimization_level=0)
        for logical_circuit in (start, step)
    )
    for step_index, value in enumerate(u):
        circuit.compose(step.assign_parameters([2 * value]), inplace=True)
        for qubit in (0, 1):
            circuit.save_expectation_value(Pauli("Z"), [qubit], f"{step_index} {qubit}")
    model = NoiseModel()
    for name in ("sx", "x", "cx"):
        for qubits, error in device_noise._local_quantum_errors[name].items():
            if set(qubits) <= set(pair):
                model.add_quantum_error(error, name, [pair.index(qubit) for qubit in qubits])
    return AerSimulator(method="density_matrix", noise_model=model), circuit


def bench_reservoir():
    """Time Suzuki's 12-qubit reservoir on Toronto. A first call also transpiles, and builds circuits and
    noise models.
    """
    backend = FakeTorontoV2()
    device_noise = NoiseModel.from_backend(backend, readout_error=False)
    for n_steps in (100, 2000):
        u = narma(n_steps, inputs="sine")[0]
        build_seconds, jobs = time_best_run(
            lambda: [build_aer_pair_job(backend, device_noise, pair, u) for pair in PAIRS]
        )

        def run_aer():
            results = [simulator.run(circuit, shots=1).result().data() for simulator, circuit in jobs]
            return [
                [data[f"{step_index} {qubit}"] for data in results for qubit in (0, 1)] for step_index in range(n_steps)
            ]

        model = NoiseInducedReservoir(12, 2.0, backend=Twin(backend, qubits=np.ravel(PAIRS), mitigate=True))
        peer_timing, warm_timing, cold_timing = (
            time_best_run(run_aer),
            time_best_run(lambda: model.run(u)[0]),
            time_best_run(clear_caches_before(lambda: model.run(u)[0])),
        )
        yield {
            "steps": n_steps,
            "twin, ms": 1e3 * warm_timing.seconds,
            "with planning, ms": 1e3 * cold_timing.seconds,
            "Aer, ms": 1e3 * peer_timing.seconds,
            "with building, ms": 1e3 * (peer_timing.seconds + build_seconds),
            "speed-up": peer_timing.seconds / warm_timing.seconds,
            "first call": (peer_timing.seconds + build_seconds) / cold_timing.seconds,
            "difference": float(np.abs(warm_timing.result - peer_timing.result).max()),
        }


class SamplerReachedError(Exception):
    """The circuits have reached the sampler."""


def bench_preparation():
    """Time the conversion of rows to a Gram matrix's native circuits and angles on Toronto, transpilation included."""
    from qiskit_machine_learning.kernels import FidelityQuantumKernel
    from qiskit_machine_learning.state_fidelities import ComputeUncompute

    backend = FakeTorontoV2()
    for n_qubits, n_rows in ((4, 30), (8, 60)):
        X = np.random.default_rng(0).uniform(size=(n_rows, n_qubits))

        def prepare_ketlearn_job():
            with (
                patch.object(LocalAdapter, "submit_job", side_effect=SamplerReachedError),
                suppress(SamplerReachedError),
            ):
                FidelityKernel(ZZMap(), Device(backend))(X)

        def prepare_qiskit_job():
            fidelity = ComputeUncompute(StatevectorSampler(), pass_manager=generate_preset_pass_manager(2, backend))
            with (
                patch.object(StatevectorSampler, "run", side_effect=SamplerReachedError),
                suppress(SamplerReachedError),
            ):
                FidelityQuantumKernel(feature_map=zz_feature_map(n_qubits), fidelity=fidelity).evaluate(X)

        seconds, peer_seconds = (
            time_best_run(clear_caches_before(prepare_ketlearn_job)).seconds,
            time_best_run(prepare_qiskit_job).seconds,
        )
        yield {
            "qubits": n_qubits,
            "rows": n_rows,
            "ketlearn, s": seconds,
            "Qiskit ML, s": peer_seconds,
            "speed-up": peer_seconds / seconds,
        }


def bench_kernels():
    """Time Gram matrices on Toronto's twin."""
    backend = Twin(FakeTorontoV2(), shots=4096)
    for kernel_class, n_qubits, n_rows in (
        (FidelityKernel, 4, 200),
        (FisherKernel, 4, 100),
        (ProjectedKernel, 100, 1000),
    ):
        X, kernel = (
            np.random.default_rng(0).normal(size=(n_rows, n_qubits)),
            kernel_class(AlternatingMap(), backend=backend),
        )
        cold_seconds, warm_seconds = (
            time_single_run(lambda: kernel(X)).seconds,
            time_single_run(lambda: kernel(X)).seconds,
        )
        yield {
            "kernel": kernel_class.__name__,
            "qubits": n_qubits,
            "rows": n_rows,
            "first, s": cold_seconds,
            "again, s": warm_seconds,
        }


def bench_estimates():
    """Time `estimate_cost`."""
    X, (u, y) = np.random.default_rng(0).normal(size=(569, 30)), narma(1000)
    models = {
        "Fisher kernel, 569 x 30": (FisherKernel(AlternatingMap()), X),
        "projected kernel, 569 x 30": (ProjectedKernel(AlternatingMap()), X),
        "default reservoir, 1,000 steps": (ReservoirRegressor(), u, y),
    }
    for device in (NominalDevice(), Twin(FakeFez())):
        for name, arguments in models.items():
            seconds, cost = time_single_run(lambda: estimate_cost(*arguments, backend=device))
            yield {"model": name, "on": device.name, "s": seconds, "circuits": cost.circuits, "device s": cost.seconds}
