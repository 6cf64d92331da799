"""The adapter for IonQ, through `qiskit-ionq`."""

import copy
import inspect
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from qiskit.circuit import QuantumCircuit

from ketlearn.backends.device.experiments.circuit_packing import CircuitPack, PubSpec
from ketlearn.backends.device.experiments.experiment import Experiment
from ketlearn.backends.device.experiments.mitigation import Mitigation
from ketlearn.backends.device.jobs.backend_description import describe_setting, get_backend_options
from ketlearn.backends.device.providers.base import JobOptions, ProviderAdapter
from ketlearn.noise.calibration import DeviceNoise

_MAX_JOB_CIRCUITS = 5000
# IonQ allows 150,000 gates and 10 MB. The size is the stricter limit: a gate takes up to 110 bytes of JSON, and the
# headers of 5,000 circuits take about 1 MB.
_MAX_JOB_GATES = 80_000
# From this shot count IonQ applies debiasing by default, which has a higher minimum price.
_MIN_DEBIASING_SHOTS = 500
_PAULIS_PER_TWIRLED_GATE = 4

_PRICE_CACHE: WeakKeyDictionary[Any, dict[tuple[Any, ...], float]] = WeakKeyDictionary()
"""The prices that IonQ has quoted, by client: backends of different accounts compare equal."""


class _CircuitSize(NamedTuple):
    """The gate and qubit counts of a circuit, from which IonQ computes its price."""

    one_qubit_gates: int
    two_qubit_gates: int
    qubits: int


def _is_dynamic(experiment: Experiment) -> bool:
    """Return whether a circuit of `experiment` has a reset or a mid-circuit measurement."""
    for circuit in experiment.circuits:
        blocks = experiment.registers[circuit.register].blocks
        schedule = circuit.list_scheduled_blocks(min(2, experiment.n_steps))
        *earlier_names, last_names = ({gate.name for gate in blocks[index]} for index, _ in schedule)
        if "reset" in last_names or any(names & {"reset", "measure"} for names in earlier_names):
            return True
    return False


def _parse_price(estimate: dict[str, Any]) -> float:
    """Return the price in a response of `/jobs/estimate`, or the account's minimum price if that is higher."""
    price = estimate["estimated_total_cost" if "estimated_total_cost" in estimate else "estimated_cost"]
    rates = [estimate.get("rate_information") or {}, *(estimate.get("rate_card") or {}).get("rates", ())]
    return max(float(price), *(float(rate.get("job_cost_minimum") or 0) for rate in rates))


class IonQAdapter(ProviderAdapter):
    """IonQ bills each gate of each shot, with a minimum, and quotes the account's price through its API."""

    billing_unit = "shots"
    supports_queueing = True
    max_gates = _MAX_JOB_GATES

    def __init__(self, backend: Any) -> None:
        super().__init__(backend)
        self.is_simulator = backend._simulator
        self._sizes: dict[CircuitPack, _CircuitSize] = {}

    def get_variant(self) -> Any:
        """Return a description of the backend's gate set and run options."""
        return describe_setting([self.backend.gateset(), get_backend_options(self.backend)])

    def get_limits(self) -> dict[str, Any]:
        """Return IonQ's limits on the shots of a circuit and on the circuits of a job."""
        # The simulator declares a limit of one shot, and accepts any number.
        max_shots = None if self.is_simulator else self.backend._max_shots
        return {"max_shots": max_shots, "max_circuits": _MAX_JOB_CIRCUITS}

    def get_transpilation_target(self) -> DeviceNoise:
        """Return the calibration to transpile for, without the phase gates "p" and "cp".

        IonQ's client serialises those as Z gates with an angle, so rotations replace them.
        """
        target = super().get_transpilation_target()
        return replace(target, gates=tuple(gate for gate in target.gates if gate[0] not in ("p", "cp")))

    def get_max_circuits(self, experiments: Sequence[Experiment], copy_count: int) -> int | None:
        """Return the maximum circuit count of a job, which is 1 if `experiments` reset or measure in mid-circuit."""
        return 1 if any(map(_is_dynamic, experiments)) else self.calibration.max_circuits

    def _measure_circuit_size(self, pack: CircuitPack, mitigation: Mitigation) -> _CircuitSize:
        """Return the gate and qubit counts of the packed circuit `pack` as submitted to IonQ: in the backend's gate
        set, with the Pauli twirling gates of `mitigation`.
        """
        if pack not in self._sizes:
            pub = pack.build_circuit(self.calibration.n_qubits), pack.evaluate_angles(0, 1)
            (circuit,) = self.prepare_circuits([pub], 1, Mitigation(), seed=0)
            gates = [gate for gate in circuit.data if gate.name not in ("barrier", "measure")]
            two_qubit_count = sum(len(gate.qubits) == 2 for gate in gates)
            one_qubit_count = len(gates) - two_qubit_count
            if mitigation.twirls_gates:
                one_qubit_count += _PAULIS_PER_TWIRLED_GATE * two_qubit_count
            qubit_count = len({qubit for gate in circuit.data for qubit in gate.qubits})
            self._sizes[pack] = _CircuitSize(one_qubit_count, two_qubit_count, qubit_count)
        return self._sizes[pack]

    def count_gates(self, pack: CircuitPack, mitigation: Mitigation) -> int:
        """Return the number of one- and two-qubit gates in a submitted circuit of `pack`, including twirls."""
        size = self._measure_circuit_size(pack, mitigation)
        return size.one_qubit_gates + size.two_qubit_gates

    def _has_optimizing_compiler(self) -> bool:
        """Return whether IonQ optimises circuits for this backend: it is noisy, and its gate set is not native."""
        is_noiseless = self.is_simulator and self.backend.options.noise_model == "ideal"
        return self.backend.gateset() != "native" and not is_noiseless

    def is_free(self) -> bool:
        """Return whether this is IonQ's simulator, which is not billed."""
        return self.is_simulator

    def _quote_circuit(self, size: _CircuitSize, shots: int) -> float:
        """Return IonQ's price for `shots` of one circuit with the gate and qubit counts `size`, from its API or from a
        cache of earlier quotes.
        """
        is_disabled = getattr(self.backend.options.get("error_mitigation"), "name", None) == "NO_DEBIASING"
        uses_debiasing = shots >= _MIN_DEBIASING_SHOTS and not is_disabled
        prices = _PRICE_CACHE.setdefault(self.backend.client, {})
        key = self.name, size, shots, uses_debiasing
        if key not in prices:
            estimate = self.backend.client.estimate_job(
                backend=self.name,
                oneq_gates=size.one_qubit_gates,
                twoq_gates=size.two_qubit_gates,
                qubits=size.qubits,
                shots=shots,
                error_mitigation=uses_debiasing,
            )
            prices[key] = _parse_price(estimate.to_dict())
        return prices[key]

    def quote_charge(self, job: Sequence[PubSpec], shots: int, copy_count: int, mitigation: Mitigation) -> float | None:
        """Return IonQ's price for `job`, or None for its free simulator or if the price request fails.

        Each circuit is submitted `copy_count` times with `shots` each. Each submission is priced as a separate job,
        which is an upper bound whether the minimum price applies to a job or to a circuit.
        """
        if self.is_free():
            return None
        charge = 0.0
        for pack, start, stop in job:
            size = self._measure_circuit_size(pack, mitigation)
            try:
                charge += (stop - start) * copy_count * self._quote_circuit(size, shots)
            except Exception:  # Without a quote, a Device with max_cost raises. One with max_shots can still run.
                return None
        return charge

    def _run_circuits(self, circuits: list[QuantumCircuit], options: JobOptions) -> Any:
        """Submit `circuits` as one job named `options.tag`, without the client's automatic retries."""
        # The client repeats a POST after HTTP 5xx, and each repeat can create another billed job. A copy of the
        # backend submits without that decorator.
        client = copy.copy(self.backend.client)
        client.submit_job = partial(inspect.unwrap(type(client).submit_job), client)
        backend = copy.copy(self.backend)
        backend._client = client
        # The client accepts a circuit with a reset only if it is not in a list.
        return backend.run(circuits if len(circuits) > 1 else circuits[0], shots=options.shots, name=options.tag)
