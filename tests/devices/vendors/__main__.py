"""Runs the providers' own clients against local mocks, with sockets blocked before anything is imported."""

import os
import sys
from pathlib import Path

NETWORK = {"socket.connect", "socket.sendto", "socket.sendmsg", "socket.getaddrinfo", "socket.gethostbyname"}
CONFIGURATION_PREFIXES = ("AWS_", "AMZN_", "IONQ_", "QISKIT_IONQ_", "QISKIT_IBM_", "GLOBAL_", "PYTEST_")

if __name__ == "__main__":
    attempts = []

    def block(event, arguments):
        if event in NETWORK:
            attempts.append(event)
            raise PermissionError(f"These tests may not use the network ({event}).")

    sys.addaudithook(block)
    for name in list(os.environ):
        if name.startswith(CONFIGURATION_PREFIXES) or name.lower().endswith("_proxy"):
            del os.environ[name]
    os.environ.update(
        AWS_CONFIG_FILE=os.devnull,
        AWS_SHARED_CREDENTIALS_FILE=os.devnull,
        AWS_EC2_METADATA_DISABLED="true",
        KETLEARN_SOCKETS_BLOCKED="1",
        PYTEST_DISABLE_PLUGIN_AUTOLOAD="1",
    )

    import pytest

    here = Path(__file__).parent
    options = ["-q", "-p", "no:cacheprovider", "-p", "pytest_timeout", "--noconftest", *sys.argv[1:]]
    code = pytest.main([str(here / "checks.py"), str(here / "ibm_checks.py"), *options])
    sys.exit(f"A package reached for the network: {attempts}" if attempts else code)
