import os
import signal
from collections import namedtuple
from pathlib import Path

import numpy as np
import pytest
from hypothesis import settings

from ketlearn.cli import main

pytest_plugins = ["tests.watchdog"]

# A shell starts a background job with SIGINT ignored, and some tests send it.
signal.signal(signal.SIGINT, signal.default_int_handler)

CommandResult = namedtuple("CommandResult", "code out err")

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(scope="session")
def data_directory():
    """Return the directory of public data sets, which is not part of the project."""
    directory = os.environ.get("KETLEARN_DATA")
    if not directory or not Path(directory).is_dir():
        pytest.skip("set KETLEARN_DATA to the directory of public data sets")
    return Path(directory)


@pytest.fixture
def command(capsys):
    """Run a command in this process, and return its exit code, output and errors."""

    def run_command(*arguments):
        with pytest.raises(SystemExit) as exit_info:
            main([str(argument) for argument in arguments])
        return CommandResult(exit_info.value.code, *capsys.readouterr())

    return run_command
