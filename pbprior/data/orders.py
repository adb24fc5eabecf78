"""The order in which each stage meets its examples. Orders depend on sizes and seeds alone."""

import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import islice, pairwise
from typing import Any

import torch
from torch import Tensor

from pbprior.base.generators import generator, seeded
from pbprior.base.ranks import SOLO, Ranks
from pbprior.base.seeds import derive
from pbprior.base.tensors import Inputs
from pbprior.data.augmentation import Transform
from pbprior.data.examples import Batch, Examples
from pbprior.data.workers import Workers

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
        shuffles = [
            torch.randperm(size, generator=stream) for _ in range(math.ceil(length / size) or 1)
        ]
        return torch.cat(shuffles)[:length]

    return order


@dataclass(frozen=True)
class Feeding:
    """How a stage takes its batches.

    Attributes:
        present: Turns a batch into what a user's own `training_step` expects.
        at_once: Above 1, a Lightning step gets this many batches, as `Steps`.
        pauses: Example counts at which a snapshot is due. A group of batches never runs past one.
        transform: The user's augmentation. Each batch has its own seed, which comes from `seed`.
        augments: A Dataset's own random transforms are applied, under the same seed.
        skipped: For a mirrored run, the batches of the full run's first epoch that came before it.
    """

    ranks: Ranks = SOLO
    present: Callable[[Batch], Any] | None = None
    at_once: int = 1
    pauses: Sequence[int] = ()
    drop_last: bool = False
    workers: int = 0
    transform: Transform | None = None
    augments: bool = False
    seed: int = 0
    skipped: int = 0


class Steps:
    """Several batches in a row. Each is read when its turn comes."""

    def __init__(self, positions: Tensor, batches: Iterator[Batch]) -> None:
        self.positions, self.batches = positions, batches


class Loader:
    """Batches for a Trainer.

    Several ranks divide each batch between them, so the order is that of one process.
    """

    def __init__(
        self, examples: Examples, order: Order, batch_size: int, feeding: Feeding | None = None
    ) -> None:
        self.examples, self.order, self.batch_size = examples, order, batch_size
        self.dataset = examples  # As a DataLoader names it.
        self.feeding = feeding or Feeding()
        self.epoch = 0
        self.sampler = self  # Lightning announces each epoch to `loader.sampler`.
        self.latest: Batch | Steps | None = None
        self._workers: Workers | None = None

    def close(self) -> None:
        """Ends the worker processes."""
        self._workers = None

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    @property
    def steps(self) -> int:
        """The batches in an epoch. Only a mirrored run's first epoch is shorter."""
        return len(self._batches(self.order(1)))

    def __len__(self) -> int:
        return len(self._groups(self.steps))

    def __iter__(self) -> Iterator[Any]:
        return self._first(None)

    def _first(self, count: int | None) -> Iterator[Any]:
        """The first `count` Lightning steps. No later batch is read, not even by a worker."""
        order, feeding = self.order(self.epoch), self.feeding
        batches = self._batches(order)
        groups = self._groups(len(batches))[:count]
        near_data = self._batches(order.to(self.examples.labels.device))
        read = self._read(batches, near_data[: groups[-1].stop if groups else 0])
        for group in groups:
            if feeding.at_once > 1:
                self.latest = Steps(torch.cat(batches[group]), islice(read, len(batches[group])))
                yield self.latest
            else:
                self.latest = next(read)
                yield feeding.present(self.latest) if feeding.present else self.latest

    def _read(self, batches: list[Tensor], near_data: list[Tensor]) -> Iterator[Batch]:
        feeding, tasks, weights = self.feeding, [], []
        for number, rows in enumerate(near_data, feeding.skipped if self.epoch == 0 else 0):
            # Batch norm needs two examples, so each rank takes all of a very short batch.
            ranks = feeding.ranks if len(rows) >= 2 * feeding.ranks.size else SOLO
            share = rows if ranks.size == 1 else rows[ranks.share(len(rows))]
            tasks.append((share, (feeding.seed, self.epoch, number, ranks.rank)))
            weights.append(len(share) * ranks.size / len(rows))
        if self._workers is None:
            count = feeding.workers if self.examples.labels.is_cpu else 0
            task = partial(_transformed, self.examples, feeding.augments, feeding.transform)
            self._workers = Workers(task, count)
        read = self._workers(tasks)
        for (inputs, labels), positions, weight in zip(read, batches, weights, strict=False):
            yield Batch(inputs, labels, positions, weight)

    def _groups(self, batches: int) -> list[slice]:
        # The last batch may have taken in one more example, so a pause never falls after it.
        pauses = {min(size // self.batch_size, batches - 1) for size in self.feeding.pauses}
        cuts = sorted({*range(0, batches, self.feeding.at_once), *pauses, batches})
        return [slice(*ends) for ends in pairwise(cuts)]

    def _batches(self, order: Tensor) -> list[Tensor]:
        batches = list(order.split(self.batch_size))
        if len(batches) > 1 and len(batches[-1]) < self.batch_size and self.feeding.drop_last:
            batches.pop()
        elif len(batches) > 1 and len(batches[-1]) == 1 < self.batch_size:
            batches[-2:] = [torch.cat(batches[-2:])]  # Batch norm cannot train on one example.
        return batches


def _transformed(
    examples: Examples,
    augments: bool,
    transform: Transform | None,
    task: tuple[Tensor, tuple[int, ...]],
) -> tuple[Inputs, Tensor]:
    rows, place = task
    source = (augments and examples.augmented) or examples
    if source is examples and transform is None:
        inputs, labels = examples.batch(rows)
        return inputs, labels
    # Under a seed and on one thread, so that a worker process gives the same bits.
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        with seeded(derive(*place), cpu_only=True):
            inputs, labels = source.inputs(rows), examples.labels[rows]
            return transform(inputs, labels) if transform else (inputs, labels)
    finally:
        torch.set_num_threads(threads)


class LeadIn(Loader):
    """The full run's first batches, as far as they lie in `examples`.

    Its length is that of the full run's `rows`, so that both runs follow one schedule.
    """

    def __init__(self, examples: Examples, rows: int, batch_size: int) -> None:
        super().__init__(examples, lambda _: torch.arange(rows), batch_size)
        self._whole_batches = min(len(examples) // batch_size, self.steps - 1)
        self.rows_served = self._whole_batches * batch_size

    @property
    def served(self) -> int:
        """The number of Lightning steps that this loader yields."""
        return sum(group.stop <= self._whole_batches for group in self._groups(self.steps))

    def __iter__(self) -> Iterator[Any]:
        return self._first(self.served)


@dataclass(eq=False)
class OnePass:
    """Each of these examples once and in order, for a validation or a test."""

    examples: Examples
    batch_size: int
    part: slice = field(default_factory=lambda: slice(None))
    present: Callable[[Batch], Any] = lambda batch: batch

    def __len__(self) -> int:
        # A rank with no batch would skip Lightning's loop, so it gets an empty one.
        return max(1, math.ceil(len(self.examples.labels[self.part]) / self.batch_size))

    def __iter__(self) -> Iterator[Any]:
        nothing = self.examples.labels[self.part]
        if len(nothing) == 0:
            return iter([Batch(nothing, nothing, nothing)])
        return map(self.present, self.examples.in_order(self.batch_size, self.part))


class NoValidation(list):
    """What `val_dataloader` returns during `fit`. Lightning would warn that it is empty."""

    def __init__(self) -> None:
        warnings.filterwarnings("ignore", "Total length of `NoValidation`")
