"""A small workload from each family of methods. Each takes a seed that changes its parameters."""

import networkx as nx
import numpy as np

from ketlearn import noise
from ketlearn.amplitude import estimate_amplitude, solve_mdp
from ketlearn.backends import Simulator
from ketlearn.certification import sample_statistic
from ketlearn.feature_maps import AlternatingMap, ZZMap
from ketlearn.generative import BornMachine
from ketlearn.graphs import EvolutionKernel
from ketlearn.kernels import QSVC, FidelityKernel, FisherKernel
from ketlearn.reservoirs import NoiseInducedReservoir
from ketlearn.variational import QNNRegressor


def make_uniform_array(seed, *shape):
    return np.random.default_rng(seed).uniform(size=shape)


def run_fisher_svc(seed):
    X = make_uniform_array(seed, 40, 4)
    return QSVC(FisherKernel(AlternatingMap(scale=1 + seed / 999))).fit(X, X[:, 0] > 0.5).decision_function(X)


def run_tensor_network_kernel(seed):
    return FidelityKernel(ZZMap(1, "linear", scale=0.1 + seed / 999))(make_uniform_array(seed, 24, 24))


def run_noisy_kernel(seed):
    return FidelityKernel(ZZMap(), Simulator(100, noise.Depolarizing(0.01 + seed / 9999), 0))(
        make_uniform_array(seed, 140, 3)
    )


def run_reservoir(seed):
    return NoiseInducedReservoir(4, 1 + seed / 999, noise.AmplitudeDamping(0.1)).run(
        make_uniform_array(seed, 20, 200, 1)
    )[0]


def run_qnn(seed):
    X = make_uniform_array(seed, 16, 2)
    return QNNRegressor(max_epochs=2, random_state=seed).fit(X, X[:, 0]).predict(X)


def run_graph_kernel(seed):
    return EvolutionKernel()([nx.gnm_random_graph(9, 12, seed + k) for k in range(4)])


def run_born_machine(seed):
    return BornMachine(4, n_sweeps=2).fit(make_uniform_array(seed, 50, 10) > 0.5).sample(5000, seed)


def run_amplitude_estimation(seed):
    transition_weights = make_uniform_array(seed, 3, 2, 3)
    values = solve_mdp(
        transition_weights / transition_weights.sum(axis=2, keepdims=True),
        make_uniform_array(seed, 3, 2),
        0.5,
        0.5,
        seed,
    ).values
    return np.append(values, estimate_amplitude(make_uniform_array(seed, 300), random_state=seed).estimate)


def run_certification(seed):
    return sample_statistic([np.diag([0.7, 0.3]), np.eye(2) / 2], copies=100, draws=5, random_state=seed)


WORKLOADS = [
    run_fisher_svc,
    run_tensor_network_kernel,
    run_noisy_kernel,
    run_reservoir,
    run_qnn,
    run_graph_kernel,
    run_born_machine,
    run_amplitude_estimation,
    run_certification,
]
