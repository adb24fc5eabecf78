"""Warnings that bear on the guarantee. They are printed, and also stored in the certificate."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

# Not `warnings.catch_warnings`, since the user's filters must not decide what is stored.
_collectors: ContextVar[tuple[list[str], ...]] = ContextVar("collectors", default=())


def caveat(message: str) -> None:
    lacking = [found for found in _collectors.get() if message not in found]
    for found in lacking:
        found.append(message)
    if lacking or not _collectors.get():
        warnings.warn(message, stacklevel=2)


@contextmanager
def collecting() -> Iterator[list[str]]:
    found: list[str] = []
    token = _collectors.set((*_collectors.get(), found))
    try:
        yield found
    finally:
        _collectors.reset(token)
