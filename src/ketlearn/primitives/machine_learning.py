"""Gradients and kernels that implement Qiskit Machine Learning's interfaces. This needs the `qiskit-ml` extra."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
from qiskit.circuit import Parameter, QuantumCircuit
from qiskit.providers import Options

from ketlearn.arrays import Floats
from ketlearn.backends import Backend, as_backend
from ketlearn.backends.gradients import open_gradient_method, open_probability_gradient_method
from ketlearn.circuits.observables import read_observables
from ketlearn.circuits.program import Program
from ketlearn.circuits.shifts import add_offset_weights
from ketlearn.extras import import_optional
from ketlearn.feature_maps import CircuitMap
from ketlearn.kernels import FidelityKernel
from ketlearn.primitives.circuits import PreparedCircuit, prepare_circuit
from ketlearn.primitives.estimator import Estimator
from ketlearn.primitives.sampler import Sampler

import_optional("qiskit_machine_learning", "qiskit-ml")

from qiskit_machine_learning import gradients, kernels  # noqa: E402

__all__ = ["EstimatorGradient", "QuantumKernel", "SamplerGradient"]


def _group_by_identity(*columns: Sequence[Any]) -> list[list[int]]:
    """Return groups of the indices at which every one of `columns` has identical objects, as compared by `is`."""
    groups = defaultdict(list)
    for index, entry in enumerate(zip(*columns, strict=True)):
        groups[tuple(map(id, entry))].append(index)
    return list(groups.values())


def _prepare_for_gradient(
    circuit: QuantumCircuit, parameters: Sequence[Parameter], backend: Any
) -> tuple[PreparedCircuit, Program]:
    """Return the prepared `circuit`, and its program with an offset weight added to each of `parameters`.

    The gradient with respect to those weights, at 0, is the gradient with respect to `parameters`.
    """
    prepared = prepare_circuit(circuit, backend)
    index_by_parameter = {parameter: index for index, parameter in enumerate(circuit.parameters)}
    if prepared.program is None:
        raise ValueError("A gate of this circuit has no definition until it is bound, so it has no gradient.")
    if len(set(parameters)) < len(parameters):
        raise ValueError("A parameter is listed twice among those to differentiate by.")
    return prepared, add_offset_weights(
        prepared.program, tuple(index_by_parameter[parameter] for parameter in parameters)
    )


def _reject_options(options: dict[str, Any]) -> Options:
    """Raise ValueError if `options` is not empty, and otherwise return empty Options."""
    if options:
        raise ValueError(f"This gradient takes no options, such as {', '.join(options)}. Set them on its backend.")
    return Options()


class EstimatorGradient(gradients.BaseEstimatorGradient):
    """Gradients of expectation values, for the `gradient` of an EstimatorQNN or of a VQE.

    An exact simulator uses the adjoint method, and any other backend parameter shifts.

    Parameters
    ----------
    backend : Backend, optional
        By default, the exact simulator.

    Examples
    --------
    >>> from qiskit.quantum_info import SparsePauliOp
    >>> circuit = QuantumCircuit(1)
    >>> _ = circuit.ry(Parameter("t"), 0)
    >>> EstimatorGradient().run([circuit], [SparsePauliOp("Z")], [[0.5]]).result().gradients[0].round(4)
    array([-0.4794])
    """

    def __init__(self, backend: Backend | None = None) -> None:
        super().__init__(Estimator(backend))
        self.backend = backend

    @property
    def options(self) -> Options:
        """Empty Qiskit run options, since the shots and seed are set on `backend`."""
        return Options()

    def _run(self, circuits: Any, observables: Any, parameter_values: Any, parameters: Any, **options: Any) -> Any:
        """Return the gradient of each observable with respect to its `parameters`, at its `parameter_values`."""
        backend, empty_options = as_backend(self.backend, "expectations"), _reject_options(options)
        results: list[Any] = [None] * len(circuits)
        for indices in _group_by_identity(circuits, observables, parameters):
            circuit, observable, requested_parameters = (
                column[indices[0]] for column in (circuits, observables, parameters)
            )
            _, program = _prepare_for_gradient(circuit, requested_parameters, backend)
            rows = np.array([parameter_values[index] for index in indices], float)
            terms = read_observables([observable], circuit.num_qubits, allow_projectors=True)
            with open_gradient_method(backend, program, terms) as method:
                row_gradients = method.compute_row_gradients(
                    rows, np.zeros(len(requested_parameters)), np.ones((len(rows), 1))
                )
            for index, gradient in zip(indices, row_gradients, strict=True):
                results[index] = gradient
        return gradients.EstimatorGradientResult(results, [{"parameters": item} for item in parameters], empty_options)


class SamplerGradient(gradients.BaseSamplerGradient):
    """Gradients of outcome probabilities, for the `gradient` of a SamplerQNN. On an exact simulator they are exact.

    Parameters
    ----------
    backend : Backend, optional
        By default, the exact simulator.

    Examples
    --------
    >>> circuit = QuantumCircuit(1)
    >>> _ = circuit.ry(Parameter("t"), 0), circuit.measure_all()
    >>> (by_t,) = SamplerGradient().run([circuit], [[0.5]]).result().gradients[0]
    >>> round(by_t[1], 4)
    0.2397
    """

    def __init__(self, backend: Backend | None = None) -> None:
        super().__init__(Sampler(backend))
        self.backend = backend

    @property
    def options(self) -> Options:
        """Empty Qiskit run options, since the shots and seed are set on `backend`."""
        return Options()

    def _run(self, circuits: Any, parameter_values: Any, parameters: Any, **options: Any) -> Any:
        """Return the gradient of each circuit's outcome probabilities with respect to its `parameters`."""
        backend, empty_options = as_backend(self.backend, "expectations"), _reject_options(options)
        results: list[Any] = [None] * len(circuits)
        for indices in _group_by_identity(circuits, parameters):
            requested_parameters = parameters[indices[0]]
            prepared, program = _prepare_for_gradient(circuits[indices[0]], requested_parameters, backend)
            qubits = tuple(sorted(set(prepared.qubit_by_clbit.values())))
            if not qubits:
                raise ValueError("The circuit measures nothing. Call measure_all() on it.")
            rows = np.array([parameter_values[index] for index in indices], float)
            with open_probability_gradient_method(backend, program, qubits) as method:
                jacobian = method.jacobian(rows, np.zeros(len(requested_parameters)))[1]
            outcomes = [0]
            for qubit in qubits:
                bits = sum(
                    1 << bit for bit, measured_qubit in prepared.qubit_by_clbit.items() if measured_qubit == qubit
                )
                outcomes += [outcome | bits for outcome in outcomes]
            for index, matrix in zip(indices, jacobian, strict=True):
                results[index] = [dict(zip(outcomes, column, strict=True)) for column in matrix.T.tolist()]
        return gradients.SamplerGradientResult(results, [{"parameters": item} for item in parameters], empty_options)


class QuantumKernel(kernels.TrainableKernel):
    """The fidelity kernel, for Qiskit Machine Learning's QSVC, QSVR, PegasosQSVC and QuantumKernelTrainer.

    Parameters
    ----------
    feature_map : QuantumCircuit
        Its other parameters take the columns, in Qiskit's order.
    training_parameters : sequence of Parameter, optional
        Those that a trainer sets.
    backend : Backend, optional
        By default, the exact simulator.
    enforce_psd : bool, default=True
        Remove the negative eigenvalues of a Gram matrix that has shot or gate noise.

    Examples
    --------
    >>> from qiskit.circuit.library import zz_feature_map
    >>> QuantumKernel(feature_map=zz_feature_map(2)).evaluate([[0.1, 0.2]], [[0.1, 0.2], [0.3, 0.1]]).round(3)
    array([[1.   , 0.883]])
    """

    def __init__(
        self,
        *,
        feature_map: QuantumCircuit,
        training_parameters: Sequence[Parameter] | None = None,
        backend: Backend | None = None,
        enforce_psd: bool = True,
    ) -> None:
        super().__init__(feature_map=feature_map, training_parameters=training_parameters, enforce_psd=enforce_psd)
        self.backend = backend
        self._feature_parameters = [
            parameter for parameter in feature_map.parameters if parameter not in self._parameter_dict
        ]
        self._num_features = len(self._feature_parameters)

    def evaluate(self, x_vec: Any, y_vec: Any = None) -> Floats:
        """Return the fidelity kernel matrix between the rows of `x_vec` and the rows of `y_vec`.

        Parameters
        ----------
        x_vec : array-like of shape (rows, features) or (features,)
            The first row of each pair.
        y_vec : array-like, optional
            The second. By default, the rows of `x_vec` are paired with each other.

        Returns
        -------
        ndarray of shape (rows of x_vec, rows of y_vec)
            The fidelities.
        """
        self._check_trainable_parameters()
        weights = {parameter: float(value) for parameter, value in self._parameter_dict.items()}
        kernel = FidelityKernel(CircuitMap(self.feature_map, self._feature_parameters, weights), self.backend)
        is_gram = y_vec is None or np.array_equal(x_vec, y_vec)
        matrix = kernel(np.atleast_2d(x_vec), None if is_gram else np.atleast_2d(y_vec))
        return self._make_psd(matrix) if is_gram and self.enforce_psd and not kernel.is_exact else matrix
