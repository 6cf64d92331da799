"""Generate Python source for estimators, and the scikit-learn script that rebuilds a tuned classical model."""

import inspect
from collections import defaultdict
from itertools import groupby
from textwrap import fill
from typing import Any

import numpy as np
from qiskit.circuit import Parameter, QuantumCircuit
from sklearn.base import BaseEstimator
from sklearn.compose import TransformedTargetRegressor
from sklearn.kernel_approximation import Nystroem
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC, SVR, LinearSVC, LinearSVR

from ketlearn.datasets import TableEncoder
from ketlearn.datasets.targets import CLASSIFICATION
from ketlearn.kernels import QSVC, QSVR
from ketlearn.kernels.kernel_model import MAX_FULL_GRAM_ROW_COUNT
from ketlearn.studies.tables.data import TableData
from ketlearn.studies.tables.folds import TableExperiment

_LINE_WIDTH = 100


def _format_list_literal(items: list[str]) -> str:
    """Return a list literal of `items` or, if under half as long, a sum of repeated pairs, as for a map's weights."""
    literal = f"[{', '.join(items)}]"
    runs = groupby(", ".join(items[start : start + 2]) for start in range(0, len(items), 2))
    compressed = " + ".join(f"[{pair}] * {len(list(run))}" for pair, run in runs)
    return compressed if items and 2 * len(compressed) < len(literal) else literal


class CodeGenerator:
    """Formats estimators as Python expressions, and collects the imports that they need."""

    def __init__(self) -> None:
        self.names_by_module: dict[str, set[str]] = defaultdict(set)

    def _register_import(self, definition: Any) -> str:
        """Record the import of `definition`, a class or a function, and return its name."""
        self.names_by_module[".".join(definition.__module__.split(".")[:2])].add(definition.__name__)
        return str(definition.__name__)

    def format_value(self, value: Any) -> str:
        """Return a Python expression for `value`, without default parameters and with floats to 4
        significant digits.
        """
        if isinstance(value, Pipeline):
            steps = ", ".join(self.format_value(step) for _, step in value.steps)
            return f"{self._register_import(make_pipeline)}({steps})"
        if isinstance(value, BaseEstimator):
            defaults = inspect.signature(type(value)).parameters
            arguments = [
                f"{key}={self.format_value(parameter_value)}"
                for key, parameter_value in value.get_params(deep=False).items()
                if repr(parameter_value) != repr(defaults[key].default)
            ]
            return f"{self._register_import(type(value))}({', '.join(arguments)})"
        if isinstance(value, QuantumCircuit):
            return "circuit"
        if isinstance(value, Parameter):
            return repr(value.name)
        if isinstance(value, np.ufunc):
            self.names_by_module["numpy"].add(value.__name__)
            return value.__name__
        if isinstance(value, list | np.ndarray):
            return _format_list_literal([self.format_value(item) for item in value])
        return repr(float(f"{value:.4g}")) if isinstance(value, float) else repr(value)

    def list_import_lines(self) -> list[str]:
        """Return the sorted import statements for everything formatted so far."""
        return [
            f"from {module} import {', '.join(sorted(names))}" for module, names in sorted(self.names_by_module.items())
        ]


def wrap_code_line(line: str) -> str:
    """Wrap the source `line` between arguments. A line with `pos_label` may hold user text, so it is not wrapped."""
    if "pos_label" in line:
        return line
    return fill(line, _LINE_WIDTH, subsequent_indent=" " * 8, break_long_words=False, break_on_hyphens=False)


def _convert_to_sklearn_svm(fitted: QSVC | QSVR, experiment: TableExperiment) -> Any:
    """Return an unfitted scikit-learn pipeline with the hyperparameters of the `fitted` RBF SVM."""
    training, gamma = experiment.training, fitted.kernel_.gamma
    is_classification = training.task == CLASSIFICATION
    params = {
        "C": fitted.C_,
        **({"class_weight": training.class_weight} if is_classification else {"epsilon": fitted.epsilon}),
    }
    steps = [(SVC if is_classification else SVR)(gamma=gamma, **params)]
    if len(training.y) > MAX_FULL_GRAM_ROW_COUNT:
        linear = LinearSVC(**params) if is_classification else LinearSVR(loss="squared_epsilon_insensitive", **params)
        steps = [Nystroem(gamma=gamma, n_components=1000, random_state=training.seed), linear]
    if not is_classification:
        steps[-1] = TransformedTargetRegressor(steps[-1], transformer=StandardScaler())
    return make_pipeline(fitted.scaler_, *steps)


def generate_baseline_code(fitted: Any, data: TableData, experiment: TableExperiment) -> str:
    """Return a script that fits a model with the parameters of `fitted` to the full table, in the variable `model`."""
    model = _convert_to_sklearn_svm(fitted, experiment) if isinstance(fitted, QSVC | QSVR) else fitted
    steps = [step for _, step in model.steps] if isinstance(model, Pipeline) else [model]
    if any(column.dtype.kind not in "fiub" or column.hasnans for _, column in data.features.items()):
        steps.insert(0, TableEncoder(task=data.task, indicate_missing=data.indicate_missing))
    generator = CodeGenerator()
    lines = [wrap_code_line(f"model = {generator.format_value(steps[0])}")]
    if len(steps) > 1:
        generator.names_by_module["sklearn.pipeline"].add("make_pipeline")
        lines = [
            "model = make_pipeline(",
            *(wrap_code_line(f"    {generator.format_value(step)},") for step in steps),
            ")",
        ]
    if (offset := experiment.target.offset) is not None:
        forward, inverse = (np.log1p, np.expm1) if offset else (np.log, np.exp)
        wrapper = generator.format_value(TransformedTargetRegressor(func=forward, inverse_func=inverse))
        lines.append(f"model = {wrapper.replace('(', '(model, ', 1)}")
    read_lines = ["# `table` is your DataFrame."]
    if data.source:
        generator.names_by_module["ketlearn.datasets"].add("read_table")
        read_lines = [f"table = {data.source}"]
    if data.n_unlabelled:
        read_lines.append(f"table = table.dropna(subset={[data.target]!r})")
    if data.excluded_classes:
        read_lines.append(f"table = table[~table[{data.target!r}].isin({list(data.excluded_classes)!r})]")
    if data.categorical_columns:
        read_lines.append(f"table = table.astype({dict.fromkeys(data.categorical_columns, 'category')!r})")
    fit_line = f"model.fit(table.drop(columns={[data.target, *data.excluded_columns]!r}), table[{data.target!r}])"
    return "\n".join([*generator.list_import_lines(), "", *read_lines, *lines, fit_line])
