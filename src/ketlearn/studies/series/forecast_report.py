"""The paragraphs and sections of a forecast's report."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from ketlearn.datasets.io.series import SeriesDataset
from ketlearn.plotting.forecasts import plot_errors_by_lead, plot_forecast
from ketlearn.reservoirs import ReservoirForecaster
from ketlearn.studies.findings import Section
from ketlearn.studies.hardware import Hardware, ReportPart
from ketlearn.studies.number_formatting import describe_simulation_error, format_count, format_list, format_number
from ketlearn.studies.series.backtest import LABELS, BacktestResult
from ketlearn.studies.series.forecast_files import format_ids
from ketlearn.studies.verdict import QUANTUM

CLASSICAL_FILE = "classical_forecast.csv"
METHOD_TEXT = (
    "Every model was fitted and tuned on the first three quarters of the data. It then forecast from each step in "
    "the rest, with only the values up to that step. NRMSE is the root mean square error over the standard deviation "
    "of the held-out values. Filled-in values are not scored."
)
_MAX_PLOT_COUNT = 6
_MAX_TABLE_ROW_COUNT = 60
_MAX_NOTE_COUNT = 5


def describe_reservoir(model: Any) -> str:
    """Return a sentence on the qubit count of the fitted `model`'s reservoir."""
    n_pairs = len(model.reservoir_.reservoir.members)
    return f"The reservoir's {2 * n_pairs} qubits form {n_pairs} damped pairs, which a laptop simulates exactly."


def describe_simulation(error: float | None, hardware: Hardware) -> ReportPart:
    """Return the report part on the backend's largest estimated `error`. It is empty if `hardware` has no tolerance."""
    if hardware.tolerance is None:
        return ReportPart("", [], {})
    sentence = (
        f"With a tolerance of {hardware.tolerance:g}, the saved model was simulated {describe_simulation_error(error)}."
    )
    return ReportPart(sentence, [], {"simulation": {"exact": error is None, "error": error}})


def collect_notes(dataset: SeriesDataset) -> list[str]:
    """Return the notes on how the rows of `dataset` were cleaned. A note that applies to every series appears once."""
    note_counts = Counter(note for series in dataset.series.values() for note in series.notes)
    shared_notes = [note for note, series_count in note_counts.items() if series_count == len(dataset.series)]
    series_notes = [
        f"{key}: {note}" for key, series in dataset.series.items() for note in series.notes if note not in shared_notes
    ]
    exclusion_notes = [f"Left out, as too short to test: {format_ids(dataset.unusable)}."] if dataset.unusable else []
    return [*exclusion_notes, *shared_notes, *series_notes]


def describe_data(name: str, dataset: SeriesDataset) -> str:
    """Return the report's paragraph on the length, spacing and cleaning of `dataset`, read from the file `name`."""
    all_series = list(dataset.series.values())
    lengths = [len(series.values) for series in all_series]
    length_range = " to ".join(f"{length:,}" for length in sorted({min(lengths), max(lengths)}))
    steps = f"{length_range} steps of {all_series[0].time_grid.spacing}"
    if dataset.id:
        extent = f"{format_count(len(all_series), 'series', 'series')}, one for each {dataset.id}, with {steps}"
    else:
        first, last = all_series[0].format_times(all_series[0].values.index[[0, -1]])
        extent = f"{steps}, from {first} to {last}"
    all_notes = collect_notes(dataset)
    sentences = [f"{name} has {extent}.", *all_notes[:_MAX_NOTE_COUNT]]
    if len(all_notes) > _MAX_NOTE_COUNT:
        sentences.append(f"summary.json has {format_count(len(all_notes) - _MAX_NOTE_COUNT, 'more note')}.")
    return " ".join(sentences)


def describe_hybrid_model(models: Sequence[ReservoirForecaster], dataset: SeriesDataset) -> str:
    """Return the report's paragraph on the quantum reservoir and the classical components of the
    forecasters `models`.
    """
    parts = {
        "a logarithm": any(model.adjustment_.knees.any() for model in models),
        "seasonal cycles": any(len(model.adjustment_.frequencies) for model in models),
        f"the effect of {format_list(list(dataset.exogenous))}": bool(dataset.exogenous),
        "exponential smoothing": any(isinstance(model.difference_, str) for model in models),
        "a repeated value": any(isinstance(model.difference_, int) and model.difference_ for model in models),
    }
    used = [part for part, is_used in parts.items() if is_used]
    text = describe_reservoir(models[0])
    if used:
        components = format_list(used)
        text = f"The quantum model is a hybrid: its reservoir corrects a classical forecast from {components}. {text}"
    if any(model.is_loop_ for model in models):
        text += " It feeds its forecasts back in a closed loop, which shot noise rules out, so a device would do worse."
    return text


def describe_errors(backtest_result: BacktestResult, columns: Sequence[str], coverage: float) -> str:
    """Return a sentence on the quantum model's mean absolute error in up to 3 `columns`, and its interval coverage."""
    mean_errors = np.mean([score.mean_absolute_errors for score in backtest_result.scores[QUANTUM]], axis=0)
    error_text = format_list(
        [f"{format_number(error)} in {name}" for name, error in zip(columns[:3], mean_errors, strict=False)]
    )
    return (
        f"The {LABELS[QUANTUM]} missed by {error_text} on average, and its {100 * coverage:g}% intervals held "
        f"{backtest_result.compute_coverage():.0%} of the values."
    )


def build_lead_time_section(backtest_result: BacktestResult) -> Section:
    """Return the report section that plots the NRMSE of the best models against the lead time."""
    values = backtest_result.comparison.values
    plotted_names = dict.fromkeys(
        [QUANTUM, *sorted(backtest_result.comparison.baselines, key=values.__getitem__)[:4], "last_value"]
    )
    errors = {LABELS[name]: backtest_result.compute_nrmse_by_lead(name) for name in plotted_names}
    text = "The quantum model, the four best baselines and the last value."
    return Section("Error at each step ahead", [text], None, lambda f: plot_errors_by_lead(f.subplots(), errors))


def build_forecast_section(
    dataset: SeriesDataset, quantum: pd.DataFrame, classical: pd.DataFrame, best_baseline: str, coverage: float
) -> Section:
    """Return the report section that plots the forecast tables `quantum` and `classical`, the latter by
    `best_baseline`.
    """
    panels = [(key, series, column) for key, series in dataset.series.items() for column in series.values]
    horizon, plotted_panels = len(quantum) // len(panels), panels[:_MAX_PLOT_COUNT]

    def draw_forecasts(figure: Any) -> None:
        for k, axes in enumerate(figure.subplots(len(plotted_panels), squeeze=False)[:, 0]):
            (key, series, column), rows = plotted_panels[k], slice(k * horizon, (k + 1) * horizon)
            history = (
                series.values[column]
                .iloc[-max(60, 5 * horizon) :]
                .rename(column if key is None else f"{key}: {column}")
            )
            times, band = series.get_future_times(horizon), quantum[["forecast", "lower", "upper"]].to_numpy()[rows].T
            plot_forecast(axes, history, times, band, (LABELS[best_baseline], classical["forecast"].to_numpy()[rows]))
        figure.legend(*axes.get_legend_handles_labels(), loc="outside upper center", ncols=2, frameon=False)

    text = (
        f"Both models were fitted again to all the data. The band is the {LABELS[QUANTUM]}'s {100 * coverage:g}% "
        f"interval. forecast.csv holds its forecast, and {CLASSICAL_FILE} that of the {LABELS[best_baseline]}."
    )
    table = (
        quantum.head(_MAX_TABLE_ROW_COUNT).assign(**{LABELS[best_baseline]: classical["forecast"]}).map(_format_cell)
    )
    return Section("Forecast", [text], table, draw_forecasts, (7.0, 0.8 + 2 * len(plotted_panels)))


def _format_cell(cell: Any) -> Any:
    """Format a float `cell` to 4 significant digits, and return any other value unchanged."""
    return format_number(cell, 4) if isinstance(cell, float) else cell
