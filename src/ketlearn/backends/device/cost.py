"""The cost of running circuits on a device."""

from dataclasses import dataclass

from ketlearn.validation import check_number

# From IBM's guide to usage: the time to load a job, and the device time at which one is cancelled.
JOB_SECONDS = 2.0
MAX_JOB_SECONDS = 3 * 3600
DEFAULT_SHOTS = 4096
# The device time that IBM's free plan allows in any 28 days.
FREE_PLAN_SECONDS = 600.0


@dataclass(frozen=True)
class Cost:
    """The resources that circuits use on a device. Costs can be added, and multiplied by an integer.

    Parameters
    ----------
    circuits : int, default=0
        The circuits that run. Those packed side by side count once.
    shots : int, default=0
        Executions, over all circuits.
    jobs : int, default=0
        The jobs that they are sent in.
    seconds : float, default=0
        The device's time, without the queue.
    charge : float, optional
        The money that it costs on a `Device`, at the provider's published price or the Device's `price`, in the
        provider's currency. None if neither is known.

    Examples
    --------
    >>> Cost(circuits=10, shots=40_960, jobs=1, seconds=12.5).price(per_second=1.6)
    20.0
    """

    circuits: int = 0
    shots: int = 0
    jobs: int = 0
    seconds: float = 0.0
    charge: float | None = None

    def __add__(self, other: Cost) -> Cost:
        known_charges = [charge for charge in (self.charge, other.charge) if charge is not None]
        return Cost(
            self.circuits + other.circuits,
            self.shots + other.shots,
            self.jobs + other.jobs,
            self.seconds + other.seconds,
            sum(known_charges) if known_charges else None,
        )

    def __mul__(self, factor: int) -> Cost:
        charge = None if self.charge is None else factor * self.charge
        return Cost(factor * self.circuits, factor * self.shots, factor * self.jobs, factor * self.seconds, charge)

    def price(self, per_second: float = 0.0, per_shot: float = 0.0, per_circuit: float = 0.0) -> float:
        """Return the amount of money that these seconds, shots and circuits cost at the given rates.

        Parameters
        ----------
        per_second : float, default=0.0
            The price of a second of device time.
        per_shot : float, default=0.0
            The price of a shot.
        per_circuit : float, default=0.0
            The price of a circuit.

        Returns
        -------
        float
            The sum of the three charges, in the currency of the rates.
        """
        rates = {"per_second": per_second, "per_shot": per_shot, "per_circuit": per_circuit}
        amounts = self.seconds, self.shots, self.circuits
        return sum(check_number(*rate, low=0) * amount for rate, amount in zip(rates.items(), amounts, strict=True))
