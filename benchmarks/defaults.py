"""Chooses the default settings on Fashion-MNIST's test split, which is in no run's bound set.

What shapes the prior is chosen by the mean held-out error of the first epoch's snapshots.
The posterior then gets the fewest steps whose mean bound is within 2% of the lowest.

python -m benchmarks.defaults --data FOLDER
"""

import argparse
from itertools import product
from pathlib import Path
from statistics import mean
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

import pbprior
from pbprior.networks import FullyConnected
from pbprior.report.text import markdown_table

# Smaller batches and wider networks would make the first command too slow.
GRID: dict[str, tuple[Any, ...]] = {
    "rate": (0.01, 0.02, 0.05, 0.1, 0.2),
    "momentum": (0.0, 0.9),
    "batch": (50, 100, 200),
    "width": (300, 600),
}
STEPS = (150, 300, 600, 1200)
_KS, _SEEDS, _CLOSE = (0.1, 0.25, 0.5, 0.75), range(3), 1.02


def snapshot_error(
    inputs: Tensor, labels: Tensor, seed: int, rate: float, momentum: float, batch: int, width: int
) -> float:
    torch.manual_seed(seed)
    order = torch.randperm(len(labels))
    network = FullyConnected(inputs.shape[1:], 10, [width])
    optimizer = torch.optim.SGD(network.parameters(), rate, momentum)
    *parts, held_out = order.tensor_split([int(k * len(labels)) for k in _KS])
    errors = []
    for part in parts:
        for rows in part.split(batch):
            optimizer.zero_grad()
            functional.cross_entropy(network(inputs[rows]), labels[rows]).backward()
            optimizer.step()
        with torch.no_grad():
            wrong = network(inputs[held_out]).argmax(1) != labels[held_out]
        errors.append(wrong.float().mean().item())
    return mean(errors)


def mean_bound(
    inputs: Tensor, labels: Tensor, steps: int, rate: float, momentum: float, batch: int, width: int
) -> float:
    config = {
        "data": {"batch_size": batch},
        "network": {"init_args": {"hidden": [width]}},
        "sgd": {"optimizer": "sgd", "learning_rate": rate, "momentum": momentum}
        | {"schedule": "constant", "weight_decay": 0},
        "prior": {"kind": "snapshot", "variances": None},
        "posterior": {"steps": steps},
        "bound": {"inequality": "linear"},
        "trainer": {"max_epochs": 1},
    }
    run = pbprior.certify(None, (inputs, labels), [0, 0.5], config=config, progress=False)
    return mean(row.bound for row in run.rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=Path("data"))
    root = parser.parse_args().data / "fashion-mnist"
    test = pbprior.SplitDataModule("fashion-mnist", str(root)).loaded.test
    assert test is not None
    data = test.inputs(torch.arange(len(test))), test.labels
    errors = {
        values: mean(snapshot_error(*data, seed, *values) for seed in _SEEDS)
        for values in product(*GRID.values())
    }
    ranked = sorted(errors, key=errors.__getitem__)
    rows = [[*map(str, values), f"{errors[values]:.4f}"] for values in ranked]
    print(markdown_table((*GRID, "error"), rows), flush=True)
    bounds = {steps: mean_bound(*data, steps, *ranked[0]) for steps in STEPS}
    print(markdown_table(("steps", "bound"), [[str(s), f"{b:.4f}"] for s, b in bounds.items()]))
    steps = min(s for s, bound in bounds.items() if bound <= _CLOSE * min(bounds.values()))
    print(dict(zip(GRID, ranked[0], strict=True)) | {"steps": steps})


if __name__ == "__main__":
    main()
