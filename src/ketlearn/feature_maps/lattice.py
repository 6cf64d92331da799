"""A feature map whose two-qubit gates follow a device's coupling graph."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, Self

import networkx as nx
import numpy as np
from qiskit.circuit import QuantumCircuit
from qiskit.providers import BackendV2
from qiskit.transpiler import CouplingMap
from sklearn.base import clone

from ketlearn.arrays import Floats
from ketlearn.feature_maps.interacting import Pairs
from ketlearn.feature_maps.template import CircuitTemplate, TemplateMap, check_gate_count
from ketlearn.noise.calibration import DEAD_ERROR_THRESHOLD, DeviceNoise
from ketlearn.validation import check_count, check_number


def _list_working_couplers(noise: DeviceNoise) -> list[tuple[int, ...]]:
    """Return the qubit pairs of a device's working two-qubit gates, from its calibration data `noise`.

    A pair is omitted if its gate error is at least `DEAD_ERROR_THRESHOLD`, or if either qubit is in
    `noise.dead_qubits`. Raise ValueError if `noise` lists no qubit pairs, as for all-to-all connectivity.
    """
    couplers = [(qubits, error) for _, qubits, _, error in noise.gates if len(qubits) == 2]
    if not couplers:
        raise ValueError(f"{noise.name} couples any two qubits, so it has no graph to follow. Give a list of edges.")
    return [
        qubits for qubits, error in couplers if error < DEAD_ERROR_THRESHOLD and noise.dead_qubits.isdisjoint(qubits)
    ]


def _read_coupling_edges(coupling: Any) -> Pairs:
    """Return the sorted, undirected edges of `coupling`: a backend, a DeviceNoise, a CouplingMap or a list of pairs."""
    if isinstance(coupling, BackendV2):
        coupling = DeviceNoise.from_backend(coupling)
    if isinstance(coupling, DeviceNoise):
        coupling = _list_working_couplers(coupling)
    edges = list(coupling.get_edges()) if isinstance(coupling, CouplingMap) else coupling
    is_list = isinstance(edges, list | tuple | np.ndarray) and all(np.shape(edge) == (2,) for edge in edges)
    pairs = np.array(edges if is_list else [])
    if pairs.dtype.kind not in "iu" or pairs.min() < 0 or (pairs[:, 0] == pairs[:, 1]).any():
        raise ValueError(
            f"coupling must be a Qiskit backend, a CouplingMap or pairs of different qubits, not {coupling!r}."
        )
    return tuple(sorted({(first, second) for first, second in np.sort(pairs).tolist()}))


@lru_cache(maxsize=16)
def _select_central_subgraph(edges: Pairs, n_qubits: int) -> tuple[tuple[int, ...], Pairs]:
    """Return the `n_qubits` qubits nearest to the centre of the coupling graph `edges`, and the edges among them.

    Only the largest connected component is used, and ValueError is raised if that has fewer than `n_qubits`
    qubits. The returned edges use indices into the returned qubits. Edges are sorted by a graph colouring, so that
    gates that can run in parallel are consecutive.
    """
    graph = nx.Graph(edges)
    graph = graph.subgraph(max(nx.connected_components(graph), key=len)).copy()
    if n_qubits > len(graph):
        raise ValueError(
            f"The map needs {n_qubits} connected qubits, and the coupling graph has {len(graph)} that work. "
            "Use fewer columns or qubits."
        )
    qubits = list(nx.bfs_tree(graph, min(nx.center(graph, usebounds=True)), sort_neighbors=sorted))[:n_qubits]
    subgraph = nx.relabel_nodes(graph.subgraph(qubits), {qubit: index for index, qubit in enumerate(qubits)})
    # Edges of one colour share no qubit, so a device runs them in parallel.
    colours = nx.greedy_color(nx.line_graph(subgraph))
    return tuple(qubits), tuple(sorted(colours, key=lambda edge: (colours[edge], edge)))


def _build_lattice_circuit(
    inputs: list[Any], weights: list[Any], n_qubits: int, edges: Pairs, angle: float
) -> QuantumCircuit:
    """Return layers of RY(input) and RX(weight) on each of `n_qubits` qubits, then RZZ(`angle`) on `edges`.

    There is one layer for each `n_qubits` entries of `weights`. `inputs` repeats if there are more qubits than
    inputs.
    """
    circuit = QuantumCircuit(n_qubits)
    for weight_offset in range(0, len(weights), n_qubits):
        for qubit in range(n_qubits):
            circuit.ry(inputs[qubit % len(inputs)], qubit)
            circuit.rx(weights[weight_offset + qubit], qubit)
        for edge in edges if angle else ():
            circuit.rzz(angle, *edge)
    return circuit


class LatticeMap(TemplateMap):
    """Layers of RY(x) RX(w) on each qubit and then RZZ on each working coupler, so a device needs no routing.

    The map uses a connected subgraph at the centre of the graph, and omits dead qubits and couplers. A copy or a
    saved model stores only the list of edges, so a later calibration does not change it.

    Parameters
    ----------
    coupling : BackendV2, DeviceNoise, CouplingMap or list of pairs of int
        The device, or its graph.
    layers : int, default=2
        How many times each column is uploaded.
    n_qubits : int, optional
        One for each column by default. With more, the columns repeat along the qubits.
    angle : float, default=0.5
        The angle of each RZZ gate. Entanglement is zero at 0, and maximal at pi / 2.
    scale : float, default=1.0
        Multiplies the columns.
    weights : array of shape (layers, n_qubits), optional
        The RX angles. By default they are uniform in [0.2, 0.8).
    random_state : int, RandomState or None, default=0
        Draws the weights.

    Examples
    --------
    >>> from qiskit.transpiler import CouplingMap
    >>> mapped = LatticeMap(CouplingMap.from_grid(3, 3))
    >>> mapped.qubits(5), mapped.circuit(5).circuit.count_ops()["rzz"]
    ([4, 1, 3, 5, 7], 8)
    """

    def __init__(
        self,
        coupling: Any,
        layers: int = 2,
        n_qubits: int | None = None,
        angle: float = 0.5,
        scale: float = 1.0,
        weights: Sequence[float] | Floats | None = None,
        random_state: Any = 0,
    ) -> None:
        self.coupling = coupling
        self.layers = layers
        self.n_qubits = n_qubits
        self.angle = angle
        self.scale = scale
        self.weights = weights
        self.random_state = random_state

    def _select_subgraph(self, n_features: int) -> tuple[tuple[int, ...], Pairs]:
        """Return the device qubits that the map uses for `n_features` columns, and the edges between their indices."""
        n_qubits = n_features if self.n_qubits is None else check_count("n_qubits", self.n_qubits, n_features)
        return _select_central_subgraph(_read_coupling_edges(self.coupling), n_qubits)

    def qubits(self, n_features: int) -> list[int]:
        """Return the index of the device qubit that each qubit of the map uses, for `n_features` columns.

        Parameters
        ----------
        n_features : int
            The number of columns.

        Returns
        -------
        list of int
            What `Device` and `Twin` take as `qubits`, to keep the map on its own patch.
        """
        return list(self._select_subgraph(check_count("n_features", n_features))[0])

    def _make_template(self, n_features: int) -> CircuitTemplate:
        """Return the template on the device subgraph for `n_features` columns, with a weight per qubit and layer."""
        qubits, edges = self._select_subgraph(n_features)
        n_layers = check_count("layers", self.layers)
        check_gate_count(n_layers * (2 * len(qubits) + len(edges)))
        return CircuitTemplate(
            _build_lattice_circuit, (len(qubits), edges, check_number("angle", self.angle)), n_layers * len(qubits)
        )

    def _draw_weights(self, rng: np.random.RandomState, count: int) -> Floats:
        """Return `count` random weights, uniform in [0.2, 0.8)."""
        return rng.uniform(0.2, 0.8, count)

    def _serialize_coupling(self) -> Any:
        """Return `coupling` as an array of edges if it is a backend, DeviceNoise or CouplingMap, else unchanged."""
        is_object = isinstance(self.coupling, BackendV2 | DeviceNoise | CouplingMap)
        return np.array(_read_coupling_edges(self.coupling)) if is_object else self.coupling

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "coupling": self._serialize_coupling()}

    def __sklearn_clone__(self) -> Self:
        return type(self)(**clone({**self.get_params(), "coupling": self._serialize_coupling()}, safe=False))
