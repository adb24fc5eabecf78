"""The whole default command for a table, beside LightGBM with 500 trees. Reading counts for both.

Both run in a new process, and are counted on the same number of rows with the default claims.
It needs lightgbm.

python -m benchmarks.speed.large_tables --rows 200000 1000000
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd

import pbprior
from pbprior.report.text import markdown_table

_LIGHTGBM = """
import sys, lightgbm, numpy, pandas
frame, counted = pandas.read_csv(sys.argv[1]), int(sys.argv[2])
labels = frame.pop("label").eq("yes")
frame = frame.astype(dict.fromkeys(frame.select_dtypes(exclude="number"), "category"))
data = lightgbm.Dataset(frame[:-counted], labels[:-counted])
model = lightgbm.train({"objective": "binary", "verbose": -1}, data, num_boost_round=500)
numpy.save(sys.argv[3], [labels[-counted:], model.predict(frame[-counted:]) > 0.5])
"""


def mixed_table(rows: int, seed: int) -> pd.DataFrame:
    """20 columns of numbers and 10 of names. The label has steps, products, curves and noise."""
    truth, draw = np.random.default_rng(seed), np.random.default_rng(seed + 1)
    normal = draw.normal(size=(rows, 20))
    frame = pd.DataFrame(normal.round(3)).add_prefix("x")
    for column in range(12, 16):  # Amounts.
        frame[f"x{column}"] = np.exp(3 + normal[:, column]).round(2)
    for column in range(16, 20):  # Counts.
        frame[f"x{column}"] = np.exp(1 + 0.6 * normal[:, column]).astype(int)
    x = normal.T
    odds = x[:16:2].T @ truth.normal(size=8) / 2 + x[1] * x[3] + 1.5 * np.sin(2 * x[5])
    odds += 2 * (x[7] > 0.5) * (x[9] < 0) - abs(x[13]) + 1.5 * (frame["x17"] > 3)
    for column, size in enumerate((2, 2, 3, 4, 5, 6, 8, 10, 12, 20)):
        codes = draw.integers(size, size=rows)
        frame[f"c{column}"] = np.array([f"kind_{chr(97 + code)}" for code in range(size)])[codes]
        if column % 2:
            odds += truth.normal(size=size)[codes] * (x[11] if column == 3 else 0.7)
    for name in ("x2", "x14"):
        frame.loc[draw.random(rows) < 0.05, name] = np.nan
    frame["label"] = np.where(2 * odds + draw.logistic(size=rows) > 0, "yes", "no")
    return frame


def measured(*arguments: object) -> list[float]:
    """Seconds, CPU seconds, and the peak memory in GB."""
    start = time.perf_counter()
    process = subprocess.Popen([sys.executable, *map(str, arguments)], stdout=sys.stderr)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise RuntimeError(f"{arguments} failed.")
    return [time.perf_counter() - start, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1e6]


def compared(rows: int, seed: int, folder: Path) -> list[list[str]]:
    table, run, answers = folder / "table.csv", folder / "run", folder / "answers.npy"
    mixed_table(rows, seed).to_csv(table, index=False)
    options = ["--config=table", f"--data.source={table}", "--data.label=label", f"--run_dir={run}"]
    ours = measured("-m", "pbprior", "fit", *options)
    certificate = json.loads((run / "certificate.json").read_bytes())
    theirs = measured("-c", _LIGHTGBM, table, certificate["rows"][0]["n"], answers)
    results = {
        "pbprior": (*ours, certificate["bound"]),
        "LightGBM": (*theirs, pbprior.evaluate(*np.load(answers)).bound),
    }
    return [
        [f"{rows:,}", name, f"{seconds:.1f}", f"{cpu:.1f}", f"{memory:.2f}", f"{bound:.2%}"]
        for name, (seconds, cpu, memory, bound) in results.items()
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[20_000, 200_000, 1_000_000])
    parser.add_argument("--seed", type=int, default=0, help="Of the table and its label's formula.")
    args, lines = parser.parse_args(), []
    for rows in args.rows:
        with tempfile.TemporaryDirectory() as folder:
            lines += compared(rows, args.seed, Path(folder))
    print(markdown_table(("rows", "", "seconds", "CPU seconds", "GB", "bound"), lines))


if __name__ == "__main__":
    main()
