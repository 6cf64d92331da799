"""File readers and generated data."""

from ketlearn.datasets.categories import UnseenCategoryWarning
from ketlearn.datasets.encoder import ColumnEncoding, TableEncoder
from ketlearn.datasets.io.hamiltonians import hydrogen, read_hamiltonian
from ketlearn.datasets.io.markets import Market, read_market
from ketlearn.datasets.io.or_library import read_frontier
from ketlearn.datasets.io.sequences import read_sequences
from ketlearn.datasets.io.series import read_series
from ketlearn.datasets.io.tables import read_table
from ketlearn.datasets.io.tu import read_tu
from ketlearn.datasets.log_target import LogTargetRegressor
from ketlearn.datasets.molecules import MoleculeGraphs
from ketlearn.datasets.synthetic.dynamics import lorenz, mackey_glass, narma
from ketlearn.datasets.synthetic.hard_tasks import make_discrete_log, make_forrelation
from ketlearn.datasets.synthetic.quantum_states import classical_shadows, make_ground_states
from ketlearn.datasets.synthetic.shapes import make_circle, make_exp, make_moon, make_sine, make_xor

__all__ = [
    "ColumnEncoding",
    "LogTargetRegressor",
    "Market",
    "MoleculeGraphs",
    "TableEncoder",
    "UnseenCategoryWarning",
    "classical_shadows",
    "hydrogen",
    "lorenz",
    "mackey_glass",
    "make_circle",
    "make_discrete_log",
    "make_exp",
    "make_forrelation",
    "make_ground_states",
    "make_moon",
    "make_sine",
    "make_xor",
    "narma",
    "read_frontier",
    "read_hamiltonian",
    "read_market",
    "read_sequences",
    "read_series",
    "read_table",
    "read_tu",
]
