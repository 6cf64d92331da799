"""What `ketlearn.explain` returns."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from html import escape
from typing import NamedTuple

from ketlearn.backends.model_api import RecordedSelection, requests
from ketlearn.runtime.memory import format_bytes
from ketlearn.studies.number_formatting import format_duration, format_number

_REQUEST_LABELS = {
    requests.Expectations: "expectation values",
    requests.Overlaps: "fidelities",
    requests.FisherKernelValues: "Fisher kernel values",
    requests.ExpectationGradient: "gradients",
    requests.OverlapGradient: "gradients",
    requests.ProbabilityGradient: "gradients",
    requests.States: "states",
    requests.Trajectories: "reservoir steps",
}


def format_time_estimate(seconds: float) -> str:
    """Format `seconds` as an estimate, such as "under 1 ms" or "about 3 minutes"."""
    if seconds < 0.001:
        return "under 1 ms"
    return f"about {format_number(1000 * seconds, 1)} ms" if seconds < 0.95 else f"about {format_duration(seconds)}"


def _format_error(error: float | None) -> str:
    """Format the estimated `error`, or return "exact" if it is None."""
    return "exact" if error is None else f"estimated error {error:.1g}"


class ExplanationPart(NamedTuple):
    """The total cost of all requests of one type that one method would simulate."""

    work: str
    method: str
    detail: str
    seconds: float
    memory: int
    error: float | None
    alternatives: dict[str, str]


def _describe_alternatives(record: RecordedSelection) -> dict[str, str]:
    """Return, for each simulation method that `record` did not select, its estimated time or why it is unsupported."""
    estimates, unsupported = record.selection
    slower = {
        name: f"would take {format_time_estimate(estimate.seconds)} ({estimate.detail})"
        for name, estimate in estimates.items()
        if name != record.selection.method
    }
    return slower | {name: str(reason) for name, reason in unsupported.items()}


def _group_requests(records: Sequence[RecordedSelection]) -> list[ExplanationPart]:
    """Group `records` by request type and selected method, and return the cost of each group, slowest first."""
    grouped = defaultdict(list)
    for record in records:
        if method := record.selection.method:
            grouped[_REQUEST_LABELS[type(record.request)], method].append((record.selection.estimates[method], record))
    parts = []
    for (label, method), group in grouped.items():
        slowest, record = max(group, key=lambda pair: pair[0].seconds)
        seconds = sum(estimate.seconds for estimate, _ in group)
        memory = max(estimate.memory for estimate, _ in group)
        error = max((float(estimate.error) for estimate, _ in group if estimate.error is not None), default=None)
        parts.append(
            ExplanationPart(label, method, slowest.detail, seconds, int(memory), error, _describe_alternatives(record))
        )
    return sorted(parts, key=lambda part: -part.seconds)


@dataclass(frozen=True, repr=False)
class Explanation:
    """How a workload would be simulated, or why it would raise `ResourceError`. Print it, or show it in a notebook.

    Attributes
    ----------
    method : str or None
        The method that would take most of the time, such as "state vectors" or "tensor network". None if refused.
    detail : str
        What sets that method's cost, such as "12 qubits" or "bond 8".
    exact : bool
        Whether the work would run with no truncation. Any shots and noise of the backend come on top.
    error : float or None
        The estimated root-mean-square error of the values, if they would be approximate.
    seconds : float
        The simulation's time on one core, roughly. Infinite if refused.
    memory : int
        The peak memory, in bytes. 0 if refused.
    alternatives : dict of str to str
        For each other method, why it was not selected.
    refusal : str or None
        The message of the `ResourceError` that the work would raise, with its advice.
    work : str
        What was planned, such as "The Gram matrix of 200 rows".
    parts : list of named tuples
        The same for each kind of value, such as expectation values and gradients, with the slowest first.
    """

    work: str
    parts: list[ExplanationPart]
    alternatives: dict[str, str]
    refusal: str | None = None

    @property
    def method(self) -> str | None:
        """The name of the simulation method that would take the most time, or None if there are no `parts`."""
        return self.parts[0].method if self.parts else None

    @property
    def detail(self) -> str:
        """The quantity that sets the cost of `method`, such as "12 qubits". It is empty if there are no `parts`."""
        return self.parts[0].detail if self.parts else ""

    @property
    def error(self) -> float | None:
        """The largest estimated root-mean-square error of any of `parts`, or None if none is approximate."""
        return max((part.error for part in self.parts if part.error is not None), default=None)

    @property
    def exact(self) -> bool:
        """Whether the simulation would neither raise `ResourceError` nor approximate. Shots and noise do not count."""
        return self.refusal is None and self.error is None

    @property
    def seconds(self) -> float:
        """The estimated simulation time on one core, in seconds. It is infinite if there are no `parts`."""
        return sum(part.seconds for part in self.parts) if self.parts else math.inf

    @property
    def memory(self) -> int:
        """The estimated peak memory of the simulation, in bytes. It is 0 if there are no `parts`."""
        return max((part.memory for part in self.parts), default=0)

    def _format_headline(self) -> str:
        """Return the first line of the display: the workload with its error, time and memory."""
        if self.refusal is not None:
            return f"{self.work} would be refused."
        cost = f"{format_time_estimate(self.seconds)} of one core, and {format_bytes(self.memory).partition(' (')[0]}"
        return f"{self.work}: {_format_error(self.error)}, {cost}."

    def _format_detail_lines(self) -> list[str]:
        """Return the lines below the headline: the error message, or each part's method and its alternatives."""
        lines = [] if self.refusal is None else self.refusal.splitlines()
        for part in self.parts:
            cost = f": {_format_error(part.error)}, {format_time_estimate(part.seconds)}" if len(self.parts) > 1 else ""
            lines.append(f"{part.work[0].upper()}{part.work[1:]} by {part.method} ({part.detail}){cost}.")
            lines += [f"- {name}: {reason}." for name, reason in part.alternatives.items()]
        return lines

    def __repr__(self) -> str:
        return "\n".join([self._format_headline(), *self._format_detail_lines()])

    def _repr_html_(self) -> str:
        """Return the headline and the detail lines as escaped HTML, for display in a notebook."""
        lines = "".join(
            f'<div style="margin-left:1.5em;opacity:0.75">{escape(line[2:])}</div>'
            if line.startswith("- ")
            else f"<div>{escape(line)}</div>"
            for line in self._format_detail_lines()
        )
        return f"<div><strong>{escape(self._format_headline())}</strong>{lines}</div>"


def build_explanation(
    workload_name: str, records: Sequence[RecordedSelection], error_message: str | None
) -> Explanation:
    """Return the `Explanation` of the workload `workload_name`, from the simulator's method choices in `records`.

    `error_message` is the message of the error that the last simulation request raised, if there was one.
    """
    if error_message is not None:
        has_no_method = records and not records[-1].selection.method
        return Explanation(
            workload_name, [], _describe_alternatives(records[-1]) if has_no_method else {}, error_message
        )
    parts = _group_requests(records)
    return Explanation(workload_name, parts, parts[0].alternatives)
