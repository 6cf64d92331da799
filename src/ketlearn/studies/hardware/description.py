"""The backend of a study's saved model, and the report sections on its hardware cost."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from textwrap import fill
from typing import Any, NamedTuple

import pandas as pd
from sklearn.base import clone

from ketlearn.backends import Backend, Cost, Device, NominalDevice, Plan, Simulator, Twin, as_backend, exact_simulator
from ketlearn.backends.capabilities import get_shot_count
from ketlearn.backends.model_api import (
    DEFAULT_SHOTS,
    TieTolerance,
    apply_plan,
    make_surrogate_backend,
    open_backend,
    parse_rates,
)
from ketlearn.studies.findings import Section
from ketlearn.studies.number_formatting import format_count, format_duration, format_number
from ketlearn.studies.verdict.metrics import REGRESSION, Metric
from ketlearn.validation import check_positive, is_auto

# On few rows a standard error can exceed the verdict's paired margins severalfold, so a reported tie has this bound.
_MAX_TIE_LOSS_FRACTION = 0.02


class ReportPart(NamedTuple):
    """What one topic adds to the findings: a sentence of the verdict, sections, and entries of summary.json."""

    sentence: str
    sections: Sequence[Section]
    summary: dict[str, Any]


class CurvePoint(NamedTuple):
    """A model's held-out score with shot noise, and what training it costs."""

    shots: int
    """For each circuit."""
    cost: Cost
    score: float
    design: str = ""


class Recommendation(NamedTuple):
    """The cheapest device configuration found whose score is within tolerance of the quantum model's."""

    model: str
    point: CurvePoint
    label: str
    """The name of the score."""
    format_score: Callable[[float], str]
    reference: float
    """The quantum model's score on the same rows."""
    ties: bool
    """If False, this is the best configuration within the budget."""
    curve: Sequence[CurvePoint]
    """All evaluated configurations, including `point`."""
    n_sampled: int | None = None
    """The training rows behind the scores, if they are only a sample."""
    has_signal: bool = True
    """If False, `point` does not beat the trivial baseline, and its cost is not quoted."""


def make_tie_tolerance(metric: Metric, row_count: int, trivial_loss: float) -> TieTolerance:
    """Return how far a loss on `row_count` rows may exceed the exactly simulated model's and still count as equal.

    Losses are distances from `metric.perfect`. For regression, the tolerance also depends on `trivial_loss`, the loss
    of predicting the mean.
    """
    if metric.task != REGRESSION:
        return TieTolerance(row_count)
    error_power = 2 if metric.name == "r2" else 1
    return TieTolerance(row_count, trivial_loss, error_power, _MAX_TIE_LOSS_FRACTION)


def parse_device_time(time: Any) -> float:
    """Return `time` in seconds, from a number of seconds or from text such as "90s", "10min" or "1.5h"."""
    match = re.fullmatch(
        r"(\d*\.?\d+)(|s|secs?|seconds?|m|mins?|minutes?|h|hrs?|hours?)", str(time).replace(" ", "").lower()
    )
    if not match:
        raise ValueError(f"--device-time takes a time such as 90s, 10min or 1.5h, not {time!r}.")
    return float(match[1]) * {"m": 60, "h": 3600}.get(match[2][:1], 1)


def limit_device_time(backend: Any, seconds: float) -> Any:
    """Return a clone of a device or twin `backend` limited to at most `seconds`. Other backends are
    returned unchanged.
    """
    if not isinstance(backend, Device | Twin):
        return backend
    current_limit = None if is_auto(backend.max_seconds) else backend.time_budget
    return clone(backend).set_params(max_seconds=seconds if current_limit is None else min(current_limit, seconds))


@dataclass(frozen=True)
class Hardware:
    """A study's backend, with the prices, tolerance and time budget that apply to it."""

    backend: Backend | None = None
    """Runs the saved model. Every search and comparison runs on the exact simulator."""
    rates: Mapping[str, float] = field(default_factory=dict)
    """Arguments of `Cost.price`."""
    tolerance: float | None = None
    """The error allowed in everything that is simulated instead of run on the backend. None means exact."""
    seconds: float | None = None
    """The device time within which a model is recommended."""

    @classmethod
    def from_options(
        cls,
        backend: Any,
        price: str | Sequence[str] = (),
        seed: int = 0,
        tolerance: float | None = None,
        device_time: Any = None,
    ) -> Hardware:
        """Build from `backend` (an instance, a name or None), rates such as "1.6/second", and a time such
        as "10min".
        """
        rates = parse_rates(price if isinstance(price, list | tuple) else [str(price)])
        backend = open_backend(backend, seed=seed) if isinstance(backend, str) else backend
        if isinstance(backend, Device) and backend.price is None and rates:
            backend = clone(backend).set_params(price=rates)
        seconds = None if device_time is None else parse_device_time(device_time)
        backend = backend if seconds is None else limit_device_time(backend, seconds)
        if tolerance is None:
            user_backend = None if backend is None else as_backend(backend)
            return cls(user_backend, rates, exact_simulator(backend).tolerance, seconds)
        backend, tolerance = as_backend(backend), check_positive("tolerance", tolerance)
        if isinstance(backend, Simulator | Twin):
            backend = clone(backend).set_params(tolerance=tolerance)
        return cls(backend, rates, tolerance, seconds)

    @property
    def simulator(self) -> Simulator | None:
        """A noiseless simulator with the approximation `tolerance`, or None if `tolerance` is None."""
        return None if self.tolerance is None else exact_simulator(self.backend).set_params(tolerance=self.tolerance)

    @property
    def is_device(self) -> bool:
        """Whether the backend is a `Device` or a `Twin`."""
        return isinstance(self.backend, Device | Twin)

    @property
    def target_device(self) -> Any:
        """The device that costs are estimated for: the backend if it is one, and otherwise a `NominalDevice`."""
        return self.backend if self.is_device else NominalDevice(get_shot_count(self.backend) or DEFAULT_SHOTS)

    @property
    def auto_shots_device(self) -> Twin | NominalDevice:
        """A simulated substitute for `target_device`, with `shots="auto"` and the full device time budget.

        Fitting a model on the substitute selects a shot count and submits no device job.
        """
        device = self.target_device
        if isinstance(device, Device):
            return make_surrogate_backend(device, None).set_params(shots="auto", max_seconds=device.time_budget)
        return clone(device).set_params(shots="auto", **({} if self.is_device else {"max_seconds": self.seconds}))

    def with_plan(self, plan: Plan | None) -> Hardware:
        """Return a copy whose backend has its "auto" settings replaced by the values that a fit selected in `plan`.

        They are the shot count and, for a reservoir, the window length in time steps.
        """
        return replace(self, backend=apply_plan(self.backend, plan))

    def is_within_budget(self, cost: Cost) -> bool:
        """Return whether `cost.seconds` is at most the device time budget, or True if there is no budget."""
        max_seconds = self.auto_shots_device.time_budget
        return max_seconds is None or cost.seconds <= max_seconds

    def _compute_price(self, cost: Cost) -> float | None:
        """Return the price of the device usage `cost` at `self.rates`, or None if there are no rates."""
        return cost.price(**self.rates) if self.rates else None

    def _format_cost(self, cost: Cost) -> str:
        """Format the device time of `cost`, and its price if there are rates."""
        price = f", which costs about {format_number(cost.price(**self.rates))} at your rates" if self.rates else ""
        return f"about {format_duration(cost.seconds)} of device time{price}"

    def _describe_recommendation(self, recommendation: Recommendation, device_name: str) -> str:
        """Return a sentence on the cost and score of `recommendation` on the device `device_name`."""
        point, format_score = recommendation.point, recommendation.format_score
        scores = f"{recommendation.label} {format_score(point.score)} against {format_score(recommendation.reference)}"
        scores += f", both from a sample of {recommendation.n_sampled:,} rows" if recommendation.n_sampled else ""
        training_text = f"trains in {self._format_cost(point.cost)}, with {point.shots:,} shots a circuit ({scores})"
        if recommendation.ties:
            return f"On {device_name}, the cheapest quantum model that ties with this one {training_text}."
        return f"On {device_name}, no cheap quantum model ties with this one. One of the best tried {training_text}."

    def _build_curve_section(self, recommendation: Recommendation) -> Section:
        """Return the report section that tabulates score against device cost for each point of `recommendation`'s
        curve.
        """
        rows = [
            (
                point.design,
                f"{point.shots:,}",
                format_duration(point.cost.seconds),
                recommendation.format_score(point.score),
                "yes" if point == recommendation.point else "",
            )
            for point in recommendation.curve
        ]
        table = pd.DataFrame(
            rows, columns=["model", "shots a circuit", "device time", recommendation.label, "recommended"]
        )
        if self.rates:
            table.insert(3, "price", [format_number(point.cost.price(**self.rates)) for point in recommendation.curve])
        noise = "the noise of the device's twin" if self.is_device else "shot noise, but not a device's errors"
        text = (
            f"Each score is on held-out rows, with {noise}, and each time is that of training. The model to match "
            f"scores {recommendation.format_score(recommendation.reference)} on the same rows."
        )
        selected = recommendation.point
        selected_gap = abs(selected.score - recommendation.reference)
        cheaper_points = [point for point in recommendation.curve if point.cost.seconds < selected.cost.seconds]
        if any(abs(point.score - recommendation.reference) <= selected_gap for point in cheaper_points):
            text += " A cheaper row scores as well here, but it was not chosen: with few shots, that may be luck."
        return Section("Accuracy against cost", [text], table if table["model"].any() else table.drop(columns="model"))

    def describe_costs(
        self,
        costs: Mapping[str, Cost],
        score_check: tuple[str, float, float] | None,
        note: str = "",
        recommendation: Recommendation | None = None,
        is_scored_on_backend: bool = False,
        has_signal: bool = True,
    ) -> ReportPart:
        """Return the report's sentence, sections and summary entries on the hardware `costs` and the `recommendation`.

        `costs` maps each operation's name to its cost, with training first.

        `score_check` is (score name, value on the backend, exact value), or None. `note` is appended to the section.
        `is_scored_on_backend` tells whether the reported scores came from the backend, and not from the exact
        simulator. Unless `has_signal`, the verdict's sentence quotes no cost.
        """
        device = self.target_device
        operation, training_cost = next(iter(costs.items()))
        device_name = device.noise.name if isinstance(device, Twin) else device.name
        circuits = format_count(training_cost.circuits, "circuit")
        sentence = f"On {device_name}, {operation} takes {circuits} and {self._format_cost(training_cost)}."
        method = (
            f"The saved model is costed at {format_count(device.n_shots, 'shot')} a circuit, and small circuits run "
            "side by side. The queue is not counted."
        )
        if not self.rates:
            method += " Give your provider's rates with --price."
        summary: dict[str, Any] = {
            "costed_on": device_name,
            "shots": device.n_shots,
            "recommended": None,
            "costs": {name: {**asdict(cost), "price": self._compute_price(cost)} for name, cost in costs.items()},
        }
        listing, curves = None, []
        if not has_signal:
            sentence = "The quantum model finds no signal, so no hardware run is quoted."
        elif recommendation is not None and not recommendation.has_signal:
            sentence = f"On {device_name}, no quantum model tried within the budget finds a signal, so none is quoted."
        elif recommendation is not None:
            point = recommendation.point
            curves = [self._build_curve_section(recommendation)]
            sentence = self._describe_recommendation(recommendation, device_name)
            listing = fill(recommendation.model, 100, subsequent_indent="    ")
            costs = {"training the model below": point.cost} | {f"saved model: {k}": v for k, v in costs.items()}
            summary["recommended"] = {
                "model": recommendation.model,
                "seconds": point.cost.seconds,
                "price": self._compute_price(point.cost),
                "shots": point.shots,
                "circuits": point.cost.circuits,
                "score": point.score,
                "ties": recommendation.ties,
            }
            summary["curve"] = [
                {"shots": item.shots, "seconds": item.cost.seconds, "score": item.score}
                for item in recommendation.curve
            ]
        elif not self.is_within_budget(training_cost):
            sentence += " No way was found to train it within the device time."
        if score_check is not None:
            backend_name = getattr(self.backend, "name", "the simulator")
            score_name, backend_score, exact_score = score_check
            if is_scored_on_backend:
                sentence += " The saved model runs, and was scored,"
            else:
                sentence += " The scores above are the exact simulator's. The saved model runs"
            sentence += (
                f" on {backend_name} at {format_count(device.n_shots, 'shot')}, where its {score_name} is "
                f"{backend_score:.3g}, against {exact_score:.3g} when exact."
            )
            summary |= {
                "backend": backend_name,
                "check": dict(zip(("name", "backend", "exact"), score_check, strict=True)),
            }
        if isinstance(self.backend, Device):
            sentence += f" This run sent {format_count(self.backend.spent.shots, 'shot')}."
            summary["sent"] = asdict(self.backend.spent)
        table = pd.DataFrame(
            [
                (
                    name,
                    f"{operation_cost.circuits:,}",
                    f"{operation_cost.shots:,}",
                    f"{operation_cost.jobs:,}",
                    format_duration(operation_cost.seconds),
                )
                for name, operation_cost in costs.items()
            ],
            columns=["work", "circuits", "shots", "jobs", "device time"],
        )
        if self.rates:
            table["price"] = [format_number(cost.price(**self.rates)) for cost in costs.values()]
        section = Section("Cost on hardware", [sentence, method, *filter(None, [note])], table, listing=listing)
        return ReportPart(sentence, [section, *curves], {"hardware": summary})


SIMULATED = Hardware()
