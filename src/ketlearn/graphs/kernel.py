"""The quantum evolution kernel (Henry, Thabet, Dalyac and Henriet, 2021)."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import networkx as nx
import numpy as np

from ketlearn.arrays import Floats
from ketlearn.graphs.divergence import compute_jensen_shannon
from ketlearn.graphs.features import FEATURES, Features, LocalFeatures, OutcomeFeatures, SpectrumFeatures
from ketlearn.graphs.histograms import Histograms, ShotSampler
from ketlearn.graphs.packing import Fields, GraphSet
from ketlearn.graphs.rydberg import Rydberg
from ketlearn.graphs.simulation import PulseProtocol
from ketlearn.seeds import Seeded, check_seed
from ketlearn.validation import check_choice, check_count, check_number, check_positive, check_shots


def resolve_hamiltonian(hamiltonian: Any) -> str | Rydberg:
    """Return "ising", "xy" or a `Rydberg` instance for the `hamiltonian` parameter."""
    if isinstance(hamiltonian, Rydberg):
        return hamiltonian
    name = check_choice("hamiltonian", hamiltonian, ("ising", "xy", "rydberg"))
    return Rydberg() if name == "rydberg" else name


def _check_number_sequence(name: str, values: Any, low: float = -math.inf, high: float = math.inf) -> Floats:
    """Return the parameter `name`'s `values` as a float vector, or raise ValueError unless all are in [low, high]."""
    if np.ndim(values) != 1:
        raise ValueError(f"{name} must be a sequence of numbers, not {values!r}.")
    return np.array([check_number(f"Each of {name}", value, low, high) for value in values], float)


class EvolutionKernel(Seeded):
    """The quantum evolution kernel between graphs (Henry et al., 2021).

    It is exp(-mu JS), where JS is the Jensen-Shannon divergence between what is measured on the two graphs.

    Each node is a spin. From |0...0>, the first pulse exp(-i a sum Y) is followed by rounds of free evolution
    and a further pulse. An edge's "weight" is its coupling, and a node's "label" sets a field on it.

    Parameters
    ----------
    hamiltonian : {"ising", "xy", "rydberg"} or Rydberg, default="ising"
        How the spins interact between pulses.
    pulses : sequence of float, default=(pi / 4, 0.3)
        The angle of each pulse. There is one more than there are times.
    times : sequence of float, default=(1.0,)
        The length of each round of free evolution. Their number is the depth.
    mu : float, default=1.0
        How fast the kernel falls with the divergence.
    feature : {"energy", "excitations", "local", "closed_form"}, default="energy"
        The first two are distributions of outcomes, and need the whole state of each connected component. "local"
        counts nodes by <n_v> and edges by <n_u n_v>, and "closed_form" is the spectrum of <sum n>(t), which depends on
        the first pulse alone. Those two are for the Ising Hamiltonian, and at depth 1 they take graphs of any size.
    fields : float or dict, default=1.0
        A dict gives each label's field, and 0 to the others. A number multiplies numeric labels, and a fixed value near
        1 for any other label.
    bin_width : float, optional
        1 by default, and 1/32 for local features. A value between two bins is shared between them.
    shots : int, optional
        Measurements of each graph. By default, features are exact. Every evaluation is its own draw.
    detection_errors : (float, float), default=(0.0, 0.0)
        The probabilities of reading a ground-state atom as excited, and an excited atom as in the ground state.
    max_qubits : int, default=24
        A graph with a larger component or light cone raises a `ResourceError` that names it.
    random_state : int, RandomState or None, optional
        Seeds the shots, as for `Simulator`.
    n_jobs : int or "auto", default="auto"
        The number of threads.

    Examples
    --------
    >>> hexagon, triangles = nx.cycle_graph(6), nx.disjoint_union(nx.cycle_graph(3), nx.cycle_graph(3))
    >>> EvolutionKernel()([hexagon], [hexagon, triangles]).round(4)
    array([[1.    , 0.9807]])
    """

    def __init__(
        self,
        hamiltonian: str | Rydberg = "ising",
        pulses: Sequence[float] = (math.pi / 4, 0.3),
        times: Sequence[float] = (1.0,),
        mu: float = 1.0,
        *,
        feature: str = "energy",
        fields: Fields = 1.0,
        bin_width: float | None = None,
        shots: int | None = None,
        detection_errors: tuple[float, float] = (0.0, 0.0),
        max_qubits: int = 24,
        random_state: Any = None,
        n_jobs: int | str | None = "auto",
    ) -> None:
        self.hamiltonian = hamiltonian
        self.pulses = pulses
        self.times = times
        self.mu = mu
        self.feature = feature
        self.fields = fields
        self.bin_width = bin_width
        self.shots = shots
        self.detection_errors = detection_errors
        self.max_qubits = max_qubits
        self.random_state = random_state
        self.n_jobs = n_jobs

    def __call__(self, X: Iterable[nx.Graph], Y: Iterable[nx.Graph] | None = None) -> Floats:
        """Compute the kernel between graphs.

        Parameters
        ----------
        X : iterable of networkx.Graph
            Undirected graphs.
        Y : iterable of networkx.Graph, optional
            Other graphs. Without them, X is compared with itself.

        Returns
        -------
        ndarray of shape (len(X), len(Y))
            The kernel values.
        """
        mu = check_positive("mu", self.mu)
        left = self.histograms(X)
        if Y is None or Y is X:
            return np.exp(-mu * compute_jensen_shannon(left.values, None, self.outcome_shots))
        return np.exp(
            -mu * compute_jensen_shannon(left.on(left.bins), self.histograms(Y).on(left.bins), self.outcome_shots)
        )

    @property
    def outcome_shots(self) -> int | None:
        """The shot count of each outcome histogram, from which the Jensen-Shannon divergence's bias is corrected.

        The value is `shots`, or None if `feature` is "local", whose histograms count nodes and edges instead of shots.
        """
        return None if self.feature == "local" else self.shots

    def histograms(self, graphs: Iterable[nx.Graph]) -> Histograms:
        """Simulate the pulse sequence on each of `graphs`, and return each graph's histogram of the measured `feature`.

        Parameters
        ----------
        graphs : iterable of networkx.Graph
            Undirected graphs.

        Returns
        -------
        Histograms
            A row for each graph.

        Examples
        --------
        >>> EvolutionKernel().histograms([nx.path_graph(3)]).values.round(4)
        array([[0.4572, 0.3203, 0.2224]])
        """
        return self.measure(self.prepare(GraphSet.pack(graphs)))

    def _check_pulse_sequence(self) -> tuple[Floats, Floats]:
        """Return `pulses` (rotation angles) and `times` (durations of free evolution) as float arrays.

        Raise ValueError if a value is not a finite number, a time is negative, or `len(pulses) != len(times) + 1`.
        """
        pulses, times = (
            _check_number_sequence("pulses", self.pulses),
            _check_number_sequence("times", self.times, low=0),
        )
        if len(pulses) != len(times) + 1:
            raise ValueError(
                f"A pulse comes before and after every time, so {len(times)} times need {len(times) + 1} pulses, "
                f"not {len(pulses)}."
            )
        return pulses, times

    def prepare(self, graphs: GraphSet) -> Features:
        """Precompute the structure of `graphs` that `measure` needs, such as their distinct connected components.

        The result does not depend on the values of the pulse angles, times or fields, so a search reuses it in every
        trial. Raises ValueError if `feature` does not support the Hamiltonian or the depth, and ResourceError if a
        subgraph to simulate has more than `max_qubits` nodes.

        Parameters
        ----------
        graphs : GraphSet
            The graphs, packed into arrays.

        Returns
        -------
        Features
            What `measure` takes. It holds for this Hamiltonian, feature and depth.
        """
        hamiltonian, depth = resolve_hamiltonian(self.hamiltonian), len(self._check_pulse_sequence()[1])
        feature = check_choice("feature", self.feature, FEATURES)
        max_qubits = check_count("max_qubits", self.max_qubits)
        if feature in ("energy", "excitations"):
            return OutcomeFeatures(graphs, feature, hamiltonian, max_qubits)
        if hamiltonian != "ising":
            raise ValueError(f'feature={feature!r} needs hamiltonian="ising": only its light cones are exact.')
        if depth < 1 or (feature == "closed_form" and depth > 1):
            raise ValueError(f"feature={feature!r} cannot be computed at depth {depth}. Give one time and two pulses.")
        return LocalFeatures(graphs, depth, max_qubits) if feature == "local" else SpectrumFeatures(graphs)

    def measure(self, prepared: Features) -> Histograms:
        """Simulate the pulse sequence on the graphs in `prepared`, and return each graph's histogram of `feature`.

        Parameters
        ----------
        prepared : Features
            What `prepare` returned.

        Returns
        -------
        Histograms
            A row for each graph.
        """
        return self._measure_with_fields(prepared, self.fields)

    def _measure_with_fields(self, prepared: Features, label_fields: Fields) -> Histograms:
        """Simulate the pulse sequence on the graphs in `prepared`, and return each graph's histogram of `feature`.

        `label_fields` replaces the `fields` parameter. It is a dict from node label to on-site energy, or a factor on
        each label's default energy.
        """
        errors = _check_number_sequence("detection_errors", self.detection_errors, 0, 1).tolist()
        if len(errors) != 2:
            raise ValueError(f"detection_errors must be two probabilities, not {self.detection_errors!r}.")
        hamiltonian = resolve_hamiltonian(self.hamiltonian)
        fields = prepared.graphs.compute_fields(label_fields)
        protocol = PulseProtocol(
            hamiltonian, *self._check_pulse_sequence(), fields, (errors[0], errors[1]), self.n_jobs
        )
        bin_width = None if self.bin_width is None else check_positive("bin_width", self.bin_width)
        check_seed(self.random_state)
        shots = None
        if self.shots is not None:
            seed = self.next_seed(protocol.pulses, protocol.times, fields, *prepared.graphs.adjacency)
            shots = ShotSampler(check_shots("shots", self.shots), np.random.default_rng(seed))
        return prepared.compute_histograms(protocol, bin_width, shots)
