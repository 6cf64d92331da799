"""The data for `ketlearn demo`."""

from sklearn.datasets import load_breast_cancer

from ketlearn.studies.tables.data import TableData, prepare_table


def load_demo_table() -> TableData:
    """Return the Wisconsin diagnostic breast cancer data (Wolberg, Street and Mangasarian) from scikit-learn."""
    data = load_breast_cancer(as_frame=True)
    table = data.data.assign(diagnosis=data.target_names[data.target])
    return prepare_table(table, "the Wisconsin breast cancer data", "diagnosis")
