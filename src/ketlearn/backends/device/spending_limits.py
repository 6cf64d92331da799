"""A Device's limits on shots, time and money, and the checks that run before each job."""

import math
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ketlearn.backends.device.cost import MAX_JOB_SECONDS, Cost
from ketlearn.backends.device.experiments.circuit_packing import PubSpec
from ketlearn.backends.device.experiments.workload import Workload
from ketlearn.backends.device.jobs.usage_ledger import UsageLedger
from ketlearn.backends.device.providers.base import ProviderAdapter
from ketlearn.errors import ResourceError
from ketlearn.validation import check_choice, check_instance, check_number

BILL_TIMEOUT_SECONDS = 60.0
"""The time to wait for pending bills, if the next job fits the budget only after they arrive."""
_BILL_POLL_SECONDS = 2.0
# Sums of prices have rounding errors, which must not reject work that costs exactly max_cost.
_CHARGE_TOLERANCE = 1e-9
_RATE_NAMES = ("per_second", "per_shot", "per_circuit")
_LIMIT_HINTS = {
    "shots": "max_shots (--max-shots)",
    "seconds": "max_seconds (--device-time)",
    None: "max_shots (--max-shots) or max_seconds (--device-time)",
}


def check_max_cost(max_cost: Any) -> float | None:
    """Return the spending limit `max_cost` as a float (possibly infinite) or None. Raise ValueError unless it is None
    or a non-negative number.
    """
    if max_cost is None or max_cost == math.inf:
        return max_cost
    if isinstance(max_cost, bool):
        raise ValueError(f"max_cost must be an amount or None, not {max_cost!r}.")
    return check_number("max_cost (--max-cost)", max_cost, low=0)


def check_rates(price: Any) -> dict[str, float]:
    """Return a Device's `price` mapping as keyword arguments of `Cost.price`, empty for None. Raise ValueError for an
    unknown key or a negative rate.
    """
    check_instance("price", price, Mapping | None, 'a dictionary such as {"per_second": 1.6}, or None')
    return {
        check_choice("A key of price", name, _RATE_NAMES): check_number(name, rate, low=0)
        for name, rate in (price or {}).items()
    }


@dataclass(frozen=True)
class SpendingLimits:
    """A Device's limits on shots, seconds and money, with the `ledger` that records its spending. None
    means no limit.
    """

    adapter: ProviderAdapter
    ledger: UsageLedger
    max_shots: int | None
    max_seconds: float | None
    max_cost: float | None
    rates: Mapping[str, float]
    """The user's rates, as keyword arguments of `Cost.price`."""
    has_user_limit: bool
    """Whether the user has set `max_cost`, or a limit in the unit that the provider bills."""

    @property
    def price_per_second(self) -> float:
        """The user's rate for one second of device time, or 0 if there is none."""
        return self.rates.get("per_second", 0.0)

    def is_authorized(self) -> bool:
        """Return whether device jobs may be submitted: the user has set an explicit spending limit, or the backend is
        free.
        """
        return self.has_user_limit or self.adapter.is_free()

    def estimate_job_cost(self, workload: Workload, job: Sequence[PubSpec]) -> Cost:
        """Return the estimated Cost of one device `job` of `workload`. Its `charge` is the higher of the provider's
        quote and the price at the user's `rates`.
        """
        cost = workload.estimate_job_cost(job)
        shots_per_copy = workload.shots // workload.copies
        charge = self.adapter.quote_charge(job, shots_per_copy, workload.copies, workload.mitigation)
        if self.rates:
            charge = max(charge or 0.0, cost.price(**self.rates))
        return replace(cost, charge=charge)

    def get_remaining_budget(self) -> tuple[float, float, float]:
        """Return the remaining budget as (device seconds, shots, money), net of what is spent or reserved. An entry is
        infinite if it has no limit.
        """
        limits = self.max_seconds, self.max_shots, self.max_cost
        seconds, shots, money = (math.inf if limit is None else limit for limit in limits)
        spent = self.ledger.spent
        return (
            seconds - spent.seconds - self.ledger.reserved_seconds,
            shots - spent.shots,
            money - (spent.charge or 0.0) - self.ledger.reserved_charge,
        )

    def compute_reservation(self, job_costs: Sequence[Cost]) -> Cost:
        """Return the sum of `job_costs`, which is the budget to reserve for those jobs.

        If the provider supports timeouts, each job's seconds are rounded up and charged for, since a timeout is an
        integer and must not be below its job's estimate.
        """
        total = sum(job_costs, Cost())
        if not self.adapter.supports_timeout:
            return total
        seconds = sum(math.ceil(cost.seconds) for cost in job_costs)
        charge = None if total.charge is None else total.charge + self.price_per_second * (seconds - total.seconds)
        return replace(total, seconds=seconds, charge=charge)

    def compute_timeout(self, job_cost: Cost, reservation: Cost) -> int:
        """Return the timeout in seconds for a device job of `job_cost`, or 0 if the provider supports no timeout.

        The timeout is the job's estimated time plus a margin from the budget that remains after `reservation`, which is
        the cost of this job and of the other jobs still to be submitted with it.
        """
        if not self.adapter.supports_timeout:
            return 0
        seconds, _, money = self.get_remaining_budget()
        spare_seconds = seconds - reservation.seconds
        if self.price_per_second:
            spare_seconds = min(spare_seconds, (money - (reservation.charge or 0.0)) / self.price_per_second)
        # A job that times out is billed and returns nothing, so it gets a margin for a poor estimate. Half of the
        # spare time stays available to other calls, which may start before these jobs end.
        margin = min(spare_seconds / 2 * job_cost.seconds / reservation.seconds, 2 * job_cost.seconds + 300)
        return min(MAX_JOB_SECONDS, math.ceil(job_cost.seconds) + math.floor(max(margin, 0)))

    def check_shot_limit(self, shots: int, subject: str = "This") -> None:
        """Raise ResourceError if the shots already spent plus `shots` exceed `max_shots`. `subject` starts the message.

        Do not raise if the backend is billed and the user has set no spending limit, so that `check_jobs` can raise
        with the full cost estimate.
        """
        spent_shots = self.ledger.spent.shots
        if shots and self.max_shots is not None and spent_shots + shots > self.max_shots and self.is_authorized():
            raise ResourceError(
                f"{subject} needs at least {shots:,} shots on {self.adapter.name}, and the budget is "
                f"max_shots={self.max_shots:,}, of which {spent_shots:,} are spent. Use fewer rows, shots or "
                "iterations, or raise max_shots (--max-shots)."
            )

    def check_jobs(self, job_costs: Sequence[Cost], earlier_cost: Cost | None = None, subject: str = "This") -> Cost:
        """Check device jobs with `job_costs` against the spending limits, and return the Cost to reserve for the jobs.

        Raise ResourceError if `job_costs` plus `earlier_cost` (counted earlier in a dry run) exceed a limit, or if a
        billed backend has no limit; `subject` starts the message. Raise ValueError if `max_cost` cannot be enforced.
        If pending bills could release enough reserved budget, first wait for them up to BILL_TIMEOUT_SECONDS.
        """
        reservation = self.compute_reservation(job_costs)
        if not reservation.shots:
            return reservation
        required = reservation + (earlier_cost or Cost())
        if not self.is_authorized():
            raise self._build_authorization_error(sum(job_costs, earlier_cost or Cost()), subject)
        self._check_price_is_known(job_costs)
        self.check_shot_limit(required.shots, subject)
        if self._build_budget_error(required, subject) is not None:
            self.ledger.update_bills()
        deadline = time.monotonic() + BILL_TIMEOUT_SECONDS
        while (error := self._build_budget_error(required, subject)) is not None:
            if not self._may_fit_after_bills(required) or time.monotonic() >= deadline:
                raise error
            time.sleep(_BILL_POLL_SECONDS)
            self.ledger.update_bills()
        return reservation

    def _may_fit_after_bills(self, required: Cost) -> bool:
        """Return whether some device jobs still await their bills, and the cost `required` would fit the budget if
        their reserved time and money were released.
        """
        seconds, _, money = self.get_remaining_budget()
        fits_time = required.seconds <= seconds + self.ledger.reserved_seconds
        fits_money = (required.charge or 0.0) <= money + self.ledger.reserved_charge
        return fits_time and fits_money and self.ledger.has_reserved_pending_bills()

    def _format_charge(self, charge: float) -> str:
        """Return `charge` with two decimals and the provider's currency."""
        return f"{charge:,.2f} {self.adapter.currency}".strip()

    def _build_authorization_error(self, cost: Cost, subject: str) -> ResourceError:
        """Return the ResourceError which says that work of `cost` may be billed and needs an explicit spending limit.
        `subject` starts the message.
        """
        estimate = f"{cost.circuits:,} circuits, {cost.shots:,} shots and about {cost.seconds:,.1f} seconds"
        limit_hint = _LIMIT_HINTS[self.adapter.billing_unit]
        if cost.charge is None:
            hint = f"set {limit_hint}; or max_cost (--max-cost) with your rate as price (--price)"
        else:
            estimate += f", which cost {self._format_charge(cost.charge)}"
            hint = f"set max_cost (--max-cost) or {limit_hint}"
        return ResourceError(
            f"{subject} needs at least {estimate}. {self.adapter.name} may bill them, and the Device has no spending "
            f"limit, so nothing was sent. To run it, {hint}."
        )

    def _check_price_is_known(self, job_costs: Sequence[Cost]) -> None:
        """Raise ValueError if a finite `max_cost` cannot be enforced on a billed backend, because `job_costs` have no
        known price, or the price is by time and no timeout bounds the time.
        """
        adapter = self.adapter
        if self.max_cost in (None, math.inf) or adapter.is_free():
            return
        hint = f"limit {_LIMIT_HINTS[adapter.billing_unit]} in place of max_cost"
        is_billed_by_time = adapter.billing_unit == "seconds"
        if (is_billed_by_time or self.price_per_second) and not adapter.is_time_bounded():
            raise ValueError(
                f"max_cost={self.max_cost:g} cannot be enforced: {adapter.name} is priced by time, and no timeout "
                f"limits that time. Nothing was sent. To run it, {hint}."
            )
        lacks_rate = is_billed_by_time and "per_second" not in self.rates
        if lacks_rate or any(cost.charge is None for cost in job_costs):
            unit, rate = ("second", 1.6) if is_billed_by_time else ("shot", 0.01)
            raise ValueError(
                f"max_cost={self.max_cost:g} cannot be enforced: {adapter.name} gave no price. Nothing was sent. Give "
                f'your rate, such as price={{"per_{unit}": {rate}}} (--price {rate}/{unit}), or {hint}.'
            )

    def _build_budget_error(self, required: Cost, subject: str) -> ResourceError | None:
        """Return (not raise) a ResourceError if the cost `required` exceeds the remaining money or device time, and
        otherwise None. `subject` starts the message.
        """
        seconds, _, money = self.get_remaining_budget()
        spent = self.ledger.spent
        if (required.charge or 0.0) > max(money, 0) + _CHARGE_TOLERANCE:
            amount = self._format_charge(required.charge or 0.0)
            usage = f"max_cost={self.max_cost:g}, of which {spent.charge or 0.0:,.2f} are spent"
            reserved, parameter = self.ledger.reserved_charge, "max_cost (--max-cost)"
        elif required.seconds > max(seconds, 0):
            amount = f"{required.seconds:,.1f} seconds"
            usage = f"max_seconds={self.max_seconds:g}, of which {spent.seconds:,.1f} are spent"
            reserved, parameter = self.ledger.reserved_seconds, "max_seconds (--device-time)"
        else:
            return None
        if reserved:
            usage += f" and {reserved:,.1f} are reserved for jobs whose bill is not known"
        return ResourceError(
            f"{subject} needs at least {amount} on {self.adapter.name}, and the budget is {usage}. Use fewer rows, "
            f"shots or iterations, or raise {parameter}."
        )
