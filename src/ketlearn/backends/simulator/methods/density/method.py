"""The density-matrix simulation method: the function that estimates each type of request."""

from functools import partial

from ketlearn.backends.simulator.method_protocol import SimulationMethod
from ketlearn.backends.simulator.methods.density import noisy_fisher, noisy_states, trajectories
from ketlearn.backends.simulator.requests import Expectations, FisherKernelValues, Overlaps, Samples, Trajectories
from ketlearn.backends.simulator.sampling.samples import estimate_sampling_from_expectations

METHOD = SimulationMethod(
    "density matrices",
    {
        Expectations: noisy_states.estimate_expectations,
        Overlaps: noisy_states.estimate_overlaps,
        Samples: partial(estimate_sampling_from_expectations, noisy_states.estimate_expectations),
        FisherKernelValues: noisy_fisher.estimate_fisher_kernel,
        Trajectories: trajectories.estimate_trajectories,
    },
    accepts_evolution=True,
)
