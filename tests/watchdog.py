"""A pytest plugin that ends the process where pytest-timeout cannot end a test.

Its alarm is never seen inside compiled code, is off in the teardown of a failed test, and does not cover collection or
the interpreter's exit. Python's fault handler needs no GIL, and prints every thread's stack before it ends the process.
"""

import faulthandler
import os

import pytest
from pytest_timeout import get_env_settings, is_debugging

# pytest-timeout must fire first, since it lets the remaining tests run.
TIMEOUT_FACTOR = 1.2
TIMEOUT_KEY = pytest.StashKey[float]()
STDERR_KEY = pytest.StashKey[int]()


def start_watchdog(config, seconds=None):
    seconds = seconds or get_env_settings(config).timeout
    if seconds and not is_debugging():
        faulthandler.dump_traceback_later(TIMEOUT_FACTOR * seconds, file=config.stash[STDERR_KEY], exit=True)


def pytest_configure(config):
    config.stash[STDERR_KEY] = os.dup(2)  # Tests capture standard error.
    if getattr(config.option, "maxworkerrestart", "") is None:
        config.option.maxworkerrestart = "0"  # Otherwise xdist gives the hung test to one new worker after another.


@pytest.hookimpl(wrapper=True)
def pytest_collection(session):
    start_watchdog(session.config)
    try:
        return (yield)
    finally:
        faulthandler.cancel_dump_traceback_later()


@pytest.hookimpl(tryfirst=True)
def pytest_timeout_set_timer(item, settings):
    item.stash[TIMEOUT_KEY] = settings.timeout
    start_watchdog(item.config, settings.timeout)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_teardown(item):
    start_watchdog(item.config, item.stash.get(TIMEOUT_KEY, None))


def pytest_runtest_logfinish():
    faulthandler.cancel_dump_traceback_later()


def pytest_unconfigure(config):
    start_watchdog(config)
