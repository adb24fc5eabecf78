"""Reading in the worker processes of torch's DataLoader, with the same result as without."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, TypeVar

import torch
from torch.utils.data import DataLoader

from pbprior.base.errors import collecting, note

Task = TypeVar("Task")
Result = TypeVar("Result")


def mapped(read: Callable[[Task], Result], tasks: Sequence[Task], workers: int) -> Iterator[Result]:
    """Like `map`. The workers run ahead, but never past `tasks`, and they end with them."""
    # The first task runs here, so that each worker inherits what it sets up.
    here = 1 if workers else len(tasks)
    yield from map(read, tasks[:here])
    if rest := tasks[here:]:
        loader: Any = DataLoader(
            rest,  # type: ignore[arg-type]
            batch_size=None,
            num_workers=min(workers, len(rest)),
            collate_fn=partial(_attempt, read),
            generator=torch.Generator(),  # Leaves training's random stream untouched.
        )
        for task, (result, notes) in zip(rest, loader, strict=True):
            for message in notes:
                note(message)
            # A task that failed is repeated here, which raises its own exception and traceback.
            yield read(task) if result is None else result


def _attempt(read: Callable[[Any], Any], task: Any) -> tuple[Any, list[str]]:
    with collecting() as notes:
        try:
            return read(task), notes
        except Exception:  # The user's own code, so anything can be raised.
            return None, []
