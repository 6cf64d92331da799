"""One draw of each exact sampler, compared with NumPy and SciPy."""

import math
from functools import partial

import numpy as np
from qiskit.quantum_info import random_density_matrix

from benchmarks import _numpy_schur as baselines
from benchmarks.harness import time_best_run, time_single_run
from ketlearn.certification import statistic_moments
from ketlearn.certification.irreps import build_irrep, compute_irrep_dimension
from ketlearn.certification.qudits import QuditCoupler
from ketlearn.certification.schur import SchurSampler
from ketlearn.certification.tableaux import insert_blocks
from ketlearn.runtime.threads import call_with_stop_flag


def _make_states(d, seeds):
    return np.array([random_density_matrix(d, seed=seed).data for seed in seeds])


def _sample_contents(states, sizes, rng):
    return SchurSampler(states, sizes.sum()).sample_contents(sizes, rng)


def bench_samplers():
    """Time one draw from ten sources. Both statistics must be within five standard deviations of the exact mean."""
    rng = np.random.default_rng(0)
    for name, sample_with_numpy, states, copy_counts in [
        ("identical", baselines.sample_identical_states, _make_states(16, [0] * 10), (100_000, 1_000_000)),
        ("qubits", baselines.sample_qubit_states, _make_states(2, range(10)), (1000, 10_000, 100_000)),
    ]:
        for copies in copy_counts:
            sizes, (mean, variance) = rng.poisson(copies / 10, 10), statistic_moments(states, copies=copies)
            timing = time_best_run(partial(_sample_contents, states, sizes, rng), 0.2)
            timer = time_best_run if copies <= 10_000 else time_single_run
            peer_timing = timer(partial(sample_with_numpy, states, sizes, rng))
            for blocks, joint in (timing.result, peer_timing.result):
                assert abs(4 * (10 * blocks.sum() - joint) / copies**2 - mean) < 5 * variance**0.5
            yield {
                "sampler": name,
                "copies": f"{copies:,}",
                "ketlearn ms": 1e3 * timing.seconds,
                "NumPy ms": 1e3 * peer_timing.seconds,
                "speed-up": peer_timing.seconds / timing.seconds,
            }


def _run_without_cache(function):
    build_irrep.cache_clear()
    return function()


def bench_qudits():
    """Time two sources with fixed diagrams. The mean of ketlearn's draws must match the baseline's distribution."""
    rng = np.random.default_rng(0)
    for d, copies in [(3, 30), (3, 40), (3, 60), (4, 16), (4, 20)]:
        values, bases = np.linalg.eigh(_make_states(d, range(2)))
        bases, cumulative = bases[:, :, ::-1], values[:, ::-1].cumsum(axis=1)
        *_, tableaux = call_with_stop_flag(
            insert_blocks, np.uint64(1), cumulative, np.arange(2), np.full(2, copies // 2)
        )
        draw = partial(QuditCoupler(bases).sample_joint_content, np.zeros(2), tableaux, rng)
        draw()
        seconds, draws = zip(*(time_single_run(partial(_run_without_cache, draw)) for _ in range(20)), strict=True)
        size = math.prod(compute_irrep_dimension(shape) for shape in tableaux.sum(axis=2).tolist())
        row = {"levels": d, "copies": copies, "dimensions": f"{size:,}", "ketlearn ms": 1e3 * np.mean(seconds)}
        if size > 500_000:  # The NumPy baseline would take minutes.
            yield row | {"NumPy ms": "", "speed-up": ""}
            continue
        peer_timing = time_single_run(
            partial(_run_without_cache, partial(baselines.compute_exchange_distribution, bases, tableaux))
        )
        eigenvalues, probabilities = peer_timing.result
        standard_error = np.sqrt(np.cov(eigenvalues, aweights=probabilities, ddof=0) / 20)
        assert abs(np.mean(draws) - probabilities @ eigenvalues) < 5 * standard_error
        yield row | {"NumPy ms": 1e3 * peer_timing.seconds, "speed-up": peer_timing.seconds / np.mean(seconds)}
