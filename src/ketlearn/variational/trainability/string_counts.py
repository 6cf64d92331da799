"""The dimension of the algebra of Pauli strings, without listing it.

Over GF(2), a commutator adds two strings that anticommute, so each connected set of generators fills one orbit of a
group of transvections. If the set is a graph's edges, two of which anticommute when they share one end, the strings
are pairs of Majorana operators. Otherwise they fill all that a quadratic form allows.
"""

from collections.abc import Iterable, Iterator, Sequence

from ketlearn.variational.trainability.pauli_strings import compute_anticommutation_masks, list_set_bits


def _compute_gf2_rank(vectors: Iterable[int]) -> int:
    """Return the rank over GF(2) of `vectors`, which are bit masks."""
    pivots: dict[int, int] = {}
    for vector in vectors:
        while vector and (pivot := pivots.setdefault(vector.bit_length(), vector)):
            vector ^= pivot
    return len(pivots)


def _iter_components(masks: Sequence[int]) -> Iterator[list[int]]:
    """Yield the generator indices of each connected component of the anticommutation graph, in breadth-first order.

    Bit j of `masks[k]` is set if generators j and k anticommute.
    """
    unvisited = (1 << len(masks)) - 1
    while unvisited:
        order = [unvisited.bit_length() - 1]
        unvisited ^= 1 << order[0]
        for k in order:
            if reached := masks[k] & unvisited:
                order += list_set_bits(reached)
                unvisited ^= reached
        yield order


def _find_root_graph(order: Sequence[int], masks: Sequence[int]) -> dict[int, tuple[int, int]] | None:
    """Return the two vertices of each generator in a simple graph whose line graph is the component `order`, or None.

    `masks` has the anticommutation masks. A new vertex is the second of its edge, and they are numbered in order. An
    edge has several options only while the graph has at most four vertices, so backtracking is short.
    """
    attempts = [({order[0]: (0, 1)}, [1 << order[0]] * 2, 1 << order[0])]
    while attempts:
        edges, incidence, assigned = attempts.pop()
        for k in order[len(edges) :]:
            neighbours, options = masks[k] & assigned, []
            for a in edges[neighbours.bit_length() - 1]:
                if rest := neighbours ^ incidence[a]:
                    others = edges[rest.bit_length() - 1]
                    options += [(a, b) for b in others if incidence[b] == rest and not rest & incidence[a]]
                else:  # Tried last, so that three generators make a triangle: a star would count X, Y and Z twice.
                    options.insert(0, (a, len(incidence)))
            if not options:
                break
            assigned |= 1 << k
            states = [*((edges.copy(), incidence.copy(), assigned) for _ in options[1:]), (edges, incidence, assigned)]
            for (a, b), (state_edges, state_incidence, _) in zip(options, states, strict=True):
                state_edges[k] = a, b
                if b == len(state_incidence):
                    state_incidence.append(0)
                state_incidence[a] |= 1 << k
                state_incidence[b] |= 1 << k
            attempts += states[:-1]
        else:
            return edges
    return None


def _count_majorana_pairs(order: Sequence[int], strings: Sequence[int], masks: Sequence[int]) -> int | None:
    """Return the dimension of the Lie algebra of the generators with indices `order`, if they are free fermions.

    That is so if their anticommutation graph, which must be connected, is a line graph. Otherwise return None. The
    algebra is a sum of copies of so(vertex count), whose number doubles with each independent product around a
    cycle. `strings` and `masks` have each generator's Pauli string and anticommutation mask.
    """
    representatives: dict[int, int] = {}
    # Generators that anticommute with the same others are parallel edges.
    cycles = [strings[k] ^ strings[representatives.setdefault(masks[k], k)] for k in order]
    edges = _find_root_graph(list(representatives.values()), masks)
    if edges is None:
        return None
    paths = [0]
    for k, (a, b) in edges.items():
        if b == len(paths):
            paths.append(paths[a] ^ strings[k])
        cycles.append(paths[a] ^ paths[b] ^ strings[k])
    return len(paths) * (len(paths) - 1) // 2 << _compute_gf2_rank(cycles)


def _count_by_quadratic_form(order: Sequence[int], strings: list[int], masks: list[int]) -> int:
    """Return the dimension of the Lie algebra of the generators with indices `order`, if not free fermions.

    Their anticommutation graph must be connected, and not a line graph. `strings` and `masks` have each generator's
    Pauli string and anticommutation mask. The result counts the non-central products with Q = 1, where Q is 1 on
    generators and Q(ab) = Q(a) + Q(b) + <a, b>. Anticommuting pairs are split off, modifying `strings` and `masks`
    in place, until only central products remain.
    """
    form, n_pairs, arf, central = -1, 0, 0, []
    remaining = sum(1 << k for k in order)
    for u in sorted(order, reverse=True):
        if not remaining >> u & 1:
            continue
        if not masks[u] & remaining:
            central.append(strings[u] << 1 | form >> u & 1)
            remaining ^= 1 << u
            continue
        w = (masks[u] & remaining).bit_length() - 1
        remaining ^= 1 << u | 1 << w
        mask_u, mask_w = masks[u] & remaining, masks[w] & remaining
        form_u, form_w = form >> u & 1, form >> w & 1
        n_pairs += 1
        arf ^= form_u & form_w
        form ^= mask_w * form_u ^ mask_u * form_w ^ mask_u & mask_w
        for moved, string, mask in ((mask_u, strings[w], mask_w), (mask_w, strings[u], mask_u)):
            for k in list_set_bits(moved):
                strings[k] ^= string
                masks[k] ^= mask
    size, n_central = 1 << n_pairs, _compute_gf2_rank(vector >> 1 for vector in central)
    # A product of generators is the identity yet has Q = 1, so Q excludes no string.
    if _compute_gf2_rank(central) > n_central:
        return size**2 - 1 << n_central
    if any(vector & 1 for vector in central):
        return size**2 - 1 << n_central - 1
    return size * (size + 1 if arf else size - 1) // 2 << n_central


def count_algebra_strings(generators: Sequence[int], n_qubits: int) -> int:
    """Return the dimension of the Lie algebra of `generators`, which are distinct Pauli strings encoded as integers."""
    strings, masks = list(generators), compute_anticommutation_masks(generators, n_qubits)
    return sum(
        _count_majorana_pairs(order, strings, masks) or _count_by_quadratic_form(order, strings, masks)
        for order in list(_iter_components(masks))
    )
