"""Labels, predictions, scores and groups, from a table or from Python. No torch."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from pbprior.base.caveats import caveat, collecting
from pbprior.bounds.assessment import Sample
from pbprior.data.readers.groups import group_numbers
from pbprior.data.readers.labels import classes_of, coded
from pbprior.data.readers.tables import dependence, files, values
from pbprior.data.readers.tables.shape import Request
from pbprior.errors import PBPriorError, require

_FEWEST_ROWS = 20


@dataclass(frozen=True)
class Columns:
    name: str
    labels: Any
    predictions: Any = None
    scores: Any = None
    groups: Any = None
    label_name: str | None = None
    group_name: str = "group"
    warnings: Sequence[str] = ()
    case_sensitive: bool = False

    def sample(self) -> Sample:
        codes, names = coded(self.labels, "The label")
        rows = len(codes)
        require(rows >= _FEWEST_ROWS, f"There are {rows} examples. Give at least {_FEWEST_ROWS}.")
        groups = None if self.groups is None else group_numbers(self.groups, rows, "The group")
        written = np.array(names, dtype=object)[codes].tolist()
        classes = list(classes_of(written, "The label", self.case_sensitive))
        labels = answers = np.array([classes.index(name) for name in names])[codes]
        if self.predictions is not None:
            codes, names = coded(self.predictions, "The prediction")
            require(
                len(codes) == rows,
                f"There are {rows:,} labels and {len(codes):,} predictions. Give one for each.",
            )
            numbers = {name: n for n, name in enumerate(classes + _strangers(names, classes))}
            classes, answers = list(numbers), np.array([numbers[name] for name in names])[codes]
        return Sample(classes, labels, answers, self._scores(rows), groups)

    def _scores(self, rows: int) -> np.ndarray | None:
        if self.scores is None:
            return None
        try:
            scores = np.asarray(self.scores, dtype=float)
        except (TypeError, ValueError) as error:
            raise PBPriorError(f"The scores must be numbers ({error}).") from error
        require(
            scores.shape in ((rows,), (rows, 1)),
            f"The scores have the shape {scores.shape}. Give one number for each of the {rows:,} "
            "examples: the positive class's column of predict_proba, or its largest value.",
        )
        bad = np.flatnonzero(~np.isfinite(scores))
        require(
            len(bad) == 0,
            f"{len(bad)} scores are NaN, infinite or empty, first that of example "
            f"{bad[:1].tolist()}, counted from 0. Give each a number: dropping rows adds bias.",
        )
        return scores.reshape(-1)


def _strangers(predicted: Sequence[str], classes: Sequence[str]) -> list[str]:
    """Predicted classes that no label has. A few are errors, and many are another spelling."""
    strangers, known = sorted(set(predicted) - set(classes)), {c.casefold() for c in classes}
    require(
        2 * len(strangers) < len(predicted) and not known & {s.casefold() for s in strangers},
        f"The predictions {', '.join(strangers[:5])} are spelled unlike the labels, which are "
        f"{', '.join(classes[:10])}. Spell both alike. Probabilities belong in --score.",
    )
    if strangers:
        caveat(f"No label is {', '.join(strangers[:5])}, so those predictions count as errors.")
    return strangers


def read(
    path: Path, options: dict[str, str | None], request: Request, decimal: str | None
) -> Columns:
    """`options` names the columns for label, prediction, score and group."""
    require(path.is_file(), f"There is no file {path}. Check the path.")
    given = {option: name for option, name in options.items() if name}
    with collecting() as warnings:
        table = files.read(path, replace(request, expected=list(given.values())))
        names = {f"--{o}": table.find(f"--{o}", [n])[0] for o, n in given.items()}
        require(
            len(set(names.values())) == len(names), f"Give {', '.join(names)} different columns."
        )
        dependence.warn(
            table.frame.drop(columns=list(names.values())), None if "group" in given else "--group"
        )
    label, prediction, score, group = (table.frame.get(names.get(f"--{o}")) for o in options)

    def named(column: pd.Series | None) -> Any:
        if column is None:
            return None
        codes, found = values.names(column, decimal or "point", keep_missing=True)
        return np.array(found, dtype=object)[codes]

    if score is not None:
        mark = decimal or values.decimal_mark(score.to_frame(), (), table.separator)
        score = values.numbers(score, mark)[0]
    titles = names["--label"], names.get("--group", "")
    return Columns(
        path.name, named(label), named(prediction), score, named(group), *titles, warnings
    )
