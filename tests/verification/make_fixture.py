"""Writes small runs, and each form of export, when a format is released. None is rewritten.

python -m tests.verification.make_fixture
"""

import os
import shutil
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch
import yaml

from pbprior.__main__ import main
from pbprior.certificate.records import FORMAT
from pbprior.deploy import program

FIT = (
    "fit --config table --data.source table.csv --data.label kind --run_dir run --ks [0,0.5] "
    "--network.hidden [4] --prior.kind ensemble --prior.members 3 --prior.rank 1 "
    "--prior.variances null --prior.epochs 10 --sgd.learning_rate 0.03 --trainer.accelerator cpu "
    "--posterior.initial_variance 0.01 --monte_carlo.slack 0.005"
)
# What a format added is in its fixture.
ADDED = {1: "", 2: " --family_size 3 --prior.per_tensor true --claims [precision,recall]"}
ADDED[3] = ADDED[2] + " --tuning guessed"
ADDED[4] = ADDED[3]


def write_table(path, rows, seed):
    rng = np.random.default_rng(seed)
    lines = ["size,colour,kind"]
    for size, colour in zip(rng.normal(size=rows), rng.choice(["red", "blue"], rows), strict=True):
        lines.append(f"{size:.4f},{colour},{'big' if size + (colour == 'red') > 0.5 else 'small'}")
    Path(path).write_text("\n".join(lines) + "\n")


# The program is slow to trace, and holds paths of the machine that made it.
@patch.object(program, "serialised", lambda *_: None)
def make_here():
    write_table("table.csv", 600, seed=0)
    write_table("new.csv", 200, seed=1)
    for command in (
        FIT + ADDED[FORMAT],
        "export --run_dir run --output drawn --classifier drawn",
        "export --run_dir run --output sgd --classifier sgd --unlabelled new.csv",
        "predict --model_dir sgd --input new.csv --output predictions.csv",
        "evaluate --input new.csv --label kind --score size --target.positive big "
        "--target.recall 0.7 --output evaluation",
    ):
        assert main(command.split()) == 0


def write_prices(path, rows, seed):
    rng = np.random.default_rng(seed)
    area, age = rng.uniform(30, 200, (2, rows))
    table = np.stack([area, age, 10 * area - age + rng.normal(0, 50, rows)], axis=1)
    np.savetxt(path, table, "%.2f", ",", header="area,age,price", comments="")


def without_source_lines(save):
    def saved(exported, *args):
        for node in exported.graph.nodes:
            node.meta.pop("stack_trace", None)
        return save(exported, *args)

    return saved


@patch.object(torch.export, "save", without_source_lines(torch.export.save))
def add_other_forms():
    """The exports that hold a program, and runs with a rule and with units."""
    write_prices("prices.csv", 600, seed=0)
    quick = "fit --config table --ks 0.5 --prior.epochs 10 --network.hidden [4]"
    for command in (
        "export --run_dir run --output prior --classifier prior",
        "export --run_dir run --output onnx --format onnx",
        "export --run_dir run --output onnx-int8 --format onnx-int8",
        f"{quick} --data.source table.csv --data.label kind --target.positive big "
        "--target.recall 0.7 --run_dir recall",
        "export --run_dir recall --output recall-export",
        f"{quick} --data.source prices.csv --data.label price --risk.kind absolute_error "
        "--risk.limit 500 --target.coverage 0.8 --run_dir regression",
        "export --run_dir regression --output regression-onnx --format onnx",
    ):
        assert main(command.split()) == 0
    for name in ("drawn", "prior", "onnx", "onnx-int8", "recall-export", "regression-onnx"):
        rows = "prices.csv" if name.startswith("regression") else "new.csv"
        assert main(f"predict --model_dir {name} --input {rows} --output {name}.csv".split()) == 0


def tidy():
    """Removes what only people read, and the paths of the machine that made the files."""
    for folder in Path().glob("*/tensorboard"):
        shutil.rmtree(folder)
    for pattern in ("*/figure.*", "*/report.html"):
        for path in Path().glob(pattern):
            path.unlink()
    for path in Path().glob("*/config.yaml"):
        config = yaml.safe_load(path.read_text())
        config["data"]["source"] = Path(config["data"]["source"]).name
        path.write_text(yaml.safe_dump(config, sort_keys=False))


if __name__ == "__main__":
    folder = Path(__file__).with_name(f"format-{FORMAT}")
    folder.mkdir()
    os.chdir(folder)
    make_here()
    add_other_forms()
    tidy()
