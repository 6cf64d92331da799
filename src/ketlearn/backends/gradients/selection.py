"""Select a gradient method from the capabilities that a backend declares."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from ketlearn.arrays import Floats
from ketlearn.backends.capabilities import check_projector_support, supports_adjoint, supports_gradients
from ketlearn.backends.gradients.adjoint import Adjoint
from ketlearn.backends.gradients.base import Cotangents, Gradients
from ketlearn.backends.gradients.parameter_shift import (
    BackendGradients,
    ParameterShift,
    compute_shifted_overlap_gradient,
)
from ketlearn.backends.protocols import SupportsExpectations, SupportsOverlaps
from ketlearn.backends.simulator.context import SimulationContext
from ketlearn.backends.simulator.dispatch import dispatch_request
from ketlearn.backends.simulator.method_registry import select_method
from ketlearn.backends.simulator.requests import ExpectationGradient, OverlapGradient
from ketlearn.circuits.batches import CircuitBatch
from ketlearn.circuits.observables import Observables
from ketlearn.circuits.program import Program
from ketlearn.circuits.projectors import has_projectors


@contextmanager
def open_gradient_method(
    backend: SupportsExpectations, program: Program, observables: Observables
) -> Iterator[Gradients]:
    """Yield a gradient method for the `observables` of `program`: the adjoint method if `backend` supports it, else the
    backend's own `expectation_gradient`, else parameter shifts. Observables with projectors always use parameter
    shifts.
    """
    if has_projectors(observables.paulis):  # The adjoint method takes only Pauli strings.
        check_projector_support(backend, observables.paulis)
        yield ParameterShift(backend, program, observables)
        return
    if supports_adjoint(backend):
        batch = CircuitBatch(program, np.zeros((1, program.n_inputs)), np.zeros(program.n_weights))
        with backend.running() as context:
            if _has_adjoint_method(ExpectationGradient(batch, observables.paulis, np.empty(0)), context):
                yield Adjoint(context, program, observables)
                return
        yield ParameterShift(backend, program, observables)
    elif supports_gradients(backend):
        yield BackendGradients(backend, program, observables)
    else:
        yield ParameterShift(backend, program, observables)


def _has_adjoint_method(request: ExpectationGradient | OverlapGradient, context: SimulationContext) -> bool:
    """Return whether the simulator can compute the gradient `request` by the adjoint method, without parameter shifts.

    A tensor network of limited bond dimension has no exact gradient. So if `context.tolerance` allows such a network,
    return True only if an exact simulation method can run `request`.
    """
    return context.tolerance is None or bool(select_method(request, context).estimates)


def compute_overlap_gradient(
    backend: SupportsOverlaps, batch: CircuitBatch, cotangents: Cotangents, draw: int, protocol: str
) -> Floats:
    """Return the gradient, with respect to `batch.weights`, of a loss on the fidelity Gram matrix of `batch`.

    It uses the adjoint method if `backend` supports that, and otherwise parameter shifts with the fidelity test
    `protocol`. `cotangents` maps the Gram matrix to the loss's symmetric derivative by that matrix. Different integers
    `draw` give independent shot noise.
    """
    if supports_adjoint(backend):
        with backend.running() as context:
            request = OverlapGradient(batch, cotangents)
            if _has_adjoint_method(request, context):
                return dispatch_request(request, context)
    return compute_shifted_overlap_gradient(backend, batch, cotangents, draw, protocol)
