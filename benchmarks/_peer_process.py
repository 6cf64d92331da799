"""Call the peers in `peer_environment/`, which run in a separate interpreter.

Only the time inside the peer's function counts: the transfer of arguments and results is excluded from the clock.
"""

import atexit
import os
import pickle
import subprocess
import time
from functools import cache
from pathlib import Path

from benchmarks import harness
from benchmarks.peer_environment.protocol import FunctionHandle


@cache
def _start_peer_process():
    python = os.environ.get("PEER_PYTHON")
    if not python:
        raise harness.BenchmarkSkippedError("run `make bench`, or set PEER_PYTHON to the interpreter that it sets up")
    command = [os.path.abspath(python), "-E", "-m", "benchmarks.peer_environment"]
    process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, cwd=Path(__file__).parents[1])
    atexit.register(process.communicate)
    return process


class RemoteFunction:
    """A function in the peer process. It can be called, or passed to another such function."""

    def __init__(self, target):
        self.target = target

    def __reduce__(self):
        return FunctionHandle, tuple(self.target)

    def __call__(self, *arguments):
        start = time.perf_counter()
        process = _start_peer_process()
        pickle.dump((self.target, arguments), process.stdin)
        process.stdin.flush()
        result, peer_seconds, error = pickle.load(process.stdout)
        harness.CLOCK.excluded_seconds += time.perf_counter() - start - peer_seconds
        if error:
            raise RuntimeError(f"The peer process raised:\n{error}")
        return RemoteFunction(result) if isinstance(result, FunctionHandle) else result


class RemoteModule:
    """A module of `peer_environment/`, whose attributes are its functions."""

    def __init__(self, module_name):
        self.module_name = module_name

    def __getattr__(self, function_name):
        return RemoteFunction((self.module_name, function_name))


grakel = RemoteModule("grakel_peer")
lightning = RemoteModule("lightning_peer")
mindquantum = RemoteModule("mindquantum_peer")
piquasso = RemoteModule("piquasso_peer")
qsim = RemoteModule("qsim_peer")
qulacs = RemoteModule("qulacs_peer")
