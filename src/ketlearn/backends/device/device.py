"""A Qiskit backend as a ketlearn backend."""

import copy
import os
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from ketlearn.arrays import Floats
from ketlearn.backends.device.cost import FREE_PLAN_SECONDS, Cost
from ketlearn.backends.device.experiments.experiment import Experiment, restore_v1_experiments
from ketlearn.backends.device.experiments.layout import get_chip
from ketlearn.backends.device.experiments.mitigation import UNSAVED_PASS_MANAGER, Mitigation
from ketlearn.backends.device.experiments.workload import Workload
from ketlearn.backends.device.jobs.backend_description import ignore_attribute_changes
from ketlearn.backends.device.jobs.journal import JobRecord, Journal, get_default_path, open_journal
from ketlearn.backends.device.jobs.keys import Call
from ketlearn.backends.device.jobs.measurement_registry import (
    MeasurementKey,
    MeasurementRegistry,
    contains_0_1_call,
    store_key,
)
from ketlearn.backends.device.jobs.operations import Allocation, get_operation_name, track_operation
from ketlearn.backends.device.jobs.submission import JobSubmission, assemble_results
from ketlearn.backends.device.jobs.usage_ledger import UsageLedger
from ketlearn.backends.device.measurement_backend import CostAccumulator, MeasurementBackend, require_result_memory
from ketlearn.backends.device.providers.base import ProviderAdapter, get_backend_name
from ketlearn.backends.device.providers.registry import create_adapter
from ketlearn.backends.device.spending_limits import SpendingLimits, check_max_cost, check_rates
from ketlearn.noise.calibration import DeviceNoise
from ketlearn.seeds import check_seed
from ketlearn.validation import check_count, check_number, check_shots, is_auto

_DEFAULT_MAX_SHOTS = 10_000_000
# A simulator holds a packed circuit as one state, at a cost that grows fourfold with each noisy qubit.
_SIMULATED_WIDTH = 6


class Device(MeasurementBackend):
    """Runs circuits on a Qiskit backend, real or local.

    Unless the provider states that the backend is free, no job is sent until you set `max_cost`, or a limit in the
    unit that is billed: `max_seconds` on IBM, `max_shots` on Braket and IonQ. The `ResourceError` has the estimate.

    Parameters
    ----------
    backend : BackendV2
        Never copied or saved. A loaded model holds its name, and refuses to run until `load` is given a backend.
    shots : "auto" or int, default="auto"
        For each circuit. With "auto", an estimator chooses the fewest that score as well on the device's twin, within
        the budget, and anything else takes 4,096. Shots above a provider's limit are split among circuit copies.
    journal : "auto", path or None, default="auto"
        Records jobs and results, so that a rerun or a retry pays for nothing twice. "auto" is a file in the user's
        state directory on a real device, and none on a local one. Results from it come with a `ReplayWarning`.
    max_shots : "auto", int or None, default="auto"
        The most that this Device and its clones may send, over all calls. "auto" is ten million on a real device,
        and no limit on a local one.
    random_state : int, RandomState, Generator or None, default=0
        Each call is an independent measurement. The seed identifies them, so a new Device with the same seed finds
        them in the journal, or draws the same on a local backend. With None, only an interrupted call is found again.
    qubits : list of int, optional
        The physical qubit of each of the model's qubits. By default, working ones are chosen.
    mitigate : bool, "readout" or "zne", default=False
        True or "readout" undoes the readout errors that the calibration reports. "zne" also extrapolates to zero gate
        noise, for three times the circuits, except in a reservoir. Both increase the shot variance.
    max_width : "auto" or int, default="auto"
        Small circuits are packed side by side up to this many qubits. "auto" is the whole chip, or 6 on a simulator.
    window : "auto" or int, default="auto"
        A reservoir's circuit starts afresh at most this many steps before the output that it reads. "auto" is 200,
        unless an estimator that chooses the shots finds that the reservoir forgets sooner.
    max_seconds : "auto", float or None, default="auto"
        The most device time that this Device and its clones may take, over all calls. "auto" is 600 on a real device,
        and no limit on a local one.
    sampler_options : dict or SamplerOptions, optional
        IBM's options for `twirling`, `dynamical_decoupling`, `execution` and `environment`. Those that would change a
        job's shots or time unseen are errors. Elsewhere, gates are twirled and waits filled by Qiskit's passes.
    pass_manager : qiskit.transpiler.PassManager, optional
        With a layout stage it transpiles each circuit, and otherwise it follows ketlearn's transpiling. It is built
        for one backend, so it is not saved: the loaded Device raises ValueError until it is given one again.
    fisher_protocol : "auto", "pairwise" or "amplitudes", default="auto"
        A Fisher kernel is measured for each pair of rows, or row by row. "auto" is row by row, unless a light cone
        has more than eight qubits.
    shadows : bool, default=True
        Measure expectation values by classical shadows, where that takes fewer shots than fixed bases.
    max_cost : float, optional
        The most that this Device and its clones may spend, over all calls, in the provider's currency. Failed jobs
        count, unless they are known to be unbilled. `math.inf` allows any amount.
    price : dict, optional
        Your rates, as the arguments of `Cost.price`, such as `{"per_second": 1.6}`. `max_cost` needs them where the
        provider's API gives no price, as on IBM. Where it gives one, the higher amount counts.

    Attributes
    ----------
    spent : Cost
        What this Device and its clones have sent in this process, less the jobs known to be free. Its seconds are
        the service's own where it reports them, and estimates otherwise.

    Examples
    --------
    >>> import numpy as np
    >>> from qiskit.providers.fake_provider import GenericBackendV2
    >>> from ketlearn.feature_maps import ProductMap
    >>> device = Device(GenericBackendV2(3, noise_info=False), shots=100)
    >>> device.overlaps(ProductMap().encode(np.array([[0.0], [np.pi / 2]])))
    array([[1., 0.],
           [0., 1.]])
    >>> device.spent.shots
    300
    """

    def __init__(
        self,
        backend: Any,
        shots: int | str = "auto",
        journal: str | os.PathLike[str] | None = "auto",
        max_shots: int | str | None = "auto",
        random_state: Any = 0,
        *,
        qubits: Sequence[int] | None = None,
        mitigate: bool | str = False,
        max_width: int | str = "auto",
        window: int | str = "auto",
        max_seconds: float | str | None = "auto",
        sampler_options: Any = None,
        pass_manager: Any = None,
        fisher_protocol: str = "auto",
        shadows: bool = True,
        max_cost: float | None = None,
        price: Mapping[str, float] | None = None,
    ) -> None:
        self.backend = backend
        self.shots = shots
        self.journal = journal
        self.max_shots = max_shots
        self.random_state = random_state
        self.qubits = qubits
        self.mitigate = mitigate
        self.max_width = max_width
        self.window = window
        self.max_seconds = max_seconds
        self.sampler_options = sampler_options
        self.pass_manager = pass_manager
        self.fisher_protocol = fisher_protocol
        self.shadows = shadows
        self.max_cost = max_cost
        self.price = price

    @cached_property
    def account(self) -> UsageLedger:
        """The ledger of the cost of each submitted device job, which this Device shares with its clones."""
        return UsageLedger()

    @property
    def spent(self) -> Cost:
        """The total `Cost` of the jobs that this Device and its clones have submitted in this process."""
        return self.account.spent

    @property
    def name(self) -> str:
        """The name of `backend`."""
        return get_backend_name(self.backend)

    @property
    def budget(self) -> int | None:
        """The limit on the total number of shots: `max_shots`, with "auto" resolved. None means no limit."""
        if is_auto(self.max_shots):
            return None if create_adapter(self.backend).is_local else _DEFAULT_MAX_SHOTS
        return None if self.max_shots is None else check_count('max_shots ("auto", None or a count)', self.max_shots, 0)

    @property
    def time_budget(self) -> float | None:
        """The limit on the total device time, in seconds: `max_seconds`, with "auto" resolved. None means no limit."""
        if is_auto(self.max_seconds):
            return None if create_adapter(self.backend).is_local else FREE_PLAN_SECONDS
        name = 'max_seconds ("auto", None or a number)'
        return None if self.max_seconds is None else check_number(name, self.max_seconds, low=0)

    @property
    def has_budget(self) -> bool:
        """Whether a device job can raise ResourceError for its cost: a limit on shots, time or money is set, or the
        backend is billed and needs such a limit.
        """
        limits = self.budget, self.time_budget, self.max_cost
        if any(limit is not None for limit in limits):
            return True
        return not self._get_spending_limits(create_adapter(self.backend)).is_authorized()

    @property
    def min_shots(self) -> int:
        """The fewest shots that the provider accepts for a circuit."""
        return create_adapter(self.backend).min_shots

    @property
    def remaining_charge(self) -> float:
        """The amount of `max_cost` that is neither spent nor reserved for device jobs, in the provider's currency. It
        is infinite if `max_cost` is None.
        """
        return self._get_spending_limits(create_adapter(self.backend)).get_remaining_budget()[2]

    def _get_spending_limits(self, adapter: ProviderAdapter) -> SpendingLimits:
        """Return this Device's validated limits on shots, seconds and money, with its `price` rates, for the provider
        `adapter`.
        """
        max_cost = check_max_cost(self.max_cost)
        settings = {"shots": self.max_shots, "seconds": self.max_seconds}
        user_units = {unit for unit, limit in settings.items() if limit is not None and not is_auto(limit)}
        if adapter.billing_unit is not None:
            has_user_limit = adapter.billing_unit in user_units
        else:  # Only the user knows how this backend is billed. Removing both limits states that it is free.
            has_user_limit = bool(user_units) or (self.max_shots is None and self.max_seconds is None)
        return SpendingLimits(
            adapter,
            self.account,
            max_shots=self.budget,
            max_seconds=self.time_budget,
            max_cost=max_cost,
            rates=check_rates(self.price),
            has_user_limit=has_user_limit or max_cost is not None,
        )

    def left(self) -> tuple[float, float]:
        """Return the remaining budget: the device seconds and the shots that are neither spent nor reserved for device
        jobs.

        Returns
        -------
        seconds, shots : float
            What may still be sent. Either is infinite if it has no limit.
        """
        seconds, shots, _ = self._get_spending_limits(create_adapter(self.backend)).get_remaining_budget()
        return seconds, shots

    @property
    def journal_path(self) -> Path | None:
        """The path of the file that records jobs and results: `journal`, with "auto" resolved. None means no file."""
        if is_auto(self.journal):
            return None if create_adapter(self.backend).is_local else get_default_path()
        if self.journal is not None and not isinstance(self.journal, str | os.PathLike):
            raise ValueError(f'journal must be "auto", a path or None, not {self.journal!r}.')
        return None if self.journal is None else Path(self.journal).expanduser()

    def __sklearn_clone__(self) -> Self:
        cloned = type(self)(**self.get_params(deep=False))
        cloned.account = self.account
        return cloned

    __copy__ = __sklearn_clone__

    def __getstate__(self) -> dict[str, Any]:
        """Return the parameters, with a real device's name in place of its handle, which holds credentials."""
        is_local = create_adapter(self.backend).is_local
        return {**self.get_params(deep=False), "backend": self.backend if is_local else self.name}

    def detached(self, backend: Any = None) -> Device:
        """Return a copy of this Device to save with a model: without its journal path, spending limits or pass manager.

        Parameters
        ----------
        backend : BackendV2, optional
            The backend of the copy. By default it has only this one's name, and cannot run.

        Returns
        -------
        Device
            The copy. If this Device has a `pass_manager`, the copy raises ValueError until it is given one too.
        """
        settings = {**self.get_params(deep=False), "journal": "auto", "max_shots": "auto", "max_seconds": "auto"}
        settings["sampler_options"] = Mitigation.from_params(self.mitigate, self.sampler_options, None).options or None
        settings["pass_manager"] = None if self.pass_manager is None else UNSAVED_PASS_MANAGER
        settings |= {"max_cost": None, "price": None}
        return Device(**{**settings, "backend": self.name if backend is None else backend})

    def _create_checked_adapter(self) -> ProviderAdapter:
        """Return the provider adapter of `backend`. Raise ValueError if any parameter of this Device is invalid, or if
        `backend` is only a name, as after loading.
        """
        if isinstance(self.backend, str):
            raise ValueError(
                f"This Device holds only the name {self.backend!r}, as a saved or pickled one does. Load it with "
                "ketlearn.load(path, backend=...), giving a Qiskit backend or Simulator(); in a search, use n_jobs=1."
            )
        adapter = create_adapter(self.backend)
        _ = adapter.calibration, self._get_spending_limits(adapter), self.journal_path
        shots = check_shots("shots", self.n_shots)
        if shots < adapter.min_shots and not is_auto(self.shots):
            raise ValueError(f"shots={shots} is below the minimum of {self.name}, {adapter.min_shots} for a circuit.")
        adapter.check_options(self.mitigation)
        self._check_settings()
        check_seed(self.random_state)
        return adapter

    def _resolve_max_width(self, adapter: ProviderAdapter) -> int:
        """Return the maximum qubit count of a circuit that packs smaller circuits side by side: `max_width` with "auto"
        resolved, at most the connected qubits of `adapter`'s chip.
        """
        chip_width = get_chip(adapter.get_transpilation_target()).max_connected_qubits
        if is_auto(self.max_width):
            return min(chip_width, _SIMULATED_WIDTH) if adapter.is_simulator else chip_width
        return min(chip_width, check_count('max_width ("auto" or a count)', self.max_width))

    def calibration(self) -> DeviceNoise:
        """Return the backend's calibration (error rates, gate times and limits), which is used to select physical
        qubits.

        Returns
        -------
        DeviceNoise
            The backend's calibration.
        """
        return self._create_checked_adapter().get_transpilation_target()

    def width(self) -> int:
        return self._resolve_max_width(self._create_checked_adapter())

    def abandon(self, tag: str) -> None:
        """Delete the unfinished job `tag` from the journal, so that the next run submits its circuits again.

        Failed jobs of the same device call (one request for measurements) are deleted too. Nothing is cancelled at the
        provider.

        Parameters
        ----------
        tag : str
            As the error gave it.
        """
        with open_journal(self.journal_path) as journal:
            journal.require_unfinished_job(tag)
            for abandoned_tag in {tag, *journal.list_failed_tags(tag)}:
                journal.delete_unfinished_job(abandoned_tag)

    def link(self, tag: str, job_id: str) -> None:
        """Record the ID of a job that the provider accepted without a response, so that its results can be fetched.

        Parameters
        ----------
        tag : str
            As the error gave it.
        job_id : str
            From the provider's own list of jobs.
        """
        with open_journal(self.journal_path) as journal:
            journal.require_unfinished_job(tag)
            journal.store_job_id(tag, str(job_id))

    def _build_workload(self, adapter: ProviderAdapter, experiments: Sequence[Experiment]) -> Workload:
        """Return a Workload, which transpiles `experiments` and packs them into device jobs for `adapter`'s backend,
        with this Device's shots, qubits and error mitigation.
        """
        settings = self.qubits, int(self.n_shots), self._resolve_max_width(adapter), self.mitigation
        return Workload(experiments, adapter.get_transpilation_target(), *settings, adapter)

    def _describe_call(self, adapter: ProviderAdapter, workload: Workload) -> Call:
        """Return the circuits, backend identity and settings that determine the results of `workload`, from which their
        key in the job journal is computed.
        """
        sampler_options = {
            group: values for group, values in workload.mitigation.options.items() if group != "environment"
        }
        return Call(
            experiments=workload.experiments,
            backend_identity=adapter.get_identity(),
            backend_variant=None if self.journal_path is None else adapter.get_variant(),
            shots=int(self.n_shots),
            qubits=workload.pinned,
            mitigates_readout=workload.mitigation.corrects_readout,
            sampler_options=sampler_options,
            transpiled_blocks=None if workload.mitigation.pass_manager is None else workload.list_native_blocks(),
        )

    def _allocate_key(
        self, adapter: ProviderAdapter, workload: Workload, registry: MeasurementRegistry, journal: Journal
    ) -> tuple[MeasurementKey, Workload]:
        """Return the key under which the job journal stores the next measurement of `workload`, and the workload to
        run.

        The returned workload is `workload` or, if the key is from journal format 1, the same experiments as that format
        built them. The allocation is recorded in `registry`, so that a repeated measurement gets another key.
        """

        def is_complete(records: Sequence[JobRecord]) -> bool:
            """Return whether the journal's job `records` contain every result of `workload`."""
            return assemble_results(workload, records) is not None

        call, v1_call, v1_workload = self._describe_call(adapter, workload), None, workload
        if journal.is_migrated:
            v1_call, v1_experiments = call, restore_v1_experiments(workload.experiments)
            if v1_experiments is not workload.experiments:
                v1_workload = self._build_workload(adapter, v1_experiments)
                v1_call = self._describe_call(adapter, v1_workload)
        key = registry.allocate_key(call, v1_call, self.random_state, get_operation_name(), journal, is_complete)
        return key, v1_workload if key.is_v1 else workload

    def _contains_0_1_call(self, experiments: Sequence[Experiment]) -> bool:
        """Return whether the job journal has device jobs for `experiments` that ketlearn 0.1 recorded, and that
        `measure` would reuse.
        """
        path, mitigation = self.journal_path, self.mitigation
        if path is None or not path.exists() or mitigation != Mitigation(mitigation.corrects_readout):
            return False
        adapter = self._create_checked_adapter()
        with open_journal(path) as journal:
            if not journal.is_migrated:
                return False
            call = self._describe_call(adapter, self._build_workload(adapter, experiments))
            v1_call = call._replace(experiments=restore_v1_experiments(experiments))
            return contains_0_1_call(journal, call, v1_call, self.random_state)

    def quote(self, experiments: Sequence[Experiment]) -> Cost:
        adapter = self._create_checked_adapter()
        workload, limits = self._build_workload(adapter, experiments), self._get_spending_limits(adapter)
        return sum((limits.estimate_job_cost(workload, job) for job in workload.plan_jobs()), Cost())

    def holds(self, experiments: Sequence[Experiment], tally: CostAccumulator) -> bool:
        """Return whether the job journal already has a device job that `measure(experiments)` would reuse if it ran
        next.

        Nothing is sent or changed. Each repetition of a measurement has its own journal key, so the answer depends on
        the measurements that were made before, and on those that a dry run has counted in `tally`.

        Parameters
        ----------
        experiments : sequence of Experiment
            The call's measurement circuits, with the rows of data that they run on.
        tally : CostAccumulator
            The calls that are taken to come before it.

        Returns
        -------
        bool
            True if some of it was already sent.
        """
        adapter, ledger = self._create_checked_adapter(), self.account
        with open_journal(self.journal_path) as journal, ledger.lock:
            registry = tally.registries.get(ledger, ledger.measurement_registry).copy_for_dry_run()
            device_copy = copy.copy(self).set_params(random_state=copy.deepcopy(self.random_state))
            key, _ = device_copy._allocate_key(adapter, self._build_workload(adapter, experiments), registry, journal)
            return bool(journal.get_jobs(key.call))

    def rehearse(self, experiments: Sequence[Experiment], tally: CostAccumulator) -> list[Floats] | None:
        adapter, ledger, path = self._create_checked_adapter(), self.account, self.journal_path
        workload = self._build_workload(adapter, experiments)
        with open_journal(path if path and path.exists() else None) as journal, ledger.lock:
            if ledger not in tally.registries:
                tally.registries[ledger], tally.costs[ledger] = ledger.measurement_registry.copy_for_dry_run(), Cost()
            key, workload = self._allocate_key(adapter, workload, tally.registries[ledger], journal)
            records = journal.get_jobs(key.call)
        completed_pubs = [pub for record in records for pub in record.pubs]
        limits, earlier_cost = self._get_spending_limits(adapter), tally.costs[ledger]
        if tally.enforces_budget:  # Before transpiling, which the count of shots does not need.
            limits.check_shot_limit(
                earlier_cost.shots + workload.count_pending(completed_pubs).shots, "In a dry run, this"
            )
        job_costs = [limits.estimate_job_cost(workload, job) for job in workload.plan_jobs(completed_pubs)]
        if tally.enforces_budget:
            limits.check_jobs(job_costs, earlier_cost, "In a dry run, this")
        cost = sum(job_costs, Cost())
        tally.costs[ledger] += cost
        tally.cost += cost
        return assemble_results(workload, records)

    def measure(self, experiments: Sequence[Experiment]) -> list[Floats]:
        adapter, ledger, path = self._create_checked_adapter(), self.account, self.journal_path
        workload = self._build_workload(adapter, experiments)
        with (
            track_operation("measure", [self.random_state]) as operation,
            open_journal(path) as journal,
            ignore_attribute_changes(adapter.backend),
        ):
            with ledger.lock, journal.acquire_lock():
                registry, is_seeded = ledger.measurement_registry, self.random_state is not None
                key, workload = self._allocate_key(adapter, workload, registry, journal)
                operation.allocations.append(Allocation(key, registry, ledger.lock, None if is_seeded else path))
                store_key(journal, key, is_seeded)
                submission = JobSubmission(adapter, workload, key, ledger, journal)
                if records := submission.recover_jobs():
                    operation.replay_dates[self.name, path] += [record.created for record in records]
                completed_pubs = [pub for record in records for pub in record.pubs]
                limits = self._get_spending_limits(adapter)
                limits.check_shot_limit(workload.count_pending(completed_pubs).shots)
                require_result_memory(experiments)
                jobs = workload.plan_jobs(completed_pubs)
                job_costs = [limits.estimate_job_cost(workload, job) for job in jobs]
                ledger.update_bills()
                for index, (job, cost) in enumerate(zip(jobs, job_costs, strict=True)):
                    reservation = limits.check_jobs(job_costs[index:])  # A bill may arrive between two jobs.
                    timeout_seconds = limits.compute_timeout(cost, reservation)
                    submission.submit_job(job, cost, timeout_seconds, limits.price_per_second)
            return submission.fetch_results()
