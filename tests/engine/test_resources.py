"""Memory budgets, threads, processes and the compiled cache."""

import os
import shutil
import subprocess
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import joblib
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from threadpoolctl import threadpool_info

import ketlearn
from ketlearn import ResourceError
from ketlearn.backends import Simulator
from ketlearn.backends.simulator.methods.statevector import tapes
from ketlearn.feature_maps import AlternatingMap, ProductMap, ZZMap
from ketlearn.kernels import FidelityKernel, FisherKernel, ProjectedKernel
from ketlearn.runtime.memory import resolve_memory_limit
from ketlearn.runtime.threads import resolve_thread_count


def run_python(code, **environment):
    result = subprocess.run(
        [sys.executable, "-c", code], env={**os.environ, **environment}, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    return result.stdout.strip()


@pytest.mark.parametrize("n_right", [None, 90])
def test_small_memory_limit_is_obeyed_and_does_not_change_results(n_right, rng):
    X = rng.uniform(size=(150, 13)) / 10
    Y = None if n_right is None else X[:n_right] + 0.01
    expected = FidelityKernel(ZZMap())(X, Y)
    tracemalloc.start()
    actual = FidelityKernel(ZZMap(), Simulator(max_memory="12 MiB", n_jobs=2))(X, Y)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 12 << 20
    assert_allclose(actual, expected, atol=1e-13)


def test_rows_that_fit_are_simulated_once(rng, monkeypatch):
    row_counts, run_tape = [], tapes.run_tape

    def count_rows_and_run(tape, inputs, rows, *arguments):
        row_counts.append(len(rows))
        return run_tape(tape, inputs, rows, *arguments)

    monkeypatch.setattr(tapes, "run_tape", count_rows_and_run)
    FidelityKernel(ZZMap())(rng.normal(size=(800, 5)))
    assert sum(row_counts) == 800


@pytest.mark.parametrize(
    ("kernel", "shape"),
    [
        (FidelityKernel(ZZMap()), (4, 36)),
        (FidelityKernel(ZZMap()), (4, 60)),
        (ProjectedKernel(ZZMap()), (4, 36)),
        (FisherKernel(AlternatingMap(30)), (2, 60)),
        (FidelityKernel(ProductMap()), (10**6, 1)),
    ],
)
def test_oversized_kernel_raises_resource_error_with_bytes(kernel, shape):
    with pytest.raises(ResourceError, match="bytes"):
        kernel(np.ones(shape))


@pytest.mark.parametrize("kernel", [FidelityKernel(ZZMap()), FisherKernel(AlternatingMap(4))])
def test_results_are_bit_identical_across_thread_counts(kernel, rng):
    X = rng.normal(size=(300, 11))
    results = [kernel.set_params(backend=Simulator(n_jobs=n))(X) for n in (1, 2, 5)]
    assert_array_equal(results[0], results[1])
    assert_array_equal(results[0], results[2])


def test_concurrent_callers_restore_blas_threads(rng):
    X, kernel = rng.normal(size=(300, 9)), FidelityKernel(ZZMap())
    expected, before = kernel(X), threadpool_info()
    with ThreadPoolExecutor(4) as pool:
        for result in pool.map(kernel, [X] * 8):
            assert_array_equal(result, expected)
    assert threadpool_info() == before


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize("backend", ["loky", "multiprocessing"])
def test_joblib_processes_give_same_kernel(backend, rng):
    X, kernel = rng.normal(size=(300, 9)), FidelityKernel(ZZMap())
    expected = kernel(X)
    for result in joblib.Parallel(2, backend=backend)(joblib.delayed(kernel)(X) for _ in range(2)):
        assert_array_equal(result, expected)


def test_thread_limits_are_obeyed(monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    with joblib.parallel_config("loky", inner_max_num_threads=1):
        assert joblib.Parallel(2)([joblib.delayed(resolve_thread_count)()]) == [1]
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    assert (resolve_thread_count(), resolve_thread_count(3)) == (1, 3)
    with pytest.raises(ValueError, match="n_jobs"):
        resolve_thread_count(0)


def test_memory_limit_parses_text_sizes():
    assert [resolve_memory_limit(size) for size in ("512 MiB", "1.5gb", 1000)] == [512 << 20, 1_500_000_000, 1000]
    with pytest.raises(ValueError, match="max_memory"):
        resolve_memory_limit("lots")


def test_help_imports_nothing_heavy():
    code = "import sys, ketlearn.cli\ntry: ketlearn.cli.main(['--help'])\nfinally: print(*sys.modules)"
    assert not {"numpy", "numba", "qiskit", "sklearn", "pandas", "matplotlib"} & set(run_python(code).split())


def test_importing_compiles_nothing(tmp_path):
    run_python("import ketlearn.kernels, ketlearn.persistence", NUMBA_CACHE_DIR=str(tmp_path))
    assert not list(tmp_path.rglob("*.nb?"))


@pytest.fixture
def toy_package(tmp_path):
    """A package that uses ketlearn's JIT decorators, in which one file calls another."""
    runtime = tmp_path / "ketlearn" / "runtime"
    runtime.mkdir(parents=True)
    for directory in (runtime, runtime.parent):
        (directory / "__init__.py").touch()
    shutil.copy(Path(ketlearn.__file__).parent / "runtime" / "jit.py", runtime)
    header = "from ketlearn.runtime.jit import jit_entry_point as entry_point, jit_internal as internal\n"
    (runtime / "callee.py").write_text(header + "@internal\ndef value(): return 1\n")
    (runtime / "caller.py").write_text(
        header + "from ketlearn.runtime.callee import value\n@entry_point\ndef call(): return value()\n"
    )
    return runtime


CALLER_SCRIPT = "from ketlearn.runtime.caller import call; print(call())"


def test_editing_callee_invalidates_compiled_cache(toy_package):
    path = str(toy_package.parent.parent)
    assert run_python(CALLER_SCRIPT, PYTHONPATH=path) == "1"
    callee = toy_package / "callee.py"
    callee.write_text(callee.read_text().replace("return 1", "return 20"))
    assert run_python(CALLER_SCRIPT, PYTHONPATH=path) == "20"


def test_compilation_works_without_writable_cache(toy_package):
    blocked = toy_package / "__pycache__"
    blocked.touch()  # A file in place of the directory blocks even the superuser.
    unwritable_environment = dict.fromkeys(["HOME", "XDG_CACHE_HOME", "NUMBA_CACHE_DIR"], str(blocked / "home"))
    assert run_python(CALLER_SCRIPT, PYTHONPATH=str(toy_package.parent.parent), **unwritable_environment) == "1"


def test_concurrent_processes_share_empty_cache(toy_package):
    with ThreadPoolExecutor(8) as pool:
        assert set(
            pool.map(lambda _: run_python(CALLER_SCRIPT, PYTHONPATH=str(toy_package.parent.parent)), range(8))
        ) == {"1"}
