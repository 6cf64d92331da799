"""Timing, memory and printing, shared by every benchmark."""

import multiprocessing
import os
import re
import subprocess
import sys
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple


class BenchmarkSkippedError(Exception):
    """A benchmark case needs a peer, a data set or more memory than this machine has."""


class Clock:
    """Wall time, less the time spent on transfers to and from the peer process."""

    excluded_seconds = 0.0

    def read_seconds(self) -> float:
        return time.perf_counter() - self.excluded_seconds


CLOCK = Clock()


class Timing(NamedTuple):
    seconds: float
    result: Any


def time_best_run(function: Callable[[], Any], max_seconds: float = 1.0) -> Timing:
    """Call `function` once to warm it up, repeat it for about `max_seconds`, and return the shortest time."""
    function()
    durations: list[float] = []
    while not durations or (sum(durations) < max_seconds and len(durations) < 200):
        start = CLOCK.read_seconds()
        result = function()
        durations.append(CLOCK.read_seconds() - start)
    return Timing(min(durations), result)


def time_single_run(function: Callable[[], Any]) -> Timing:
    """Time one call of `function`, which is too slow to repeat. The caller warms it up on a small input."""
    start = CLOCK.read_seconds()
    result = function()
    return Timing(CLOCK.read_seconds() - start, result)


def _parse_peak_mebibytes(status: str) -> float:
    """Return the peak resident MiB in `status`, the text of /proc/self/status.

    getrusage would report the parent's peak, which a child process inherits.
    """
    return int(re.findall(r"VmHWM:\s*(\d+)", status)[-1]) / 1024


def _call_and_read_peak_memory(function: Callable[..., Any], arguments: tuple[Any, ...]) -> tuple[float, Any]:
    result = function(*arguments)
    return _parse_peak_mebibytes(Path("/proc/self/status").read_text()), result


def measure_peak_memory(function: Callable[..., Any], *arguments: Any) -> tuple[float, Any]:
    """Call the module-level `function` in a new process, and return its peak resident MiB and the result.
    Linux only.
    """
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_call_and_read_peak_memory, function, arguments).result()


def run_command(*arguments: Any, **environment: str) -> Timing:
    """Run a ketlearn command in a new process, and return its seconds and its peak resident MiB. Linux only."""
    launcher_code = (
        "import sys; from ketlearn.cli import main\n"
        "try: main()\n"
        "finally: print(open('/proc/self/status').read(), file=sys.stderr)"
    )
    command = [sys.executable, "-c", launcher_code, *map(str, arguments)]
    seconds, process = time_single_run(
        lambda: subprocess.run(command, capture_output=True, text=True, env=os.environ | environment)
    )
    if process.returncode:
        raise RuntimeError(process.stderr)
    return Timing(seconds, _parse_peak_mebibytes(process.stderr))


def get_data_directory() -> Path:
    if not (directory := os.environ.get("KETLEARN_DATA")):
        raise BenchmarkSkippedError("set KETLEARN_DATA to the directory of public data sets")
    return Path(directory)


def print_table(rows: Iterable[dict[str, Any]]) -> None:
    """Print each row as it arrives."""
    header: list[str] = []
    for row in rows:
        if list(row) != header:
            header = list(row)
            print("| " + " | ".join(header) + " |\n" + "|---" * len(header) + "|")
        cells = [
            (f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.3g}") if isinstance(value, float) else str(value)
            for value in row.values()
        ]
        print("| " + " | ".join(cells) + " |", flush=True)
