"""Is Fashion-MNIST's test split harder than its training split? No bound is involved.

Each quarter of the training split is held out in turn. A classifier trains on the other three,
and is scored on that quarter and on the test split.

python -m benchmarks.fashion_splits --data FOLDER
"""

import argparse
import math
from collections.abc import Callable
from pathlib import Path

import torch
from scipy.stats import mannwhitneyu
from torch import Tensor
from torch.nn import functional

from pbprior import SplitDataModule
from pbprior.networks import SmallCNN
from pbprior.report.text import markdown_table

_FOLDS, _EPOCHS, _BATCH_SIZE = 4, 3, 128

Classifier = Callable[[Tensor], Tensor]


def trained_cnn(images: Tensor, labels: Tensor) -> Classifier:
    network = SmallCNN(images.shape[1:], 10, [[16], [32], [64]])
    optimizer = torch.optim.SGD(network.parameters(), 0.1, 0.9, weight_decay=5e-4)
    steps = _EPOCHS * math.ceil(len(labels) / _BATCH_SIZE)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, steps)
    for _ in range(_EPOCHS):
        for rows in torch.randperm(len(labels)).split(_BATCH_SIZE):
            optimizer.zero_grad()
            functional.cross_entropy(network(images[rows]), labels[rows]).backward()
            optimizer.step()
            schedule.step()
    network.eval().requires_grad_(False)
    return lambda new: torch.cat([network(part).argmax(1) for part in new.split(500)])


def nearest(new: Tensor, known: Tensor) -> tuple[Tensor, Tensor]:
    """Each new image's distance to its nearest known one, and that one's row."""
    found = [torch.cdist(part, known.flatten(1)).min(1) for part in new.flatten(1).split(1000)]
    return torch.cat([f.values for f in found]), torch.cat([f.indices for f in found])


def compared(name: str, held: float, held_size: int, test: float, test_size: int) -> list[str]:
    spread = math.sqrt(held * (1 - held) / held_size + test * (1 - test) / test_size)
    return [name, f"{held:.4f}", f"{test:.4f}", f"{(test - held) / spread:+.1f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=Path("data"))
    data = SplitDataModule("fashion-mnist", str(parser.parse_args().data / "fashion-mnist"))
    images, labels = next(data.examples.in_order(data.m))
    assert data.loaded.test is not None
    test_images, test_labels = next(data.loaded.test.in_order(len(data.loaded.test)))
    torch.manual_seed(0)

    rows, held_wrong, test_wrong = [], [], []
    for fold in range(_FOLDS):
        held = torch.arange(data.m) * _FOLDS // data.m == fold
        classify = trained_cnn(images[~held], labels[~held])
        held_wrong.append((classify(images[held]) != labels[held]).double())
        test_wrong.append((classify(test_images) != test_labels).double())
        errors = held_wrong[-1].mean().item(), test_wrong[-1].mean().item()
        name = f"CNN, quarter {fold + 1}"
        rows.append(compared(name, errors[0], int(held.sum()), errors[1], len(test_labels)))

    pooled, tested = torch.cat(held_wrong), torch.stack(test_wrong).mean(0)
    subsets = {"all quarters": (labels >= 0, test_labels >= 0)}
    subsets |= {n: (labels == c, test_labels == c) for c, n in enumerate(data.loaded.classes)}
    for name, (ours, theirs) in subsets.items():
        errors = pooled[ours].mean().item(), tested[theirs].mean().item()
        rows.append(
            compared(f"CNN, {name}", errors[0], int(ours.sum()), errors[1], int(theirs.sum()))
        )

    (held_gaps, held_rows), (test_gaps, test_rows) = (
        nearest(new, images[~held]) for new in (images[held], test_images)
    )
    errors = (
        (labels[~held][held_rows] != labels[held]).double().mean().item(),
        (labels[~held][test_rows] != test_labels).double().mean().item(),
    )
    name = f"Nearest neighbour, quarter {_FOLDS}"
    rows.append(compared(name, errors[0], len(held_rows), errors[1], len(test_rows)))
    print(markdown_table(("classifier", "held-out error", "test error", "standard errors"), rows))
    chance = mannwhitneyu(held_gaps, test_gaps).pvalue
    print(
        f"Median distance to the nearest training image: {held_gaps.median():.3f} held out, "
        f"{test_gaps.median():.3f} test (rank test, p = {chance:.2g})."
    )


if __name__ == "__main__":
    main()
