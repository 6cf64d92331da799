"""Select what to run on a device: the cheapest option, within its budget, that scores as well as any on its twin."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from sklearn.base import clone

from ketlearn.arrays import Floats
from ketlearn.backends.capabilities import exact_simulator
from ketlearn.backends.device.cost import DEFAULT_SHOTS, FREE_PLAN_SECONDS, Cost
from ketlearn.backends.device.device import Device
from ketlearn.backends.device.measurement_backend import CostAccumulator, MeasurementBackend
from ketlearn.backends.device.planning.auto_settings import has_auto_shots, resolve_auto_settings
from ketlearn.backends.device.planning.dry_run import DryRun, record_requests
from ketlearn.backends.device.planning.tie_tolerance import LossTarget, ScoredOption, SearchResult, search_cheapest_tie
from ketlearn.backends.device.twin import Twin
from ketlearn.errors import ResourceError, suppress_diagnostic_warnings

_SHOT_COUNTS = [2**power for power in range(3, 17)]
# A fit leaves the rest of the budget to predictions, and to jobs that overrun their estimates.
_FIT_BUDGET_FRACTION = 2 / 3
# With no budget, work too large for the free plan may take this many times its minimum cost.
_UNBUDGETED_FACTOR = 8
# A loss is averaged over repeated samples of the shots, until they cover about _SCORED_ROW_COUNT rows.
_SCORED_ROW_COUNT = 1200
_MAX_REPEAT_COUNT = 4
_PARAMS_SHARED_WITH_TWIN = ("qubits", "mitigate", "sampler_options", "pass_manager", "fisher_protocol", "shadows")


class Trial(NamedTuple):
    """One way to run a model that was scored for a `Plan`.

    Attributes
    ----------
    design : str
        What runs, such as a kernel and its landmarks.
    shots : int or None
        For each circuit. None on a twin that gives exact means.
    cost : Cost
        Of the fit.
    loss : float or None
        In validation, on the device's twin. None if the circuit cannot be simulated.

    Examples
    --------
    >>> Trial("projected kernel", 128, Cost(seconds=16.0), 0.03).cost.seconds
    16.0
    """

    design: str
    shots: int | None
    cost: Cost
    loss: float | None


class Plan(NamedTuple):
    """What a model chose for its device. A fitted model holds it as `plan_`.

    Attributes
    ----------
    design, shots, cost, loss
        Those of the chosen `Trial`.
    exact_loss : float or None
        The best model's loss in the same validation, on the exact simulator.
    ties : bool
        Whether the best trial is within chance of `exact_loss`. The choice is the cheapest that ties with that trial.
    window : int or None
        For a reservoir that forgets in under 200 steps, the steps that each circuit runs.
    trials : tuple of Trial
        All that was scored, cheapest first.
    kernel_variant : {"given", "tuned", "rescaled", "shot_robust"} or None
        For a kernel model: the user's kernel, the search's result, that result at a larger input scale, or a default
        projected kernel that needs few shots.

    Examples
    --------
    >>> from qiskit.providers.fake_provider import GenericBackendV2
    >>> from sklearn.datasets import load_iris
    >>> from ketlearn.kernels import QSVC
    >>> twin = Twin(GenericBackendV2(12, seed=0), "auto", max_seconds=60)
    >>> QSVC(backend=twin).fit(*load_iris(return_X_y=True)).plan_.cost.seconds < 60
    True
    """

    design: str
    shots: int | None
    cost: Cost
    loss: float | None
    exact_loss: float | None
    ties: bool
    window: int | None
    trials: tuple[Trial, ...]
    kernel_variant: str | None = None


class Candidate(NamedTuple):
    """One way to build a model, with its shot count left open."""

    name: str
    model: Any
    """Whatever the caller needs to build it."""
    make_requests: Callable[[Any], Any]
    """Makes the fit's requests of a backend. A journal is searched for the first of them."""
    count_cost: Callable[[MeasurementBackend], Cost]
    compute_loss: Callable[[Any], float] | None
    """In validation, on a backend. None if the circuit cannot be simulated."""
    min_shots: int | None = _SHOT_COUNTS[0]
    """Fewer are tried only if the budget allows no more. With None, it is selected only if a journal holds it."""
    window: int | None = None
    is_twin_feasible: bool = True
    """If False, its gate noise takes too long to simulate, and it is scored with shot noise alone."""


class _Option(NamedTuple):
    """A candidate at one shot count."""

    candidate: Candidate
    shots: int | None
    cost: Cost


class _Budget(NamedTuple):
    """What a device may still use. An amount without a limit is infinite."""

    seconds: float
    shots: float = math.inf
    charge: float = math.inf
    rounding_seconds: float = 0.0
    """The most that a provider adds to each job's time by rounding it up."""

    def can_afford(self, cost: Cost, fraction: float) -> bool:
        """Return whether `cost` uses at most `fraction` of the remaining seconds, shots and money, and its time still
        fits after the provider's rounding.
        """
        return (
            cost.seconds <= fraction * self.seconds
            and cost.seconds + cost.jobs * self.rounding_seconds <= self.seconds
            and cost.shots <= fraction * self.shots
            and (cost.charge or 0.0) <= fraction * self.charge
        )


def _unwrap_dry_run(device: MeasurementBackend) -> MeasurementBackend:
    """Return the device whose work `device` counts if it is a DryRun, or else `device` itself."""
    return _unwrap_dry_run(device.costed) if isinstance(device, DryRun) else device


def make_surrogate_backend(
    device: MeasurementBackend, shots: int | None, seed: int = 0, with_gate_noise: bool = True
) -> Any:
    """Return a simulation of `device` with `shots` and `seed`: a Twin with its calibrated noise or, if
    `with_gate_noise` is False or `device` has no calibration, a Simulator without gate noise.
    """
    device = _unwrap_dry_run(device)
    if with_gate_noise and isinstance(device, Twin):
        return clone(device).set_params(shots=shots, random_state=seed)
    if with_gate_noise and isinstance(device, Device):
        shared_params = {name: getattr(device, name) for name in _PARAMS_SHARED_WITH_TWIN}
        return Twin(device.calibration(), shots, random_state=seed, **shared_params)
    return exact_simulator(device).set_params(shots=shots, random_state=seed)


def estimate_required_shots(expectation_values: Floats, noise_fraction: float) -> int:
    """Return the smallest power of two of shots, from 8 to 65,536, at which the shot variance of the (rows, Pauli
    strings) `expectation_values` is at most `noise_fraction` of their variance between rows.
    """
    shot_variance = np.mean(1 - expectation_values**2)
    shots = shot_variance / max(noise_fraction * expectation_values.var(axis=0).mean(), 1e-12)
    return int(2 ** np.ceil(np.log2(np.clip(shots, _SHOT_COUNTS[0], _SHOT_COUNTS[-1]))))


def _list_shot_counts(device: MeasurementBackend) -> list[Any]:
    """Return the shot counts to try on `device`, ascending: only `device.shots`, unless that is "auto"."""
    if not has_auto_shots(device):
        return [device.shots]
    provider_minimum = getattr(_unwrap_dry_run(device), "min_shots", 1)
    return [shots for shots in _SHOT_COUNTS if shots >= provider_minimum]


def _get_cost_accumulator(device: MeasurementBackend) -> CostAccumulator:
    """Return the costs that `device` has counted if it is a DryRun, and otherwise an empty accumulator."""
    return device.accumulator if isinstance(device, DryRun) else CostAccumulator()


def _get_remaining_budget(device: MeasurementBackend) -> _Budget:
    """Return the seconds, shots and money that `device` may still use, less the costs counted if it is a DryRun."""
    real_device = _unwrap_dry_run(device)
    if not isinstance(real_device, Device):
        return _Budget(math.inf if real_device.time_budget is None else real_device.time_budget)
    seconds, shots = real_device.left()
    counted = _get_cost_accumulator(device).costs.get(real_device.account, Cost())
    charge = real_device.remaining_charge - (counted.charge or 0.0)
    return _Budget(seconds - counted.seconds, shots - counted.shots, charge, rounding_seconds=1.0)


def _make_option(device: MeasurementBackend, candidate: Candidate, shots: int | None) -> _Option:
    """Return the model variant `candidate`, `shots`, and the cost of running it on `device` with those shots."""
    resolved_device = resolve_auto_settings(_unwrap_dry_run(device), shots, candidate.window)
    return _Option(candidate, shots, candidate.count_cost(resolved_device))


def _list_journaled_options(device: MeasurementBackend, candidates: Sequence[Candidate]) -> list[_Option]:
    """Return each (model variant among `candidates`, shots, cost) whose first measurement already has device jobs in
    the job journal of `device`.
    """
    real_device = _unwrap_dry_run(device)
    if not isinstance(real_device, Device) or real_device.journal_path is None or not real_device.journal_path.exists():
        return []
    options = []
    for candidate in candidates:
        for shots in _list_shot_counts(device):
            resolved_device = resolve_auto_settings(real_device, shots, candidate.window)
            requests = record_requests(resolved_device, candidate.make_requests, max_count=1)
            if requests and resolved_device.holds(requests[0].experiments, _get_cost_accumulator(device)):
                options.append(_make_option(device, candidate, shots))
    return options


def _list_options_within(
    device: MeasurementBackend, candidate: Candidate, budget: _Budget, fraction: float
) -> list[_Option]:
    """Return the (candidate, shots, cost) options for `candidate` that cost at most `fraction` of `budget`.

    Shot counts below `candidate.min_shots` are omitted, except for the largest if no other is affordable. A candidate
    that cannot be simulated gets one option: the most shots up to DEFAULT_SHOTS, or else the fewest.
    """
    options = []
    for shots in _list_shot_counts(device):
        try:
            option = _make_option(device, candidate, shots)
        except ResourceError:  # No job can hold this many shots.
            break
        if not budget.can_afford(option.cost, fraction):
            break
        options.append(option)
    if candidate.compute_loss is None:
        return [option for option in options if (option.shots or 0) <= DEFAULT_SHOTS][-1:] or options[:1]
    return [option for option in options if (option.shots or 0) >= (candidate.min_shots or 0)] or options[-1:]


def _list_affordable_options(device: MeasurementBackend, candidates: Sequence[Candidate]) -> list[_Option]:
    """Return the (candidate, shots, cost) options within the budget of `device` or, if none is, only the cheapest."""
    minimal_options, errors = [], []
    fewest_shots = _list_shot_counts(device)[0]
    for candidate in candidates:
        shots = max(candidate.min_shots or 0, fewest_shots) if has_auto_shots(device) else fewest_shots
        try:
            minimal_options.append(_make_option(device, candidate, shots))
        except ResourceError as error:  # This candidate is too wide for the chip, and another may fit.
            errors.append(error)
    if not minimal_options:
        raise errors[0]
    cheapest = min(minimal_options, key=lambda option: option.cost.seconds)
    budget_fraction = _unwrap_dry_run(device).budget_fraction
    budget = _get_remaining_budget(device)
    if budget.seconds == math.inf:
        seconds = max(FREE_PLAN_SECONDS, _UNBUDGETED_FACTOR * cheapest.cost.seconds / budget_fraction)
        budget = budget._replace(seconds=seconds)
    for fraction in (_FIT_BUDGET_FRACTION * budget_fraction, budget_fraction):
        options = []
        for candidate, _, _ in minimal_options:
            options += _list_options_within(device, candidate, budget, fraction)
        if options:
            return options
    return [_make_option(device, cheapest.candidate, fewest_shots)]


def _compute_option_loss(device: MeasurementBackend, row_count: int, option: _Option) -> float:
    """Return the validation loss of `option`, a model variant and shot count, on a simulation of `device`.

    The loss is averaged over seeds, with more seeds for a smaller `row_count` of validation rows. Gate noise is omitted
    if it cannot be simulated.
    """
    compute_loss = option.candidate.compute_loss
    assert compute_loss is not None
    repeat_count = min(_MAX_REPEAT_COUNT, math.ceil(_SCORED_ROW_COUNT / row_count)) if option.shots else 1

    def compute_mean_loss(with_gate_noise: bool) -> float:
        backends = (make_surrogate_backend(device, option.shots, seed, with_gate_noise) for seed in range(repeat_count))
        return float(np.mean([compute_loss(backend) for backend in backends]))

    try:
        return compute_mean_loss(option.candidate.is_twin_feasible)
    except ResourceError:
        return compute_mean_loss(with_gate_noise=False)


def _score_options(
    device: MeasurementBackend, options: Sequence[_Option], target: LossTarget, row_count: int
) -> SearchResult[_Option]:
    """Compute the validation losses of `options`, cheapest first, until one is within the tolerance of `target`.

    An option is a model variant and a shot count, and is scored on a simulation of `device`. A variant's larger shot
    counts are skipped if even infinite shots would not beat the best loss so far by more than the tolerance.
    """
    compute_loss = partial(_compute_option_loss, device, row_count)
    infinite_shot_losses: dict[str, float] = {}

    def is_worth_scoring(option: _Option, trials: list[ScoredOption[_Option]]) -> bool:
        name = option.candidate.name
        if all(trial.option.candidate.name != name for trial in trials):
            return True
        if name not in infinite_shot_losses:
            infinite_shot_losses[name] = compute_loss(option._replace(shots=None))
        best_loss = min(trial.loss for trial in trials)
        return infinite_shot_losses[name] < best_loss - target.tolerance.compute_tolerance(best_loss)

    sorted_options = sorted(options, key=lambda option: option.cost.seconds)
    with suppress_diagnostic_warnings():
        return search_cheapest_tie(sorted_options, compute_loss, target, is_worth_scoring)


def _check_simulated_budget(device: MeasurementBackend, cost: Cost) -> None:
    """Raise ResourceError if `cost` exceeds the `max_seconds` of a twin or nominal device, which no dry run checks."""
    if not device.has_budget and device.time_budget is not None and cost.seconds > device.time_budget:
        raise ResourceError(
            f"The cheapest way to fit this needs {cost.seconds:,.1f} seconds on {device.name}, and the budget is "
            f"max_seconds={device.time_budget:g}. Use fewer rows or shots, or raise max_seconds (--device-time)."
        )


def select_candidate(
    device: MeasurementBackend, candidates: Sequence[Candidate], target: LossTarget | None, row_count: int
) -> tuple[Candidate, Plan]:
    """Return which of the model variants `candidates` to run on `device`, and a `Plan` with its shots, cost and loss.

    No job is sent. Affordable variants and shot counts are simulated, cheapest first, until a loss on `row_count`
    validation rows is within the tolerance of `target`. The cheapest that is within the tolerance of the best loss is
    selected. With `target=None` nothing is scored, and the first affordable candidate is selected. Options that the
    device's journal holds take precedence, so that neither a new calibration nor a smaller remaining budget makes a
    rerun pay for another plan.
    """
    options = _list_journaled_options(device, candidates)
    if not options:
        options = _list_affordable_options(device, [candidate for candidate in candidates if candidate.min_shots])
    selected, loss, exact_loss, ties = options[0], None, None, False
    trials: list[Trial] = []
    if target is not None:
        result = _score_options(device, options, target, row_count)
        selected, loss = result.cheapest_near_best
        exact_loss, ties = target.exact_loss, result.tie is not None
        for option, option_loss in result.trials:
            trials.append(Trial(option.candidate.name, option.shots, option.cost, option_loss))
    _check_simulated_budget(_unwrap_dry_run(device), selected.cost)
    candidate, shots, cost = selected
    return candidate, Plan(candidate.name, shots, cost, loss, exact_loss, ties, candidate.window, tuple(trials))
