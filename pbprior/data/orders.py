"""The order in which each stage meets its examples. Orders depend on sizes and seeds alone."""

import math
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from pbprior.compute.generators import generator
from pbprior.compute.ranks import SOLO, Ranks
from pbprior.data.examples import Batch, Examples

Order = Callable[[int], Tensor]
"""From an epoch's number to the positions that it visits."""


def shuffled(size: int, seed: int) -> Order:
    return lambda epoch: torch.randperm(size, generator=generator(seed, "order", epoch))


def coupled(m: int, seed: int) -> Order:
    """The full run: S in order, so that each S_k comes first, and shuffled from then on."""
    later = shuffled(m, seed)
    return lambda epoch: torch.arange(m) if epoch == 0 else later(epoch)


def mirrored(full_run: Order, start: int, prior_size: int, seed: int) -> Order:
    """The full run from its example number `start`, with S_k standing in for the bound set.

    Sharing the batches shares most of SGD's noise, which keeps the two runs close.
    """

    def order(epoch: int) -> Tensor:
        positions = full_run(epoch)[start if epoch == 0 else 0 :].clone()
        hidden = positions >= prior_size
        positions[hidden] = repeated(prior_size, int(hidden.sum()), seed)(epoch)
        return positions

    return order


def repeated(size: int, length: int, seed: int) -> Order:
    """`length` positions, from as many shuffles as that takes."""

    def order(epoch: int) -> Tensor:
        stream = generator(seed, "repeated", epoch)
        shuffles = [torch.randperm(size, generator=stream) for _ in range(math.ceil(length / size))]
        return torch.cat(shuffles)[:length]

    return order


class Loader:
    """Batches for a Trainer. Each is one indexing of tensors in memory, so it needs no workers.

    Several ranks divide each batch between them, so the order is that of one process.
    """

    def __init__(self, examples: Examples, order: Order, batch_size: int) -> None:
        self.examples, self.order, self.batch_size = examples, order, batch_size
        self.ranks: Ranks = SOLO
        self.epoch = 0
        self.sampler = self  # Lightning announces each epoch to `loader.sampler`.

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def __len__(self) -> int:
        # Lightning asks once, and only a mirrored run's first epoch is shorter than the others.
        return len(self._batches(self.order(1)))

    def __iter__(self) -> Iterator[Batch]:
        order = self.order(self.epoch)
        near_data = self._batches(order.to(self.examples.labels.device))
        for positions, rows in zip(self._batches(order), near_data, strict=True):
            # Batch norm needs two examples, so each rank takes all of a very short batch.
            ranks = self.ranks if len(rows) >= 2 * self.ranks.size else SOLO
            inputs, labels = self.examples.batch(rows[ranks.share(len(rows))])
            yield Batch(inputs, labels, positions, len(labels) * ranks.size / len(rows))

    def _batches(self, order: Tensor) -> list[Tensor]:
        batches = list(order.split(self.batch_size))
        if len(batches) > 1 and len(batches[-1]) == 1 < self.batch_size:
            batches[-2:] = [torch.cat(batches[-2:])]  # Batch norm cannot train on one example.
        return batches
