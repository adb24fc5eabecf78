"""How soon `monitor` sees a change, how often it cries wolf, and how long a million rows take.

python -m benchmarks.monitoring
"""

import argparse
import resource
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy.stats import binom

import pbprior
from pbprior.report.text import markdown_table

PROMISE, DELTA = 0.05, 0.05
HEALTHY_ROWS, LONG_ROWS = 20_000, 100_000


def stream(random: np.random.Generator, errors: Any) -> tuple[np.ndarray, np.ndarray]:
    """The labels and the answers of rows that are wrong with these chances."""
    labels = random.integers(0, 2, len(errors))
    return labels, labels ^ (random.random(len(errors)) < errors)


def promising(error: float, claims: list[str]) -> Any:
    """A certificate each of whose claims allows exactly this share of mistakes."""
    labels = np.arange(100) % 2
    found = pbprior.evaluate(labels, labels, claims)
    exact = [
        claim | ({"at_most": error} if "at_most" in claim else {"at_least": 1 - error})
        for claim in found.claims
    ]
    return replace(found, claims=tuple(exact))


def alarms(certificate: Any, errors: Any, streams: int, delta: float = DELTA) -> np.ndarray:
    """The row of each stream's alarm, or infinity."""
    random = np.random.default_rng(0)
    found = (pbprior.monitor(certificate, *stream(random, errors), delta) for _ in range(streams))
    return np.array([each.row or np.inf for each in found])


def seconds_for_a_million(claims: list[str]) -> float:
    """The command's processor time on a CSV file with 20 subgroups, from start to exit."""
    random = np.random.default_rng(0)
    labels, answers = stream(random, np.full(1_000_000, 0.04))
    site = random.choice([f"site {number}" for number in range(20)], len(labels))
    log = pd.DataFrame({"label": labels, "prediction": answers, "site": site})
    with tempfile.TemporaryDirectory() as folder:
        test, review, file = log[:20_000], Path(folder, "review"), Path(folder, "log.csv")
        pbprior.evaluate(test.label, test.prediction, claims, by=test.site, output=review)
        log.to_csv(file, index=False)
        before = resource.getrusage(resource.RUSAGE_CHILDREN)
        command = [sys.executable, "-m", "pbprior", "monitor", str(review), "--input", str(file)]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--streams", type=int, default=200)
    streams = parser.parse_args().streams
    changing = np.repeat([0.04, 0.10], [HEALTHY_ROWS, 4000])
    rows, holds = [], True
    for claims in (["error"], ["error", "recall"]):
        certificate = promising(PROMISE, claims)
        delays = alarms(certificate, changing, streams) - HEALTHY_ROWS
        false = int(np.isfinite(alarms(certificate, np.full(LONG_ROWS, PROMISE), streams)).sum())
        median, late = np.quantile(delays, [0.5, 0.9], method="higher")
        seconds = seconds_for_a_million(claims)
        rows.append([", ".join(claims), f"{median:,.0f}", f"{late:,.0f}"])
        rows[-1] += [f"{false} of {streams}", f"{seconds:.1f}"]
        holds &= median <= 900 and false <= binom.ppf(0.999, streams, DELTA)
    headers = "claims", "median delay", "90% within", "false alarms", "seconds for a million rows"
    every = ["error", "recall", "precision", "f1"]
    rows.append([", ".join(every), "", "", "", f"{seconds_for_a_million(every):.1f}"])
    print(markdown_table(headers, rows))
    return int(not holds)


if __name__ == "__main__":
    sys.exit(main())
