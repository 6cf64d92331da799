import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from matplotlib.figure import Figure

from ketlearn.datasets.synthetic.dynamics import narma
from ketlearn.noise import AmplitudeDamping
from ketlearn.plotting.capacities import plot_memory
from ketlearn.reservoirs import (
    DelayLine,
    IsingReservoir,
    NoiseInducedReservoir,
    ReservoirEnsemble,
    ReservoirRegressor,
    capacity,
    diverse_ensemble,
    select_members,
    thesis_noises,
)


@pytest.mark.parametrize("threshold", ["chi2", "surrogate", 0.02])
@pytest.mark.parametrize("draw", ["uniform", "normal", "binary"])
def test_delay_line_capacity_equals_its_length(draw, threshold, rng):
    u = rng.integers(2, size=3000) if draw == "binary" else getattr(rng, draw)(size=3000)
    result = capacity(DelayLine(5).fit_transform(u), u, threshold=threshold)
    assert result.rank == 5
    np.testing.assert_allclose(result.time_invariant, [0, 5, 0, 0], atol=1e-9)
    np.testing.assert_allclose(result.by_delay[1], [1] * 5 + [0] * 6, atol=1e-9)
    assert not result.time_variant.any()
    plot_memory(axes := Figure().subplots(), result)
    np.testing.assert_array_equal(axes.lines[0].get_ydata(), result.by_delay[1])


@pytest.mark.parametrize(("length", "n_inputs"), [(30, 1), (120, 1), (15, 2)])
def test_delays_extend_until_the_rank_is_exhausted(length, n_inputs, rng):
    u = rng.uniform(size=(10_100, n_inputs))
    result = capacity(DelayLine(length).fit_transform(u)[100:], u[100:], max_terms=600)
    np.testing.assert_allclose(result.time_invariant, [0, length * n_inputs, 0, 0], atol=1e-9)
    np.testing.assert_array_equal(result.time_variant, 0)
    assert result.complete


def test_terms_after_a_gap_in_the_delays_are_found(rng):
    u = rng.uniform(-1, 1, 10_000)
    result = capacity(np.column_stack([np.roll(u, 60), u * np.roll(u, 19)]), u, max_terms=900)
    assert {term.label for term in result.terms} == {"P1(u[t-60])", "P1(u[t]) P1(u[t-19])"}
    assert result.total == pytest.approx(2, abs=0.1)


def test_truncated_input_terms_are_not_reported_as_time_variant(rng):
    u = rng.uniform(size=4100)
    result = capacity(IsingReservoir().fit_transform(u)[100:], u[100:])
    assert np.isnan(result.time_variant).all()
    assert not result.complete
    assert np.nansum(result.by_delay[1, 11:]) > 2


def test_time_variant_capacity_is_found_by_default(rng):
    u = rng.uniform(size=8000)
    result = capacity(np.column_stack([np.roll(u, 20), (-1.0) ** np.arange(8000)]), u)
    assert result.time_invariant.sum() == pytest.approx(1, abs=0.05)
    assert result.time_variant[0] == pytest.approx(1, abs=0.1)


def test_unevaluated_degrees_are_nan(rng):
    u = rng.uniform(-1, 1, 2000)
    result = capacity(u**3, u, max_delay=10, max_terms=11)
    np.testing.assert_allclose(result.time_invariant, [0, 21 / 25, np.nan, np.nan], atol=0.02)
    assert np.isnan(result.time_variant).all()
    assert result.total == result.time_invariant[1]


def test_member_selection_sees_delays_past_ten(rng):
    u = rng.uniform(size=3000)
    members = [NoiseInducedReservoir(2, scale=0.3, offset=1.0, noise=AmplitudeDamping(rate)) for rate in (0.5, 0.02)]
    y = np.convolve(u, np.arange(40) > 15)[:3000]
    assert select_members(ReservoirEnsemble(members), u, y, 1).members[0].noise == AmplitudeDamping(0.02)


@pytest.mark.parametrize("threshold", ["chi2", "surrogate"])
def test_independent_noise_has_zero_capacity(threshold, rng):
    result = capacity(rng.normal(size=(3000, 4)), rng.uniform(size=3000), threshold=threshold)
    assert (result.rank, result.total, result.terms) == (4, 0, [])


def test_time_variant_and_multi_input_terms_are_identified(rng):
    u = np.column_stack([rng.choice([-1.0, 1.0], 8000), rng.uniform(-1, 1, 8000)])
    assert capacity(np.cumprod(u[:, 0]), u, 2, 2).terms[0].label == "P1(u0[t]) x0[t-1]"
    assert capacity(np.sin(np.arange(8000)), u, 1, 2, state_delay=2).time_variant[0] == pytest.approx(1, abs=0.01)
    assert capacity(u[:, 0] * np.roll(u[:, 1], 2), u, 2, 2).terms[0].label == "P1(u0[t]) P1(u1[t-2])"


@given(st.integers(30, 1500), st.integers(1, 12), st.integers(0, 1000))
def test_total_capacity_never_exceeds_rank(n_steps, n_members, seed):
    u = np.random.default_rng(seed).uniform(size=n_steps)
    result = capacity(diverse_ensemble(n_members, random_state=seed).fit_transform(u), u, threshold=0)
    assert 0 < result.total <= result.rank
    assert result.n_terms <= n_steps / 4
    assert not result.complete


def test_total_capacity_matches_qr_projection(rng):
    u = rng.uniform(size=5000)
    states = diverse_ensemble(1).fit_transform(u)
    result = capacity(states, u, 3, 8, state_degree=0, threshold=0)
    monomials = [np.ones(4992)]
    for term in result.terms:
        monomials.append(np.prod([u[8 - delay : 5000 - delay] ** power for _, delay, power in term.inputs], axis=0))
    basis, state_basis = np.linalg.qr(np.array(monomials).T)[0], np.linalg.qr(states[8:] - states[8:].mean(axis=0))[0]
    assert result.total == pytest.approx(np.square(basis.T @ state_basis).sum(), abs=1e-9)


@pytest.mark.parametrize("name", ["bit flip", "phase flip", "depolarising", "phase damping", "amplitude damping"])
def test_only_amplitude_damping_gives_capacity(name, rng):
    u = rng.uniform(size=4000)
    result = capacity(NoiseInducedReservoir(noise=thesis_noises()[name]).fit_transform(u), u)
    if name == "amplitude damping":
        assert result.time_invariant.sum() > 0.5
    else:
        assert (result.rank, result.total) == (0, 0)


def test_selected_members_outscore_first_members():
    (u, y), pool = narma(3000), diverse_ensemble(40)
    ensembles = select_members(pool, u[:2000], y[:2000], 4), ReservoirEnsemble(pool.members[:4])
    selected_score, first_score = (
        ReservoirRegressor(e).fit(u[:2000], y[:2000]).score(u[2000:], y[2000:]) for e in ensembles
    )
    assert selected_score > first_score


@pytest.mark.parametrize(
    ("n_inputs", "settings", "message"),
    [(99, {}, "row of states"), (100, {"max_terms": 80}, "chance"), (100, {"max_delay": 99}, "at least")],
)
def test_invalid_capacity_arguments_raise_value_error(n_inputs, settings, message, rng):
    with pytest.raises(ValueError, match=message):
        capacity(rng.normal(size=100), rng.normal(size=n_inputs), **settings)
