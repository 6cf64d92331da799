from fractions import Fraction
from itertools import combinations

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from qiskit.circuit import QuantumCircuit
from qiskit.quantum_info import DensityMatrix, Pauli, SparsePauliOp, Statevector, random_pauli_list, random_unitary
from scipy.stats import unitary_group

from ketlearn import ResourceError
from ketlearn.variational import controllable_variance, ising_generators, lie_algebra
from ketlearn.variational.trainability.pauli_strings import compute_string_closure


def split_into_strings(generators):
    return [term for generator in generators for term in generator]


def build_bond_operators(n, axes="XYZ"):
    return [SparsePauliOp.from_sparse_list([(a + a, [q, q + 1], 1) for a in axes], n) for q in range(n - 1)]


def compute_exact_dimension(generators):
    """Return the algebra's dimension by Gaussian elimination in fractions, for integer coefficients."""
    pivots, queue = {}, list(generators)
    for operator in queue:
        row = {w: Fraction(round(c.real)) for w, c in operator.simplify().to_list() if w.strip("I") and c}
        while row and (lead := min(row)) in pivots:
            ratio = row[lead] / pivots[lead][lead]
            row = {w: c for w in {*row, *pivots[lead]} if (c := row.get(w, 0) - ratio * pivots[lead].get(w, 0))}
        if row:
            pivots[min(row)] = row
            queue += [((g @ operator - operator @ g) * 0.5j).simplify() for g in generators]
    return len(pivots)


@pytest.mark.parametrize(
    ("closed", "longitudinal", "dims"),
    [
        (False, False, [4, 9, 16, 25, 36, 49]),
        (True, False, [4, 8, 11, 14, 17, 20]),
        (False, True, [9, 38, 135, 542, 2079]),
        (True, True, [9, 19, 47, 134, 425, 1296]),
    ],
)
def test_ising_algebras_have_known_dimensions(closed, longitudinal, dims):
    algebras = [lie_algebra(ising_generators(n, longitudinal, closed)) for n in range(2, 2 + len(dims))]
    assert [algebra.dim for algebra in algebras] == dims
    assert all(algebra.complete for algebra in algebras)


def test_exact_arithmetic_fallback_completes_algebra(monkeypatch):
    monkeypatch.setattr("ketlearn.variational.trainability.spans._UNRELIABLE_NORM", 0.0)
    algebra = lie_algebra(ising_generators(5, longitudinal=True))
    assert (algebra.dim, algebra.complete) == (542, True)
    a, b = algebra.basis[0], algebra.basis[-1]
    assert (1j * (a @ b - b @ a) + a).simplify() in algebra


def test_single_string_generators_have_closed_form_dimensions():
    assert lie_algebra(split_into_strings(ising_generators(70))).dim == 70 * 139
    assert lie_algebra(split_into_strings(ising_generators(5, longitudinal=True))).dim == 4**5 - 1


def test_long_ising_chain_has_exact_dimension():
    algebra = lie_algebra(ising_generators(24))
    assert (algebra.dim, algebra.complete) == (24**2, True)


@given(st.integers(0, 10**6), st.integers(2, 3), st.integers(1, 3))
def test_sums_agree_with_exact_arithmetic(seed, n_generators, n_terms):
    rng = np.random.default_rng(seed)
    pauli_lists = [random_pauli_list(3, n_terms, seed=seed + k, phase=False) for k in range(n_generators)]
    generators = [SparsePauliOp(paulis, rng.choice([1, 1, -1, 2], n_terms)) for paulis in pauli_lists] + [
        SparsePauliOp("IIZ")
    ]
    assert lie_algebra(generators).dim == compute_exact_dimension(generators)


@pytest.mark.parametrize(("n", "dim"), [(3, 4), (4, 12), (5, 40), (6, 129)])
def test_heisenberg_dimension_ignores_scale_order_and_layout(n, dim, rng):
    scaled = [10 ** rng.uniform(-12, 12) * bond for bond in build_bond_operators(n)]
    assert lie_algebra([scaled[k] for k in rng.permutation(n - 1)] + [1j * scaled[0]]).dim == dim
    layout = rng.permutation(n).tolist()
    assert lie_algebra([bond.apply_layout(layout) for bond in build_bond_operators(n)]).dim == dim


def test_dimension_is_invariant_under_random_unitary():
    unitary = random_unitary(8, seed=0).data
    conjugated = [SparsePauliOp.from_operator(unitary @ g.to_matrix() @ unitary.conj().T) for g in ising_generators(3)]
    assert lie_algebra(conjugated).dim == 9


def test_small_coefficient_still_enlarges_algebra():
    zz, x, z = ising_generators(4, longitudinal=True)
    assert lie_algebra([zz, x + 1e-3 * z]).dim == 135
    assert not lie_algebra([zz, x + 1e-7 * z], max_dim=1000).complete


def test_terms_that_cancel_keep_a_wide_algebra_small():
    field = SparsePauliOp.from_sparse_list([("Z", [q], 1) for q in range(30)], 30)
    transverse_field = SparsePauliOp.from_sparse_list([("X", [q], 1) for q in range(30)], 30)
    algebra = lie_algebra([sum(build_bond_operators(30)), field, transverse_field])
    assert (algebra.dim, algebra.complete, algebra.centre.dim) == (4, True, 1)


@pytest.mark.parametrize(
    "generators", [ising_generators(n, True) for n in (5, 14)] + [split_into_strings(ising_generators(9))]
)
def test_max_dim_marks_result_incomplete(generators):
    algebra = lie_algebra(generators, max_dim=50)
    assert (algebra.dim, algebra.complete, len(algebra.basis)) == (50, False, 50)
    with pytest.raises(ValueError, match="max_dim"):
        _ = algebra.ideals


def test_max_dim_equal_to_dimension_gives_complete_result():
    assert lie_algebra(ising_generators(4), 16).complete
    assert lie_algebra(split_into_strings(ising_generators(4)), 28).complete


@pytest.mark.parametrize(
    ("generators", "centre", "ideals"),
    [
        (ising_generators(4), 1, [15]),
        (ising_generators(5, closed=True), 2, [3, 3, 3, 3]),
        (ising_generators(3, longitudinal=True), 0, [35, 3]),
        (build_bond_operators(4), 1, [8, 3]),
        (split_into_strings(ising_generators(2)), 0, [3, 3]),
        (split_into_strings(ising_generators(4, closed=True)), 0, [28, 28]),
        (["IIX", "IIZ", "IXI", "IYI", "ZII"], 1, [3, 3]),
        (["ZZ", "XX"], 2, []),
    ],
)
def test_centre_and_ideals_are_orthogonal_and_commute(generators, centre, ideals):
    algebra = lie_algebra(generators)
    assert (algebra.centre.dim, [ideal.dim for ideal in algebra.ideals]) == (centre, ideals)
    parts = [[b.to_matrix() for b in part.basis] for part in [algebra.centre, *algebra.ideals]]
    flat = np.array([matrix.ravel() for part in parts for matrix in part])
    np.testing.assert_allclose(flat.conj() @ flat.T / 2**algebra.n_qubits, np.eye(algebra.dim), atol=1e-8)
    for left, right in combinations(parts, 2):
        a, b = sum(left, 0 * right[0]), sum(right)
        np.testing.assert_allclose(a @ b, b @ a, atol=1e-7)
    a, b = algebra.basis[0], algebra.basis[-1]
    assert (1j * (a @ b - b @ a) + a).simplify() in algebra


def test_g_purity_variances_match_closed_forms():
    zz, x = ising_generators(4)
    plus = QuantumCircuit(4)
    plus.h(range(4))
    entangled = plus.copy()
    entangled.cx(0, 1)
    string, string_algebra, sum_algebra = zz[0], lie_algebra(split_into_strings([zz, x])), lie_algebra([zz, x])
    for state in ("++++", plus, entangled, Statevector(plus), DensityMatrix(plus), Statevector(plus).data):
        assert string_algebra.variance(string, state) == pytest.approx(1 / 7)
        assert sum_algebra.variance(zz, state) == pytest.approx(11 / 15)
    assert string_algebra.gradient_variance(string, string, plus) == pytest.approx(12 / 49)
    assert sum_algebra.gradient_variance(zz, zz, plus) == pytest.approx(4.3022, abs=1e-4)
    assert (string_algebra.purity(string), string_algebra.purity(plus)) == pytest.approx((16, 4 / 16))
    with pytest.raises(ValueError, match="neither does"):
        sum_algebra.variance(SparsePauliOp("ZZZX"), plus)


@pytest.mark.parametrize("d", [2, 3, 4])
def test_controllable_variance_matches_haar_samples(d, rng):
    H, observable = ((m + m.conj().T) / 2 for m in rng.normal(size=(2, d, d)) + 1j * rng.normal(size=(2, d, d)))
    states = rng.normal(size=(100_000, d, 2)).view(complex)
    states /= np.linalg.norm(states, axis=1, keepdims=True)
    after = unitary_group.rvs(d, 100_000, random_state=1)
    derivatives = 2 * ((after @ states).conj().mT @ observable @ after @ H @ states).imag
    assert derivatives.var() == pytest.approx(controllable_variance(H, observable, np.diag(np.eye(d)[0])), rel=0.03)


def test_single_excitation_subspace_is_controllable():
    fields = [SparsePauliOp.from_sparse_list([("Z", [q], 1)], 5) for q in range(5)]
    algebra = lie_algebra(build_bond_operators(5, "XY") + fields)
    restriction = algebra.restrict("00001")
    assert (restriction.subspace_dim, restriction.dim, restriction.controllable) == (5, 24, True)
    assert restriction.variance(fields[0]) == pytest.approx(algebra.variance(fields[0], "00001"))
    expected = algebra.gradient_variance(fields[1], fields[0], "00001")
    assert restriction.gradient_variance(fields[1], fields[0]) == pytest.approx(expected)
    pairs = algebra.restrict("00011")
    assert (pairs.subspace_dim, pairs.dim, pairs.controllable) == (10, 24, False)
    with pytest.raises(ValueError, match="controllable"):
        pairs.variance(fields[0])
    assert algebra.restrict(None).subspace_dim == 1
    with pytest.raises(ResourceError):
        algebra.restrict("00011", max_subspace_dim=5)


@pytest.mark.parametrize(
    ("generators", "message"),
    [
        ([], "at least one"),
        (["II"], "at least one"),
        (["X", "ZZ"], "same number"),
        (SparsePauliOp("X"), "must be a list"),
        ([SparsePauliOp(["X", "Z"], [1, 1j])], "Hermitian"),
        ([np.eye(2)], "SparsePauliOp"),
    ],
)
def test_invalid_generators_raise_value_error(generators, message):
    with pytest.raises(ValueError, match=message):
        lie_algebra(generators)


def test_long_closure_has_exact_dimension_despite_rounding():
    def build_tilted_chain(n):
        return [
            sum(build_bond_operators(n, "XY")),
            SparsePauliOp.from_sparse_list([("Z", [q], q) for q in range(n)], n),
        ]

    # n (n + 1) / 2 + 1 for even n.
    assert compute_exact_dimension(build_tilted_chain(6)) == 22
    algebra = lie_algebra(build_tilted_chain(30))
    assert (algebra.dim, algebra.complete) == (466, True)


def test_lower_bound_is_returned_only_with_max_dim():
    generators = split_into_strings(ising_generators(40, longitudinal=True))
    algebra = lie_algebra(generators)
    assert (algebra.dim, algebra.complete) == (4**40 - 1, True)
    with pytest.raises(ResourceError, match="max_dim"):
        _ = algebra.words
    capped = lie_algebra(generators, max_dim=10)
    assert (capped.dim, len(capped.words), capped.complete) == (10, 10, False)


def test_long_chains_of_strings_have_closed_form_dimensions():
    assert lie_algebra(split_into_strings(ising_generators(300))).dim == 300 * 599
    assert lie_algebra(split_into_strings(ising_generators(300, False, True))).dim == 2 * 300 * 599
    assert lie_algebra(split_into_strings(build_bond_operators(41))).dim == 4**40 - 1


def draw_majorana_pairs(rng):
    """Return random Majorana pairs on eight modes, some times X on two more qubits, and sometimes one
    quartic string.
    """
    modes = [Pauli("II" + ("Z" * (k // 2) + "XY"[k % 2]).ljust(4, "I")) for k in range(8)]
    endpoints, tags = rng.integers(8, size=(8, 2)), rng.choice(["IIIIII", "XIIIII", "IXIIII"], 8, p=[0.8, 0.1, 0.1])
    pairs = [modes[a] @ modes[b] @ Pauli(tag) for (a, b), tag in zip(endpoints, tags, strict=True)]
    return [*pairs, *[pairs[0] @ pairs[1]] * (rng.random() < 0.3), modes[0] @ modes[1]]


def test_counted_dimension_equals_enumerated_closure(rng):
    for trial in range(400):
        strings = ["".join(row) for row in rng.choice(list("IIXYZ"), (rng.integers(1, 12), rng.integers(1, 6)))]
        generators = draw_majorana_pairs(rng) if trial % 2 else [*strings, "X" * len(strings[0])]
        algebra = lie_algebra(generators)
        listed, _ = compute_string_closure([string for (string,) in algebra._generators], algebra.n_qubits, 10**6)
        assert algebra.dim == len(listed)


def test_label_generator_equals_its_operator():
    assert lie_algebra(["XYZI", "IIII"]).words.to_labels() == ["XYZI"]


@pytest.mark.parametrize("small", [1e-5, 1e-12])
def test_nearly_dependent_generators_are_distinguished(small):
    algebra = lie_algebra([SparsePauliOp("X"), SparsePauliOp(["X", "Y"], [1, small])])
    assert (algebra.dim, [ideal.dim for ideal in algebra.ideals]) == (3, [3])
    zz, x = ising_generators(4)
    assert lie_algebra([zz, zz + small * x]).dim == 16
    assert lie_algebra([zz, x, 0.1 * zz + 0.3 * x]).dim == 16


@pytest.mark.parametrize(
    ("patched", "value", "cause"),
    [
        ("lie._DEFAULT_MAX_DIM", 20, "limit of 20 dimensions"),
        ("closure.resolve_memory_limit", lambda: 6400, "fit in memory"),
    ],
)
def test_resource_error_names_only_exceeded_limit(patched, value, cause, monkeypatch):
    monkeypatch.setattr(f"ketlearn.variational.trainability.{patched}", value)
    with pytest.raises(ResourceError, match=cause) as error_info:
        lie_algebra(ising_generators(4, longitudinal=True))
    assert "rounding" not in str(error_info.value)
