"""Piquasso's Fock-space simulation."""

import numpy as np
import piquasso as pq


def prepare_kerr_cost(chi, alpha, cutoff):
    """Return a function that gives the coherent-state cost of a Kerr gate."""
    with pq.Program() as program:
        pq.Q() | pq.Vacuum()
        pq.Q(0) | pq.Displacement(r=alpha) | pq.Kerr(xi=chi) | pq.Displacement(r=alpha, phi=np.pi)
    simulator = pq.PureFockSimulator(d=1, config=pq.Config(cutoff=cutoff))
    return lambda: 1 - simulator.execute(program).state.fock_probabilities[0]
