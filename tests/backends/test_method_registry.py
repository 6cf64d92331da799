"""Method selection follows what each method declares."""

from dataclasses import replace

import numpy as np
import pytest

from ketlearn.backends import Simulator
from ketlearn.backends.simulator import method_registry
from ketlearn.backends.simulator.method_protocol import MethodEstimate, SimulationMethod, SimulationResult
from ketlearn.backends.simulator.requests import Expectations, States
from ketlearn.backends.simulator.resources import Resources
from ketlearn.feature_maps import ProductMap

BATCH = ProductMap().encode(np.zeros((1, 2)))


def make_method(name, seconds, **capabilities):
    estimate = MethodEstimate(seconds, 0, lambda: SimulationResult(None), "")
    return SimulationMethod(name, {States: lambda *_: estimate}, **capabilities)


def test_method_accepts_only_declared_request_types_and_initial_states():
    request = States(BATCH._replace(program=replace(BATCH.program, has_initial_state=True)))
    assert make_method("default", 1).accepts_request(States(BATCH))
    assert not make_method("default", 1).accepts_request(Expectations(BATCH, ()))
    assert not make_method("default", 1).accepts_request(request)
    assert make_method("declared", 1, accepts_initial_state=True).accepts_request(request)


@pytest.mark.parametrize(("negligible_seconds", "expected"), [(0, "fast"), (3, "slow")])
def test_selection_ends_at_first_negligible_estimate(monkeypatch, negligible_seconds, expected):
    monkeypatch.setattr(method_registry, "METHODS", [make_method("slow", 2), make_method("fast", 1)])
    with Simulator().running() as context:
        assert (
            method_registry.select_method(States(BATCH), context._replace(negligible_seconds=negligible_seconds)).method
            == expected
        )


def test_resource_defaults_match_simulator_defaults():
    assert Resources.from_backend(Simulator()) == Resources.from_backend(object()) == Resources()
