"""How soon a command answers, and how a large table is read."""

import subprocess
import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.speed.measures import Bench, Measure
from benchmarks.speed.whole_runs import fit
from pbprior.data.module import SplitDataModule


def start_up(bench: Bench) -> Iterator[Measure]:
    with tempfile.TemporaryDirectory() as folder:
        table, new, run, model = (f"{folder}/{name}" for name in ("t.csv", "new.csv", "run", "m"))
        _numbers(1000).to_csv(table, index=False)
        _numbers(12).to_csv(new, index=False)
        _pbprior(
            "fit", "--config=table", f"--data.source={table}", "--data.label=y", "--run_dir", run
        )
        _pbprior("export", "--run_dir", run, "--output", model)
        for args in (["--help"], ["--version"], ["predict", "--model_dir", model, "--input", new]):
            ours, plain = partial(_pbprior, *args), partial(_python, "-c", "import torch")
            yield bench.ratio(f"pbprior {args[0]} ÷ importing torch", ours, plain)


def large_tables(bench: Bench) -> Iterator[Measure]:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "table.csv")
        _numbers(1_000_000).to_csv(path, index=False)
        yield bench.ratio(
            "Reading a million rows of 10 columns ÷ pandas.read_csv",
            lambda: SplitDataModule(str(path), label="y").load(),
            lambda: pd.read_csv(path),
        )
        codes = np.random.default_rng(0).integers(200, size=(500_000, 20))
        frame = pd.DataFrame(np.char.add("c", codes.astype(str))).add_prefix("x")
        frame.assign(y=codes[:, 0] % 2).to_csv(path, index=False)
        # One epoch each, since the peak does not grow with more.
        short = ["--trainer.max_epochs=1", "--prior.epochs=1"]
        run = fit("--config=table", f"--data.source={path}", "--data.label=y", *short)
        yield Measure(
            "Peak memory in GB: 500,000 rows of 20 columns with 200 categories each",
            [run.peak_bytes / 1e9],
            f"{run.seconds:.0f} s, bound {run.bound:.4f}",
        )


def _numbers(rows: int) -> pd.DataFrame:
    values = np.random.default_rng(0).normal(size=(rows, 9)).round(4)
    return pd.DataFrame(values).add_prefix("x").assign(y=np.where(values[:, 0] > 0, "yes", "no"))


def _pbprior(*args: str) -> None:
    _python("-m", "pbprior", *args)


def _python(*args: str) -> None:
    subprocess.run([sys.executable, *args], check=True, capture_output=True)
