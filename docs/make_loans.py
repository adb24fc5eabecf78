"""Writes the tutorial's made-up tables: loans.csv with labels, and new.csv without."""

import numpy as np
import pandas as pd

random, rows = np.random.default_rng(0), 4005
table = pd.DataFrame(
    {
        "income": random.lognormal(10.5, 0.5, rows).round(),
        "debt": random.lognormal(9.5, 0.8, rows).round(),
        "home": random.choice(["owned", "rented"], rows),
    }
)
strain = np.log(table.debt / table.income) + 0.5 * (table.home == "rented")
table["default"] = np.where(strain + random.normal(0, 0.3, rows) > 0.5, "yes", "no")
table[:4000].to_csv("loans.csv", index=False)
table[4000:].drop(columns="default").to_csv("new.csv", index=False)
