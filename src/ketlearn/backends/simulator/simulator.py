"""The local simulator."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ketlearn.arrays import Floats, Mask
from ketlearn.backends.protocols import PROTOCOLS, FisherForm, check_paulis
from ketlearn.backends.simulator import dispatch
from ketlearn.backends.simulator.context import SimulationContext
from ketlearn.backends.simulator.methods.density.trajectories import compute_state_distances, get_seed_key
from ketlearn.backends.simulator.methods.statevector.fisher import compute_fisher_information
from ketlearn.backends.simulator.projectors import compute_projector_expectations
from ketlearn.backends.simulator.request_tracing import Recordable
from ketlearn.backends.simulator.requests import (
    ExpectationGradient,
    FisherKernelValues,
    Overlaps,
    Samples,
    States,
    Trajectories,
)
from ketlearn.backends.simulator.sampling.hadamard_tests import VarianceForm
from ketlearn.backends.simulator.sampling.samples import depolarize_bits
from ketlearn.backends.simulator.sampling.shared_shots import plan_batch_shots
from ketlearn.backends.simulator.sharding import map_row_shards, map_tiles
from ketlearn.circuits.batches import Batch, CircuitBatch
from ketlearn.circuits.program import Pauli
from ketlearn.circuits.projectors import evaluate_strings, has_projectors
from ketlearn.circuits.steps import Step
from ketlearn.engine.density.feedback import Feedback
from ketlearn.noise import GlobalDepolarizing, Noise
from ketlearn.noise.base import as_noise_tuple
from ketlearn.runtime.memory import resolve_memory_limit
from ketlearn.runtime.threads import Workers
from ketlearn.seeds import Seeded, check_seed
from ketlearn.validation import check_choice, check_positive, check_shots


def _list_seed_parts(*batches: Batch | None) -> list[Any]:
    """Return the digest and rows of each of `batches` that is not None, from which a request's shot seed is derived."""
    return [part for batch in batches if batch for part in (batch.digest, batch.rows)]


def _encode_paulis(paulis: Sequence[Pauli]) -> np.ndarray:
    """Return the Pauli strings `paulis` as the bytes from which a request's shot seed is derived.

    The text's format is frozen: editing it changes seeded results.
    """
    items = ", ".join(f"Pauli(qubits={qubits!r}, axes={axes!r})" for qubits, axes in paulis)
    if isinstance(paulis, list):
        text = f"[{items}]"
    elif len(paulis) == 1:
        text = f"({items},)"
    else:
        text = f"({items})"
    return np.frombuffer(text.encode(), np.uint8)


class Simulator(Recordable, Seeded):
    """A backend that runs circuits on this machine by the cheapest method: exactly, unless `tolerance` is set.

    Parameters
    ----------
    shots : int, optional
        Measurements of each circuit. By default, values are exact. As on a device, every evaluation is its own
        draw: equal rows differ, and so do two equal calls.
    noise : Noise or list of Noise, optional
        From `ketlearn.noise`. It follows each gate of the circuit as written, on that gate's qubits.
    random_state : int, RandomState, Generator or None, optional
        Seeds the shots. With an int, the same program gives the same results on any number of threads or machines.
        A clone starts from the first draw, and a saved simulator carries on where it was.
    n_jobs : int or "auto", default="auto"
        Threads. "auto" is every core that affinity, OMP_NUM_THREADS and joblib allow.
    max_memory : int or str, optional
        Bytes for one call, or text such as "512 MiB". By default, half of the machine's memory.
    tolerance : float, optional
        The root-mean-square error allowed in each row of values. With it, a circuit that is too wide to be
        exact, or much slower so, runs as a truncated tensor network. By default, every value is exact.
    precision : {"double", "single"}, default="double"
        With "single", state vectors and their Gram products take half the memory and about half the time, and values
        err by about 1e-6. Other methods stay in double precision, and values are float64 either way.

    Examples
    --------
    >>> from ketlearn.feature_maps import ProductMap
    >>> Simulator().overlaps(ProductMap().encode(np.array([[0.0], [np.pi / 4]]))).round(3)
    array([[1. , 0.5],
           [0.5, 1. ]])
    """

    shares_shots = True

    def __init__(
        self,
        shots: int | None = None,
        noise: Any = None,
        random_state: Any = None,
        n_jobs: int | str = "auto",
        max_memory: int | str | None = None,
        tolerance: float | None = None,
        precision: str = "double",
    ) -> None:
        self.shots = shots
        self.noise = noise
        self.random_state = random_state
        self.n_jobs = n_jobs
        self.max_memory = max_memory
        self.tolerance = tolerance
        self.precision = precision

    @property
    def is_exact(self) -> bool:
        """Whether this simulator returns values without shot noise or noise models.

        It is False for a subclass, which may override any method, unless the subclass overrides this property.
        """
        return type(self) is Simulator and self.shots is None and not as_noise_tuple(self.noise)

    @property
    def supports_projectors(self) -> bool:
        """Whether `expectations` accepts the projectors 0, 1, +, -, r and l as letters of a Pauli string.

        It is False for a subclass that overrides `expectations`, unless the subclass also overrides this property.
        """
        return type(self).expectations is Simulator.expectations

    @property
    def supports_adjoint(self) -> bool:
        """Whether training may compute gradients by the adjoint method directly, bypassing `expectations`.

        That requires no shots and no noise. It is False for a subclass, whose methods would be bypassed.
        """
        return type(self) is Simulator and self.is_exact

    @property
    def supports_gradients(self) -> bool:
        """Whether training may call `expectation_gradient`.

        It may on a plain `Simulator` with no shots and no noise, and on a subclass that overrides that method.
        """
        return self.supports_adjoint or type(self).expectation_gradient is not Simulator.expectation_gradient

    @property
    def simulated_noise(self) -> tuple[Noise, ...]:
        """The `noise` parameter as a tuple."""
        return as_noise_tuple(self.noise)

    @property
    def takes_amplitudes(self) -> bool:
        """Whether a circuit may start from a supplied state vector instead of |0...0>.

        It is False for a subclass, and under noise, which is attached to gates.
        """
        return type(self) is Simulator and not as_noise_tuple(self.noise)

    @contextmanager
    def running(self, with_noise: bool = False, seed: int = 0) -> Iterator[SimulationContext]:
        """Validate the parameters, and yield the threads, limits, noise and seed for one simulation.

        Raise ValueError if this simulator has noise and `with_noise` is False.

        Parameters
        ----------
        with_noise : bool, default=False
            Whether the caller simulates noise. If not, a simulator with noise is refused.
        seed : int, default=0
            Seeds the call's shots.
        """
        noise = as_noise_tuple(self.noise)
        if noise and not with_noise:
            raise ValueError(f"This method needs pure states, so it cannot run with noise={self.noise!r}.")
        shots = None if self.shots is None else check_shots("shots", self.shots)
        check_seed(self.random_state)
        memory_limit_bytes = resolve_memory_limit(self.max_memory)
        tolerance = None if self.tolerance is None else check_positive("tolerance", self.tolerance)
        check_choice("precision", self.precision, ("double", "single"))
        with Workers(self.n_jobs) as workers:
            yield SimulationContext(
                workers,
                memory_limit_bytes,
                shots,
                seed,
                noise,
                tolerance,
                self.precision,
                request_recorder=self._request_recorder,
            )

    def _open_sampling_context(self, *seed_parts: Any) -> AbstractContextManager[SimulationContext]:
        """Return a context manager for the settings of one simulation, with noise and with a seed for its shots.

        If `shots` is set, this consumes the next seed for the request that `seed_parts` identifies.
        """
        return self.running(with_noise=True, seed=0 if self.shots is None else self.next_seed(*seed_parts))

    def states(self, batch: Batch) -> NDArray[Any]:
        """Compute the state vector of each row of `batch`. Raise ValueError if this simulator has noise.

        Parameters
        ----------
        batch : Batch
            The states of some rows.

        Returns
        -------
        ndarray of shape (n_rows, 2**n_qubits)
            The amplitudes, up to a global phase. They are complex64 in single precision.
        """
        with self.running() as context:
            return np.asarray(dispatch.dispatch_request(States(batch), context), context.amplitude_dtype)

    def samples(self, batch: CircuitBatch, shots: int, seed: int | None = None) -> Mask:
        """Sample `shots` bit strings for each row of `batch`, by measuring every qubit in the computational basis.

        Parameters
        ----------
        batch : CircuitBatch
            A circuit, its weights and some rows of inputs.
        shots : int
            The measurements of each row.
        seed : int, optional
            The seed of this call, instead of one derived from `random_state`.

        Returns
        -------
        ndarray of bool, of shape (n_rows, shots, n_qubits)
            The measured bits.
        """
        shots = check_shots("shots", shots)
        if seed is None:
            seed = self.next_seed(shots, *_list_seed_parts(batch))
        with self.running(with_noise=True, seed=seed) as context:
            local_noise = tuple(noise for noise in context.noise if not isinstance(noise, GlobalDepolarizing))
            bits = dispatch.dispatch_request(Samples(batch, shots), context._replace(noise=local_noise))
            depolarize_bits(bits, context.noise, context.seed)
            return bits

    def overlaps(self, left: Batch, right: Batch | None = None, protocol: str = "inversion") -> Floats:
        """Compute fidelities, by one of two tests that agree when there is no noise and there are no shots.

        "inversion" is the fraction of all-zero outcomes of one row's circuit followed by the other's inverse. Noise
        makes that depend on the order, so each shot takes either order. "swap" is the mean +-1 outcome of an ideal
        swap test on the two noisy states, Tr(rho rho'); with shots it may be negative.

        Parameters
        ----------
        left : Batch
            The states of some rows.
        right : Batch, optional
            The states of other rows. Without it, `left` is compared with itself.
        protocol : {"inversion", "swap"}, default="inversion"
            The test that estimates each fidelity.

        Returns
        -------
        ndarray of shape (n_left, n_right)
            The fidelities.
        """
        check_choice("protocol", protocol, PROTOCOLS)
        with self._open_sampling_context(protocol, *_list_seed_parts(left, right)) as context:
            matrix = map_tiles(dispatch.compute_overlaps, context, left, right, protocol)
            if context.shots:
                sample = context.sample_pair_signs if protocol == "swap" else context.sample_pairs
                sample(matrix, *context.make_row_keys(left, right))
            return matrix

    def expectations(self, batch: Batch, paulis: Sequence[Pauli]) -> Floats:
        """Compute expectation values. Pauli strings that agree on every qubit are read from the same shots.

        That holds within each group of up to six connected qubits. In a wider one, each string has its own shots.

        Parameters
        ----------
        batch : Batch
            The states of some rows.
        paulis : sequence of Pauli
            Each holds the `qubits` that it acts on, and in `axes` a letter for each: X, Y, Z or, after a circuit,
            one of the projectors 0, 1, +, -, r and l.

        Returns
        -------
        ndarray of shape (n_rows, n_paulis)
            The expectation values.
        """
        check_paulis(batch, paulis)
        with self._open_sampling_context(_encode_paulis(paulis), *_list_seed_parts(batch)) as context:
            if has_projectors(paulis):
                assert isinstance(batch, CircuitBatch)
                project = partial(compute_projector_expectations, context, batch)
                return evaluate_strings(paulis, partial(self.expectations, batch), project)
            if not context.shots:
                return map_row_shards(dispatch.compute_expectations, context, batch, paulis)
            required_paulis, plan = plan_batch_shots(batch, paulis)
            return plan.sample_expectations(
                context, map_row_shards(dispatch.compute_expectations, context, batch, required_paulis)
            )

    def expectation_gradient(self, batch: CircuitBatch, paulis: Sequence[Pauli], cotangents: Floats) -> Floats:
        """Compute the gradient by the circuit's weights of a weighted sum of expectation values.

        It uses the adjoint method. Raise ValueError if this simulator has shots or noise, or `paulis` has projectors.

        Parameters
        ----------
        batch : CircuitBatch
            A circuit, its weights and some rows of inputs.
        paulis : sequence of Pauli
            Each holds the `qubits` that it acts on, and in `axes` a letter for each.
        cotangents : ndarray of shape (n_rows, n_paulis)
            The coefficient of each expectation value.

        Returns
        -------
        ndarray of shape (n_weights,)
            The gradient of `(cotangents * expectations(batch, paulis)).sum()`.
        """
        if self.shots is not None or has_projectors(paulis):
            raise ValueError("expectation_gradient needs shots=None, and Pauli strings without projectors.")
        check_paulis(batch, paulis)
        request = ExpectationGradient(batch, tuple(paulis), np.asarray(cotangents, np.float64))
        with self.running() as context:
            return dispatch.dispatch_request(request, context).sum(axis=0)

    def fisher(self, left: CircuitBatch, right: CircuitBatch | None, form: FisherForm) -> Floats:
        """Compute the quantum Fisher kernel matrix between the rows of `left` and of `right`.

        With shots, a Hadamard test is sampled for each pair of rows and each weight.

        Parameters
        ----------
        left : CircuitBatch
            A circuit, its weights and some rows of inputs.
        right : CircuitBatch or None
            The same circuit on other rows. With None, `left` is compared with itself.
        form : FisherForm
            The metric on the weights, and whether to centre the generators.

        Returns
        -------
        ndarray of shape (n_left, n_right)
            The kernel values.
        """
        with self._open_sampling_context(*form, *_list_seed_parts(left, right)) as context:
            return map_tiles(dispatch.compute_fisher_kernel, context, left, right, form)

    def fisher_with_variance(
        self, left: CircuitBatch, right: CircuitBatch | None, form: FisherForm
    ) -> tuple[Floats, Floats]:
        """Compute a Fisher kernel matrix, and estimate each entry's shot variance from the same shots.

        Parameters
        ----------
        left : CircuitBatch
            A circuit, its weights and some rows of inputs.
        right : CircuitBatch or None
            The same circuit on other rows. With None, `left` is compared with itself.
        form : FisherForm
            The metric on the weights, and whether to centre the generators.

        Returns
        -------
        values, variances : ndarray of shape (n_left, n_right)
            The kernel values, and their estimated variances.
        """
        with self._open_sampling_context(*form, *_list_seed_parts(left, right)) as context:
            values = map_tiles(dispatch.compute_fisher_kernel, context, left, right, form)
            if not context.shots:
                return values, np.zeros_like(values)
            return values, map_tiles(dispatch.compute_fisher_kernel, context, left, right, VarianceForm(*form))

    def trajectories(
        self, steps: Sequence[Step], inputs: Floats, state: Any = None, read: bool = True
    ) -> tuple[Floats, Any]:
        """Run independent reservoirs on input sequences, and return each time step's outputs and the final state.

        With shots, each step of each sequence is sampled independently.

        Parameters
        ----------
        steps : sequence of Step
            The circuit of one time step, for each reservoir.
        inputs : ndarray of shape (n_sequences, n_steps, n_inputs)
            The values that drive them.
        state : object, optional
            What an earlier call returned, to continue from there.
        read : bool, default=True
            If False, only the final state is computed, and no shots are drawn.

        Returns
        -------
        outputs : ndarray of shape (n_sequences, n_steps, n_outputs)
            Each reservoir's expectation values in turn.
        state : object
            The final state, to continue from.
        """
        request = Trajectories(tuple(steps), inputs, state)
        if not read:
            with self.running(with_noise=True) as context:
                return dispatch.dispatch_request(request, context._replace(shots=None))
        with self._open_sampling_context(*get_seed_key(steps, inputs)) as context:
            return dispatch.dispatch_request(request, context)

    def closed_loop(
        self, steps: Sequence[Step], inputs: Floats, state: Any, feedback: Feedback
    ) -> tuple[Floats, Any] | None:
        """Run reservoirs in one compiled loop, adding `feedback` of each time step's outputs to the next inputs.

        Parameters
        ----------
        steps : sequence of Step
            The circuit of one time step, for each reservoir.
        inputs : ndarray of shape (n_sequences, n_steps, n_inputs)
            The values that drive them. The feedback is added in place, from the second step on.
        state : object or None
            What an earlier call returned, to continue from there.
        feedback : Feedback
            The map from a step's outputs to what they add.

        Returns
        -------
        tuple or None
            As for `trajectories`. None means that nothing ran, and that the caller must go step by step: the
            reservoirs need a tensor network, or this is a subclass, which may have changed `trajectories`.
        """
        if type(self) is not Simulator:
            return None
        with self._open_sampling_context(*get_seed_key(steps, inputs), *feedback) as context:
            return dispatch.run_closed_loop(Trajectories(tuple(steps), inputs, state), context, feedback)

    def fisher_information(self, batch: CircuitBatch, centered: bool = True) -> Floats:
        """Compute the exact Fisher information matrix of the circuit's weights, averaged over the rows of `batch`.

        Entry (i, j) is the mean of Re <f_i|f_j>, where f_i is the Fisher kernel's feature vector for weight i. Raise
        ValueError if this simulator has noise.

        Parameters
        ----------
        batch : CircuitBatch
            A circuit, its weights and some rows of inputs.
        centered : bool, default=True
            Whether to subtract each generator's expectation value from it.

        Returns
        -------
        ndarray of shape (n_weights, n_weights)
            The Fisher information matrix.
        """
        with self.running() as context:
            form = FisherForm(np.ones(len(batch.weights)), centered)
            dispatch.select_method_or_raise(
                FisherKernelValues(batch._replace(rows=batch.rows[:1]), None, form), context
            )
            return compute_fisher_information(context, batch, centered)

    def truncated_overlaps(self, left: CircuitBatch, right: Batch | None, max_bond: int) -> tuple[Floats, float]:
        """Compute fidelities between matrix product states of a limited bond dimension.

        Parameters
        ----------
        left : CircuitBatch
            A circuit, its weights and some rows of inputs.
        right : CircuitBatch or None
            The same circuit on other rows. With None, `left` is compared with itself.
        max_bond : int
            The largest bond dimension.

        Returns
        -------
        fidelities : ndarray of shape (n_left, n_right)
            The fidelities of the truncated states.
        error : float
            A bound on the error of any one.
        """
        with self.running() as context:
            return dispatch.compute_fixed_bond_overlaps(Overlaps(left, right), context, max_bond)

    def state_distances(self, steps: Sequence[Step], pieces: Sequence[Floats], random: np.random.RandomState) -> Floats:
        """Compute the distance between two runs of a reservoir from different initial states, as inputs drive both.

        One run starts in the reservoir's initial state, and the other in a random product state. The distance is the
        Frobenius norm of the density matrices' difference, on the connected group of qubits where that is largest.

        Parameters
        ----------
        steps : sequence of Step
            The circuit of one time step, for each reservoir.
        pieces : sequence of ndarray
            Stretches of inputs, which drive both runs in turn.
        random : RandomState
            Draws the starting states.

        Returns
        -------
        ndarray
            How far apart the runs are, at first and after each piece.
        """
        with self.running(with_noise=True) as context:
            return compute_state_distances(context, steps, pieces, random)
