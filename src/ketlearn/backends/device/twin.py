"""A device's twin: the circuits that the device would run, simulated under its calibration's noise."""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np
from qiskit.providers import BackendV2

from ketlearn.arrays import Floats, Mask
from ketlearn.backends.device.cost import DEFAULT_SHOTS, Cost
from ketlearn.backends.device.experiments.experiment import (
    ALL_ZERO,
    Experiment,
    MeasurementCircuit,
    bind_circuit,
    build_measurements,
    build_register,
    build_row_experiment,
    compute_circuit_shots,
)
from ketlearn.backends.device.experiments.fisher import FISHER_PROTOCOLS
from ketlearn.backends.device.experiments.kernels import to_circuit_batch
from ketlearn.backends.device.experiments.layout import get_chip
from ketlearn.backends.device.experiments.mitigation import Mitigation
from ketlearn.backends.device.experiments.pass_managers import place_with_pass_manager
from ketlearn.backends.device.experiments.transpilation import PlacedRegister
from ketlearn.backends.device.experiments.workload import Workload
from ketlearn.backends.device.measurement_backend import MeasurementBackend, require_result_memory
from ketlearn.backends.device.providers.registry import create_adapter
from ketlearn.backends.device.twin_programs import TwinOptions, build_noisy_circuit, build_noisy_reservoirs
from ketlearn.backends.simulator import Simulator, dispatch
from ketlearn.backends.simulator.context import SimulationContext
from ketlearn.backends.simulator.methods.density.trajectories import get_seed_key
from ketlearn.backends.simulator.request_tracing import Recordable, share_recorder
from ketlearn.backends.simulator.requests import Expectations, Samples, Trajectories
from ketlearn.backends.simulator.resources import Resources
from ketlearn.circuits.batches import CircuitBatch
from ketlearn.circuits.steps import Step
from ketlearn.engine.density.feedback import Feedback
from ketlearn.errors import ResourceError
from ketlearn.noise import ReadoutError
from ketlearn.noise.calibration import DeviceNoise
from ketlearn.seeds import Seeded
from ketlearn.validation import check_choice, check_flag, check_instance, check_shots

_CHUNK_ROW_COUNT = 1 << 14
# The maximum estimated time of one call, on one core.
_MAX_CALL_MINUTES = 30
# Noise without any effect, which selects the mixed-state engine.
_IDENTITY_NOISE = (ReadoutError(0.0),)


class Twin(MeasurementBackend, Recordable, Seeded):
    """Simulates a device: the same native circuits on the same qubits as `Device`, under `DeviceNoise`.

    Parameters
    ----------
    device : BackendV2 or DeviceNoise
        Only its calibration is read. Nothing is sent to it, and only the calibration is saved.
    shots : int or "auto", optional
        For each circuit, and every evaluation is its own draw. With "auto" a model chooses them, as on a `Device`.
        By default, the exact means under noise.
    qubits : list of int, optional
        As for `Device`.
    mitigate : bool, "readout" or "zne", default=False
        True or "readout" leaves out the readout errors, as a perfect mitigation would. "zne" also runs the folded
        circuits that a `Device` would, and extrapolates.
    random_state : int, RandomState, Generator or None, optional
        Seeds the shots, as for `Simulator`.
    n_jobs : int or "auto", default="auto"
        The number of threads.
    max_memory : int or str, optional
        The memory budget of one call, as for `Simulator`.
    tolerance : float, optional
        The root-mean-square error allowed in each row's noisy means of one measured circuit, after extrapolation.
        With it, a circuit whose light cones are too wide to be exact runs as a tensor network of limited
        bond dimension.
    max_seconds : float, optional
        The device time within which a model's "auto" settings are chosen. A longer fit raises an error.
    sampler_options : dict or SamplerOptions, optional
        Twirling and dynamical decoupling, as for `Device`. Twirling is averaged over all twirls.
    pass_manager : PassManager, optional
        Your own transpilation, as for `Device`. A twin that has one cannot be saved.
    fisher_protocol : str, default="auto"
        How a Fisher kernel is measured, as for `Device`.
    shadows : bool, default=True
        Whether classical shadows may be used where they take fewer shots.
    idle_decay : bool, default=True
        Qubits relax while they wait for others.

    Examples
    --------
    >>> from qiskit.providers.fake_provider import GenericBackendV2
    >>> from ketlearn.feature_maps import ZZMap
    >>> fidelity = Twin(GenericBackendV2(5, seed=0)).overlaps(ZZMap().encode(np.ones((1, 3))))
    >>> bool(0.8 < fidelity[0, 0] < 1)
    True
    """

    def __init__(
        self,
        device: Any,
        shots: int | str | None = None,
        qubits: Sequence[int] | None = None,
        mitigate: bool | str = False,
        random_state: Any = None,
        n_jobs: int | str = "auto",
        max_memory: int | str | None = None,
        tolerance: float | None = None,
        max_seconds: float | None = None,
        *,
        sampler_options: Any = None,
        pass_manager: Any = None,
        fisher_protocol: str = "auto",
        shadows: bool = True,
        idle_decay: bool = True,
    ) -> None:
        self.device = device
        self.shots = shots
        self.qubits = qubits
        self.mitigate = mitigate
        self.random_state = random_state
        self.n_jobs = n_jobs
        self.max_memory = max_memory
        self.max_seconds = max_seconds
        self.tolerance = tolerance
        self.sampler_options = sampler_options
        self.pass_manager = pass_manager
        self.fisher_protocol = fisher_protocol
        self.shadows = shadows
        self.idle_decay = idle_decay

    @property
    def noise(self) -> DeviceNoise:
        """The device's calibration as a `DeviceNoise`, cached until `device` is replaced."""
        if isinstance(self.device, DeviceNoise):
            return self.device
        cached_device, calibration = getattr(self, "_cached_calibration", (None, None))
        if calibration is None or cached_device is not self.device:
            check_instance("device", self.device, BackendV2, "a Qiskit backend (BackendV2) or a DeviceNoise")
            calibration = create_adapter(self.device).calibration
            self._cached_calibration = self.device, calibration
        return calibration

    @property
    def name(self) -> str:
        """A description of the twin, for messages."""
        return f"a simulated twin of {self.noise.name}"

    def __getstate__(self) -> dict[str, Any]:
        serializable_params = {"device": self.noise, "sampler_options": self.mitigation.options or None}
        return {**self.get_params(deep=False), **serializable_params, **self._get_seed_counters()}

    def __sklearn_clone__(self) -> Self:
        return share_recorder(self, type(self)(**{**self.get_params(deep=False), "device": self.noise}))

    def __deepcopy__(self, memo: dict[Any, Any]) -> Any:
        copied = super().__deepcopy__(memo)
        if isinstance(copied, Twin):
            copied.__dict__.update(self._get_seed_counters())
        return copied

    def width(self) -> int:
        return get_chip(self.noise).max_connected_qubits

    def quote(self, experiments: Sequence[Experiment]) -> Cost:
        """Return the estimated cost of running `experiments` on the real device that this Twin simulates.

        Parameters
        ----------
        experiments : sequence of Experiment
            Measurement circuits, with the rows of data that they run on.

        Returns
        -------
        Cost
            Their circuits, shots, jobs and seconds.
        """
        shots = check_shots("shots", self.n_shots or DEFAULT_SHOTS)
        workload = Workload(experiments, self.noise, self.qubits, shots, self.width(), self.mitigation)
        return workload.estimate_total_cost()

    def _get_pinned_qubits(self) -> tuple[int, ...] | None:
        """Return the validated physical qubit indices that the user set in `qubits`, or None if the layout is
        automatic.
        """
        return None if self.qubits is None else self.noise.checked(self.qubits)

    def _build_options(self, mitigation: Mitigation) -> TwinOptions:
        """Return the noise simulation options, `mitigation` and `idle_decay`. Raise ValueError for an invalid
        parameter, or for dynamical decoupling with `idle_decay=False`.
        """
        check_choice("fisher_protocol", self.fisher_protocol, FISHER_PROTOCOLS)
        check_flag("shadows", self.shadows)
        _ = self.time_budget
        if mitigation.pulses and not self.idle_decay:
            raise ValueError("Dynamical decoupling fills the waits that idle_decay=False leaves out. Drop one of them.")
        return TwinOptions(mitigation, check_flag("idle_decay", self.idle_decay))

    def _place_registers(self, experiment: Experiment, options: TwinOptions) -> list[PlacedRegister]:
        """Return each register (independent set of logical qubits) of `experiment`, mapped to physical qubits and
        transpiled to native gates under the mitigation of `options`.
        """
        noise = options.mitigation.adjust_calibration(self.noise)
        return place_with_pass_manager(
            options.mitigation.pass_manager, noise, experiment.registers, self._get_pinned_qubits()
        )

    def _open_simulation(self, experiments: Sequence[Experiment], *seed_parts: Any) -> Any:
        """Return a context manager that yields a SimulationContext, with the shot count that `experiments` need.

        If this Twin has shots and `seed_parts` (values that identify the request) is not empty, the simulation's seed
        is derived from `seed_parts`, which advances this Twin's seed counter. Otherwise the seed is 0.
        """
        self._check_settings()
        shots = None if self.shots is None else compute_circuit_shots(experiments, check_shots("shots", self.n_shots))
        simulator = Simulator(shots, None, self.random_state, **Resources.from_backend(self)._asdict())
        return share_recorder(self, simulator).running(
            seed=self.next_seed(*seed_parts) if seed_parts and self.shots is not None else 0
        )

    @staticmethod
    def _simulate_circuit(
        run: SimulationContext,
        options: TwinOptions,
        placement: PlacedRegister,
        circuit: MeasurementCircuit,
        rows: Floats,
        row_offset: int,
    ) -> Floats:
        """Simulate the measurement `circuit` with noise on the physical qubits of `placement`, for each input in
        `rows`.

        Return the mean of each of `circuit.products` (products of measured outcomes), with shape (n_rows, n_products).
        The means are sampled if `run.shots` is set. `row_offset` is the number of rows sampled earlier in `run`, so
        that each row has its own random stream.
        """
        program, paulis, factor_indices, shot_plan = build_noisy_circuit(
            placement, circuit, rows.shape[1], options, bool(run.shots)
        )
        batch = CircuitBatch(program, rows, np.empty(0))
        with dispatch.amplify_errors(options.mitigation.error_gain * max(map(len, factor_indices), default=1)):
            expectation_values = dispatch.compute_expectations(run._replace(noise=_IDENTITY_NOISE), batch, paulis)
        values = np.column_stack([expectation_values[:, indices].prod(axis=1) for indices in factor_indices])
        if not run.shots:
            return values
        if circuit.outcomes == ALL_ZERO:
            return (shot_plan.sample_expectations(run, 2 * values - 1, row_offset) + 1) / 2
        return shot_plan.sample_expectations(run, values, row_offset)

    def _check_simulation_time(
        self, run: SimulationContext, options: TwinOptions, experiments: Sequence[Experiment]
    ) -> None:
        """Raise ResourceError if simulating `experiments` would take more than _MAX_CALL_MINUTES on one core."""
        seconds, n_circuits = 0.0, sum(len(experiment.circuits) for experiment in experiments)
        for experiment in experiments:
            placements, row = self._place_registers(experiment, options), experiment.get_rows(0, 1)[:, 0]
            for circuit in experiment.circuits:
                placement = placements[circuit.register]
                # Below about a minute for all circuits, an estimate is not worth the second planning pass.
                if (
                    n_circuits * experiment.n_rows * len(placement.blocks[0].gates) * 4**placement.noise.n_qubits
                    > 10**12
                ):
                    program, paulis, *_ = build_noisy_circuit(placement, circuit, row.shape[1], options)
                    rows = np.broadcast_to(row, (min(experiment.n_rows, _CHUNK_ROW_COUNT), row.shape[1]))
                    request = Expectations(CircuitBatch(program, rows, np.empty(0)), tuple(paulis))
                    estimates = dispatch.select_method_or_raise(
                        request, run._replace(noise=_IDENTITY_NOISE)
                    ).estimates.values()
                    seconds += min(estimate.seconds for estimate in estimates) * experiment.n_rows / len(rows)
        if seconds > 60 * _MAX_CALL_MINUTES:
            raise ResourceError(
                f"On {self.name} this would take about {seconds / 60:,.0f} minutes of one core, and the limit "
                f"for a call is {_MAX_CALL_MINUTES}. Use fewer rows or columns, landmarks, or a shallower map."
            )

    def measure(self, experiments: Sequence[Experiment]) -> list[Floats]:
        require_result_memory(experiments)
        options = self._build_options(self.mitigation)
        experiment_results, row_offset = [], 0
        seed_parts = (part for experiment in experiments for part in (len(experiment.circuits), *experiment.data))
        with self._open_simulation(experiments, *seed_parts) as run:
            if run.tolerance is None:  # The search for a bond dimension has its own time limit.
                self._check_simulation_time(run, options, experiments)
            for experiment in experiments:
                placements, chunks = self._place_registers(experiment, options), []
                for start in range(0, experiment.n_rows, _CHUNK_ROW_COUNT):
                    stop = min(start + _CHUNK_ROW_COUNT, experiment.n_rows)
                    rows = np.ascontiguousarray(experiment.get_rows(start, stop)[:, 0])
                    results = []
                    for circuit in experiment.circuits:
                        placement = placements[circuit.register]
                        results.append(self._simulate_circuit(run, options, placement, circuit, rows, row_offset))
                        row_offset += len(rows)
                    chunks.append(np.hstack([rows[:, :0], *results]))
                experiment_results.append(np.vstack(chunks))
        return experiment_results

    def samples(self, batch: CircuitBatch, shots: int, seed: int | None = None) -> Mask:
        """Sample `shots` bit strings from the state of each input row of `batch`, simulating the device's noise. Raise
        ValueError if `mitigate` is "zne".

        Parameters
        ----------
        batch : CircuitBatch
            A circuit, its weights and some rows of inputs.
        shots : int
            The measurements of each row.
        seed : int, optional
            Replaces the backend's seed for this call.

        Returns
        -------
        ndarray of bool, of shape (n_rows, shots, n_qubits)
            The measured bits.
        """
        program, rows, weights = to_circuit_batch(batch)
        shots = check_shots("shots", shots)
        options = self._build_options(self.mitigation)
        qubits = range(program.n_qubits)
        if options.mitigation.extrapolates:
            raise ValueError('Single shots cannot be extrapolated. Leave out mitigate="zne", or ask for mean values.')
        gates = bind_circuit(program, weights.tolist()).select_gates()
        register = build_register(qubits, [[*gates, *build_measurements(qubits)]], len(qubits))
        circuit = MeasurementCircuit(0, ())
        (placement,) = self._place_registers(build_row_experiment([register], [circuit], rows), options)
        noisy_batch = CircuitBatch(
            build_noisy_circuit(placement, circuit, rows.shape[1], options)[0], rows, np.empty(0)
        )
        seed = self.next_seed(shots, batch.digest, rows) if seed is None else seed
        with self._open_simulation(()) as run:
            bits = dispatch.dispatch_request(
                Samples(noisy_batch, shots), run._replace(noise=_IDENTITY_NOISE, shots=None, seed=seed)
            )
        return bits[..., list(placement.blocks[0].measured_qubits)]

    def trajectories(
        self, steps: Sequence[Step], inputs: Floats, state: Any = None, read: bool = True
    ) -> tuple[Floats, Any]:
        """Simulate quantum reservoirs on input sequences under the device's noise, and return each time step's outputs
        and the final state. Unlike on a `Device`, the circuit never restarts after `window` steps.

        Parameters
        ----------
        steps : sequence of Step
            The circuit of one time step, for each reservoir.
        inputs : ndarray of shape (n_sequences, n_steps, n_inputs)
            The values that drive them.
        state : object, optional
            What an earlier call returned, to continue from there.
        read : bool, default=True
            With False only the state is computed: a device measures nothing, and the outputs are meaningless.

        Returns
        -------
        outputs : ndarray of shape (n_sequences, n_steps, n_outputs)
            Each reservoir's expectation values in turn.
        state : object
            Opaque to the caller. It can be saved, and running from it does not change it.
        """
        options = self._build_options(self.mitigation.restrict_to_reservoirs())
        plan = build_noisy_reservoirs(self.noise, tuple(steps), self._get_pinned_qubits(), options)
        seed_parts = get_seed_key(steps, inputs) if read else ()
        with self._open_simulation((), *seed_parts) as run, dispatch.amplify_errors(plan.error_gain):
            native_outputs, state = dispatch.dispatch_request(
                Trajectories(plan.steps, inputs, state), run if read else run._replace(shots=None)
            )
        return plan.select_outputs(native_outputs), state

    def closed_loop(
        self, steps: Sequence[Step], inputs: Floats, state: Any, feedback: Feedback
    ) -> tuple[Floats, Any] | None:
        """Simulate noisy quantum reservoirs in one compiled loop, adding `feedback` of each time step's outputs to the
        next inputs. Return (outputs, final state), or None if the compiled loop does not apply.

        Parameters
        ----------
        steps : sequence of Step
            The circuit of one time step, for each reservoir.
        inputs : ndarray of shape (n_sequences, n_steps, n_inputs)
            The values that drive them.
        state : object or None
            What an earlier call returned, to continue from there.
        feedback : Feedback
            The map from a step's outputs to what they add.

        Returns
        -------
        tuple or None
            As for `Simulator.closed_loop`.
        """
        if type(self) is not Twin:
            return None
        plan = build_noisy_reservoirs(
            self.noise,
            tuple(steps),
            self._get_pinned_qubits(),
            self._build_options(self.mitigation.restrict_to_reservoirs()),
        )
        with self._open_simulation((), *get_seed_key(steps, inputs), *feedback) as run:
            result = dispatch.run_closed_loop(
                Trajectories(plan.steps, inputs, state), run, plan.convert_feedback(feedback)
            )
        if result is None:
            return None
        native_outputs, final_state = result
        return plan.select_outputs(native_outputs), final_state
