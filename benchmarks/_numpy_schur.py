"""NumPy and SciPy baselines for the three samplers of nested weak Schur sampling."""

import itertools
from bisect import bisect_right

import numpy as np
from scipy import sparse
from scipy.linalg import eigh_tridiagonal
from scipy.special import jv

from ketlearn.certification.irreps import build_irrep


def insert_rsk_word(word, d):
    rows = [[] for _ in range(d)]
    for letter in word:
        for row in rows:
            index = bisect_right(row, letter)
            if index == len(row):
                row.append(letter)
                break
            row[index], letter = letter, row[index]
    return rows


def compute_content(rows):
    return sum(len(row) * (len(row) - 1) // 2 - k * len(row) for k, row in enumerate(rows))


def sample_identical_states(states, sizes, rng):
    d, values = len(states[0]), np.linalg.eigvalsh(states[0])[::-1]
    words = [rng.choice(d, size, p=values).tolist() for size in sizes]
    return np.array([compute_content(insert_rsk_word(word, d)) for word in words]), compute_content(
        insert_rsk_word(itertools.chain(*words), d)
    )


def _build_coupling_matrix(a, b, total):
    """Return the projections n of spin `a`, and the tridiagonal matrix whose eigenvectors couple spins `a` and `b`."""
    n = np.arange(max(-a, total - b), min(a, total + b) + 0.5)
    return n, 2 * n * (total - n), np.sqrt((a - n) * (a + n + 1) * (b + total - n) * (b - total + n + 1))[:-1]


def _rotate_spin_state(state, spin, angle):
    k = np.arange(1, len(state))
    ladder, argument = np.sqrt(k * (2 * spin + 1 - k)) / spin, angle * spin
    bessel = jv(np.arange(int(argument + 12 * argument ** (1 / 3)) + 8), argument)
    previous, current, total = np.zeros_like(state), state.copy(), bessel[0] * state
    for term, weight in enumerate(2 * bessel[1:]):
        previous[:-1] += ladder * current[1:]
        previous[1:] -= ladder * current[:-1]
        previous, current = current, previous if term else previous / 2
        total += weight * current
    return total


def _draw_total_spin(a, n, b, m, rng):
    """Draw the total spin of |a, n> and |b, m>. One eigenvector in the coupled basis gives all the probabilities."""
    spins = np.arange(max(abs(a - b), abs(n + m)), a + b + 0.5)
    squares, above = np.maximum(spins * (spins + 1), 1e-300), spins[1:]
    diagonal = (n + m) * (squares + a * (a + 1) - b * (b + 1)) / (2 * squares)
    off_diagonal = (
        (above**2 - (n + m) ** 2) * (above**2 - (a - b) ** 2) * ((a + b + 1) ** 2 - above**2) / (4 * above**2 - 1)
    )
    rank = round(n - max(-a, n + m - b))
    vector = eigh_tridiagonal(diagonal, np.sqrt(off_diagonal) / (2 * above), select="i", select_range=(rank, rank))[1][
        :, 0
    ]
    return rng.choice(spins, p=vector**2)


def sample_qubit_states(states, sizes, rng):
    values, bases = np.linalg.eigh(states)
    bases, state, spin, blocks = bases[:, :, ::-1], np.ones(1, complex), 0.0, []
    for k, size in enumerate(sizes):
        word = (rng.random(size) < values[k, 0]).astype(int)
        rows = insert_rsk_word(word.tolist(), 2)
        blocks.append(compute_content(rows))
        j, m = (len(rows[0]) - len(rows[1])) / 2, size / 2 - word.sum()
        if spin:
            basis_change = bases[k].conj().T @ bases[k - 1]
            stay, flip = basis_change[:, 0] / np.sqrt(np.linalg.det(basis_change))
            before, after = np.exp(
                1j * np.outer(np.angle(stay) + np.angle(flip) * np.array([1, -1]), range(len(state)))
            )
            state = after * _rotate_spin_state(before * state, spin, 2 * np.arctan2(abs(flip), abs(stay)))
        total = _draw_total_spin(spin, rng.choice(len(state), p=np.abs(state) ** 2) - spin, j, m, rng)
        n, diagonal, off_diagonal = _build_coupling_matrix(spin, total, -m)
        rank = round(j - max(abs(spin - total), abs(m)))
        vector = eigh_tridiagonal(diagonal, -off_diagonal, select="i", select_range=(rank, rank))[1][:, 0]
        coupled = np.zeros(round(2 * total) + 1, complex)
        coupled[np.rint(n + m + total).astype(int)] = state[np.rint(n + spin).astype(int)] * vector
        state, spin = coupled / np.linalg.norm(coupled), total
    return np.array(blocks), spin * (spin + 1) + sum(sizes) * (sum(sizes) - 4) / 4


def compute_exchange_distribution(bases, tableaux):
    """Return the exchange operator's eigenvalues and their probabilities for two states, by Lanczos on the product of
    both irreps.
    """
    d, basis_change = len(bases[0]), bases[0].conj().T @ bases[1]
    spaces = [build_irrep(tuple(counts.sum(axis=1).tolist())) for counts in tableaux]
    left, right = ([space.generators[pair :: d * d] for pair in range(d * d)] for space in spaces)
    mixing = np.kron(basis_change, basis_change.conj())
    rotated_generators = [
        sum(w * g for w, g in zip(mixing[pair % d * d + pair // d], right, strict=True)) for pair in range(d * d)
    ]
    stacked = sparse.hstack(left, "csr")
    current = np.outer(
        *(space.rotate_basis_vector(counts, None, 0) for space, counts in zip(spaces, tableaux, strict=True))
    )
    previous, alphas, betas = 0, [], [0.0]
    while True:
        transposed = np.ascontiguousarray(current.T)
        next_vector = stacked @ np.vstack([(generator @ transposed).T for generator in rotated_generators])
        alphas.append(np.vdot(current, next_vector).real)
        next_vector -= alphas[-1] * current + betas[-1] * previous
        betas.append(np.linalg.norm(next_vector))
        if len(alphas) % 8 == 0 or betas[-1] < 1e-9:
            nodes, vectors = eigh_tridiagonal(alphas, betas[1:-1])
            if vectors[0] ** 2 @ np.abs(nodes - np.rint(nodes)) < 1e-8:
                return np.rint(nodes), vectors[0] ** 2
        previous, current = current, next_vector / betas[-1]
