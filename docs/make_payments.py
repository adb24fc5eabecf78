"""Writes the made-up tables of lifecycle.md: test.csv, log.csv and retest.csv."""

import numpy as np
import pandas as pd

random = np.random.default_rng(0)


def payments(rows: int, has_new_trick: bool = False) -> pd.DataFrame:
    """Fraud shows in two signs. The new trick hides the first, on which the old model relies."""
    is_fraud = random.random(rows) < 0.15
    channel = random.choice(["shop", "web"], rows)
    is_hidden = has_new_trick & (channel == "web") & (random.random(rows) < 0.5)
    first = random.normal(3.0 * (is_fraud & ~is_hidden))
    second = random.normal(2.0 * is_fraud)
    columns = {
        "channel": channel,
        "fraud": np.where(is_fraud, "yes", "no"),
        "score": first.round(5),
        "old": np.where(first > 2, "yes", "no"),
        "new": np.where(first + second > 3, "yes", "no"),
    }
    return pd.DataFrame(columns)


payments(6000).drop(columns="new").to_csv("test.csv", index=False)
log = pd.concat([payments(20_000), payments(3000, has_new_trick=True)])
log.drop(columns=["score", "new"]).to_csv("log.csv", index=False)
payments(6000, has_new_trick=True).drop(columns="score").to_csv("retest.csv", index=False)
