"""Capacity profiles of multiplexed reservoirs, a network and NARMA2 (Suzuki, 2024, Figs. 5.11 and 5.12)."""

import pandas as pd

from ketlearn.datasets.synthetic.dynamics import narma
from ketlearn.plotting.capacities import plot_profiles, plot_terms
from ketlearn.reservoirs import Capacity, capacity
from ketlearn.studies.findings import Findings, Section
from ketlearn.studies.reproductions import ReproductionRequest
from ketlearn.studies.reproductions._reservoirs import (
    MEMBER_SELECTION_NOTE,
    compute_network_states,
    sample_damped_ensemble,
)

_WASHOUT = 1000
_MIXED_TERM = "P2(u[t]) P1(u[t-1])"
_PRINTED = {
    "P1(u[t])": "major in NARMA2; in all systems",
    "P1(u[t-1])": "major in NARMA2; in all systems",
    "P1(u[t-2])": "major in NARMA2; in all systems",
    _MIXED_TERM: "in the reservoirs, not the network",
}


def _get_term_capacity(profile: Capacity, label: str) -> float:
    """Return the information processing capacity of the polynomial term `label` in `profile`.

    The value is rounded to 3 decimals, and is 0 if `profile` has no such term.
    """
    return round(sum((term.capacity for term in profile.terms if term.label == label), 0.0), 3)


def run_reproduction(request: ReproductionRequest) -> Findings:
    """Return findings on the information processing capacity of each polynomial term, beside the published values.

    The systems are the multiplexed quantum reservoirs, an echo state network and the NARMA2 target.
    """
    n_steps, sizes = (4000, [5]) if request.quick else (40_000, [25, 130])
    u, y = narma(_WASHOUT + n_steps, random_state=request.seed)
    records = {f"{size} reservoirs": sample_damped_ensemble(size, request.seed).fit_transform(u) for size in sizes}
    records |= {"network": compute_network_states(u, request.seed), "NARMA2": y}
    profiles = {
        name: capacity(states[_WASHOUT:], u[_WASHOUT:], max_delay=10, state_degree=0, threshold="surrogate", factor=1.2)
        for name, states in request.progress(list(records.items()), "Profiles")
    }
    rows = [
        (label, printed, *(_get_term_capacity(p, label) for p in profiles.values()))
        for label, printed in _PRINTED.items()
    ]
    rows.append(("all terms", "", *(round(profile.total, 2) for profile in profiles.values())))
    table = pd.DataFrame(rows, columns=["term", "Suzuki reports", *profiles])
    task_profile = profiles.pop("NARMA2")
    verdict = [
        f"NARMA2's largest terms are {', '.join(term.label for term in task_profile.terms[:3])}. The network has "
        f"{_get_term_capacity(profiles['network'], _MIXED_TERM):g} of {_MIXED_TERM}, which Suzuki (2024) finds only in "
        "the quantum reservoirs. Its faint nonlinear terms count here because the states carry no measurement noise.",
        f"{MEMBER_SELECTION_NOTE} The muscle data of Fig. 5.12 (b) is not published.",
    ]
    sections = [
        Section("Terms that Suzuki (2024) names", table=table),
        Section("Fig. 5.11", draw=lambda figure: plot_profiles(figure.subplots(), profiles)),
        Section("Fig. 5.12 (a)", draw=lambda figure: plot_terms(figure.subplots(), task_profile)),
    ]
    return Findings("Capacity profiles", verdict, sections, {"rows": table.to_dict("records")})
