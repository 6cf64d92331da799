"""A quantum model as a PyTorch module."""

import math
from collections.abc import Sequence
from contextlib import suppress
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from ketlearn.arrays import Floats
from ketlearn.seeds import check_random_state
from ketlearn.torch.function import CircuitFunction
from ketlearn.validation import check_choice, check_count, check_instance, check_list
from ketlearn.variational.model import QuantumModel, check_circuit, check_weights

# An operator in a compiled graph accepts only tensors and numbers, so it looks up its function here by key.
_functions: WeakValueDictionary[int, CircuitFunction] = WeakValueDictionary()


def _to_array(tensor: Tensor) -> Floats:
    """Return `tensor` as a float64 NumPy array."""
    return (tensor if tensor.dtype is torch.float32 else tensor.double()).numpy(force=True).astype(np.float64)


def _to_tensor(array: Floats, like: Tensor) -> Tensor:
    """Return `array` as a tensor with the dtype and device of `like`."""
    if like.dtype is torch.float32 and like.is_cpu:  # NumPy converts a small array several times faster.
        return torch.from_numpy(array.astype(np.float32, order="C"))
    return torch.from_numpy(array.copy()).to(like)


def _compute_values(rows: Tensor, weights: Tensor, key: int, n_outputs: int) -> Tensor:
    """Return the outputs of the `CircuitFunction` registered under `key`, for the input `rows` and `weights`.
    `n_outputs` gives the compiler their shape.
    """
    return _to_tensor(_functions[key].compute_values(_to_array(rows), _to_array(weights)), rows)


def _split_gradients(gradients: Floats, rows: Tensor, weights: Tensor, include_inputs: bool) -> tuple[Tensor, Tensor]:
    """Split the per-row `gradients` into tensors for `rows` and `weights`. The first is 0 unless `include_inputs`."""
    weight_gradients, input_gradients = gradients[:, : weights.shape[-1]], gradients[:, weights.shape[-1] :]
    weight_gradients = weight_gradients.sum(axis=0) if weights.ndim == 1 else weight_gradients
    return _to_tensor(input_gradients if include_inputs else np.zeros(rows.shape), rows), _to_tensor(
        weight_gradients, weights
    )


def _compute_gradients(
    rows: Tensor, weights: Tensor, cotangents: Tensor, key: int, include_inputs: bool
) -> tuple[Tensor, Tensor]:
    """Return the gradients of sum(outputs * `cotangents`) for `rows` and `weights`, for the `CircuitFunction`
    registered under `key`.
    """
    gradients = _functions[key].compute_vjp(_to_array(rows), _to_array(weights), _to_array(cotangents), include_inputs)
    return _split_gradients(gradients, rows, weights, include_inputs)


def _save_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    """Store in `ctx` what the backward pass needs from `inputs`, which are (rows, weights, key, ...)."""
    ctx.save_for_backward(*inputs[:2])
    ctx.key, ctx.function = inputs[2], _functions[inputs[2]]  # The graph may outlive the layer.


_values_operator = torch.library.custom_op("ketlearn::values", _compute_values, mutates_args=())
_gradients_operator = torch.library.custom_op("ketlearn::gradients", _compute_gradients, mutates_args=())
_values_operator.register_fake(lambda rows, weights, key, n_outputs: rows.new_empty(rows.shape[0], n_outputs))
_gradients_operator.register_fake(lambda rows, weights, *_: (rows.new_empty(rows.shape), rows.new_empty(weights.shape)))
_values_operator.register_autograd(
    lambda ctx, grad: (*_gradients_operator(*ctx.saved_tensors, grad, ctx.key, ctx.needs_input_grad[0]), None, None),
    setup_context=_save_context,
)


class _EagerFunction(torch.autograd.Function):
    """An autograd function that computes the layer's outputs and gradients directly. The registered PyTorch operators
    do the same, but their dispatch takes longer than a small circuit.
    """

    @staticmethod
    def forward(ctx: Any, rows: Tensor, weights: Tensor, key: int, n_outputs: int) -> Tensor:
        """Return the outputs for `rows` and `weights`, and store their Jacobian in `ctx` if that is cheap."""
        _save_context(ctx, (rows, weights, key), None)
        ctx.jacobian = None
        if ctx.function.should_compute_jacobian(rows.shape[0]):
            # A non-finite derivative is an error only if the backward pass runs.
            with suppress(ValueError):
                values, ctx.jacobian = ctx.function.compute_jacobian(
                    _to_array(rows), _to_array(weights), ctx.needs_input_grad[0]
                )
                return _to_tensor(values, rows)
        return _compute_values(rows, weights, key, n_outputs)

    @staticmethod
    def backward(ctx: Any, cotangents: Tensor) -> tuple[Any, ...]:
        """Return the gradient for each argument of `forward`, from `cotangents`, the gradient of its outputs."""
        if torch.is_grad_enabled():
            raise NotImplementedError("QuantumLayer has first derivatives only, so leave create_graph off.")
        (rows, weights), include_inputs = ctx.saved_tensors, ctx.needs_input_grad[0]
        if ctx.jacobian is None:
            return *_compute_gradients(rows, weights, cotangents, ctx.key, include_inputs), None, None
        return (
            *_split_gradients((_to_array(cotangents)[:, None] @ ctx.jacobian)[:, 0], rows, weights, include_inputs),
            None,
            None,
        )


class QuantumLayer(torch.nn.Module):
    """A circuit as a layer, with gradients for its inputs and weights.

    It runs on the model's backend: by the adjoint method on an exact simulator, and otherwise by parameter shifts.
    Its outputs have the wider of the inputs' and the weights' float types. The model's backend may be changed at any
    time. After any other change to the model, a forward pass raises ValueError.

    Parameters
    ----------
    quantum_model : QuantumModel
        The circuit, its inputs, weights and observables, and the backend.
    output : "expectations" or "probabilities", default="expectations"
        The model's observables, or the probability of each outcome, with the first of `qubits` as its lowest bit.
    qubits : sequence of int, optional
        For probabilities, the qubits that are measured. By default, all are.
    initial_weight : array-like, optional
        One number for each of the model's weights. By default, they are uniform in [-pi, pi].
    random_state : int, RandomState or Generator, optional
        Seeds the initial weights. By default PyTorch's generator draws them, as for its built-in layers.

    Attributes
    ----------
    weight : torch.nn.Parameter
        The model's weights, as one vector.

    Examples
    --------
    >>> from qiskit.circuit import Parameter, QuantumCircuit
    >>> circuit = QuantumCircuit(1)
    >>> _ = circuit.ry(Parameter("x") + Parameter("w"), 0)
    >>> layer = QuantumLayer(QuantumModel(circuit, ["x"], ["w"], ["Z"]), initial_weight=[0.5])
    >>> layer(torch.tensor([[0.0], [1.0]])).sum().backward()
    >>> layer.weight.grad
    tensor([-1.4769])
    """

    def __init__(
        self,
        quantum_model: QuantumModel,
        output: str = "expectations",
        qubits: Sequence[int] | None = None,
        initial_weight: ArrayLike | None = None,
        random_state: Any = None,
    ) -> None:
        super().__init__()
        check_instance("quantum_model", quantum_model, QuantumModel, "a QuantumModel")
        self.output = check_choice("output", output, ("expectations", "probabilities"))
        self._function = function = CircuitFunction(
            quantum_model, _check_measured_qubits(quantum_model, output, qubits)
        )
        self.in_features, self.out_features = function.program.n_inputs, function.n_outputs
        self._n_weights = function.program.n_weights
        self.weight = torch.nn.Parameter(_make_initial_weights(self._n_weights, initial_weight, random_state))
        self._register_function()

    @property
    def quantum_model(self) -> QuantumModel:
        """The model that this layer runs. It cannot be replaced."""
        return self._function.model

    def _register_function(self) -> None:
        """Add this layer's `CircuitFunction` to the registry `_functions`, where the custom PyTorch operators look it
        up by `self._key`.
        """
        self._key = id(self._function)
        _functions[self._key] = self._function

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._register_function()

    def __repr__(self) -> str:
        return f"QuantumLayer(in_features={self.in_features}, out_features={self.out_features}, output={self.output!r})"

    def forward(self, inputs: Tensor | None = None, weight: Tensor | None = None) -> Tensor:
        """Return the circuit's expectation values or outcome probabilities on each row of `inputs`.

        Parameters
        ----------
        inputs : Tensor of shape (..., inputs), optional
            A circuit with no inputs needs none.
        weight : Tensor of shape (..., weights), optional
            Replaces `self.weight`. Its leading axes broadcast against those of `inputs`, so it can differ by row.

        Returns
        -------
        Tensor of shape (..., outputs)
            The expectation values or the probabilities.
        """
        weights = self.weight if weight is None else _check_tensor("weight", weight, self._n_weights)
        rows = _check_tensor("inputs", weights.new_empty(0) if inputs is None else inputs, self.in_features)
        if rows.dtype != weights.dtype or not rows.is_floating_point():
            dtype = torch.promote_types(rows.dtype, weights.dtype)
            dtype = dtype if dtype.is_floating_point else self.weight.dtype
            rows, weights = rows.to(dtype), weights.to(dtype)
        if torch.compiler.is_compiling():
            operator: Any = _values_operator
        elif torch.is_grad_enabled():
            operator = _EagerFunction.apply
        else:
            operator = _compute_values
        if rows.ndim == 2 and weights.ndim == 1:
            return operator(rows, weights, self._key, self.out_features)
        shape = torch.broadcast_shapes(rows.shape[:-1], weights.shape[:-1])
        rows = rows.expand(*shape, -1).reshape(math.prod(shape), self.in_features)
        if weights.ndim > 1:
            weights = weights.expand(*shape, -1).reshape(math.prod(shape), self._n_weights)
        return operator(rows, weights, self._key, self.out_features).reshape(*shape, self.out_features)


def _check_tensor(name: str, tensor: Any, size: int) -> Tensor:
    """Return `tensor` if it is a real tensor whose last axis has length `size`. `name` is for error messages."""
    if not isinstance(tensor, Tensor) or tensor.is_complex():
        raise ValueError(f"{name} must be a tensor of real numbers, not {tensor!r}.")
    if tensor.ndim == 0 or tensor.shape[-1] != size:
        raise ValueError(f"{name} must have {size} numbers on the last axis, not the shape {tuple(tensor.shape)}.")
    return tensor


def _check_measured_qubits(model: QuantumModel, output: str, qubits: Sequence[int] | None) -> tuple[int, ...] | None:
    """Return the validated `qubits` (default: all of `model`) if `output` is "probabilities", else None."""
    if output == "expectations":
        if qubits is not None:
            raise ValueError('qubits applies only with output="probabilities".')
        return None
    n_qubits = check_circuit(model.circuit).num_qubits
    indices = range(n_qubits) if qubits is None else [check_count("qubits", q, 0) for q in check_list("qubits", qubits)]
    if not indices or max(indices) >= n_qubits or len(set(indices)) < len(indices):
        raise ValueError(f"qubits must be different qubits of the circuit's {n_qubits}, not {qubits!r}.")
    return tuple(indices)


def _make_initial_weights(count: int, initial_weight: Any, random_state: Any) -> Tensor:
    """Return `count` weights: `initial_weight`, or else uniform in [-pi, pi] from `random_state` or PyTorch's
    generator.
    """
    if initial_weight is None and random_state is None:
        return torch.empty(count).uniform_(-math.pi, math.pi)
    if initial_weight is None:
        initial_weight = check_random_state(random_state).uniform(-math.pi, math.pi, count)
    elif random_state is not None:
        raise ValueError("random_state seeds the initial weights, so it cannot be combined with initial_weight.")
    weights = check_weights(
        _to_array(initial_weight) if isinstance(initial_weight, Tensor) else initial_weight, count, "initial_weight"
    )
    return torch.tensor(
        weights, dtype=initial_weight.dtype if _is_float_tensor(initial_weight) else torch.get_default_dtype()
    )


def _is_float_tensor(initial_weight: Any) -> bool:
    """Return whether `initial_weight` is a floating-point tensor."""
    return isinstance(initial_weight, Tensor) and initial_weight.is_floating_point()
