"""Labels, predictions, scores, groups and subgroups, from a table or from Python. No torch."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from pbprior.base.notes import collecting, note
from pbprior.bounds.rates import INVALID
from pbprior.bounds.rules import class_named
from pbprior.bounds.sample import Sample
from pbprior.data.readers import labels as labelling
from pbprior.data.readers import names, targets
from pbprior.data.readers.groups import group_numbers, subgroups_of
from pbprior.data.readers.tables import cells, dependence, files, values
from pbprior.data.readers.tables.shape import Request
from pbprior.errors import PBPriorError, require
from pbprior.risks import ERROR_RISK, Risk

OPTIONS = ("label", "prediction", "score", "group", "by")
_FEWEST_ROWS = 20


@dataclass(frozen=True)
class Columns:
    """`decimal` is the mark of the file that they come from, and None for data from Python."""

    name: str
    labels: Any
    predictions: Any = None
    scores: Any = None
    groups: Any = None
    by: Any = None
    label_name: str | None = None
    group_name: str = "group"
    by_name: str = "subgroup"
    warnings: Sequence[str] = ()
    case_sensitive: bool = False
    decimal: str | None = None

    def sample(self, risk: Risk = ERROR_RISK, covering: bool = False) -> Sample:
        """The columns as a Sample, whose losses are not yet computed."""
        names.warn_of_other_orders(self.labels, self.predictions, self.scores, self.groups, self.by)
        if risk.labels == "class":
            sample = self._of_classes(
                getattr(risk, "k", 0) if risk.kind == "top_k" else 0, covering
            )
        else:
            sample = self._of_flags() if risk.labels == "flags" else self._of_numbers()
        rows, decimal = len(sample.labels), self.decimal
        require(rows >= _FEWEST_ROWS, f"There are {rows} examples. Give at least {_FEWEST_ROWS}.")
        if self.groups is not None:
            sample = replace(sample, groups=group_numbers(self.groups, rows, "The group", decimal))
        if self.by is not None:
            sample = replace(sample, subgroups=subgroups_of(self.by, rows, self.by_name, decimal))
        return sample

    def _of_numbers(self) -> Sample:
        labels = targets.numbers_of(self.labels, "The label", self.decimal)
        answers = targets.numbers_of(self.predictions, "The prediction", self.decimal, finite=False)
        _require_one_each(len(labels), len(answers))
        if count := int((~np.isfinite(answers)).sum()):
            note(f"{count:,} predictions are missing or not finite, and have the largest loss.")
        widths = self._scores(len(labels))
        require(
            widths is None or widths.min() > 0,
            "For intervals, the scores are their relative widths. Give numbers above 0, or none.",
        )
        return Sample((), labels, answers, widths=widths)

    def _of_flags(self) -> Sample:
        labels, titles = targets.flags_of(self.labels, "The label", self.decimal)
        answers, theirs = targets.flags_of(self.predictions, "The prediction", self.decimal, False)
        require(
            answers.shape == labels.shape,
            f"The labels have the shape {labels.shape}, and the predictions {answers.shape}. Give "
            "a prediction for each label, in the same order.",
        )
        if set(theirs) == set(titles):
            answers = answers[:, [theirs.index(title) for title in titles]]
        return Sample(titles, labels, answers)

    def _of_classes(self, k: int, covering: bool) -> Sample:
        """With a `k`, each answer is a row of so many classes."""
        found = names.named(self.labels, "The label", self.decimal)
        rows, guesses = len(found.codes), [self.predictions]
        require(rows >= _FEWEST_ROWS, f"There are {rows} examples. Give at least {_FEWEST_ROWS}.")
        if k and self.predictions is not None:
            guesses = list(targets.columns_of(self.predictions).values())
            require(
                len(guesses) == k,
                f"risk.k is {k}, and the predictions have {len(guesses)} columns. Give the top "
                "classes in k columns, or give every class's score as --score (scores=) instead.",
            )
        spellings = dict(found.spellings)
        given = [self._answers(found, spellings, guess) for guess in guesses if guess is not None]
        classes: Sequence[str] = labelling.classes_of(
            found.counts(), "The label", self.case_sensitive
        )
        scores = None
        if covering or (k and not given):
            classes, scores = self._class_scores(classes, rows)
        numbers = labelling.numbered(found.names, classes, "The label")
        if given:
            answers = np.stack([np.where(a == INVALID, INVALID, numbers[a]) for a in given], axis=1)
        elif scores is None:
            answers = numbers[found.codes, None]
        else:
            answers = np.argsort(-scores, axis=1, kind="stable")[:, :k] if k else scores.argmax(1)
        sample = Sample(list(classes), numbers[found.codes], answers if k else answers.reshape(-1))
        return replace(
            sample, class_scores=scores, scores=None if scores is not None else self._scores(rows)
        )

    def _class_scores(self, classes: Sequence[str], rows: int) -> tuple[Sequence[str], np.ndarray]:
        """The columns are matched to the classes by name, or else by their sorted order."""
        columns = {} if self.scores is None else targets.columns_of(self.scores)
        titles = [title.removeprefix("probability of ") for title in columns]
        places = [class_named(name, titles) for name in classes]
        if None not in places and len(set(places)) == len(
            places
        ):  # Some class may have no example.
            named = dict(zip(places, classes, strict=True))
            if len(titles) > len(classes) and not hasattr(self.scores, "columns"):
                note("Some columns of scores have no example. Column j is taken for the class j.")
            classes = [named.get(place, title) for place, title in enumerate(titles)]
        elif len(titles) == len(classes) and hasattr(self.scores, "columns"):
            note(f"The score columns {titles[:5]} are taken for the classes {list(classes[:5])}.")
        require(
            len(titles) == len(classes),
            f"There are {len(titles)} columns of scores for {len(classes)} classes. Give --score "
            "(scores=) a column for each: under the class's name, or in their sorted order.",
        )
        found = [replace(self, scores=column)._scores(rows) for column in columns.values()]
        return classes, np.stack(found, axis=1)  # type: ignore[arg-type]

    def _answers(self, labels: names.Named, exact: dict[str, str], predictions: Any) -> np.ndarray:
        """Each prediction's place in the names of the labels. One that is no class is INVALID."""
        codes, written = names.coded(predictions, "The prediction")
        rows, meaning = len(labels.codes), partial(names.meaning, decimal=self.decimal)
        _require_one_each(rows, len(codes))
        alike = {meaning(text): name for text, name in exact.items()}
        matches = {text: exact.get(text) or alike.get(meaning(text), "") for text in written}
        spellings = [*exact.items(), *(pair for pair in matches.items() if pair[1])]
        names.require_distinct_codes(spellings, "The label, with the prediction,")
        numbers = {name: number for number, name in enumerate(labels.names)}
        answers = np.array([numbers.get(matches[text], INVALID) for text in written])[codes]

        is_fraction = _are_fractions(labels.names)  # Codes such as 250.1 are often answered right.
        right = (answers == labels.codes)[is_fraction[labels.codes]]
        if is_fraction.sum() > 10 and right.mean() < 0.05:
            raise labelling.continuous(labels.names, "The label")
        if strays := [text for text, name in matches.items() if not name]:
            count, shown = int((answers == INVALID).sum()), [text[:40] for text in strays[:5]]
            unanswered = {name.casefold() for name in set(labels.names) - set(matches.values())}
            is_other_kind = 2 * len(unanswered) >= len(numbers) or _are_fractions(strays[:99]).all()
            is_respelled = not unanswered.isdisjoint(map(str.casefold, strays))
            require(
                not is_respelled and not (is_other_kind and 2 * count > rows),
                f"The predictions {shown} are missing, or spelled unlike the labels, which are "
                f"{labels.names[:10]}. Spell both alike. Probabilities belong in --score.",
            )
            note(f"{count:,} predictions are missing or no class, and count as errors: {shown}.")
        return answers

    def _scores(self, rows: int) -> np.ndarray | None:
        if self.scores is None:
            return None
        try:
            scores = names.as_array(self.scores).astype(float)
        except (TypeError, ValueError) as error:
            raise PBPriorError(f"The scores must be numbers ({error}).") from error
        require(
            scores.shape in ((rows,), (rows, 1)),
            f"The scores have the shape {scores.shape}. Give one number for each of the {rows:,} "
            "examples: the positive class's column of predict_proba, or its largest value.",
        )
        if len(bad := np.flatnonzero(~np.isfinite(scores))):
            raise PBPriorError(
                f"{len(bad)} scores are NaN, infinite or empty, first in "
                f"{names.place(self.scores, bad[0], self.decimal)}. Give each a number: dropping "
                "rows adds bias."
            )
        return scores.reshape(-1)


def _require_one_each(labels: int, predictions: int) -> None:
    require(
        labels == predictions,
        f"There are {labels:,} labels and {predictions:,} predictions. Give one each.",
    )


def _are_fractions(texts: Sequence[str]) -> np.ndarray:
    return np.array([(cells.number(text, "point") or 0) % 1 > 0 for text in texts])


def read(
    path: Path,
    options: dict[str, Any],
    request: Request,
    decimal: str | None,
    amounts: bool = False,
) -> Columns:
    """`options` names the columns for each of OPTIONS. With `amounts`, the labels are numbers."""
    require(path.is_file(), f"There is no file {path}. Check the path.")
    given = {o: [name] if isinstance(name, str) else name for o, name in options.items() if name}
    with collecting() as warnings:
        table = files.read(path, replace(request, expected=[*chain(*given.values())], only=True))
        titles = {option: table.find(f"--{option}", wanted) for option, wanted in given.items()}
        apart = [title for option in titles if option != "by" for title in titles[option]]
        require(len(set(apart)) == len(apart), f"Give --{', --'.join(titles)} different columns.")
        dependence.warn(table.frame.drop(columns=apart), None if "group" in given else "--group")
    found = {option: table.frame[wanted] for option, wanted in titles.items()}
    if "score" in found:
        mark = decimal or values.decimal_mark(found["score"], table.separator)
        found["score"] = found["score"].apply(
            lambda column: pd.Series(
                targets.numbers_of(column, "The score", mark, finite=False), column.index
            )
        )
    texts = table.frame[[*titles["label"], *titles.get("prediction", ())]]
    if decimal is None and amounts:
        decimal = values.decimal_mark(texts, table.separator)
    elif decimal is None:
        commas = (column.str.fullmatch(r"-?\d+,\d+").any() for _, column in texts.items())
        decimal = "comma" if table.separator == ";" and any(commas) else "point"
    columns: Any = (found[o].squeeze(axis=1) if o in found else None for o in OPTIONS)
    named: Any = (", ".join(titles.get(option, ())) for option in ("label", "group", "by"))
    return replace(Columns(path.name, *columns, *named), warnings=warnings, decimal=decimal)
