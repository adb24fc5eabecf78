"""What the benchmarks share: the data, the clock, and the plain PyTorch loop."""

import statistics
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional

from pbprior.base.generators import seeded
from pbprior.data.module import SplitDataModule
from pbprior.networks import FullyConnected


@dataclass(frozen=True)
class Measure:
    name: str
    values: list[float]
    note: str = ""

    def cells(self) -> list[str]:
        low, middle, high = (_short(of(self.values)) for of in (min, statistics.median, max))
        return [self.name, middle, f"{low} to {high}", self.note]


def _short(value: float) -> str:
    return f"{float(f'{value:.3g}'):,g}"


@dataclass
class Bench:
    folder: Path
    runs: Path
    repeats: int
    device: torch.device

    def mnist(self, batch_size: int = 100) -> SplitDataModule:
        data = SplitDataModule("mnist", str(self.folder / "mnist"), batch_size=batch_size)
        data.load()
        return data

    @cached_property
    def tensors(self) -> tuple[Tensor, Tensor]:
        """As the baselines want it: floats, ready in memory."""
        inputs, labels = self.mnist().examples.batch(torch.arange(60_000))
        return inputs.to(self.device), labels.to(self.device)

    def ratio(self, name: str, ours: Callable[[], object], plain: Callable[[], object]) -> Measure:
        """They take turns, so that a slow moment of the machine hits both."""
        pairs = [(seconds(ours), seconds(plain)) for _ in range(self.repeats)]
        times = (statistics.median(column) for column in zip(*pairs, strict=True))
        return Measure(name, [a / b for a, b in pairs], "{:.3g} s and {:.3g} s".format(*times))


def seconds(work: Callable[[], object]) -> float:
    start = now()
    work()
    return now() - start


def now() -> float:
    """Once the GPU has caught up."""
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


def dense_network(*hidden: int) -> nn.Module:
    with seeded(0):
        return FullyConnected((1, 28, 28), 10, hidden)


def plain_epoch(
    network: nn.Module,
    inputs: Tensor,
    labels: Tensor,
    batch_size: int,
    optimizer: torch.optim.Optimizer | None = None,
    penalty: Callable[[], Tensor] | None = None,
) -> None:
    optimizer = optimizer or momentum_sgd(network.to(inputs.device).parameters())
    for rows in torch.randperm(len(labels), device=inputs.device).split(batch_size):
        loss = functional.cross_entropy(network(inputs[rows]), labels[rows])
        optimizer.zero_grad()
        (loss + penalty() if penalty else loss).backward()
        optimizer.step()


def momentum_sgd(parameters: Iterable[Tensor]) -> torch.optim.Optimizer:
    return torch.optim.SGD(parameters, lr=0.1, momentum=0.9)


@torch.inference_mode()
def plain_errors(network: nn.Module, inputs: Tensor, labels: Tensor, batch_size: int = 500) -> int:
    batches = zip(inputs.split(batch_size), labels.split(batch_size), strict=True)
    return int(sum((network(x).argmax(1) != y).sum() for x, y in batches))
