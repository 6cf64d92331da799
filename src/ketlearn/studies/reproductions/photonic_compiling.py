"""Continuous-variable compiling of four kinds of target, and both no-free-lunch theorems."""

from typing import Any

import numpy as np
import pandas as pd
from scipy.stats import unitary_group

from ketlearn.photonic import compile_unitary, displace, entangled_risk, kerr, linear_optics_risk, phase, squeeze
from ketlearn.plotting.style import Figure
from ketlearn.studies.findings import Findings, Section
from ketlearn.studies.reproductions import ReproductionRequest

_ANSATZE = ("gaussian", "beamsplitter", "interferometer", "kerr")
_SHOTS = 10_000


def _sample_target(name: str, rng: Any) -> Any:
    """Return a random target unitary for the ansatz `name`."""
    angle, second_angle = rng.uniform(-np.pi, np.pi, 2)
    if name == "gaussian":
        return [phase(angle), squeeze(rng.random()), phase(second_angle), displace(complex(*rng.normal(size=2)))]
    return kerr(angle) if name == "kerr" else unitary_group.rvs(2 if name == "beamsplitter" else 6, random_state=rng)


def _simulate_risks(sample_count: int, rng: Any) -> pd.DataFrame:
    """Return a table of the simulated risk of learning a unitary, beside each quantum no-free-lunch bound.

    Each risk is estimated from `sample_count` random target unitaries.
    """
    risks = {f"Eq. 1, d = 8, rank 2, {n} state(s)": entangled_risk(8, 2, n, sample_count, rng) for n in (1, 2, 3)}
    for ensemble in ("orthogonal", "unitary"):
        risks[f"Eq. 4, 4 modes, 2 states, {ensemble}"] = linear_optics_risk(4, 2, ensemble, sample_count, rng)
    return pd.DataFrame([{"theorem": name} | risk._asdict() for name, risk in risks.items()])


def run_reproduction(request: ReproductionRequest) -> Findings:
    """Return findings on variational compiling of random continuous-variable unitaries, by ansatz and cost function.

    The findings also test the quantum no-free-lunch bounds by simulation.
    """
    rng, target_count = np.random.default_rng(request.seed), 1 if request.quick else 10
    steps = [(name, cost) for name in _ANSATZE for cost in ("tmss", "local", "coherent")[: 1 if request.quick else 3]]
    rows = []
    histories: dict[str, Any] = {}
    for name, cost in request.progress(steps, "Compiling"):
        targets = [_sample_target(name, rng) for _ in range(target_count)]
        exact = [compile_unitary(target, name, cost, None, rng) for target in targets]
        sampled = [compile_unitary(target, name, cost, _SHOTS, rng).exact_cost for target in targets[:3]]
        histories.setdefault(name, exact[0].history)
        worst = max(result.cost for result in exact)
        rows.append({"target": name, "cost": cost, "worst final cost": worst, "with shots": np.median(sampled)})
    table, risks = pd.DataFrame(rows), _simulate_risks(200 * target_count, rng)
    starts = rng.uniform(-np.pi, np.pi, 5 * target_count)
    staged, direct = (
        sum(compile_unitary(kerr(0.5), "kerr", initial=start, squeezing=r, attempts=1).converged for start in starts)
        for r in (None, 1.5)
    )
    worst = float(table["worst final cost"].max())
    gap = float(((risks["simulated"] - risks["bound"]).abs() / risks["standard_error"]).max())

    def draw_figure(figure: Figure) -> None:
        axes = figure.subplots(subplot_kw={"xlabel": "iteration", "ylabel": "global cost, as squeezing rises"})
        for name, history in histories.items():
            axes.semilogy(np.maximum(history, 1e-16), label=name)
        axes.legend()

    verdict = [
        f"The worst final cost over {target_count * len(steps)} random targets is {worst:.2g}. "
        "Volkoff et al. (2021) print no values.",
        f"From {len(starts)} uniform starts, a Kerr medium is recovered {staged} times when the squeezing rises in "
        f"stages, and {direct} times at r = 1.5 alone.",
        f"The simulated risks lie within {gap:.1f} standard errors of the no-free-lunch theorems.",
    ]
    method = (
        f"{target_count} random target(s) a row; the interferometer has 6 modes. The last column is the median true "
        f"cost after training on up to 3 of them with {_SHOTS:,} shots an evaluation."
    )
    sections = [Section("Compiling", [method], table, draw_figure), Section("No free lunch", table=risks)]
    summary = {
        "worst_cost": worst,
        "kerr_recovered": {"staged": staged, "direct": direct},
        "risks": risks.to_dict("records"),
    }
    return Findings("Continuous-variable compiling", verdict, sections, summary, tables={"costs.csv": table})
