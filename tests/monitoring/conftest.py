import numpy as np
import pandas as pd

from tests.cli.conftest import cli  # noqa: F401


def rows(count, error, seed=0, classes=("no", "yes")):
    """`error` is one chance, or one for each row. A higher score speaks for the last class."""
    random = np.random.default_rng(seed)
    labels = random.integers(0, len(classes), count)
    is_wrong = random.random(count) < error
    answers = (labels + is_wrong) % len(classes)
    return pd.DataFrame(
        {
            "y": np.array(list(classes))[labels],
            "guess": np.array(list(classes))[answers],
            "score": answers + random.random(count),
            "confidence": random.random(count) - 0.5 * is_wrong,
            "site": random.choice(["east", "west"], count),
        }
    )


def drifting(seed=1, **options):
    return rows(900, np.repeat([0.03, 0.6], [500, 400]), seed, **options)
