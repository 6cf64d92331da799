"""Colours and label formatting shared by all plots."""

from typing import Any

Axes = Any
Figure = Any

QUANTUM = "#5b3fc4"
CLASSICAL = "#7a8594"
ACCENT = "#d9730d"


def escape_label(text: object, max_length: int = 40) -> str:
    """Return a user's `text` as a label of at most `max_length` printable characters, never parsed as mathtext."""
    label = "".join(letter if letter.isprintable() else " " for letter in str(text))
    return (label if len(label) <= max_length else label[: max_length - 1] + "\u2026").replace("$", r"\$")
