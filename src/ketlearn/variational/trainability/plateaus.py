"""Diagnose barren plateaus: predict a circuit's variances from its Lie algebra, and check them by sampling."""

import contextlib
import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from qiskit.circuit import QuantumCircuit
from qiskit.quantum_info import DensityMatrix, SparsePauliOp, Statevector
from sklearn.utils import gen_batches
lazy import matplotlib.pyplot as plt

from ketlearn.arrays import Floats
from ketlearn.backends import Backend, as_backend
from ketlearn.backends.capabilities import is_exact
from ketlearn.backends.gradients import open_gradient_method
from ketlearn.circuits.lowering import sort_parameters_naturally
from ketlearn.circuits.observables import as_operator
from ketlearn.circuits.shifts import add_offset_inputs
from ketlearn.errors import ResourceError
from ketlearn.plotting.style import Axes
from ketlearn.plotting.variational import plot_derivative_variances
from ketlearn.validation import check_count
from ketlearn.variational.model import LoweredModel, QuantumModel, check_circuit
from ketlearn.variational.optimizers.optimization_loop import make_rng
from ketlearn.variational.trainability.generators import GeneratorDecomposition, decompose_into_generators
from ketlearn.variational.trainability.lie import LieAlgebra, lie_algebra
from ketlearn.variational.trainability.states import State, parse_state

_BATCH_SIZE = 256
_MAX_RESTRICTION_QUBITS = 10
_MAX_RESTRICTION_DIM = 40
# Variances within this factor of each other are said to agree.
_AGREEMENT_FACTOR = 3


@dataclass(frozen=True)
class Diagnosis:
    """The result of `diagnose`. Printing it gives `explanation`.

    Attributes
    ----------
    plateau : bool
        Whether this circuit, at its depth and width, is on a barren plateau.
    plateau_when_larger : bool
        Whether deeper and wider circuits like it are expected to be.
    explanation : str
        The findings, in plain words.
    n_qubits : int
        The width of the circuit.
    algebra_dim : int
        The dimension of its Lie algebra.
    algebra_complete : bool
        If False, that dimension is only a lower bound.
    predicted_variance : float or None
        The variance of the cost, for deep circuits. It is None where no formula applies.
    predicted_gradient_variance : float or None
        The same for the derivative by weight number `middle_weight`.
    sampled_variance : float
        The variance of this circuit's cost over random weights.
    sampled_gradient_variances : ndarray of shape (n_weights,)
        The same for the derivative by each weight, in natural order.
    middle_weight : int
        The number of a weight in the middle of the circuit.
    """

    plateau: bool
    plateau_when_larger: bool
    explanation: str
    n_qubits: int
    algebra_dim: int
    algebra_complete: bool
    predicted_variance: float | None
    predicted_gradient_variance: float | None
    sampled_variance: float
    sampled_gradient_variances: Floats
    middle_weight: int

    def __str__(self) -> str:
        return self.explanation

    def plot(self, axes: Axes = None) -> Axes:
        """Draw each weight's sampled gradient variance, beside the prediction.

        Parameters
        ----------
        axes : matplotlib.axes.Axes, optional
            Where to draw. By default, in a new pyplot figure.

        Returns
        -------
        matplotlib.axes.Axes
            The axes.
        """
        if axes is None:
            axes = plt.subplots()[1]
        plot_derivative_variances(axes, self.sampled_gradient_variances, self.predicted_gradient_variance)
        return axes


def sample_variances(
    model: LoweredModel, n_samples: int, backend: Backend | None, random_state: Any
) -> tuple[float, Floats]:
    """Return the sample variances of the cost and of each derivative, over `n_samples` weight vectors in [0, 2 pi)."""
    n_weights, rng = model.program.n_weights, make_rng(random_state)
    simulator = as_backend(backend, "expectations")
    if not is_exact(simulator):
        raise ValueError(
            "The variances are those of exact, noiseless gradients, so backend must be a Simulator with no shots and "
            f"no noise, not {backend!r}."
        )
    costs, sums = [], np.zeros((2, n_weights))
    with open_gradient_method(simulator, add_offset_inputs(model.program), model.observables) as gradients:
        for batch in gen_batches(check_count("n_samples", n_samples, 2), _BATCH_SIZE):
            rows = rng.uniform(0, 2 * np.pi, (batch.stop - batch.start, n_weights))
            values, derivatives = gradients.jacobian(rows, np.zeros(n_weights))
            costs.append(values)
            sums += derivatives.sum(axis=(0, 1)), np.square(derivatives).sum(axis=(0, 1))
    return float(np.vstack(costs).var(ddof=1)), (sums[1] - sums[0] ** 2 / n_samples).clip(0) / (n_samples - 1)


class _VariancePrediction(NamedTuple):
    """The predicted variances of the cost and of one derivative, each None if no formula applies."""

    variance: float | None
    derivative_variance: float | None
    dim: float
    """The dimension of the part of the algebra that contributes most of the variance."""


def _predict_variances(
    algebra: LieAlgebra, decomposition: GeneratorDecomposition, middle_generator: SparsePauliOp | None
) -> _VariancePrediction:
    """Predict the variances of the cost of `decomposition`, and of its derivative by the gate `middle_generator`.

    Use the g-purities of `algebra` if they apply, or else `controllable_variance` on the state's invariant subspace.
    """
    observable, state = decomposition.observable, decomposition.preparation
    with contextlib.suppress(ValueError, ResourceError):
        contributions = algebra.variance_shares(observable, state)
        derivative = (
            None if middle_generator is None else algebra.gradient_variance(middle_generator, observable, state)
        )
        return _VariancePrediction(
            math.fsum(contributions), derivative, algebra.ideals[np.argmax(contributions)].dim if contributions else 0
        )
    if algebra.n_qubits <= _MAX_RESTRICTION_QUBITS:
        with contextlib.suppress(ValueError, ResourceError):
            restriction = algebra.restrict(state, _MAX_RESTRICTION_DIM)
            derivative = (
                None if middle_generator is None else restriction.gradient_variance(middle_generator, observable)
            )
            return _VariancePrediction(restriction.variance(observable), derivative, restriction.dim)
    return _VariancePrediction(None, None, algebra.dim if algebra.complete else math.inf)


def _format_explanation(
    algebra: LieAlgebra,
    predicted: float | None,
    sampled: float,
    haar: float,
    is_plateau: bool,
    is_plateau_when_larger: bool,
) -> str:
    """Return the text of a diagnosis, from the `predicted`, `sampled` and Haar-random (`haar`) cost variances."""
    verdict = "No barren plateau is expected."
    if is_plateau:
        verdict = "A barren plateau is expected."
    elif is_plateau_when_larger:
        verdict = "This circuit is not yet flat, but deeper or wider ones like it are expected to be."
    size = f"{'' if algebra.complete else 'at least '}{algebra.dim:,}"
    sentences = [verdict, f"The Lie algebra on {algebra.n_qubits} qubits has dimension {size}."]
    if predicted is None:
        sentences.append("No exact formula applies, so the verdict rests on that dimension and on the sample.")
    else:
        sentences.append(f"Deep circuits give the cost a variance of {predicted:.3g}.")
    sentences.append(f"This circuit gives {sampled:.3g} over random weights; a fully random state gives {haar:.3g}.")
    if predicted is not None and not predicted / _AGREEMENT_FACTOR <= sampled <= predicted * _AGREEMENT_FACTOR:
        sentences.append("It is too shallow, or too constrained, to be typical of its algebra.")
    return " ".join(sentences)


def diagnose(
    circuit: QuantumCircuit,
    observable: SparsePauliOp,
    state: State = None,
    *,
    n_samples: int = 512,
    max_dim: int = 2500,
    backend: Backend | None = None,
    random_state: Any = 0,
) -> Diagnosis:
    """Predict whether training `circuit` to minimise `observable` will encounter a barren plateau.

    Parameters
    ----------
    circuit : QuantumCircuit
        All its parameters are weights, so bind any data first.
    observable : SparsePauliOp
        The cost is its expectation value.
    state : label, circuit or state vector, optional
        What the circuit acts on; |0...0> by default.
    n_samples : int, default=512
        Random weight vectors for the check.
    max_dim : int, default=2500
        Where the Lie closure stops.
    backend : Simulator, optional
        Sets the threads and memory. The sample is exact, so shots, noise and devices are refused.
    random_state : int, RandomState, Generator or None, default=0
        Draws the weights.

    Returns
    -------
    Diagnosis
        The verdict, with the predicted and the sampled variances.

    Examples
    --------
    >>> from ketlearn.variational import ising_ansatz, ising_generators
    >>> found = diagnose(ising_ansatz(4, layers=12), ising_generators(4)[0], "++++")
    >>> found.plateau, found.algebra_dim, round(found.predicted_variance, 4)
    (False, 16, 0.7333)
    """
    n_qubits = check_circuit(circuit).num_qubits
    preparation = parse_state(state, n_qubits)
    if isinstance(preparation, DensityMatrix):
        raise ValueError("diagnose samples pure states. For a mixed one, use lie_algebra(...).variance.")
    if isinstance(preparation, Statevector):
        amplitudes, preparation = preparation, QuantumCircuit(n_qubits)
        preparation.prepare_state(amplitudes)
    assert isinstance(preparation, QuantumCircuit)
    if preparation.parameters or not circuit.parameters:
        raise ValueError("The circuit needs at least one parameter, and the state must have none.")
    model = QuantumModel(
        circuit.compose(preparation, front=True), [], sort_parameters_naturally(circuit.parameters), [observable]
    ).lowered()
    sampled, derivative_variances = sample_variances(model, n_samples, backend, random_state)

    decomposition = decompose_into_generators(model.program, as_operator(observable, "observable"))
    algebra = lie_algebra([operator for _, operator in decomposition.generators], max_dim)
    weight_index, middle_generator = decomposition.generators[len(decomposition.generators) // 2]
    has_single_gate = weight_index >= 0 and sum(other == weight_index for other, _ in decomposition.generators) == 1
    predicted, predicted_derivative, dim = _predict_variances(
        algebra, decomposition, middle_generator if has_single_gate else None
    )

    # Free fermions, the largest of the usual trainable families, stay below this dimension.
    is_large = dim > 4 * n_qubits**2
    squared_norm = float(np.square(model.observables.coefficients).sum())
    haar = math.ldexp(squared_norm, -n_qubits) / (1 + 0.5**n_qubits)
    # A plateau's variance is nearer to a random state's than to 1, on a log scale. A small algebra gets a stricter
    # threshold.
    threshold = min(squared_norm * 0.5 ** (n_qubits / 2 + 1), math.inf if is_large else _AGREEMENT_FACTOR * haar)
    is_plateau_when_larger = is_large or (sampled if predicted is None else predicted) <= threshold
    is_plateau = is_plateau_when_larger and sampled <= threshold
    return Diagnosis(
        plateau=is_plateau,
        plateau_when_larger=is_plateau_when_larger,
        explanation=_format_explanation(algebra, predicted, sampled, haar, is_plateau, is_plateau_when_larger),
        n_qubits=n_qubits,
        algebra_dim=algebra.dim,
        algebra_complete=algebra.complete,
        predicted_variance=predicted,
        predicted_gradient_variance=predicted_derivative,
        sampled_variance=sampled,
        sampled_gradient_variances=derivative_variances,
        middle_weight=weight_index if weight_index >= 0 else len(derivative_variances) // 2,
    )
