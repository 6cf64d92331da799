"""Reproductions of published results.

Each public module here is an entry of `ketlearn reproduce`, under its own name with hyphens. The first line of its
docstring describes it, and `run_reproduction(request: ReproductionRequest) -> Findings` runs it.
"""

import ast
import pkgutil
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path

from ketlearn.studies.findings import Findings, Progress, hide_progress
from ketlearn.validation import check_choice

# The studies that read `ReproductionRequest.data`, with the tables that each writes, so that a command can check
# them beforehand.
TABLE_NAMES_OF_DATA_STUDIES: dict[str, tuple[str, ...]] = {
    "evolution-kernel": ("accuracy.csv",),
    "generative-optimization": ("risks.csv", "enhancements.csv"),
    "qae-regression": ("fits.csv",),
    "shot-optimizers": (),
}


@dataclass(frozen=True)
class ReproductionRequest:
    """The options of one run of a reproduction."""

    seed: int = 0
    progress: Progress = hide_progress
    quick: bool = False
    """Use small sizes, to see the study run in seconds."""
    data: Path | None = None
    """A file or directory, for a study of data that ketlearn does not ship."""


def list_reproductions() -> dict[str, str]:
    """Return each reproduction's one-line description by name, without importing its module."""
    names = [module.name for module in pkgutil.iter_modules(__path__) if not module.name.startswith("_")]
    sources = {name: Path(__file__).with_name(f"{name}.py").read_text(encoding="utf-8") for name in names}
    return {
        name.replace("_", "-"): (ast.get_docstring(ast.parse(source)) or "").partition("\n")[0]
        for name, source in sources.items()
    }


def reproduce_study(name: str, request: ReproductionRequest) -> Findings:
    """Run the reproduction called `name` with the options in `request`, and return its findings."""
    module = check_choice("The study's name", name, list_reproductions()).replace("-", "_")
    if request.data is not None and name not in TABLE_NAMES_OF_DATA_STUDIES:
        raise ValueError(f"{name} reads no data. --data applies to {', '.join(TABLE_NAMES_OF_DATA_STUDIES)}.")
    return import_module(f"{__name__}.{module}").run_reproduction(request)
