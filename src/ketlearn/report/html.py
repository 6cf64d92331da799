"""Render findings as one self-contained HTML page without scripts."""

import base64
import io
import warnings
from typing import TYPE_CHECKING

import matplotlib
from jinja2 import Environment, PackageLoader, StrictUndefined
from matplotlib.figure import Figure

import ketlearn
from ketlearn.report.text import find_text_columns, format_cells

if TYPE_CHECKING:
    from ketlearn.studies.findings import Findings, Section

_STYLE = {
    "axes.spines.right": False,
    "axes.spines.top": False,
    "font.sans-serif": ["DejaVu Sans"],
    "font.size": 9,
    "svg.fonttype": "none",  # The browser draws the text, in any script.
    "svg.hashsalt": "ketlearn",
}


def _render_figure(section: Section) -> str:
    """Draw the figure of `section`, and return it as an SVG data URL."""
    assert section.draw
    buffer = io.BytesIO()
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        figure = Figure(figsize=section.size, layout="constrained")
        section.draw(figure)
        figure.savefig(buffer, format="svg", dpi=150, metadata=dict.fromkeys(["Date", "Creator", "Type", "Format"]))
    return "data:image/svg+xml;base64," + base64.b64encode(buffer.getvalue()).decode()


def render_report(findings: Findings) -> str:
    """Return the HTML page of `findings`, with all text escaped."""
    environment = Environment(
        loader=PackageLoader("ketlearn.report"), autoescape=True, undefined=StrictUndefined, trim_blocks=True
    )
    page = environment.get_template("report.html")
    return page.render(
        findings=findings,
        render_figure=_render_figure,
        format_cells=format_cells,
        find_text_columns=find_text_columns,
        version=ketlearn.__version__,
    )
