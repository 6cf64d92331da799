"""The command line: parse arguments, run a study, print its results. Commands import their studies lazily."""

import atexit
import gc
import io
import sys
import warnings
from typing import Annotated

import typer

import ketlearn
from ketlearn.cli.commands.demo import run_demo_command
from ketlearn.cli.commands.fit import run_fit_command
from ketlearn.cli.commands.forecast import run_forecast_command
from ketlearn.cli.commands.portfolio import run_portfolio_command
from ketlearn.cli.commands.predict import run_predict_command
from ketlearn.cli.commands.reproduce import run_reproduce_command
from ketlearn.cli.commands.screen import run_screen_command
from ketlearn.cli.parsing import StrictCommand
from ketlearn.cli.terminal import print_error

_INTERRUPTED_EXIT_CODE = 130

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
app.command("demo", cls=StrictCommand)(run_demo_command)
app.command("fit", cls=StrictCommand)(run_fit_command)
app.command("forecast", cls=StrictCommand)(run_forecast_command)
app.command("portfolio", cls=StrictCommand)(run_portfolio_command)
app.command("predict", cls=StrictCommand)(run_predict_command)
app.command("reproduce", cls=StrictCommand)(run_reproduce_command)
app.command("screen", cls=StrictCommand)(run_screen_command)


def _show_version(is_requested: bool) -> None:
    """Print the version and exit if `is_requested`."""
    if is_requested:
        print(f"ketlearn {ketlearn.__version__}")
        raise typer.Exit


@app.callback()
def _declare_global_options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Will a quantum model work on your data? Find out, beside honest classical baselines."""


def main(arguments: list[str] | None = None) -> None:
    """Run the command in `arguments`, by default `sys.argv`. On bad input or a resource error, print it and exit 1."""
    if arguments is None:
        # No caller shares this process. Garbage collection of imported objects would slow its startup and its exit.
        gc.set_threshold(100_000)
        atexit.register(gc.freeze)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # An encoding error must not fail a finished run.
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *args, **kwargs: print_error(f"Warning: {message}")
            app(arguments, prog_name="ketlearn")
    except SystemExit as exit_request:
        if exit_request.code == _INTERRUPTED_EXIT_CODE and arguments is None:
            # Exit by SIGINT, as shells expect, which does not wait for a running solver thread.
            sys.excepthook = lambda *error: None
            raise KeyboardInterrupt from None
        raise
    except (ValueError, OSError, ImportError, MemoryError, ketlearn.ResourceError) as error:
        if isinstance(error, OSError) and error.filename:
            print_error(f"Error: {error.filename}: {error.strerror}.")
        else:
            print_error(f"Error: {error}")
        sys.exit(1)
