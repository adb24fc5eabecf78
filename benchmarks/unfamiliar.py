"""How often `predict` refuses honest batches, and how often it catches planted faults.

    python -m benchmarks.unfamiliar DATA_FOLDER

The folder may hold the tables in `LABELS`. scikit-learn's bundled tables are added. Each run trains
briefly on half of a table, up to 5,000 rows, and every batch comes from the other rows.
"""

import argparse
import tempfile
import warnings
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from sklearn import datasets

import pbprior

LABELS: dict[str, dict[str, Any]] = {
    "credit.csv": {"label": "Status"},
    "diamonds.csv.gz": {"label": "price", "risk": "absolute_error"},
    "letter.csv": {"label": "lettr"},
    "spambase.csv": {"label": "type"},
    "vowel.csv": {"label": "Class"},
    "yeast.csv.gz": {"label": [f"Class{n}" for n in range(1, 15)], "risk": "hamming"},
}
BUNDLED = ("iris", "wine", "breast_cancer", "digits", "diabetes")
BRIEF = {
    "ks": [0.5],
    "prior": {"epochs": 1, "min_steps": 0, "variances": [1e-5]},
    "posterior": {"steps": 1},
    "monte_carlo": {"max_trials": 100},
    "trainer": {"max_epochs": 1, "accelerator": "cpu"},
}
SIZES, MOST_TRAINED = (1, 3, 10, 100, 1000), 5000
SLICES = ("random", "one class or category", "an end of a sorted column", "a range of a column")


def tables(folder: Path) -> Iterator[tuple[str, pd.DataFrame, dict[str, Any]]]:
    for name, options in LABELS.items():
        if (folder / name).exists():
            yield name, pd.read_csv(folder / name).drop(columns="speaker", errors="ignore"), options
    for name in BUNDLED:
        frame = getattr(datasets, f"load_{name}")(as_frame=True).frame
        yield (
            name,
            frame,
            {"label": "target", "risk": "absolute_error" if name == "diabetes" else None},
        )


def honest(held: pd.DataFrame, kind: str, random: Any) -> pd.DataFrame:
    """Its size is log-uniform from 1 to 10,000, or to as many rows as there are."""
    size = round(min(len(held), 10_000) ** random.random())
    if kind == "one class or category":
        column = random.choice([c for c in held if held[c].nunique() <= 30] or list(held))
        codes = pd.factorize(held[column])[0]
        held = held[codes == random.choice(np.unique(codes))]
    elif kind != "random":
        held = held.sort_values(random.choice(held.columns), ascending=random.random() < 0.5)
        if kind == "an end of a sorted column":
            return held.head(size)
        start = random.choice([0, random.integers(len(held) - size + 1)])
        held = held.iloc[start : start + size]
    return held.sample(min(size, len(held)), random_state=random)


def faults(inputs: pd.DataFrame, random: Any) -> dict[str, dict[str, Any]]:
    """Each is in a random column, whether or not it shows there."""
    numbers, texts = inputs.select_dtypes("number"), inputs.select_dtypes(exclude="number")
    one, other = random.choice(numbers.columns, 2, replace=False)
    found: dict[str, dict[str, Any]] = {
        "an empty column": {random.choice(inputs.columns): np.nan},
        "a column of zeros": {one: 0},
        "times 100": {one: inputs[one] * 100},
        "divided by 100": {one: inputs[one] / 100},
        "times 2.2": {one: inputs[one] * 2.2},
        "two columns swapped": {one: inputs[other], other: inputs[one]},
    }
    if len(texts.columns):
        text = random.choice(texts.columns)
        found["categories recoded"] = {text: pd.factorize(texts[text])[0]}
    return found


def refusal(model: Any, batch: pd.DataFrame) -> str | None:
    try:
        model.predict(batch)
    except pbprior.PBPriorError as error:
        return str(error)
    return None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--batches", type=int, default=1000, help="Honest ones, in all.")
    parser.add_argument("--plantings", type=int, default=5, help="For each table, fault and size.")
    parser.add_argument("--seed", type=int, default=0)
    given = parser.parse_args()
    warnings.simplefilter("ignore")
    random, found = np.random.default_rng(given.seed), list(tables(given.folder))
    tried: Counter = Counter()
    refused: Counter = Counter()
    sizes = []
    for place, (name, frame, options) in enumerate(found):
        is_trained = random.permutation(len(frame)) < min(len(frame) // 2, MOST_TRAINED)
        trained, held = frame[is_trained], frame[~is_trained]
        config = BRIEF | {"data": {"case_sensitive": True, "independent": True}}
        with tempfile.TemporaryDirectory() as run:
            pbprior.certify(None, trained, **options, config=config, run_dir=run, progress=False)
            model = pbprior.load(run)
        for number in range(place, given.batches, len(found)):
            kind = SLICES[number // len(found) % len(SLICES)]
            batch = honest(held, kind, random)
            sizes.append(len(batch))
            tried[kind] += 1
            if message := refusal(model, batch):
                refused[kind] += 1
                print(f"{name}, {kind}, {len(batch)} rows: {message}")
        inputs = held.drop(columns=options["label"])
        for size in [size for size in SIZES if size <= len(held)] * given.plantings:
            batch = inputs.sample(size, random_state=random)
            for fault, changes in faults(batch, random).items():
                tried[fault, size] += 1
                refused[fault, size] += refusal(model, batch.assign(**changes)) is not None

    print(f"\n{len(sizes):,} honest batches of {min(sizes)} to {max(sizes):,} rows. Refused:")
    print(*(f"{kind}: {refused[kind]} of {tried[kind]}" for kind in SLICES), sep="\n")
    print("\n| Caught, by rows |", " | ".join(f"{size:,}" for size in SIZES), "|")
    for fault in dict.fromkeys(key[0] for key in tried if isinstance(key, tuple)):
        cells = (f"{refused[fault, size]}/{tried[fault, size]}" for size in SIZES)
        print(f"| {fault} |", " | ".join(cells), "|")


if __name__ == "__main__":
    main()
