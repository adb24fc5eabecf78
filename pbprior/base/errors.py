"""What the user is told: errors, notes, and text from a file made safe to print."""

import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar


class PBPriorError(ValueError):
    """The message names the cause and the remedy. The command line prints it with no traceback."""


def require(condition: bool, message: str) -> None:
    if not condition:
        raise PBPriorError(message)


TUNING = (
    "Try settings with --data.limit (in Python, data.limit), on examples that the prior may see: "
    "tuning on all the data makes the bound false."
)


def one_line(text: str) -> str:
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def one_message(text: str) -> str:
    """Like `one_line`, but keeps the line breaks and indents the later lines."""
    return "\n  ".join(one_line(line.removeprefix("  ")) for line in text.split("\n"))


def as_cell(cell: str) -> str:
    """A spreadsheet runs a cell that starts like a formula, unless an apostrophe comes first."""
    is_number = re.fullmatch(r"-\d+(\.\d+)?", cell)
    return f"'{cell}" if re.match(r"\s*[=+\-@]|[\t\r]", cell) and not is_number else cell


# Not `warnings.catch_warnings`, since the user's filters must not decide what is stored.
_collectors: ContextVar[tuple[list[str], ...]] = ContextVar("collectors", default=())


def note(message: str) -> None:
    """It must leave the guarantee true, as one about a weak bound does. A doubt is a refusal."""
    lacking = [found for found in _collectors.get() if message not in found]
    for found in lacking:
        found.append(message)
    if lacking or not _collectors.get():
        warnings.warn(one_line(message), stacklevel=2)


@contextmanager
def collecting() -> Iterator[list[str]]:
    found: list[str] = []
    token = _collectors.set((*_collectors.get(), found))
    try:
        yield found
    finally:
        _collectors.reset(token)
