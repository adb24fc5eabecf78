"""What a train/test split proves about the network of a preset that holds no data out.

The learned layers are trained by AdamW, at each of several splits. The best split's bound is
shown without paying for that choice, which favours the split.

python -m benchmarks.holdout --data FOLDER data-free-mnist
"""

import argparse
import copy
from pathlib import Path

import torch
import yaml
from torch import Tensor, nn
from torch.nn import functional

from benchmarks.results import EXPERIMENTS
from pbprior.bounds.binomial import clopper_pearson
from pbprior.presets import read_config
from pbprior.report.numbers import ceiling
from pbprior.report.text import markdown_table
from pbprior.settings import Settings
from pbprior.training.preparation import prepare
from pbprior.training.request import Request

_SHARES, _EPOCHS, _BATCH_SIZE, _DELTA = (0.6, 0.7, 0.8, 0.9), 30, 250, 0.05


def learned_part(name: str, folder: Path) -> tuple[nn.Module, Tensor, Tensor]:
    """The layers after the fixed filters, their inputs and the labels."""
    _, preset, *options = (word.format(data=folder) for word in EXPERIMENTS[name].split())
    values = read_config(preset)
    for key, value in zip(options[::2], options[1::2], strict=True):
        values["data"][key.removeprefix("--data.")] = yaml.safe_load(value)
    run = prepare(Request.of(Settings.of(values)))
    network, batches = run.network.eval(), run.data.examples.in_order(100)
    filters = getattr(network, "filters", nn.Identity())
    with torch.no_grad():
        inputs = torch.cat([filters(batch.inputs) for batch in batches])
    network.filters = nn.Identity()
    return network, inputs, run.data.examples.labels


def bound(network: nn.Module, inputs: Tensor, labels: Tensor, share: float, rate: float) -> float:
    network, cut = copy.deepcopy(network), int(share * len(labels))
    optimizer = torch.optim.AdamW(network.parameters(), weight_decay=1e-4)
    steps = _EPOCHS * len(range(0, cut, _BATCH_SIZE))
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, rate, total_steps=steps)
    for _ in range(_EPOCHS):
        for rows in torch.randperm(cut).split(_BATCH_SIZE):
            optimizer.zero_grad()
            functional.cross_entropy(network(inputs[rows]), labels[rows]).backward()
            optimizer.step()
            schedule.step()
    with torch.no_grad():
        errors = int((network(inputs[cut:]).argmax(1) != labels[cut:]).sum())
    return clopper_pearson(errors, len(labels) - cut, _DELTA)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="+", choices=list(EXPERIMENTS))
    parser.add_argument("--data", type=Path, default=Path("data"))
    args, rows = parser.parse_args(), []
    for name in args.names:
        torch.manual_seed(0)
        network, inputs, labels = learned_part(name, args.data)
        rate = min(0.1, 0.01 / float(inputs.std(0).mean()))  # Small features need large weights.
        found = (bound(network, inputs, labels, share, rate) for share in _SHARES)
        rows.append([name, *(str(ceiling(value)) for value in found)])
    print(markdown_table(("experiment", *(f"{share:.0%} to train" for share in _SHARES)), rows))


if __name__ == "__main__":
    main()
