"""The Born machine in batched NumPy: a check on the compiled one, and the baseline of its benchmark."""

import numpy as np


def get_site_tensors(machine):
    bonds = machine.bonds_
    return [site[: bonds[j], :, : bonds[j + 1]].copy() for j, site in enumerate(machine.tensors_)]


def _contract_site(rows, site, bits):
    branches = (rows @ site.reshape(len(site), -1)).reshape(len(rows), 2, -1)
    return branches[np.arange(len(rows)), bits]


def compute_log_probabilities(sites, strings):
    rows = np.ones((len(strings), 1))
    for site, bits in zip(sites, strings.T, strict=True):
        rows = _contract_site(rows, site, bits)
    return 2 * np.log(np.abs(rows[:, 0]))


def _scatter_by_bit(rows, bits):
    """Return `rows` at twice the width: each in the half that its entry of `bits` selects, with zeros in the other."""
    out = np.zeros((len(rows), 2, rows.shape[1]))
    out[np.arange(len(rows)), bits] = rows
    return out.reshape(len(rows), -1)


def train_sites(sites, strings, max_bond, n_sweeps, step=0.1):
    sites, columns, ones = list(sites), np.ascontiguousarray(strings.T), np.ones((len(strings), 1))
    rights = [ones]
    for site, bits in zip(sites[:1:-1], columns[:1:-1], strict=True):
        rights.append(_contract_site(rights[-1], site.T, bits))
    for _ in range(2 * n_sweeps):
        lefts = [ones]
        for j in range(len(sites) - 1):
            pair = np.tensordot(sites[j].transpose(1, 0, 2), sites[j + 1], 1).reshape(2 * len(sites[j]), -1)
            left, right = _scatter_by_bit(lefts[-1], columns[j]), _scatter_by_bit(rights.pop(), columns[j + 1])
            amplitudes = np.einsum("sb,sb->s", left @ pair, right)
            gradient = 2 * (pair - left.T @ (right / (len(strings) * amplitudes)[:, None]))
            u, values, v = np.linalg.svd(pair - step * gradient / max(1, np.linalg.norm(gradient)), full_matrices=False)
            n_retained = min(max_bond, (values > 1e-7 * values[0]).sum())
            sites[j] = u[:, :n_retained].reshape(2, -1, n_retained).transpose(1, 0, 2)
            sites[j + 1] = (values[:n_retained, None] * v[:n_retained] / np.linalg.norm(values[:n_retained])).reshape(
                n_retained, 2, -1
            )
            lefts.append(left @ u[:, :n_retained])
        sites, columns, rights = [site.T for site in reversed(sites)], columns[::-1], lefts[:-1]
    return sites


def draw_strings(sites, count, rng):
    rows, strings, row_indices = np.ones((count, 1)), [], np.arange(count)
    for site in sites:
        branches = (rows @ site.reshape(len(site), -1)).reshape(count, 2, -1)
        masses = np.einsum("sxb,sxb->sx", branches, branches)
        bits = (rng.random(count) * (masses[:, 0] + masses[:, 1]) < masses[:, 1]).astype(int)
        rows = branches[row_indices, bits]
        strings.append(bits)
    return np.array(strings).T
