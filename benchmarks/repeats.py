"""Whether honest tables are refused, and what counting their repeats both ways costs.

    python -m benchmarks.repeats DATA_FOLDER

The tables are those of `benchmarks.unfamiliar`. Each trains for 12 epochs at k = 0.5, and its
prior's network claims its risk alone.
"""

import argparse
import warnings
from pathlib import Path
from statistics import fmean
from typing import Any

import pandas as pd

import pbprior
from benchmarks.unfamiliar import tables
from pbprior.report.text import markdown_table

SHORT = {
    "ks": [0.5],
    "certify": "prior",
    "claims": ["error"],
    "prior": {"epochs": 12},
    "posterior": {"steps": 0},
    "monte_carlo": {"max_trials": 100},
    "trainer": {"max_epochs": 1},
}


def measured(frame: pd.DataFrame, options: dict[str, Any], seed: int) -> list[float]:
    """The share of repeats in the bound set, the bound without their second count, and with it."""
    config = SHORT | {"data": {"split_seed": seed, "case_sensitive": True}}
    run = pbprior.certify(None, frame, config=config, progress=False, **options)
    (row,), (network,) = run.rows, run.deployable.candidates
    assert network.assessment is not None
    (tally,) = network.assessment.tallies.values()
    (counted,) = [each.n for each in (network.assessment.distinct or {}).values()] or [row.n]
    declared = run.risk["limit"] * tally.upper(network.delta)
    return [1 - counted / row.n, declared, run.bound]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    warnings.simplefilter("ignore")
    rows = []
    for name, frame, options in tables(parser.parse_args().data):
        try:
            runs = [measured(frame, options, seed) for seed in range(3)]
        except pbprior.PBPriorError as error:
            print(f"{name} is refused: {error}", flush=True)
            continue
        share, declared, bound = map(fmean, zip(*runs, strict=True))
        cells = f"{share:.1%} {declared:.4g} {bound:.4g} {bound / declared - 1:.1%}"
        rows.append([name, *cells.split()])
        print(*rows[-1], flush=True)
    print(markdown_table(("table", "repeats", "declared independent", "default", "cost"), rows))


if __name__ == "__main__":
    main()
