"""The results that a study returns, and the callback that reports its progress."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import pandas as pd

from ketlearn.plotting.style import Figure
from ketlearn.progress import show_progress, show_progress_if_interactive
from ketlearn.validation import check_flag


class Progress(Protocol):
    """A callback that wraps an iterable of steps, to report the progress of a loop over those steps."""

    def __call__[Step](self, steps: Sequence[Step], description: str) -> Iterable[Step]:
        """Yield `steps`, and report the progress under `description`."""


def hide_progress[Step](steps: Sequence[Step], description: str) -> Iterable[Step]:
    """Return `steps` unchanged. This is the `Progress` callback that prints nothing."""
    return steps


def select_progress(verbose: bool | str) -> Progress:
    """Return the callback for `verbose`, which is a flag, or "auto" to show progress in a terminal or notebook."""
    if verbose == "auto":
        return show_progress_if_interactive
    return show_progress if check_flag("verbose", verbose) else hide_progress


@dataclass(frozen=True)
class Section:
    """A section of a report. Its text has no markup, and is escaped when rendered."""

    title: str
    text: Sequence[str] = ()
    table: pd.DataFrame | None = None
    draw: Callable[[Figure], None] | None = None
    """Draws on an empty Matplotlib figure."""
    size: tuple[float, float] = (7.0, 3.6)
    """The figure's width and height, in inches."""
    listing: str | None = None
    """Fixed-width text, such as a circuit."""


@dataclass(frozen=True)
class Findings:
    """A study's results: the report's content, the summary, the fitted models and the output tables."""

    title: str
    verdict: Sequence[str]
    """The paragraphs of the conclusion. The terminal shows these and the first section's table."""
    sections: Sequence[Section]
    summary: dict[str, Any]
    """Becomes summary.json."""
    model: Any = None
    """Becomes model.ketlearn."""
    tables: dict[str, pd.DataFrame] = field(default_factory=dict)
    """Become CSV files of these names."""
    headline: str = ""
    """The recommendation in one sentence, shown before the verdict."""
    appendix: Sequence[Section] = ()
    """Sections for specialists, such as Gram matrices and circuits."""
    baselines: Callable[[], Mapping[str, Any]] = dict
    """Fits the classical models to all the data, and returns them. Commands never call it."""
    files: dict[str, str] = field(default_factory=dict)
    """Become text files of these names."""
    saves_model: bool = True
    """False if an archive cannot store `model`. Then model.ketlearn is not written."""
