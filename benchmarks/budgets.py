"""Scores and costs of default settings on twins of three devices, with the ten minutes of IBM's free plan."""

import tempfile
from functools import cache
from pathlib import Path

import numpy as np
from qiskit_ibm_runtime.fake_provider import FakeFez, FakeSherbrooke, FakeTorino
from sklearn.linear_model import RidgeCV
from sklearn.model_selection import train_test_split

from benchmarks.tables import load_real_tables
from ketlearn.backends import Twin, estimate_cost
from ketlearn.backends.device.planning.auto_settings import apply_plan
from ketlearn.datasets import TableEncoder, narma
from ketlearn.kernels import QSVC
from ketlearn.reservoirs import ReservoirRegressor
from ketlearn.studies.tables.demo import load_demo_table
from ketlearn.studies.tables.fit import fit_table
from ketlearn.studies.tables.kernel_learner import KernelLearner
from workloads.budget_overruns import OUTCOMES, count_billed_seconds

N_SPLITS = 5


@cache
def load_calibrations():
    return [Twin(backend_class()).noise for backend_class in (FakeFez, FakeTorino, FakeSherbrooke)]


def make_free_plan_twin(noise, seed):
    return Twin(noise, "auto", random_state=seed, max_seconds=600)


def record_costs(twin):
    """Patch `twin`, and return the list to which it appends the cost of each measurement call."""
    costs, measure = [], twin.measure

    def measure_and_record(experiments):
        costs.append(twin.quote(experiments))
        return measure(experiments)

    twin.measure = measure_and_record
    return costs


def bench_tables():
    """Score `QSVC()` on stratified 3:1 splits. The device time covers training and predicting the test rows."""
    for _, data in zip(range(4), load_real_tables(), strict=False):
        exact, results_by_device = [], {noise.name: [] for noise in load_calibrations()}
        for seed in range(N_SPLITS):
            train_features, test_features, y, y_test = train_test_split(
                data.features, data.y, stratify=data.y, random_state=seed
            )
            encoder = TableEncoder().fit(train_features)
            X, X_new = encoder.transform(train_features), encoder.transform(test_features)
            exact.append(QSVC(random_state=seed).fit(X, y).score(X_new, y_test))
            for noise in load_calibrations():
                costs = record_costs(twin := make_free_plan_twin(noise, seed))
                score = QSVC(backend=twin, random_state=seed).fit(X, y).score(X_new, y_test)
                results_by_device[noise.name].append((score, sum(cost.seconds for cost in costs)))
        for name, results in results_by_device.items():
            scores, seconds = np.transpose(results)
            row = {"table": data.name, "on": name, "exact": np.mean(exact), "twin": scores.mean()}
            yield row | {"device s": seconds.mean(), "most": seconds.max()}


def bench_reservoir():
    """Train the default reservoir on 1,000 steps of NARMA2 and predict 300. The baseline is ridge on the last 30
    inputs.

    A twin has no window, so each step is also rerun from the start of its window, as on the device.
    """
    u, y = narma(1300, order=2)
    lags = np.column_stack([np.roll(np.ravel(u), lag) for lag in range(30)])
    linear = RidgeCV(np.logspace(-8, 2, 11)).fit(lags[100:1000], y[100:1000]).predict(lags[1000:])
    for noise in load_calibrations():
        twin = make_free_plan_twin(noise, 0)
        model = ReservoirRegressor(backend=twin).fit(u[:1000], y[:1000])
        plan, window = model.plan_, model.plan_.window or 200
        windows = np.array([np.ravel(u)[stop - window : stop] for stop in range(1001, 1301)])[..., None]
        predicted = model.readout_(model.reservoir_.drive(apply_plan(twin, plan))(windows, None)[0][:, -1])[:, 0]
        total_cost = estimate_cost(model, u[:1000], y[:1000], u[1000:])
        errors = [np.mean((predictions - y[1000:]) ** 2) / y[1000:].var() for predictions in (predicted, linear)]
        row = {"on": noise.name, "plan": f"{plan.design}, {plan.shots} shots, window {window}"}
        row |= {"training, s": plan.cost.seconds, "with predicting, s": total_cost.seconds}
        yield row | {"NMSE": errors[0], "linear": errors[1]}


def bench_demo():
    """Report the demo's recommended device time over ten seeds."""
    summaries = (fit_table(load_demo_table(), KernelLearner(), seed).summary for seed in range(10))
    quotes = [summary["hardware"]["recommended"] for summary in summaries]
    seconds = [quote["seconds"] for quote in quotes]
    yield {"least, s": min(seconds), "most, s": max(seconds), "ties": sum(quote["ties"] for quote in quotes)}


def bench_overruns():
    """Report the largest bill on the mock service, where every job runs to its limit, for each outcome and for all in
    sequence.
    """
    for budget in (7, 60, 600):
        billed_seconds = []
        for outcomes in [OUTCOMES, *zip(OUTCOMES)]:
            with tempfile.TemporaryDirectory() as directory:
                billed_seconds.append(count_billed_seconds(outcomes, Path(directory), max_seconds=budget))
        yield {"max_seconds": budget, "runs": len(billed_seconds), "largest bill, s": max(billed_seconds)}
