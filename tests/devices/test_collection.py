"""Collecting the device tests succeeds, and imports no provider's package while sockets are usable."""

import json
import subprocess
import sys
from pathlib import Path

COLLECT_SCRIPT = """
import json, socket, sys, pytest

PROVIDERS = {"qiskit_ibm_runtime", "qiskit_ionq", "qiskit_braket_provider", "braket", "boto3"}
original_connect, is_blocked_by_package = socket.socket.connect, {}

class ImportRecorder:
    def find_spec(self, name, path, target=None):
        if name in PROVIDERS:
            is_blocked_by_package.setdefault(name, socket.socket.connect is not original_connect)

sys.meta_path.insert(0, ImportRecorder())
exit_code = pytest.main(["--collect-only", "-qq", "-p", "no:cacheprovider", "tests/devices"])
print(json.dumps(is_blocked_by_package))
sys.exit(exit_code)
"""


def test_collection_imports_only_ibm_client_and_with_sockets_blocked():
    command = [sys.executable, "-c", COLLECT_SCRIPT]
    process = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, timeout=200)
    assert process.returncode == 0, process.stdout + process.stderr
    assert json.loads(process.stdout.splitlines()[-1]) == {"qiskit_ibm_runtime": True}
