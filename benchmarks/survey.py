"""Every public feature and command, at its default size and at ten times that, each in a separate process.

SURVEY_ONLY, a regular expression, filters them by name. `peers` times the jobs that no other module compares.
"""

import contextlib
import os
import re
import sys
import tempfile
import warnings
from functools import partial

import numpy as np
import pandas as pd
import pyarrow as pa
from qiskit import qpy

from benchmarks import _files as files
from benchmarks._features import FEATURES, build_mixed_gate_circuit
from benchmarks.harness import measure_peak_memory, run_command, time_best_run, time_single_run
from ketlearn.datasets import read_series, read_table

SLOW_SECONDS = 1.0
# The unit of size, the default size, the function that writes the input file, and the command's other arguments.
COMMANDS = {
    "fit": ("rows", 300, files.write_table, "--target label"),
    "fit --model qnn": ("rows", 300, files.write_table, "--target label"),
    "fit, own circuit": ("rows", 300, files.write_table, "--target label --ignore site --circuit map.qpy"),
    "fit, by group and time": ("rows", 300, files.write_visits, "--target label --group patient --time day"),
    "fit, on a twin": ("rows", 100, files.write_table, "--target label --backend fake_toronto --device-time 10min"),
    "fit, molecules": ("molecules", 60, files.write_molecules, "--target solubility --smiles smiles"),
    "screen": ("rows", 300, files.write_table, "--target label"),
    "forecast": ("steps", 1000, files.write_series, "--column load --horizon 24"),
    "forecast, several series": (
        "steps",
        200,
        files.write_store_sales,
        "--column sales --horizon 7 --id store --known price",
    ),
    "fit, sequences": ("sequences", 60, files.write_sequences, ""),
    "fit, graphs": ("graphs", 40, files.write_graphs, ""),
    "portfolio": ("days", 300, files.write_prices, ""),
}


def filter_names(names):
    return [name for name in names if re.search(os.environ.get("SURVEY_ONLY", ""), name)]


@contextlib.contextmanager
def enter_temporary_directory():
    with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
        yield


def time_both_sizes(name):
    _, size, prepare = FEATURES[name]
    with enter_temporary_directory(), warnings.catch_warnings(action="ignore"):
        small = time_best_run(prepare(size), 0.2).seconds
        large = prepare(10 * size)
        return small, (time_best_run(large, 0.2) if small < 0.02 else time_single_run(large)).seconds


def make_row(name, size_unit, size, small, large, peak):
    return {
        "feature": name,
        "usual size": f"{size:,} {size_unit}",
        "ms": 1000 * small,
        "ms at 10×": 1000 * large,  # noqa: RUF001
        "growth": large / small,
        "peak MiB": round(peak),
    }


def bench_python():
    for name in filter_names(FEATURES):
        peak, seconds = measure_peak_memory(time_both_sizes, name)
        yield make_row(name, *FEATURES[name][:2], *seconds, peak)


def _compare_with_peer(peer, job):
    (seconds, result), run_peer = time_best_run(job, 0.2), peer.prepare(job)
    peer_seconds, peer_result = time_single_run(run_peer)
    if peer_seconds < SLOW_SECONDS:
        peer_seconds = min(peer_seconds, time_best_run(run_peer, 0.2).seconds)
    difference = float(peer.compute_difference(job, result, peer_result))
    assert difference <= peer.tolerance, difference
    return seconds, peer_seconds, difference


def bench_peers():
    """A peer that is slow at the usual size is not run at ten times that."""
    from benchmarks._feature_peers import PEERS

    with enter_temporary_directory(), warnings.catch_warnings(action="ignore"):
        for name in filter_names(PEERS):
            (size_unit, size, prepare), peer = FEATURES[name], PEERS[name]
            seconds, peer_seconds, difference = _compare_with_peer(peer, prepare(size))
            large = _compare_with_peer(peer, prepare(10 * size)) if peer_seconds < SLOW_SECONDS else (np.nan, np.nan)
            yield {
                "feature": name,
                "usual size": f"{size:,} {size_unit}",
                "peer": peer.name,
                "ms": 1000 * seconds,
                "speed-up": peer_seconds / seconds,
                "at 10×": large[1] / large[0],  # noqa: RUF001
                "gap": difference,
            }


def bench_readers():
    """Compare with pandas' two engines on one thread. They are passed the date format, which ketlearn must infer."""
    pa.set_cpu_count(1)
    with enter_temporary_directory():
        tables = [
            files.write_table(300),
            files.write_table(200_000),
            files.write_numeric_table(500_000, 2),
            files.write_numeric_table(2000, 1000),
        ]
        for path in [*tables, files.write_text_table(100_000), files.write_series(1000), files.write_series(100_000)]:
            if is_series := path.startswith("series"):
                timing, read_params = (
                    time_best_run(lambda path=path: read_series(path, "load").values),
                    {"parse_dates": ["time"]},
                )
            else:
                timing, read_params = time_best_run(partial(read_table, path)), {}
            date_params = {"c": {"dayfirst": True}, "pyarrow": {"date_format": "%d.%m.%Y %H:%M"}}
            peers = {
                f"{engine} engine s": time_best_run(
                    partial(pd.read_csv, path, engine=engine, **read_params, **engine_params if is_series else {})
                )
                for engine, engine_params in date_params.items()
            }
            for peer in peers.values():
                np.testing.assert_allclose(*(t.result.select_dtypes("number") for t in (timing, peer)), atol=1e-12)
            seconds = {name: peer.seconds for name, peer in peers.items()}
            yield {"file": path, "s": timing.seconds, **seconds, "speed-up": min(seconds.values()) / timing.seconds}


def bench_commands():
    """Time complete processes, start-up included, after one run that fills Numba's cache."""
    with enter_temporary_directory():
        with open("map.qpy", "wb") as file:
            qpy.dump(build_mixed_gate_circuit(9), file)
        for name in filter_names(COMMANDS):
            size_unit, size, write_file, options = COMMANDS[name]
            arguments = [*name.partition(",")[0].split(), *options.split(), "--out", "out"]
            _, small, large = (run_command(*arguments, write_file(count)) for count in (size, size, 10 * size))
            yield make_row(name, size_unit, size, small.seconds, large.seconds, large.result)
            if name == "fit":
                for count in (1, 20_000):
                    small, large = (run_command("predict", "out", write_file(n)) for n in (count, 10 * count))
                    yield make_row("predict", "rows", count, small.seconds, large.seconds, large.result)


def bench_start():
    with enter_temporary_directory():
        empty_cache_environment = {"NUMBA_CACHE_DIR": os.path.abspath("cache")}
        imports = [sys.executable, "-c", "import numba, pandas, qiskit, sklearn.svm"]
        yield {"command": "--help", "s": run_command("--help").seconds}
        yield {
            "command": "importing the dependencies",
            "s": time_best_run(lambda: os.spawnv(os.P_WAIT, imports[0], imports))[0],
        }
        yield {"command": "demo, compiling", "s": run_command("demo", **empty_cache_environment).seconds}
        yield {"command": "demo", "s": run_command("demo", **empty_cache_environment).seconds}
