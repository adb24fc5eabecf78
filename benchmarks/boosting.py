"""The `table` preset's exported bound, beside gradient boosting's from `evaluate`.

Boosting trains on 70% of the rows. The preset takes its own k. Both make the default claims at
δ = 0.05, and take the rows as independent. It needs scikit-learn.

python -m benchmarks.boosting --data data
"""

import argparse
import math
import time
import warnings
from pathlib import Path
from statistics import geometric_mean
from typing import Any

import pandas as pd
from sklearn import datasets
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor

import pbprior
from pbprior.report.text import markdown_table

_FILES = {"spambase": "type", "letter": "lettr", "credit": "Status"}
_BUNDLED = ("breast_cancer", "digits", "diabetes")
_RISKS = {"diabetes": {"kind": "absolute_error", "limit": 200}}


def read(name: str, folder: Path) -> tuple[pd.DataFrame, str]:
    if name in _FILES:
        return pd.read_csv(folder / f"{name}.csv"), _FILES[name]
    return getattr(datasets, f"load_{name}")(as_frame=True).frame, "target"


def ours(frame: pd.DataFrame, label: str, risk: Any, seed: int) -> tuple[float, float]:
    config = {"data": {"split_seed": seed, "independent": True}}
    run = pbprior.certify(None, frame, label=label, risk=risk, config=config, progress=False)
    exported = run.deployable.best()
    return exported.bound, exported.mean_loss


def boosting(frame: pd.DataFrame, label: str, risk: Any, seed: int) -> tuple[float, float]:
    frame, cut = frame.sample(frac=1, random_state=seed), math.floor(0.7 * len(frame))
    labels, inputs = frame[label].to_numpy(), pd.get_dummies(frame.drop(columns=label))
    kind = HistGradientBoostingRegressor if risk else HistGradientBoostingClassifier
    predictions = kind(random_state=seed).fit(inputs[:cut], labels[:cut]).predict(inputs[cut:])
    found = pbprior.evaluate(labels[cut:], predictions, risk=risk)
    return found.bound / found.risk["limit"], found.assessment.tallies[
        "risk" if risk else "error"
    ].mean


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=Path("data"))
    parser.add_argument("--tables", nargs="+", default=[*_BUNDLED, *_FILES])
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    args, rows, ratios = parser.parse_args(), [], []
    warnings.simplefilter("ignore")
    for name in args.tables:
        table, found = read(name, args.data), []
        for method in (ours, boosting):
            start = time.process_time()
            results = [method(*table, _RISKS.get(name), seed) for seed in args.seeds]
            seconds = (time.process_time() - start) / len(args.seeds)
            found.append([*map(geometric_mean, zip(*results, strict=True)), seconds])
        (bound, loss, seconds), (their_bound, their_loss, their_seconds) = found
        ratios.append((bound / their_bound, loss / their_loss))
        cells = f"{bound:.4f} {their_bound:.4f} {ratios[-1][0]:.2f} {ratios[-1][1]:.2f}"
        rows.append(
            [name.replace("_", " "), *cells.split(), f"{seconds:.0f}", f"{their_seconds:.0f}"]
        )
        print(*rows[-1], flush=True)
    means = (f"{geometric_mean(column):.2f}" for column in zip(*ratios, strict=True))
    headers = "table", "bound", "boosting's", "ratio", "ratio of held-out losses"
    rows.append(["geometric mean", "", "", *means, "", ""])
    print(markdown_table((*headers, "CPU seconds", "boosting's"), rows))


if __name__ == "__main__":
    main()
