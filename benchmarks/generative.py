"""The Born machine compared with NumPy and quimb, and the optimiser compared with classical searches."""

import numpy as np
import pandas as pd

from benchmarks.harness import get_data_directory, time_best_run, time_single_run
from ketlearn.datasets import read_frontier, read_market
from ketlearn.generative import BornMachine, Optimizer
from ketlearn.generative.bitstring_space import BitstringSpace
from ketlearn.studies.portfolio import LABELS, search_portfolio
from ketlearn.studies.reproductions.generative_optimization import (
    build_standard_problem,
    compute_enhancements,
    format_win_record,
    get_feasible_risk,
)
from workloads.born_machine_reference import compute_log_probabilities, draw_strings, get_site_tensors, train_sites

MARKETS = {1: "Hang Seng", 2: "DAX", 4: "S&P 100", 5: "Nikkei"}
SEEDS = range(10)
SIZES = ((100, 4, 100), (100, 16, 1000), (500, 8, 1000))


def _train_machine(n_bits, bond, n_strings):
    """Return a Born machine trained on the strings of a Markov chain, and those strings."""
    strings = np.cumsum(np.random.default_rng(0).random((n_strings, n_bits)) < 0.2, axis=1) % 2
    return BornMachine(bond, n_sweeps=1).fit(strings), strings


def _make_row(size, peer, timing, peer_seconds, **check):
    speed = {"ketlearn s": timing.seconds, "peer s": peer_seconds, "times faster": peer_seconds / timing.seconds}
    return dict(zip(("bits", "bond", "strings"), size, strict=True)) | {"peer": peer} | speed | check


def _compare_training(size):
    machine, strings = _train_machine(*size)
    start = machine.tensors_, machine.bonds_, get_site_tensors(machine)

    def run_sweep():
        machine.tensors_, machine.bonds_ = start[:2]
        return machine.partial_fit(strings)

    timing, peer_timing = (
        time_best_run(run_sweep, 0.3),
        time_best_run(lambda: train_sites(start[2], strings, size[1], 1), 0.3),
    )
    difference = abs(timing.result.score(strings) / compute_log_probabilities(peer_timing.result, strings).mean() - 1)
    return _make_row(size, "NumPy", timing, peer_timing.seconds, **{"relative difference in loss": difference})


def bench_training():
    """Time one forward and backward sweep from the same state."""
    yield from map(_compare_training, SIZES)


def _compare_sampling(size, n_samples=10_000, quimb_sample_count=10):
    machine, _ = _train_machine(*size)
    sites, size = get_site_tensors(machine), (*size[:2], n_samples)
    timing = time_best_run(lambda: machine.sample(n_samples, 0), 0.3)
    peer_timing = time_best_run(lambda: draw_strings(sites, n_samples, np.random.default_rng(0)), 0.3)
    difference = abs(machine.score(timing.result) / machine.score(peer_timing.result) - 1)
    yield _make_row(size, "NumPy", timing, peer_timing.seconds, **{"relative difference in entropy": difference})
    try:
        from quimb.tensor import MatrixProductState
    except ModuleNotFoundError:  # It conflicts with PennyLane, so the bench extra leaves it out.
        return
    state = MatrixProductState([sites[0][0], *sites[1:-1], sites[-1][:, :, 0]], shape="lpr")
    list(state.sample(1, seed=0))
    seconds, samples = time_single_run(lambda: list(state.sample(quimb_sample_count, seed=0)))
    difference = np.abs(
        machine.score_samples([bits for bits, _ in samples]) / np.log([p for _, p in samples]) - 1
    ).max()
    name = f"quimb, scaled from {quimb_sample_count} strings"
    yield _make_row(
        size, name, timing, seconds * n_samples / quimb_sample_count, **{"relative difference in entropy": difference}
    )


def bench_sampling():
    for size in SIZES:
        yield from _compare_sampling(size)


def _time_round(n_bits, cardinality):
    rng, optimizer = np.random.default_rng(0), Optimizer(n_bits, cardinality, random_state=0)
    optimizer.tell(BitstringSpace(n_bits, cardinality).draw_strings(100, rng), rng.random(100))
    return time_best_run(lambda: optimizer.ask(100), 0.1).seconds


def bench_rounds():
    """Report the milliseconds to train on an elite of 100, then sample and screen 100 strings, at bond dimension 4."""
    for n_bits in 50, 125, 250, 500:
        cardinalities = {"free": None, "10 ones": 10, "half ones": n_bits // 2}
        yield {"bits": n_bits} | {name: 1000 * _time_round(n_bits, ones) for name, ones in cardinalities.items()}


def bench_searches():
    """Report the seconds for 500 evaluations, selecting 10 of the Nikkei's 225 assets."""
    problem = build_standard_problem(read_market(get_data_directory() / "portfolio/port5.txt"))
    yield {
        method: time_best_run(lambda method=method: search_portfolio(problem, method, 500, 0), 0.1).seconds
        for method in LABELS
    }


def _load_problems():
    directory = get_data_directory() / "portfolio"
    for market_index, name in MARKETS.items():
        problem = build_standard_problem(read_market(directory / f"port{market_index}.txt"))
        returns, risks = read_frontier(directory / f"portef{market_index}.txt")
        yield f"{name} ({problem.n_assets})", problem, float(np.interp(problem.target_return, returns, risks))


def _compare_risks(budget):
    for name, problem, published in _load_problems():
        risks = pd.DataFrame(
            [
                {
                    method: get_feasible_risk(problem, search_portfolio(problem, method, budget, seed))
                    for method in LABELS
                }
                for seed in SEEDS
            ]
        )
        excess = 100 * (risks / published - 1)
        assert excess.min(axis=None) > 0
        gains = risks.div(risks["generative"], axis=0) - 1
        cells = {
            method: f"{excess[method].min():.2f} / {excess[method].median():.2f} ({format_win_record(gains[method])})"
            for method in LABELS
        }
        yield {"market": name, "return": f"{problem.target_return:.6f}", "frontier": f"{published:.6f}"} | cells


def bench_risk_500():
    """Report the best and median percent above the published frontier, and the wins, ties and losses by seed."""
    yield from _compare_risks(500)


def bench_risk_5000():
    """Repeat `risk_500` with 5,000 evaluations, which takes several minutes."""
    yield from _compare_risks(5000)


def bench_booster():
    """Report the mean gain in percent at equal time, and wins, ties and losses, after 500 annealing evaluations."""
    for name, problem, _ in _load_problems():
        gains = pd.DataFrame([compute_enhancements(problem, 500, 500, seed) for seed in SEEDS])
        yield {"market": name} | {
            method: f"{gains[method].mean():+.2f} ({format_win_record(gains[method] / 100)})" for method in gains
        }
