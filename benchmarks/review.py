"""A promised recall on real data, and the same promise from MAPIE on the same scores.

python -m benchmarks.review --data FOLDER

FOLDER holds letter.csv. The comparison needs `pip install mapie`.
"""

import argparse
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import pbprior
from pbprior.__main__ import main as pbprior_main
from pbprior.report.text import markdown_table

_FITTED, _RECALL, _SPLITS = 6000, 0.8, 200


def promised(table: pd.DataFrame, seed: int) -> list[str]:
    new = table[_FITTED:]
    with tempfile.TemporaryDirectory() as scratch:
        table[:_FITTED].to_csv(f"{scratch}/h.csv", index=False)
        new.to_csv(f"{scratch}/new.csv", index=False)
        for command in (
            f"fit --config table --data.source @/h.csv --data.label h --target.positive yes "
            f"--target.recall {_RECALL} --seed_everything {seed} --run_dir @/run "
            "--data.independent true",
            "export --run_dir @/run --output @/model",
            "predict --model_dir @/model --input @/new.csv --output @/answers.csv",
        ):
            if pbprior_main([word.replace("@", scratch) for word in command.split()]):
                raise SystemExit(1)
        flagged = pd.read_csv(f"{scratch}/answers.csv").prediction.to_numpy() == "yes"
    return [str(seed), f"{flagged[new.h == 'yes'].mean():.3f}", f"{flagged.mean():.4f}"]


def against_mapie(table: pd.DataFrame) -> list[list[str]]:
    """A logistic regression's scores. Each split calibrates on 3,000 rows and flags the rest."""
    from mapie.risk_control import BinaryClassificationController
    from sklearn.linear_model import LogisticRegression

    x, y = table.drop(columns="h").to_numpy(), (table.h == "yes").to_numpy().astype(int)
    model = LogisticRegression(max_iter=2000).fit(x[:3000], y[:3000])
    scores, y = model.predict_proba(x[3000:])[:, 1], y[3000:]

    def chances(given: Any) -> np.ndarray:
        return np.column_stack([1 - np.ravel(given), np.ravel(given)])

    found = []
    for split in range(_SPLITS):
        held, rest = np.split(np.random.default_rng(split).permutation(len(y)), [3000])
        ours = pbprior.evaluate(
            y[held], scores=scores[held], target={"positive": 1, "recall": _RECALL}
        )
        assert ours.rule is not None
        theirs = BinaryClassificationController(
            chances, "recall", _RECALL, 1 - ours.claims[0]["delta"]
        )
        theirs.calibrate(scores[held, None], y[held])
        cuts = ours.rule.threshold, theirs.best_predict_param or 0.0
        found.append(
            [[(scores[rest] >= c).mean(), (scores[rest][y[rest] == 1] >= c).mean()] for c in cuts]
        )
    flagged, recall = np.array(found).transpose(2, 1, 0)
    return [
        [
            name,
            f"{flagged[i].mean():.3f}",
            f"{recall[i].mean():.3f}",
            str((flagged[i] > flagged[1 - i]).sum()),
        ]
        for i, name in enumerate(("pbprior", "MAPIE"))
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=Path("data"))
    table = pd.read_csv(parser.parse_args().data / "letter.csv")
    table["h"] = np.where(table.pop("lettr") == "H", "yes", "no")
    rows = [promised(table, seed) for seed in (0, 1)]
    print(markdown_table(("seed", "recall on the other rows", "share flagged"), rows))
    headers = ("", "share flagged", "recall", f"flags more, of {_SPLITS} splits")
    print(markdown_table(headers, against_mapie(table)))


if __name__ == "__main__":
    main()
