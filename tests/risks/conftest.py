import numpy as np
import pandas as pd
import pytest

from pbprior.deploy import program
from tests.cli.conftest import cli  # noqa: F401

QUICK = {
    "ks": [0.5],
    "sgd": {"learning_rate": 0.02},
    "prior": {"epochs": 12, "min_steps": 0, "variances": [1e-5]},
    "posterior": {"steps": 5},
    "monte_carlo": {"max_trials": 2000},
    "trainer": {"max_epochs": 1, "accelerator": "cpu"},
}


def houses(rows, seed=0):
    """The price's noise grows with the size, and is larger in the south."""
    random = np.random.default_rng(seed)
    size, age = random.uniform(1, 5, rows), random.normal(size=rows)
    region = random.choice(["north", "south", "=east"], rows, p=[0.5, 0.3, 0.2])
    noise = random.normal(size=rows) * 4 * size**2 * (1 + (region == "south"))
    return pd.DataFrame(
        {
            "size": size,
            "age": age,
            "region": region,
            "price": 1e9 + 1000 * size + noise,
            "grade": np.array(list("abcd"))[np.digitize(size + age / 2 + noise / 200, [2, 3, 4])],
            "big": np.where(size > 3, "yes", "no"),
            "old": 1 * (age + noise / 200 > 0),
        }
    )


def others(*labels):
    return [name for name in ("price", "grade", "big", "old") if name not in labels]


@pytest.fixture
def untraced(monkeypatch):
    monkeypatch.setattr(program, "serialised", lambda *_: None)
