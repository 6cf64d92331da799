"""No parameter is ignored: every export rejects invalid values, and runs on the backend that it receives."""

import inspect
import math
import re
from collections import Counter

import pytest

import ketlearn
from ketlearn.backends import Simulator
from tests.product.exports import apply_model, call_export, find_exports, fit_model, run_object, write_inputs

EXPORTS = find_exports()
PARAMETERS = {name: inspect.signature(export).parameters for name, export in EXPORTS.items()}

# These function arguments are data, which each package's tests validate.
DATA_ARGUMENTS = {"X", "y", "u", "y_true", "y_pred", "inputs", "states", "path", "folder", "model", "data"}
DATA_ARGUMENTS |= {
    "gram",
    "classical",
    "quantum",
    "teacher_map",
    "student_map",
    "generator",
    "observable",
    "density",
    "X_new",
}
# Any text is a valid path or name.
FREE_TEXT = {"journal", "cache_directory", "ignore", "expected", "text", "test"}

pytestmark = pytest.mark.filterwarnings("ignore::ketlearn.ConcentrationWarning")


def list_parameters(name):
    is_class = inspect.isclass(EXPORTS[name])
    return [key for key in PARAMETERS[name] if is_class or key not in DATA_ARGUMENTS]


def list_invalid_values(name, parameter):
    # hardware_cost takes a total number of shots, which has no upper limit.
    values = [math.nan] if parameter in FREE_TEXT else [math.nan, "junk"]
    if parameter == "shots" and name != "variational.hardware_cost":
        values.append(2**63)
    return values


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    return write_inputs(tmp_path_factory.mktemp("inputs"))


@pytest.fixture(autouse=True)
def temporary_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))


def describe_validation_error(name, parameter, value, other_kwargs):
    """Return what is wrong with how the export `name` handles the invalid `value` of `parameter`, or None."""
    try:
        run_object(call_export(name, EXPORTS[name], {**other_kwargs, parameter: value}))
    except ValueError as error:
        # Otherwise an error about another parameter would pass the test.
        if not re.search(rf"(?i)\b({parameter}|{value})\b", str(error)):
            return f"{parameter}={value!r} is refused without being named: {error}"
    except Exception as error:
        return f"{parameter}={value!r} raises {error!r}"
    else:
        return f"{parameter}={value!r} is accepted"
    return None


@pytest.mark.parametrize("name", [name for name in EXPORTS if list_parameters(name)])
def test_invalid_parameter_raises_value_error_naming_it(name, files):
    cases = [
        (parameter, value) for parameter in list_parameters(name) for value in list_invalid_values(name, parameter)
    ]
    errors = [describe_validation_error(name, parameter, value, files.get(name, {})) for parameter, value in cases]
    assert not any(errors), "\n".join(filter(None, errors))


CALLS = Counter()


def make_counting_method(method):
    def count_and_call(self, *arguments, **options):
        CALLS[self.random_state] += 1
        return getattr(Simulator, method)(self, *arguments, **options)

    return count_and_call


class CountingSimulator(Simulator):
    """Counts the calls that it and its clones receive, by `random_state`."""

    is_exact = True
    overlaps, expectations, fisher = map(make_counting_method, ["overlaps", "expectations", "fisher"])
    trajectories, states, running = map(make_counting_method, ["trajectories", "states", "running"])


# These only forward the backend, or estimate a cost without running circuits.
NON_EXECUTING_EXPORTS = {"backends.exact_simulator", "backends.estimate_cost", "backends.Device", "explain", "load"}
WITH_BACKEND = [name for name in EXPORTS if "backend" in PARAMETERS[name] and name not in NON_EXECUTING_EXPORTS]


@pytest.mark.parametrize("name", WITH_BACKEND)
def test_circuits_run_on_the_backend_argument(name):
    CALLS.clear()
    instance = call_export(name, EXPORTS[name], {"backend": CountingSimulator(random_state=1)})
    run_object(instance)
    assert CALLS[1]


@pytest.mark.parametrize("name", [name for name in WITH_BACKEND if hasattr(EXPORTS[name], "fit")])
@pytest.mark.parametrize("mechanism", ["set_params", "load"])
def test_fitted_model_switches_to_new_backend(name, mechanism):
    model = fit_model(
        call_export(
            name, EXPORTS[name], {"backend": CountingSimulator(random_state=1) if mechanism == "set_params" else None}
        )
    )
    if mechanism == "load":
        ketlearn.save(model, "model")
        model = ketlearn.load("model", backend=CountingSimulator(random_state=2))
    else:
        model.set_params(backend=CountingSimulator(random_state=2))
    CALLS.clear()
    apply_model(model)
    assert set(CALLS) == {2}
