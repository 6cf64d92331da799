"""What training costs when every kernel value must be measured (Thomsen et al., 2021, Table 1)."""

from typing import NamedTuple

from ketlearn.validation import check_count, check_positive


class TrainingCost(NamedTuple):
    """One method's asymptotic bound, with every constant taken as 1. Compare these; do not budget by them.

    Attributes
    ----------
    method : str
        The training method.
    executions : float
        Circuits times shots.
    circuits : float
        The number of different circuits.
    formula : str
        The bound, as text.
    shots : float
        The shots that each circuit takes.
    """

    method: str
    executions: float
    circuits: float
    formula: str

    @property
    def shots(self) -> float:
        """The number of shots per circuit: `executions / circuits`."""
        return self.executions / self.circuits


def plan_training(
    n_rows: int, epsilon: float, delta: float | None = None, n_weights: int | None = None
) -> list[TrainingCost]:
    """Return the asymptotic training cost of the dual SVM, of Pegasos and, given `n_weights`, of a neural network.

    Parameters
    ----------
    n_rows : int
        The number of training rows.
    epsilon : float
        The error allowed in the decision function.
    delta : float, optional
        The error allowed in the objective, which is what Pegasos's bound uses. The objective is strongly
        convex, so the default is epsilon squared.
    n_weights : int, optional
        The network's number of weights. Its cost is a conjecture, which `ketlearn reproduce qnn-cost` measures.

    Returns
    -------
    list of TrainingCost
        The bound for each method, cheapest first.

    Examples
    --------
    >>> [plan_training(n_rows, epsilon=0.1)[0].method for n_rows in (10, 1000)]
    ['dual', 'pegasos']
    """
    row_count, epsilon = float(check_count("n_rows", n_rows)), check_positive("epsilon", epsilon)
    delta = epsilon**2 if delta is None else check_positive("delta", delta)
    if not (1e-12 <= epsilon <= 1 and 1e-24 <= delta <= 1):
        raise ValueError(f"epsilon must be in [1e-12, 1] and delta in [1e-24, 1], not {epsilon:g} and {delta:g}.")
    pair_count = row_count * (row_count + 1) / 2
    step_count = 1 / delta  # Each step visits one row, so Pegasos measures at most steps^2 / 2 pairs.
    costs = [
        TrainingCost("dual", row_count**4.67 / epsilon**2, pair_count, "M^4.67 / epsilon^2"),
        TrainingCost(
            "pegasos",
            min(row_count**2 / delta**3, 1 / delta**5),
            min(pair_count, step_count * (step_count + 1) / 2),
            "min(M^2 / delta^3, 1 / delta^5)",
        ),
    ]
    if n_weights is not None:  # 1 / epsilon steps of a circuit for each weight, at 1 / epsilon^2 shots.
        circuits = check_count("n_weights", n_weights) / epsilon
        costs.append(TrainingCost("qnn", circuits / epsilon**2, circuits, "d / epsilon^3 (conjectured)"))
    return sorted(costs, key=lambda cost: cost.executions)
