"""Format counts, lists, numbers and durations for report text."""

import math
import shlex
from collections.abc import Sequence

_TIME_UNITS = (("year", 31_557_600), ("day", 86_400), ("hour", 3600), ("minute", 60), ("second", 1))


def format_count(number: int, noun: str, plural: str | None = None) -> str:
    """Format `number` with `noun` or its plural, such as "1 column", "1,200 rows" or "3 classes"."""
    if number == 1:
        return f"1 {noun}"
    if plural is None:
        plural = noun + "es" if noun.endswith("s") else noun[:-1] + "ies" if noun.endswith("ry") else noun + "s"
    return f"{number:,} {plural}"


def format_column_option(option: str, column_names: Sequence[str]) -> str:
    """Return the command-line `option` repeated for each of `column_names`, quoted for a POSIX shell."""
    return " ".join(f"{option} {shlex.quote(name)}" for name in column_names)


def format_list(words: Sequence[str], conjunction: str = "and") -> str:
    """Join `words` with commas and a final `conjunction`, such as "a, b and c"."""
    return f"{', '.join(words[:-1])} {conjunction} {words[-1]}" if len(words) > 1 else "".join(words)


def format_number(value: float, digits: int = 2) -> str:
    """Format `value` to `digits` significant digits, with thousands separators and no exponent from 1e-4 to 1e15."""
    if not 1e-4 <= abs(value) < 1e15:
        return f"{value:z.{digits}g}"
    decimal_count = digits - 1 - math.floor(math.log10(abs(value)))
    text = f"{round(value, decimal_count):,.{max(decimal_count, 0)}f}"
    return text.rstrip("0").rstrip(".") if "." in text else text


def format_duration(seconds: float) -> str:
    """Format `seconds` in a suitable unit, such as "45 seconds" or "3.2 hours"."""
    unit, unit_seconds = next((pair for pair in _TIME_UNITS if seconds >= 2 * pair[1]), _TIME_UNITS[-1])
    amount = format_number(seconds / unit_seconds)
    return f"1 {unit}" if amount == "1" else f"{amount} {unit}s"


def describe_simulation_error(error: float | None) -> str:
    """Return "exactly" if `error` is None, and otherwise a phrase that states the estimated `error`."""
    return "exactly" if error is None else f"to an estimated error of {error:.1g}"
