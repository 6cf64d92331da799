"""Show the progress of a loop, and its remaining time, on standard error."""

import math
import sys
from collections.abc import Iterable, Iterator, Sequence
from datetime import timedelta

lazy from rich.console import Console
lazy from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

_MAX_LOG_LINE_COUNT = 10


def _is_interactive() -> bool:
    """Return whether standard error is a terminal, or the process is a notebook kernel."""
    return sys.stderr.isatty() or "ipykernel" in sys.modules


def show_progress[Step](steps: Sequence[Step], description: str) -> Iterator[Step]:
    """Yield `steps` under a progress bar in a terminal or notebook, and elsewhere log a line for each tenth of them."""
    is_interactive = _is_interactive()
    # Rich's notebook mode needs ipywidgets, whereas its terminal output works in a notebook too.
    console = Console(stderr=True, force_terminal=is_interactive, force_jupyter=False)
    progress = Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TimeRemainingColumn(),
        console=console,
        transient=True,
        redirect_stdout=False,
        speed_estimate_period=math.inf,
        disable=not is_interactive,
    )
    task_id = progress.add_task(description, total=len(steps))
    log_interval = math.ceil(len(steps) / _MAX_LOG_LINE_COUNT)
    with progress:
        for index, step in enumerate(steps):
            if not is_interactive and index % log_interval == 0:
                line = f"{description}: {index + 1} of {len(steps)}" if len(steps) > 1 else description
                remaining_seconds = progress.tasks[0].time_remaining
                if remaining_seconds is not None:
                    line += f", about {timedelta(seconds=remaining_seconds)} left"
                print(line, file=sys.stderr)
            yield step
            progress.advance(task_id)


def show_progress_if_interactive[Step](steps: Sequence[Step], description: str) -> Iterable[Step]:
    """Call `show_progress` in a terminal or notebook, and elsewhere return `steps` with no output."""
    return show_progress(steps, description) if _is_interactive() else steps
