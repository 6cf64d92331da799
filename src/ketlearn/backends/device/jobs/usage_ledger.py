"""What a Device and its clones have used of their budget."""

import threading
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

from ketlearn.backends.device.cost import Cost
from ketlearn.backends.device.jobs.measurement_registry import MeasurementRegistry

type BillReader = Callable[[], float | None]
"""Returns a job's billed seconds, or None until the provider reports them."""

# Each pending bill costs a request before the next call. This limits those for which no time is reserved.
_MAX_UNRESERVED_BILLS = 8


class _Entry(NamedTuple):
    """One job's cost, and the rate at which its device time is charged."""

    cost: Cost
    price_per_second: float


class UsageLedger:
    """The cost of each submitted job.

    A job counts at its estimate, and the rest of its timeout is reserved, until the provider reports its bill.
    """

    def __init__(self) -> None:
        self.spent = Cost()
        self.measurement_registry = MeasurementRegistry()
        self.lock = threading.RLock()
        self.failure_counts: Counter[Any] = Counter()
        """For each job, the number of its failures that may have been billed."""
        self._entries: dict[str, _Entry] = {}
        self._reserved_seconds: dict[str, float] = {}
        self._pending_bills: dict[str, BillReader] = {}

    @property
    def reserved_seconds(self) -> float:
        """The device time that is reserved for jobs not yet billed: the sum of each job's timeout minus its estimated
        time.
        """
        with self.lock:
            return sum(self._reserved_seconds.values())

    @property
    def reserved_charge(self) -> float:
        """The price of `reserved_seconds`."""
        with self.lock:
            return sum(self._entries[tag].price_per_second * time for tag, time in self._reserved_seconds.items())

    def _replace_entry(self, tag: str, entry: _Entry) -> None:
        """Set the recorded cost of the device job `tag` to `entry`, update the total `spent`, and release the job's
        reserved time.
        """
        with self.lock:
            previous_cost = self._entries[tag].cost if tag in self._entries else Cost()
            self.spent += entry.cost + previous_cost * -1
            self._entries[tag] = entry
            self._reserved_seconds.pop(tag, None)

    def record_job(self, tag: str, cost: Cost, timeout_seconds: float = 0, price_per_second: float = 0) -> None:
        """Record the estimated `cost` of job `tag`, and reserve time up to `timeout_seconds`."""
        with self.lock:
            self._replace_entry(tag, _Entry(cost, price_per_second))
            if timeout_seconds:
                self._reserved_seconds[tag] = max(0.0, timeout_seconds - cost.seconds)

    def refund_job(self, tag: str) -> None:
        """Remove the cost of job `tag`, which was not accepted or is known to be unbilled."""
        self._replace_entry(tag, _Entry(Cost(), 0))

    def _apply_bill(self, tag: str, billed_seconds: float) -> None:
        """Replace the estimated time of job `tag`, and the price of that time, by `billed_seconds`."""
        cost, price_per_second = self._entries[tag]
        charge = cost.charge
        if charge is not None:
            charge += price_per_second * (billed_seconds - cost.seconds)
        self._replace_entry(tag, _Entry(replace(cost, seconds=billed_seconds, charge=charge), price_per_second))

    def close_job(self, tag: str, read_bill: BillReader, keeps_reservation: bool) -> None:
        """Replace the estimated time of the ended job `tag` by the billed seconds that `read_bill()` returns.

        If that is None, `update_bills` reads it again later, and the job's reserved time is released now unless
        `keeps_reservation`.
        """
        if tag not in self._reserved_seconds:  # The provider reports no time, or another process submitted the job.
            return
        billed_seconds = read_bill()
        with self.lock:
            if billed_seconds is not None:
                self._apply_bill(tag, billed_seconds)
                return
            self._pending_bills[tag] = read_bill
            if not keeps_reservation:
                self._reserved_seconds.pop(tag, None)

    def has_reserved_pending_bills(self) -> bool:
        """Return whether a job that has ended still has time reserved, which its bill may release."""
        with self.lock:
            return not self._pending_bills.keys().isdisjoint(self._reserved_seconds)

    def update_bills(self) -> None:
        """Ask the provider again for the billed time of each ended device job that has no bill yet, and replace the
        estimated cost wherever the bill has arrived.
        """
        with self.lock:
            unreserved_tags = [tag for tag in self._pending_bills if tag not in self._reserved_seconds]
            for tag in unreserved_tags[:-_MAX_UNRESERVED_BILLS]:
                del self._pending_bills[tag]
            for tag, read_bill in list(self._pending_bills.items()):
                billed_seconds = read_bill()
                if billed_seconds is not None:
                    del self._pending_bills[tag]
                    self._apply_bill(tag, billed_seconds)
