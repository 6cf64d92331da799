"""Molecules written as SMILES, read through RDKit."""

import warnings
from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.utils.validation import check_is_fitted
lazy import networkx as nx
lazy from rdkit import Chem, rdBase

from ketlearn.arrays import Indices
from ketlearn.datasets.categories import UnseenCategoryWarning
from ketlearn.datasets.encoder import select_columns
from ketlearn.datasets.io.cell_parsing import describe_location
from ketlearn.datasets.io.tables import format_quoted_names
from ketlearn.extras import import_optional
from ketlearn.validation import check_instance, check_list

# Finding rings and the canonical form takes time that grows faster than the molecule.
MAX_ATOMS = 1000
_MAX_REPORTED_ERRORS = 10


def parse_molecules(smiles: pd.Series) -> list[Any]:
    """Return an RDKit molecule for each cell of `smiles`. Raise ValueError, listing the invalid cells, if there are
    any.
    """
    import_optional("rdkit", "molecules")
    parser_params = Chem.SmilesParserParams()
    parser_params.parseName = parser_params.sanitize = False  # Otherwise "CC O" is ethane with the name O.
    molecules, error_messages = [], {}
    with rdBase.BlockLogs():
        for row, text in enumerate(smiles.astype("string").fillna("").str.strip()):
            # RDKit drops the characters that it cannot read at the ends of the text.
            molecule = (
                Chem.MolFromSmiles(text, parser_params) if text and text.isascii() and text.isprintable() else None
            )
            if molecule is None:
                error_messages[row] = f"{text[:60]!r} is not SMILES" if text else "the cell is empty"
            elif molecule.GetNumAtoms() > MAX_ATOMS:
                error_messages[row] = f"it has {molecule.GetNumAtoms():,} atoms, and the limit is {MAX_ATOMS:,}"
            else:
                try:
                    molecules.append(Chem.RemoveHs(molecule))
                    Chem.AssignStereochemistry(molecules[-1], cleanIt=True)
                except Chem.MolSanitizeException as error:
                    error_messages[row] = f"{text[:60]!r} is not a valid molecule ({' '.join(str(error).split())})"
    if error_messages:
        error_lines = [
            f"{describe_location(smiles.iloc[[row]])}: {message}."
            for row, message in list(error_messages.items())[:_MAX_REPORTED_ERRORS]
        ]
        raise ValueError(
            f"In column {smiles.name!r}, {len(error_messages):,} of {len(smiles):,} molecules cannot be read. "
            f"Correct or remove them.\n" + "\n".join(error_lines)
        )
    return molecules


def _compute_canonical_smiles(molecule: Any) -> str:
    """Return the canonical SMILES of `molecule`, after clearing its atom map numbers in place."""
    for atom in molecule.GetAtoms():
        atom.SetAtomMapNum(0)
    return str(Chem.MolToSmiles(molecule))


def find_first_occurrences(smiles: pd.Series) -> Indices:
    """Return, for each cell of `smiles`, the index of the first cell that holds the same molecule in any notation."""
    _, first, codes = np.unique(
        list(map(_compute_canonical_smiles, parse_molecules(smiles))), return_index=True, return_inverse=True
    )
    return first[codes]


def _build_graph(molecule: Any) -> nx.Graph:
    """Return `molecule` as a graph whose node labels are elements and whose edge weights are bond orders."""
    graph = nx.Graph(name=_compute_canonical_smiles(molecule))
    graph.add_nodes_from((atom.GetIdx(), {"label": atom.GetSymbol()}) for atom in molecule.GetAtoms())
    graph.add_weighted_edges_from(
        (bond.GetBeginAtomIdx(), bond.GetEndAtomIdx(), bond.GetBondTypeAsDouble()) for bond in molecule.GetBonds()
    )
    graph.ndim = 0  # pandas then stores the graph in one cell, and does not expand its nodes into columns.
    return graph


def _collect_elements(graphs: list[nx.Graph]) -> set[str]:
    """Return the element symbols that label the nodes of `graphs`."""
    return {label for graph in graphs for _, label in graph.nodes(data="label")}


class MoleculeGraphs(TransformerMixin, BaseEstimator):
    """Turn SMILES into NetworkX graphs, for `GraphClassifier` and `GraphRegressor`. Needs the `molecules` extra.

    Each atom other than hydrogen is a node whose "label" is its element. Each bond is an edge whose "weight" is its
    order, 1.5 if it is aromatic. A graph's name is its canonical SMILES. An element that training never saw raises an
    `UnseenCategoryWarning`.

    Parameters
    ----------
    column : str, default="smiles"
        The column to read when `X` is a DataFrame, in any letter case. `X` may also be a list of SMILES.

    Attributes
    ----------
    elements_ : list of str
        The element symbols in the training molecules.
    feature_names_in_ : ndarray of str
    n_features_in_ : int

    Examples
    --------
    >>> ethanol, benzene = MoleculeGraphs().fit_transform(["OCC", "C1=CC=CC=C1"])
    >>> ethanol.name, benzene.size(weight="weight")
    ('CCO', 9.0)
    """

    def __init__(self, column: str = "smiles") -> None:
        self.column = column

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.two_d_array, tags.input_tags.string = False, True
        return tags

    def fit(self, X: Any, y: Any = None) -> Self:
        """Validate the SMILES strings in `X`, and record the chemical elements that occur in them.

        Parameters
        ----------
        X : sequence of str, or DataFrame
            Molecules as SMILES, or a table that has them in `column`.
        y : None
            Ignored.

        Returns
        -------
        self
            The fitted transformer.
        """
        self.fit_transform(X)
        return self

    def fit_transform(self, X: Any, y: Any = None) -> list[nx.Graph]:
        """Fit on the SMILES strings in `X`, and return a NetworkX graph for each molecule.

        Parameters
        ----------
        X : sequence of str, or DataFrame
            Molecules as SMILES, or a table that has them in `column`.
        y : None
            Ignored.

        Returns
        -------
        list of networkx.Graph
            Atoms are nodes, labelled by element, and a bond's order is its edge's weight.
        """
        graphs = self._read_graphs(X)
        self.elements_ = sorted(_collect_elements(graphs))
        self.feature_names_in_, self.n_features_in_ = np.array([self.column], object), 1
        return graphs

    def transform(self, X: Any) -> list[nx.Graph]:
        """Turn molecules into graphs, with a warning if they hold an element that training never saw.

        Parameters
        ----------
        X : sequence of str, or DataFrame
            Molecules as SMILES, or a table that has them in `column`.

        Returns
        -------
        list of networkx.Graph
            A graph for each molecule.
        """
        check_is_fitted(self)
        graphs = self._read_graphs(X)
        if unseen := sorted(_collect_elements(graphs).difference(self.elements_)):
            warnings.warn(
                f"These molecules hold the elements {format_quoted_names(unseen)}, which training never saw. "
                "Such atoms are treated as an average element, so trust those predictions less.",
                UnseenCategoryWarning,
                stacklevel=2,
            )
        return graphs

    def get_feature_names_out(self, input_features: Any = None) -> NDArray[np.object_]:
        """Name the one output column, which holds the graphs after `set_output(transform="pandas")`.

        Parameters
        ----------
        input_features : array-like of str, optional
            Ignored, since `column` names the input.

        Returns
        -------
        ndarray of str
            The name "graph".
        """
        check_is_fitted(self)
        return np.array(["graph"], object)

    def text_columns(self) -> list[str]:
        """Return the name of the SMILES column in a list, so that a reader keeps that column as text.

        Returns
        -------
        list of str
            Its name, to pass as the `text` of `read_table`.
        """
        return [self.column]

    def _read_graphs(self, X: Any) -> list[nx.Graph]:
        """Return a graph for each molecule of `X`, a sequence of SMILES or a DataFrame that has them in `column`."""
        check_instance("column", self.column, str, "the name of a column")
        if isinstance(X, pd.DataFrame):
            X = select_columns(X, [self.column])[self.column]
        smiles = X if isinstance(X, pd.Series) else pd.Series(check_list("X", X), dtype=object)
        return list(map(_build_graph, parse_molecules(smiles.rename(self.column))))
