"""A log of labelled rows, in the terms of a certificate. No torch.

The classes and the subgroups are the certificate's, so that no row changes how another is read.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from pbprior.base.errors import as_cell, note, require
from pbprior.bounds.fields import Subgroups
from pbprior.bounds.rates import ABSTAINED, INVALID, OTHER
from pbprior.bounds.risks import Risk
from pbprior.bounds.rules import Rule
from pbprior.bounds.sample import Sample
from pbprior.data import cells, names
from pbprior.data.groups import NO_VALUE
from pbprior.data.labels import columns_of, numbers_of
from pbprior.data.readers.predictions import Columns, read_named
from pbprior.data.tables import values
from pbprior.data.tables.shape import Request

_NEW = -9  # A name that the certificate lacks.


@dataclass(frozen=True)
class Log(Columns):
    """`aliases` are the classes as a network answers them, if that is known."""

    aliases: Sequence[Any] = ()

    def rows(self, risk: Risk, rule: Rule | None = None, subgroups: Sequence[str] = ()) -> Sample:
        """Its answers are those of the rule. Groups are numbered in their order of arrival."""
        given = {n: getattr(self, n) for n in ("labels", "predictions", "scores", "groups", "by")}
        paired: dict[str, Any] = dict(zip(given, names.aligned(**given), strict=True))
        for name, column in paired.items():
            require(
                column is None or (hasattr(column, "__len__") and len(column) == len(self.labels)),
                f"There are {len(self.labels):,} labels, and {name} has another length. Give "
                "one value for each row.",
            )
        log = replace(self, **paired)
        if risk.labels == "class":
            sample = log._answered(risk, rule)
        elif risk.labels == "number":
            sample = log._of_numbers(risk)
        else:
            sample = log._of_flags()
            require(
                len(sample.classes) == len(risk.classes),
                f"The log has other labels than the certificate's, {_listed(risk.classes)}.",
            )
        if log.groups is not None:
            sample = replace(sample, groups=log._groups_in_turn())
        if log.by is not None:
            sample = replace(sample, subgroups=log._in_subgroups(subgroups))
        return sample

    def of_baseline(self) -> "Log":
        log = Log(self.name, self.labels, self.baseline, decimal=self.decimal)
        return replace(log, plural="of the baseline's predictions")

    def with_answers(self, answers: np.ndarray, risk: Risk) -> "Log":
        """With a network's answers as its predictions."""
        if self.decimal:  # The file may have grown since its labels were read.
            answers = answers[: len(self.labels)]
        if hasattr(self.labels, "iloc") and len(answers) == len(self.labels):
            titles = list(risk.classes) if risk.labels == "flags" else None
            answers = pd.DataFrame(answers, self.labels.index, titles).squeeze(axis=1)
        return replace(self, predictions=answers)

    def _answered(self, risk: Risk, rule: Rule | None) -> Sample:
        classes = list(risk.classes)
        known = {str(alias): place for place, alias in enumerate(self.aliases)}
        for place, name in enumerate(classes):  # `predict` writes a name like -1a as a cell.
            known |= {as_cell(name): place, name: place}
        labels, new = self._places(self.labels, known, "The label")
        require(
            not new,
            f"The log has other classes than the certificate: {_listed(new)}, first in "
            f"{self._first(self.labels, labels == _NEW)}. The certificate has {_listed(classes)}. "
            "Give the log of this model, and spell its classes alike.",
        )
        require(
            labels.min() >= 0,
            f"The label is missing in {self._first(self.labels, labels < 0)}. Keep the log in "
            "the order of the predictions, and end it before the first row that has no label yet.",
        )

        sample, k = Sample(classes, labels, labels), getattr(risk, "k", 0) * (risk.kind == "top_k")
        if self.scores is not None and (k or (rule and rule.covers)):
            titles, scores = self._class_scores(classes, len(labels))
            scores = scores[:, list(map(titles.index, classes))]
            ranked = np.argsort(-scores, axis=1, kind="stable")
            answers = ranked[:, :k] if k else ranked[:, 0]
            sample = replace(sample, answers=answers, class_scores=scores)
        if self.predictions is not None:
            guesses = list(columns_of(self.predictions).values()) if k else [self.predictions]
            require(len(guesses) == (k or 1), f"Give the top {k} classes in {k} columns.")
            given = [self._guesses(guess, known, classes, rule) for guess in guesses]
            sample = replace(sample, answers=np.stack(given, axis=1) if k else given[0])
        if self.scores is not None and rule and not rule.covers:
            scores = self._scores(self.scores, len(labels))
            sample = replace(sample, answers=rule.apply(sample.answers, scores, len(classes)))
        return sample

    def _guesses(
        self, column: Any, known: dict[str, int], classes: list[str], rule: Rule | None
    ) -> np.ndarray:
        if rule and rule.positive is not None:
            known = {f"not {classes[rule.positive]}": OTHER} | known
        answers, new = self._places(column, known, "The prediction")
        require(
            (answers == _NEW).mean() <= 0.5,
            f"The predictions {_listed(new)} are other classes than the certificate's, "
            f"{_listed(classes)}. Give the column of the model's answers.",
        )
        if rule and rule.abstains:
            answers[answers == INVALID] = ABSTAINED
        answers[answers == _NEW] = INVALID
        if count := int((answers == INVALID).sum()):
            note(
                f"{count:,} {self.plural} are missing or no class, and count as errors: {new[:5]}."
            )
        return answers

    def _in_subgroups(self, subgroups: Sequence[str]) -> Subgroups:
        known = {name: place for place, name in enumerate(subgroups)}
        codes, new = self._places(self.by, known, "The subgroup")
        codes[codes == INVALID] = known.get(NO_VALUE, -1)
        if new:
            note(f"No claim is about the subgroups {_listed(new)}. Their rows count only overall.")
        return Subgroups(self.by_name, tuple(subgroups), codes.clip(-1))

    def _groups_in_turn(self) -> np.ndarray:
        groups = names.named(self.groups, "The group", self.decimal, self.spelling, "group").codes
        returns = np.diff(groups, prepend=0) < 0
        require(
            not returns.any(),
            f"A group returns in {self._first(self.groups, returns)}, after another began. A group "
            "counts once, so add all its rows together, when it is complete.",
        )
        return groups

    def _places(
        self, column: Any, known: Mapping[str, int], what: str
    ) -> tuple[np.ndarray, list[str]]:
        """Each row's number in `known`, or INVALID for a gap, or _NEW. Then the new names."""
        codes, written = names.coded(column, what)
        alike = {names.meaning(name): place for name, place in known.items()}
        loose = {names.loosely(name).casefold(): name for name in known}
        places, new = [], []
        for text in written:
            place = known.get(text, alike.get(names.meaning(text, self.decimal)))
            if place is None and cells.is_missing(text):
                place = INVALID
            elif place is None:
                meant = loose.get(names.loosely(text).casefold())
                require(
                    meant is None,
                    f"{what} is {text!r} in the log, and {meant!r} in the certificate. Spell both "
                    "alike.",
                )
                place = _NEW
                new.append(text)
            places.append(place)
        return np.array(places)[codes], new

    def _first(self, column: Any, marked: np.ndarray) -> str:
        return names.place(column, int(marked.argmax()), self.decimal)


def _listed(found: Sequence[str]) -> str:
    return ", ".join(repr(name[:40]) for name in found[:10]) + ", …" * (len(found) > 10)


def read(
    path: Path,
    options: dict[str, Any],
    usual_by: str | None,
    request: Request,
    decimal: str | None,
    amounts: bool,
) -> Log:
    """`options` names the columns. `usual_by` may be absent. With `amounts`, labels are numbers."""
    table, titles = read_named(path, options, request, usual_by)
    numeric = ("score", "label", "prediction", "baseline") if amounts else ("score",)
    numbers = table.frame[[title for option in numeric for title in titles.get(option, ())]]
    decimal = decimal or values.decimal_mark(numbers, table.separator, rest=table.frame)
    found = {option: table.frame[wanted] for option, wanted in titles.items()}
    if "score" in found:
        found["score"] = found["score"].apply(numbers_of, args=("The score", decimal, False))
    found = {option: frame.squeeze(axis=1) for option, frame in found.items()}
    return Log(
        name=path.name,
        labels=found["label"],
        predictions=found.get("prediction"),
        scores=found.get("score"),
        groups=found.get("group"),
        by=found.get("by"),
        baseline=found.get("baseline"),
        decimal=decimal,
    )
