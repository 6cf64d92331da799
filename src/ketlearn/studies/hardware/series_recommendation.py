"""Recommend the cheapest device configuration of a reservoir model, as the model itself would select it."""

from collections.abc import Callable
from copy import copy
from typing import Any

from ketlearn.backends import Cost, DryRun, Plan
from ketlearn.backends.model_api import LossTarget, has_auto_shots, limit_budget_fraction
from ketlearn.errors import ResourceError, suppress_diagnostic_warnings
from ketlearn.studies.hardware.description import CurvePoint, Hardware, Recommendation


def select_plan(fitted: Any, refit: Callable[[Any], Any], hardware: Hardware, fraction: float = 1.0) -> Plan | None:
    """Return the `Plan` (circuit design, shots and window) with which the reservoir model `fitted` would use a device.

    If the backend of `hardware` has `shots="auto"`, that is `fitted.plan_`. Otherwise `refit` fits a copy on a dry run,
    which submits no job, with `fraction` of the time budget. Return None if that raises ResourceError.
    """
    if has_auto_shots(hardware.backend):
        return fitted.plan_
    with suppress_diagnostic_warnings():
        try:
            return refit(
                copy(fitted).set_params(backend=DryRun(limit_budget_fraction(hardware.auto_shots_device, fraction)))
            ).plan_
        except ResourceError:
            return None


def recommend_reservoir_model(
    fitted: Any,
    plan: Plan | None,
    label: str,
    convert_to_score: Callable[[float], float],
    target: LossTarget,
    fraction: float = 1.0,
) -> Recommendation | None:
    """Return `plan`, the device configuration selected for the reservoir model `fitted`, as a `Recommendation`.

    Return None if `plan` is None or has no validation loss. `convert_to_score` maps a loss to the score called `label`,
    and `target` holds the exact model's loss. Costs are divided by `fraction`, the part of the work that `plan` covers.
    """
    if plan is None or plan.loss is None or plan.exact_loss is None:
        return None

    def make_point(trial: Any) -> CurvePoint:
        amounts = trial.cost.circuits, trial.cost.shots, trial.cost.jobs, trial.cost.seconds
        circuits, shots, jobs, seconds = (amount / fraction for amount in amounts)
        cost = Cost(round(circuits), round(shots), round(jobs), seconds)
        return CurvePoint(trial.shots, cost, convert_to_score(trial.loss), trial.design)

    code = f"{type(fitted).__name__}(backend=Device(...)), which takes {plan.design}"
    code += f" and a window of {plan.window} steps" if plan.window else ""
    # With no shots, a forecaster may also use a low input gain or a closed loop, which a plan does not.
    ties = plan.ties and target.tolerance.is_tie(plan.exact_loss, target.exact_loss)
    curve = [make_point(trial) for trial in plan.trials]
    return Recommendation(
        code,
        make_point(plan),
        f"{label} in validation",
        "{:.3g}".format,
        convert_to_score(target.exact_loss),
        ties,
        curve,
    )
