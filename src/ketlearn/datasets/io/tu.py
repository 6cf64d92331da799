"""Read a directory of graphs in the format of the TUDataset collection."""

import contextlib
import os
import re
import warnings
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray
lazy import networkx as nx

from ketlearn.arrays import Floats, Integers, Mask
from ketlearn.datasets.io.cell_parsing import flag_missing_cells
from ketlearn.errors import ResourceError
from ketlearn.files import check_file_size, read_text

Cells = NDArray[np.object_]

_SEPARATORS = str.maketrans(',;"', "   ")
# NetworkX takes hundreds of bytes for each node and edge, so a data set at these limits fills a few gigabytes.
MAX_FILE_BYTES, MAX_NODES = 1 << 27, 2_000_000


class GraphData(NamedTuple):
    """The graphs of a data set in the TUDataset format, with their targets."""

    graphs: list[nx.Graph]
    labels: NDArray[Any] | None
    """The class of each graph, if the data set has classes."""
    values: Floats | None
    """The regression target of each graph, if the data set has one."""
    unused: list[str]
    """Files whose contents do not enter the graphs."""


_FILE_ROLES = (
    "A",
    "graph_indicator",
    "graph_labels",
    "graph_attributes",
    "node_labels",
    "node_attributes",
    "edge_labels",
    "edge_attributes",
)


def _find_dataset_files(directory: Path) -> dict[str, Path]:
    """Map each file role, such as "A" or "graph_labels", to its file in `directory`, or in its only subdirectory."""
    files = sorted(path for path in directory.iterdir() if not path.name.startswith("."))
    paths = {}
    for role in _FILE_ROLES:
        matches = [path for path in files if re.fullmatch(rf"(.*_)?{role}\.txt", path.name, re.IGNORECASE)]
        if len(matches) > 1:
            raise ValueError(
                f"{directory} holds both {matches[0].name} and {matches[1].name}. Keep one data set in a folder."
            )
        if matches:
            paths[role] = matches[0]
    subdirectories = [path for path in files if path.is_dir()]
    if not paths and len(subdirectories) == 1:  # An unpacked archive often adds one level.
        return _find_dataset_files(subdirectories[0])
    for role in _FILE_ROLES[:2]:
        if role not in paths:
            raise ValueError(f"{directory} is not a TU graph folder: it has no file named NAME_{role}.txt.")
    return paths


def _read_lines(path: Path, n_rows: int | None = None, item_name: str = "") -> list[str]:
    """Return the nonempty lines of `path`, with separators replaced by spaces.

    If `n_rows` is given, there must be that many. `item_name`, such as "nodes", is used in the error message.
    """
    check_file_size(path, MAX_FILE_BYTES, "graphs")
    lines = list(filter(str.strip, read_text(path).translate(_SEPARATORS).splitlines()))
    if n_rows is not None and len(lines) != n_rows:
        raise ValueError(
            f"{path} has {len(lines):,} rows, but there are {n_rows:,} {item_name}. "
            "It needs one row for each, and no header."
        )
    return lines


def _split_cells(path: Path, lines: list[str], is_integer: bool = False) -> Cells:
    """Split the `lines` of `path` into a 2-D array: of integers if `is_integer` and all parse as such, else of text."""
    if is_integer and lines and "".join(lines).isascii():  # NumPy's parser of integers can crash on other characters.
        with contextlib.suppress(ValueError):
            return np.loadtxt(lines, np.int32, comments=None, ndmin=2)
    try:
        return np.loadtxt(lines, object, comments=None, ndmin=2) if lines else np.empty((0, 2), object)
    except ValueError as error:
        raise ValueError(
            f"{path} has rows of different lengths: {str(error).partition(';')[0]}. TU files take no title or notes."
        ) from None


def _coerce_to_floats(cells: Cells) -> Floats:
    """Convert `cells` to floats, with NaN for a cell that is not a number."""
    try:
        return cells.astype(float)
    except ValueError:
        return np.asarray(pd.to_numeric(cells.ravel(), errors="coerce"), float).reshape(cells.shape)


def _is_integer(numbers: Floats) -> Mask:
    """Return a mask of the `numbers` that are integers of at most 15 digits."""
    return (numbers == np.round(numbers)) & (np.abs(numbers) < 1e15)


def _parse_numbers(cells: Cells, path: Path, n_columns: int, is_integer: bool) -> NDArray[Any]:
    """Convert the `cells` of `path` to `n_columns` columns of finite numbers, integers if `is_integer`, or raise
    ValueError.
    """
    if len(cells) and cells.shape[1] != n_columns:
        raise ValueError(f"{path} has {cells.shape[1]:,} values in a row, and should have {n_columns}.")
    numbers = _coerce_to_floats(cells).reshape(-1, n_columns)
    if len(invalid_indices := np.argwhere(~(_is_integer(numbers) if is_integer else np.isfinite(numbers)))):
        row, column = invalid_indices[0]
        requirement = "a whole number of at most 15 digits" if is_integer else "a number"
        raise ValueError(f"Row {row + 1:,} of {path} holds {cells[row, column][:40]!r}, which is not {requirement}.")
    return numbers.astype(np.int64) if is_integer else numbers


def _read_labels(path: Path, n_rows: int, item_name: str) -> list[Any]:
    """Read one label for each of `n_rows` items (`item_name`, such as "nodes") from `path`.

    Each label is parsed as a number or as text independently of the others, so that two data sets agree.
    """
    codes, spellings = pd.factorize(np.array(_read_lines(path, n_rows, item_name), object))
    names = np.array([" ".join(spelling.split()) for spelling in spellings], object)
    numbers = _coerce_to_floats(names)
    is_name = ~np.isfinite(numbers)
    if (
        is_name.any() and flag_missing_cells(pd.Series(names[is_name], dtype="string")).all()
    ):  # Among names, Na is sodium.
        row = int(is_name[codes].argmax())
        raise ValueError(
            f"Row {row + 1:,} of {path} holds {names[codes[row]]!r}, but all the {item_name} need a label."
        )
    labels = [
        name if named else int(number) if is_integer else number
        for name, named, number, is_integer in zip(names, is_name, numbers.tolist(), _is_integer(numbers), strict=True)
    ]
    return [labels[code] for code in codes.tolist()]


def _read_scalar_attribute(path: Path | None, n_rows: int, item_name: str) -> Floats | None:
    """Read one number for each of `n_rows` items from `path`. Return None if `path` is None or has several columns."""
    if path is None or (cells := _split_cells(path, _read_lines(path, n_rows, item_name))).shape[1] != 1:
        return None
    return _parse_numbers(cells, path, 1, is_integer=False)[:, 0]


def _read_graph_indices(path: Path) -> Integers:
    """Read the graph indicator file at `path`, and return the zero-based graph index of each node."""
    if not (lines := _read_lines(path)):
        raise ValueError(f"{path} is empty.")
    if len(lines) > MAX_NODES:
        raise ResourceError(f"{path} lists {len(lines):,} nodes, and the limit is {MAX_NODES:,}. Use fewer graphs.")
    graph_indices = _parse_numbers(_split_cells(path, lines, is_integer=True), path, 1, is_integer=True)[:, 0] - 1
    if graph_indices.min() < 0:
        raise ValueError(
            f"Row {graph_indices.argmin() + 1:,} of {path} holds {graph_indices.min() + 1}, but graphs count from 1."
        )
    return graph_indices


def _count_graphs(graph_indices: Integers, indicator: Path, targets: Path | None) -> int:
    """Return the number of graphs, including empty ones, from each node's `graph_indices` and the `targets` file.

    An empty graph leaves a gap in the `indicator` file, but only the targets reveal one at the end.
    """
    highest, n_filled = int(graph_indices.max()) + 1, len(np.unique(graph_indices))
    rows = _read_lines(targets) if targets else []
    n_graphs = max(highest, len(rows))
    if n_graphs > 2 * n_filled:
        raise ValueError(
            f"{indicator} gives nodes to only {n_filled:,} of {n_graphs:,} graphs. "
            "Number the graphs 1, 2, 3, ..., and give each one row of the labels."
        )
    # A header or a closing note would pass for one more graph.
    for row in (0, len(rows) - 1) if n_graphs > highest else ():
        if rows.count(rows[row]) == 1 and np.isnan(_coerce_to_floats(np.array(rows[row].split(), object))).any():
            text = rows[row].strip()[:40]
            raise ValueError(f"Row {row + 1:,} of {targets} holds {text!r}, but TU files take no header or notes.")
    return n_graphs


def _read_edges(path: Path, graph_indices: Integers) -> Integers:
    """Read the edge list at `path` as an (edges, 2) array of zero-based node indices, the smaller first.

    `graph_indices` holds each node's graph index. Raise ValueError if a node index is out of range, or if an edge
    joins two graphs.
    """
    edges = _parse_numbers(_split_cells(path, _read_lines(path), is_integer=True), path, 2, is_integer=True) - 1
    if len(outside := np.flatnonzero(((edges < 0) | (edges >= len(graph_indices))).any(axis=1))):
        raise ValueError(
            f"Row {outside[0] + 1:,} of {path} joins nodes {(edges[outside[0]] + 1).tolist()}, "
            f"but nodes are numbered from 1 to {len(graph_indices):,}."
        )
    if len(crossing := np.flatnonzero(graph_indices[edges[:, 0]] != graph_indices[edges[:, 1]])):
        raise ValueError(f"Row {crossing[0] + 1:,} of {path} joins nodes of two different graphs.")
    return np.column_stack([np.minimum(*edges.T), np.maximum(*edges.T)])


def _group_by_graph(graph_indices: Integers, n_graphs: int) -> list[Integers]:
    """Return, for each of `n_graphs` graphs, the indices of the items that `graph_indices` assigns to it."""
    return np.split(graph_indices.argsort(kind="stable"), np.bincount(graph_indices, minlength=n_graphs).cumsum()[:-1])


def describe_empty_graphs(graphs: list[nx.Graph]) -> str:
    """Return a sentence that counts and lists the `graphs` with no nodes, or "" if there are none."""
    numbers = [str(number) for number, graph in enumerate(graphs, 1) if not len(graph)]
    if len(numbers) < 2:
        return f"1 graph has no nodes, and is kept: graph {numbers[0]}." if numbers else ""
    listing = ", ".join(numbers[:20])
    if len(numbers) > 20:
        listing += ", ..."
    return f"{len(numbers):,} graphs have no nodes, and are kept: graphs {listing}."


def read_tu(folder: str | os.PathLike[str]) -> GraphData:
    """Read a directory in the TUDataset format: NAME_A.txt, NAME_graph_indicator.txt and the optional files.

    Node labels become each node's "label", and a single column of edge attributes each edge's "weight".
    An edge that is listed several times, in either direction, is one edge. A graph to which the indicator gives
    no nodes is kept, and a warning names it.

    Parameters
    ----------
    folder : str or path
        The folder that holds the files.

    Returns
    -------
    GraphData
        A named tuple of `graphs`, their `labels` and `values` (None if the folder lacks them), and `unused` files.
    """
    paths = _find_dataset_files(Path(folder))
    indicator = paths.pop("graph_indicator")
    graph_indices = _read_graph_indices(indicator)
    name = Path(folder).resolve().name
    n_graphs = _count_graphs(graph_indices, indicator, paths.get("graph_labels", paths.get("graph_attributes")))
    edges = _read_edges(paths.pop("A"), graph_indices)
    _, first_indices, inverse = np.unique(edges @ [len(graph_indices), 1], return_index=True, return_inverse=True)

    graphs = [nx.Graph(name=f"graph {number + 1} of {name}") for number in range(n_graphs)]
    names = _read_labels(paths.pop("node_labels"), len(graph_indices), "nodes") if "node_labels" in paths else None
    nodes = (
        range(len(graph_indices)) if names is None else [(node, {"label": label}) for node, label in enumerate(names)]
    )
    for graph, members in zip(graphs, _group_by_graph(graph_indices, n_graphs), strict=True):
        graph.add_nodes_from([nodes[node] for node in members.tolist()])
    if (weights := _read_scalar_attribute(paths.get("edge_attributes"), len(edges), "edge rows")) is not None:
        path = paths.pop("edge_attributes")
        if len(unequal := np.flatnonzero(weights != weights[first_indices][inverse])):
            raise ValueError(
                f"Row {unequal[0] + 1:,} of {path} gives an edge a second weight. Edges have no direction."
            )
    for graph, members in zip(graphs, _group_by_graph(graph_indices[edges[first_indices, 0]], n_graphs), strict=True):
        data = [] if weights is None else [[{"weight": weight} for weight in weights[first_indices[members]].tolist()]]
        graph.add_edges_from(zip(*edges[first_indices[members]].T.tolist(), *data, strict=True))

    labels = None
    if "graph_labels" in paths:
        classes = _read_labels(paths.pop("graph_labels"), len(graphs), "graphs")
        labels = np.array(list(map(str, classes)), object) if str in map(type, classes) else np.array(classes)
    if (values := _read_scalar_attribute(paths.get("graph_attributes"), len(graphs), "graphs")) is not None:
        del paths["graph_attributes"]
    if empty := describe_empty_graphs(graphs):
        warnings.warn(f"{folder}: {empty}", stacklevel=2)
    return GraphData(graphs, labels, values, [path.name for path in paths.values()])
