"""The memory limit follows the system's limits, and Ctrl-C interrupts waits and long library calls."""

import _thread
import subprocess
import sys
import threading

import numpy as np
import proclimits
import pytest
from numpy.testing import assert_array_equal

from ketlearn.runtime import interruptible_linalg, memory
from ketlearn.runtime.memory import resolve_memory_limit
from ketlearn.runtime.threads import Workers, get_stop_flag

MIB = 1 << 20
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="These limits are Linux's.")

# The process's line in /proc/self/cgroup, the mount's type and options, and the files of limit and usage.
CGROUPS = {
    1: ("4:memory:/pod/job", "cgroup cgroup rw,memory", "memory.limit_in_bytes", "memory.usage_in_bytes"),
    2: ("0::/pod/job", "cgroup2 cgroup2 rw", "memory.max", "memory.current"),
}


@pytest.fixture
def fake_cgroups(tmp_path, monkeypatch):
    """Yield a function that puts the process in /pod/job of a fake hierarchy, with a limit or None for each level."""

    def clear_caches():
        proclimits.clear_cache()
        memory._get_cgroup_limit.cache_clear()

    def build_hierarchy(version, limits):
        line, mount, limit_file, usage_file = CGROUPS[version]
        for level, limit in zip(["root", "root/pod", "root/pod/job"], limits, strict=True):
            directory = tmp_path / level
            directory.mkdir()
            (directory / limit_file).write_text(str(limit or ("max" if version == 2 else 2**63 - 4096)))
            (directory / usage_file).write_text("4096")
            (directory / "memory.stat").write_text("inactive_file 0\ntotal_inactive_file 0\n")
            (directory / "cgroup.controllers").write_text("memory")
        (tmp_path / "cgroup").write_text(line + "\n")
        (tmp_path / "mountinfo").write_text(f"40 36 0:36 / {tmp_path / 'root'} rw - {mount}\n")
        monkeypatch.setattr("proclimits._cgroup._PROC_SELF_CGROUP", tmp_path / "cgroup")
        monkeypatch.setattr("proclimits._cgroup._PROC_SELF_MOUNTINFO", tmp_path / "mountinfo")
        clear_caches()

    yield build_hierarchy
    clear_caches()


@linux_only
@pytest.mark.parametrize("version", CGROUPS)
@pytest.mark.parametrize("limits", [(400 * MIB, None, None), (None, 400 * MIB, 900 * MIB), (None, None, 400 * MIB)])
def test_lowest_cgroup_limit_sets_memory_limit(version, limits, fake_cgroups):
    fake_cgroups(version, limits)
    assert [resolve_memory_limit(requested) for requested in (None, "100 MiB", "9 GiB")] == [
        200 * MIB,
        100 * MIB,
        300 * MIB,
    ]


@linux_only
@pytest.mark.parametrize("version", CGROUPS)
def test_unlimited_cgroup_leaves_default_memory_limit(version, fake_cgroups):
    fake_cgroups(version, (None, None, None))
    assert resolve_memory_limit() == memory._get_installed_memory() // 2


def run_python(code):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=200)


@linux_only
def test_a_kernel_runs_in_panels_under_an_address_space_limit():
    result = run_python("""
import resource, numpy as np, psutil, pytest
from ketlearn import ResourceError
from ketlearn.backends import Simulator
from ketlearn.feature_maps import ZZMap
from ketlearn.kernels import FidelityKernel

kernel, X = FidelityKernel(ZZMap(scale=0.05), Simulator(n_jobs=1)), np.random.default_rng(0).uniform(size=(320, 24))
expected = kernel(X[:24, :16])
limit = psutil.Process().memory_info().vms + (250 << 20)  # The 320 states take 320 MiB.
resource.setrlimit(resource.RLIMIT_AS, (limit, resource.getrlimit(resource.RLIMIT_AS)[1]))
np.testing.assert_allclose(kernel(X[:, :16])[:24, :24], expected, atol=1e-12)
with pytest.raises(ResourceError, match="memory budget"):
    kernel(X)
""")
    assert result.returncode == 0, result.stderr


def test_ctrl_c_ends_the_wait_for_a_pool_without_a_signal():
    """`interrupt_main` wakes no waiting thread, which is how Ctrl-C arrives on Windows before Python 3.14."""
    stopped, timed_out = threading.Event(), threading.Event()

    def run_task(_):
        threading.Timer(0.05, _thread.interrupt_main).start()
        if not stopped.wait(20):
            timed_out.set()
        assert get_stop_flag()[0]

    with pytest.raises(KeyboardInterrupt), Workers(1) as workers:
        workers.map(run_task, [None], are_long=True)
    stopped.set()
    assert not timed_out.is_set()


def test_decomposition_on_background_thread_matches_numpy(rng, monkeypatch):
    monkeypatch.setattr(interruptible_linalg, "_LONG_CALL_MULTIPLICATIONS", 0)
    matrix = rng.normal(size=(9, 5))
    assert_array_equal(interruptible_linalg.svd(matrix, compute_uv=False), np.linalg.svd(matrix, compute_uv=False))
    with pytest.raises(np.linalg.LinAlgError):
        interruptible_linalg.cholesky(-np.eye(3))


def test_ctrl_c_abandons_a_decomposition_and_the_process_still_ends_cleanly():
    result = run_python(f"""
import _thread, sys, numpy as np
from {interruptible_linalg.__name__} import _make_interruptible

def interrupted_eigh(matrix):
    _thread.interrupt_main()
    np.linalg.eigh(matrix)
    print("finished")

try:
    _make_interruptible(interrupted_eigh)(np.random.default_rng(0).normal(size=(1600, 1600)))
except KeyboardInterrupt:
    print("interrupted")
    sys.exit(3)
""")
    assert (result.returncode, result.stdout.split()) == (3, ["interrupted", "finished"]), result.stderr
