"""Sockets are blocked while these tests are collected and run, so providers are imported only inside fixtures here."""

import socket
from contextlib import ExitStack, contextmanager
from unittest.mock import patch

import pytest

from ketlearn.backends.device import spending_limits
from ketlearn.backends.device.experiments import circuit_packing

# test_providers.py runs these in a separate process. With --doctest-modules, pytest would import them here.
collect_ignore = ["vendors"]

SOCKET_FUNCTIONS = [
    (socket.socket, "connect"),
    (socket.socket, "connect_ex"),
    (socket.socket, "sendto"),
    (socket, "getaddrinfo"),
    (socket, "gethostbyname"),
]


@contextmanager
def block_sockets():
    with ExitStack() as stack:
        for owner, name in SOCKET_FUNCTIONS:
            error = PermissionError(f"Device tests may not use the network (socket {name}).")
            stack.enter_context(patch.object(owner, name, side_effect=error))
        yield


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    with block_sockets():
        return (yield)


@pytest.fixture(autouse=True)
def disable_network_access(monkeypatch, tmp_path):
    """No test can reach a real service, or the user's journal."""
    with block_sockets():
        import qiskit_ibm_runtime

        from workloads.mock_ibm_service import Sampler

        monkeypatch.setattr(qiskit_ibm_runtime, "SamplerV2", Sampler)
        monkeypatch.setattr(qiskit_ibm_runtime, "QiskitRuntimeService", None)
        monkeypatch.setattr(spending_limits, "BILL_TIMEOUT_SECONDS", 0)
        monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
        yield


@pytest.fixture
def cloud(tmp_path):
    from workloads.mock_ibm_service import Cloud

    return Cloud(tmp_path / "service")


@pytest.fixture
def limit_jobs(monkeypatch, cloud):
    """Lower the executions that a job may hold, for both the client and the service."""

    def set_max_executions(executions):
        monkeypatch.setattr(circuit_packing, "JOB_LIMITS", circuit_packing.JOB_LIMITS._replace(executions=executions))
        cloud.service.limit = executions

    return set_max_executions
