"""Reading in the worker processes of a DataLoader, with the same result as without them."""

import io
import pickle
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only
from torch.utils.data import DataLoader, Dataset

from pbprior.base.errors import PBPriorError, collecting, note


class Workers:
    """Like `map` with the function `read`. The processes live as long as this object does."""

    def __init__(self, read: Callable[[Any], Any], count: int) -> None:
        self.read, self.count = read, count
        self._waiting: list[Any] = []
        self._loader = DataLoader(
            _Attempts(read),
            batch_size=None,
            sampler=self._waiting,
            num_workers=count,
            collate_fn=_unchanged,
            persistent_workers=count > 0,  # To spawn one takes seconds.
            generator=torch.Generator(),  # Leaves training's random stream untouched.
        )

    def __call__(self, tasks: Sequence[Any]) -> Iterator[Any]:
        """The workers run ahead, but never past `tasks`."""
        # The first task runs here, so that each worker inherits what it sets up.
        here = 1 if self.count else len(tasks)
        yield from map(self.read, tasks[:here])
        if rest := tasks[here:]:
            # A tensor would be sent through shared memory, which holds a file open.
            self._waiting[:] = tree_map_only(Tensor, Tensor.numpy, list(rest))
            for task, (result, notes) in zip(rest, self._loader, strict=True):
                for message in notes:
                    note(message)
                # A task that failed is repeated here, which raises its own exception and traceback.
                yield self.read(task) if result is None else result


class _Attempts(Dataset):
    def __init__(self, read: Callable[[Any], Any]) -> None:
        self.read = read

    def __getitem__(self, task: Any) -> tuple[Any, list[str]]:
        with collecting() as notes:
            try:
                return self.read(tree_map_only(np.ndarray, torch.from_numpy, task)), notes
            except Exception:  # The user's own code, so anything can be raised.
                return None, []

    def __reduce__(self) -> tuple[Any, ...]:
        """A spawned worker gets a copy, since sharing would take one open file for each tensor."""
        try:
            torch.save(self.read, file := io.BytesIO(), pickle_protocol=pickle.HIGHEST_PROTOCOL)
        except (pickle.PicklingError, AttributeError, TypeError) as error:
            raise PBPriorError(
                f"The workers cannot be sent your Dataset, collate_fn or transform ({error}). "
                "Define it at the top of a module, with no lambda, or set data.workers to 0."
            ) from error
        return _received, (file.getvalue(),)


def _received(sent: bytes) -> _Attempts:
    """The bytes come from the parent process, and never from a file."""
    return _Attempts(torch.load(io.BytesIO(sent), weights_only=False))


def _unchanged(result: Any) -> Any:
    return result
