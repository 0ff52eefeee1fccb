"""Users' names and values inside our messages."""

import re
from collections.abc import Sequence

CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff]")


def printable(value: object) -> str:
    """One line, without the control characters that a terminal would obey."""
    return CONTROL.sub(" ", "" if value is None else str(value))


def some(names: Sequence[object], separator: str = ", ", most: int = 10) -> str:
    """The first few, and how many more there are."""
    more = len(names) - most
    return separator.join([*map(printable, names[:most]), *[f"and {more:,} more"] * (more > 0)])


def listed(lines: Sequence[object]) -> str:
    """The same, each on an indented line of its own."""
    return "\n  " + some(lines, "\n  ", most=20)
