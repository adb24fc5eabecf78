"""The processes of one run. With one process, every method here does nothing."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor, distributed

from pbprior.base.errors import PBPriorError

T = TypeVar("T")


@dataclass(frozen=True)
class Ranks:
    """Every rank runs the same code, and must make the same calls to it in the same order."""

    rank: int = 0
    size: int = 1

    @property
    def is_first(self) -> bool:
        return self.rank == 0

    def share(self, count: int, unit: int = 1) -> slice:
        """This rank's run of `count` items, cut at multiples of `unit`. Nothing is padded."""
        units = -(-count // unit)
        start, stop = (units * rank // self.size * unit for rank in (self.rank, self.rank + 1))
        return slice(start, min(stop, count))

    def total(self, tensor: Tensor) -> Tensor:
        """The sum over the ranks, in place."""
        if self.size > 1:
            distributed.all_reduce(tensor)
        return tensor

    def gather(self, value: T) -> list[T]:
        values: list[Any] = [value] * self.size
        if self.size > 1:
            distributed.all_gather_object(values, value)
        return values

    def first(self, value: T) -> T:
        """The first rank's value."""
        box = [value]
        if self.size > 1:
            distributed.broadcast_object_list(box)
        return box[0]

    def on_first(self, work: Callable[[], T]) -> T:
        """Only the first rank works. All get its result, or its error."""
        if self.size == 1:
            return work()
        return _result(self.first(_outcome(work) if self.is_first else None))

    def on_each(self, work: Callable[[], T]) -> list[T]:
        """All ranks work at once. Each gets all their results, or the first error."""
        if self.size == 1:
            return [work()]
        return [_result(outcome) for outcome in self.gather(_outcome(work))]

    def copy_from_first(self, tensors: list[Tensor]) -> None:
        if self.size > 1:
            originals = self.first([tensor.detach().cpu() for tensor in tensors])
            with torch.no_grad():
                for tensor, original in zip(tensors, originals, strict=True):
                    tensor.copy_(original)


def _outcome(work: Callable[[], Any]) -> Any:
    try:
        return work()
    except (PBPriorError, OSError) as error:
        return error


def _result(outcome: Any) -> Any:
    if isinstance(outcome, Exception):
        raise outcome
    return outcome


SOLO = Ranks()
