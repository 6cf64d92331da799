"""Format a table as LaTeX, in which every user-supplied character stays text."""

from collections.abc import Sequence

_ESCAPES = str.maketrans(
    {
        **{character: f"\\{character}" for character in "&%$#_{}"},
        # After a line break or a rule, a leading bracket or star would be read as an argument.
        **{character: f"{{{character}}}" for character in "[]*`"},
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "\u00b2": r"\textsuperscript{2}",
    }
)


def escape_latex(text: str) -> str:
    """Return LaTeX source that typesets `text` literally. Control characters become spaces."""
    return "".join(character if character.isprintable() else " " for character in text).translate(_ESCAPES)


def format_tabular(header_rows: Sequence[Sequence[str]], rows: Sequence[Sequence[str]]) -> str:
    """Return a `tabular` environment with the rules of `booktabs`. The cells are LaTeX source."""
    header_lines, body_lines = ([" & ".join(row) + r" \\" for row in part] for part in (header_rows, rows))
    alignment = "l" + "r" * (len(header_rows[0]) - 1)
    lines = [rf"\begin{{tabular}}{{{alignment}}}", r"\toprule", *header_lines, r"\midrule", *body_lines]
    return "\n".join([*lines, r"\bottomrule", r"\end{tabular}", ""])
