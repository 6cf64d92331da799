"""The variational eigensolver."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from qiskit.circuit import QuantumCircuit
from qiskit.circuit.library import n_local
from qiskit.quantum_info import SparsePauliOp

from ketlearn.arrays import Floats
from ketlearn.backends import Backend, Cost, as_backend, budgeted
from ketlearn.backends.capabilities import get_shot_count
from ketlearn.backends.model_api import get_max_error, record_simulations
from ketlearn.circuits.derivatives import WeightOccurrences, build_scatter_add_matrix
from ketlearn.circuits.lowering import sort_parameters_naturally
from ketlearn.circuits.observables import as_operator
from ketlearn.circuits.shifts import compute_light_cone_mask, plan_shifts
from ketlearn.validation import check_count, check_instance, check_number
from ketlearn.variational.energy_cost import compute_run_cost
from ketlearn.variational.model import LoweredModel, QuantumModel, check_circuit, check_weights
from ketlearn.variational.optimizers import as_optimizer
from ketlearn.variational.optimizers.base import DEFAULT_TOL, Optimizer
from ketlearn.variational.optimizers.optimization_loop import make_rng, start_optimization

_ONE_ROW = np.empty((1, 0))
# With few shots a gradient can be zero by chance, but not in this many consecutive iterations.
_CONVERGENCE_ITERATIONS = 10


class _StopMinimization(Exception):
    """Raised inside a gradient evaluation to end `minimize_energy` before the next optimiser step."""


class EnergyResult(NamedTuple):
    """The result of `minimize_energy`.

    Attributes
    ----------
    energy : float
        The energy at `weights`. It is exact on a simulator with no shot count, and measured on any other backend.
    weights : ndarray of shape (n_weights,)
        The final weights.
    circuit : QuantumCircuit
        The ansatz with those weights bound.
    n_iterations : int
        The steps that were taken.
    shots : int
        All the shots of the run.
    stopped_by : str
        One of "target", "tol", "max_iterations", "max_shots" and "callback".
    history : dict of str to ndarray
        Entry k of "energy" follows k iterations, and entry k of "shots" is the total by the time it was known.
    cost : Cost
        The circuits, shots and jobs of the run, with every parameter shift, timed at the rates of `hardware_cost`.
    simulation_error : float or None
        The largest estimated root-mean-square error of the Pauli terms' values. None means exact.
    """

    energy: float
    weights: Floats
    circuit: QuantumCircuit
    n_iterations: int
    shots: int
    stopped_by: str
    history: dict[str, Floats]
    cost: Cost
    simulation_error: float | None = None


def energy_ansatz(hamiltonian: SparsePauliOp, layers: int | None = None) -> QuantumCircuit:
    """Build the default circuit of `minimize_energy`: layers of RY between chains of CX.

    Parameters
    ----------
    hamiltonian : SparsePauliOp
        It sets the width. If it is complex, the layers have RZ too.
    layers : int, optional
        The layers of rotations. By default, two for each qubit.

    Returns
    -------
    QuantumCircuit
        All its parameters are weights.

    Examples
    --------
    >>> dict(energy_ansatz(SparsePauliOp("ZZX")).count_ops())
    {'ry': 18, 'cx': 10}
    """
    operator = as_operator(hamiltonian, "hamiltonian")
    is_complex = ((operator.paulis.x & operator.paulis.z).sum(axis=1) % 2).any()
    n_layers = 2 * operator.num_qubits if layers is None else check_count("layers", layers)
    entanglers = ["cx"] if operator.num_qubits > 1 else []
    return n_local(operator.num_qubits, ["ry", "rz"] if is_complex else "ry", entanglers, "linear", n_layers - 1)


def _compute_curvature_bound(model: LoweredModel, weights: Floats) -> float:
    """Return a bound on the energy's second derivative by any one weight of `model`, at `weights`.

    A weight that is shared by several gates, as in QAOA, raises the bound.
    """
    program, (paulis, coefficients, _) = model
    chain = WeightOccurrences(program, plan_shifts(program).slots)
    occurrence_rates = (
        np.abs(chain.compute_derivatives(_ONE_ROW, weights)) * compute_light_cone_mask(program, paulis)[chain.angles]
    )
    weight_rates = build_scatter_add_matrix(chain.weights, program.n_weights) @ occurrence_rates
    return float((weight_rates**2 @ np.abs(coefficients)).max(initial=0.0))


@budgeted
def minimize_energy(
    hamiltonian: SparsePauliOp,
    ansatz: QuantumCircuit | None = None,
    optimizer: Optimizer | str = "gcans",
    *,
    initial: ArrayLike | None = None,
    target: float | None = None,
    tol: float | None = None,
    max_iterations: int = 1000,
    max_shots: float | None = None,
    callback: Callable[[int, float, Floats], Any] | None = None,
    backend: Backend | None = None,
    random_state: Any = 0,
) -> EnergyResult:
    """Minimise the expectation value of `hamiltonian` over the parameters of `ansatz` (the VQE algorithm).

    Parameters
    ----------
    hamiltonian : SparsePauliOp
        A Hermitian operator.
    ansatz : QuantumCircuit, optional
        All its parameters are weights, in natural order. By default, `energy_ansatz(hamiltonian)`.
    optimizer : {"gcans", "icans", "sgd-ds", "adam", "spsa", "natural"} or Optimizer, default="gcans"
        The rule that sets each step and its shots.
    initial : array-like of shape (n_weights,), optional
        The starting weights. By default they are uniform in [0, 2 pi).
    target : float, optional
        Stop at or below this energy.
    tol : float, optional
        Stop once the gradient's norm, with its error, stays below `tol` times the sum of the coefficients' sizes.
        By default it is 0.0001, or 0.01 for the default rule if no target, budget or backend limits its shots.
    max_iterations : int, default=1000
        Stop after this many steps.
    max_shots : int, optional
        Never passed. Without it, a backend that has a shot count stops once repeats have cost 1,000 more gradients.
    callback : callable, optional
        Called with (iterations so far, energy, weights). A true result stops the run.
    backend : Backend, optional
        Where the circuits run. By default, the exact simulator, which draws the shots that the optimiser asks for.
    random_state : int, RandomState or None, default=0
        Draws the start, and the shots that the optimiser chooses.

    Returns
    -------
    EnergyResult
        The final energy and weights, their history and their cost.

    Examples
    --------
    >>> hamiltonian = SparsePauliOp(["ZZ", "XI", "IX"], [-1, -1, -1])
    >>> result = minimize_energy(hamiltonian, target=-5**0.5 + 0.01, random_state=0)
    >>> result.stopped_by, result.shots > 0
    ('target', True)
    """
    circuit = energy_ansatz(hamiltonian) if ansatz is None else check_circuit(ansatz, "ansatz")
    parameters = sort_parameters_naturally(circuit.parameters)
    model = QuantumModel(circuit, [], parameters, [hamiltonian]).lowered()
    coefficient_norm = float(np.abs(model.observables.coefficients).sum())
    target_energy = -np.inf if target is None else check_number("target", target)
    iteration_limit = check_count("max_iterations", max_iterations)
    check_instance("callback", callback, Callable | None, "a function or None")
    rng = make_rng(random_state)
    start = rng.uniform(0, 2 * np.pi, len(parameters)) if initial is None else initial
    weights = check_weights(start, len(parameters), "initial")
    resolved_optimizer = as_optimizer(optimizer)
    if resolved_optimizer._is_full_batch:
        raise ValueError(f'optimizer={optimizer!r} only trains networks. For an energy, use one such as "gcans".')
    resolved_optimizer = resolved_optimizer._configure_for_energy(iteration_limit)
    lipschitz = max(coefficient_norm, _compute_curvature_bound(model, weights))
    resolved_backend = as_backend(backend, "expectations")
    if tol is None:
        is_unbounded = target is None and max_shots is None and not get_shot_count(resolved_backend)
        tol = resolved_optimizer._unbounded_run_tol if is_unbounded else DEFAULT_TOL
    gradient_tolerance = coefficient_norm * check_number("tol", tol, low=0)
    loop_options: dict[str, Any] = {"lipschitz": lipschitz, "max_shots": max_shots, "rng": rng, "is_linear": True}
    energies: list[float] = []
    shots: list[int] = []
    small_gradient_count, stopped_by = 0, ""

    def record_energy(values: Floats) -> tuple[Floats, Floats]:
        """Record the energy `values[0, 0]`, and return the loss gradients: 1 by the energy, and an empty array.

        Raise `_StopMinimization` if `callback` returns true or the target is reached. Each energy is measured with
        its gradient, so that an iteration is one job.
        """
        nonlocal stopped_by
        energies.append(float(values[0, 0]))
        shots.append(loop.gradients.shots_spent)
        is_stop_requested = callback is not None and callback(loop.n_steps, energies[-1], loop.solution.copy())
        if is_stop_requested or energies[-1] <= target_energy:
            stopped_by = "callback" if is_stop_requested else "target"
            raise _StopMinimization
        return np.ones((1, 1)), np.empty(0)

    with (
        record_simulations() as records,
        start_optimization(resolved_backend, model, resolved_optimizer, weights, **loop_options) as loop,
        suppress(_StopMinimization),
    ):
        final_energy_shots = loop.gradients.count_value_shots(1)
        stopped_by = "max_iterations"
        while loop.n_steps < iteration_limit:
            if not loop.take_step(_ONE_ROW, record_energy, final_energy_shots):
                stopped_by = "max_shots"
                break
            small_gradient_count = small_gradient_count + 1 if loop.gradient_norm <= gradient_tolerance else 0
            if small_gradient_count >= _CONVERGENCE_ITERATIONS:
                stopped_by = "tol"
                break
        record_energy(loop.gradients.values(_ONE_ROW, loop.solution, -loop.n_steps))
    return EnergyResult(
        energy=energies[-1],
        weights=loop.solution,
        circuit=circuit.assign_parameters(dict(zip(parameters, loop.solution, strict=True))),
        n_iterations=loop.n_steps,
        shots=shots[-1],
        stopped_by=stopped_by,
        history={"energy": np.array(energies), "shots": np.array(shots, float)},
        cost=compute_run_cost(resolved_backend, model, resolved_optimizer, loop),
        simulation_error=get_max_error(records),
    )
