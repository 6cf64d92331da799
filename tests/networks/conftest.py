import pytest

from ketlearn.backends.simulator import method_registry
from ketlearn.backends.simulator.methods import closed_form
from ketlearn.backends.simulator.methods.tensor_network import method as networks

METHODS_BY_NAME = {"exact": networks.EXACT, "truncated": networks.TRUNCATED, "closed form": closed_form.METHOD}


@pytest.fixture(scope="session")
def run_with_method():
    """Return a function (name, function) that calls `function` with only the named simulation method registered."""

    def run_function(name, function):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(method_registry, "METHODS", [METHODS_BY_NAME[name]])
            return function()

    return run_function
