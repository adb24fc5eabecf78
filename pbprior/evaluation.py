"""`pbprior evaluate` and `pbprior.evaluate`: any model's predictions on a test set. No torch."""

import hashlib
import math
from collections.abc import Mapping, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np

from pbprior.base.errors import PBPriorError, collecting, note, require
from pbprior.base.files import CERTIFICATE, REPORT, require_unused, sha256_of, write_whole
from pbprior.base.seeds import hashed_order
from pbprior.bounds.claims import Assessment, risk_at_most, risk_bound
from pbprior.bounds.risks import Risk, RiskSettings
from pbprior.bounds.rules import Target
from pbprior.bounds.sample import Sample, with_risk
from pbprior.bounds.thresholds import LOWEST, Scale, aimed, needs_grid
from pbprior.certificate.issuing import (
    FROM_MODEL,
    UNSEEN,
    assessment_warnings,
    outside_code,
    target_message,
)
from pbprior.certificate.records import FORMAT, ModelFile
from pbprior.data.groups import DECLARED_SUBGROUPS, name_of_subgroups
from pbprior.data.labels import DECLARED_BY_THE_DATA
from pbprior.data.names import Spelling
from pbprior.data.readers import predictions as reading
from pbprior.report.certificate import EvaluationCertificate
from pbprior.report.page import render
from pbprior.settings import Settings

_GRID_SIZE = 40


def evaluate(
    labels: Any,
    predictions: Any = None,
    claims: Sequence[str] | None = None,
    delta: float = 0.05,
    *,
    scores: Any = None,
    group: Any = None,
    risk: Any = None,
    by: Any = None,
    target: Mapping[str, Any] | None = None,
    output: str | Path | None = None,
    model: str | Path | None = None,
    case_sensitive: bool = False,
    verbatim: bool = False,
    independent: bool = False,
) -> EvaluationCertificate:
    """Bound the error, or another risk, of any model, from its predictions on a test set.

    Calling it declares that the test set played no part in training or choosing the model.

    Args:
        labels: The true label of each example. For the risk hamming, a row of 0s and 1s.
        predictions: The model's answers. For top_k, a row of k classes. A target recall takes
            none, and for sets or top_k the `scores` may stand in.
        claims: Any of "error", "recall" and "precision". By default the first two.
        delta: The probability that any claim fails.
        scores: For a target: the positive class's score, or the confidence in each prediction.
            For sets or top_k, a column for each class. For intervals, any relative widths.
        group: For each example, its patient, customer or speaker.
        risk: As in `certify`.
        by: For each example, its subgroup. Each subgroup gets its own claims.
        target: {"positive": class, "recall": 0.8}, {"answered_error": 0.02} or {"coverage": 0.9}.
        output: A new folder for the certificate and the report.
        model: The path of the model's file. The certificate gets its hash, for `verify --model`.
        case_sensitive: Classes, groups or subgroups that differ only in letter case are different.
        verbatim: Their names are exactly as written: NA is no gap, and P-07 is not P7.
        independent: Declares that the examples are independent, although the index of the labels
            looks like an identifier of repeated units.

    Raises:
        PBPriorError: A ValueError that names the cause and the remedy.
    """
    try:
        aim = Target(**(target or {}))
    except TypeError as error:
        raise PBPriorError(
            "target takes the keys positive and recall, answered_error, or coverage."
        ) from error
    wanted: Any = {} if claims is None else {"claims": claims}
    settings = Settings(delta=delta, target=aim, risk=RiskSettings.of(risk), **wanted)
    require(not isinstance(by, str), "by is a text. Give each example's value, such as a column.")
    given = labels, predictions, scores, group, by
    columns = reading.Columns(
        "the test set",
        *given,
        by_name=name_of_subgroups(by) or "",
        spelling=Spelling(case_sensitive, verbatim),
    )
    folder = Path(output).expanduser() if output else None
    return evaluate_columns(columns, settings, folder, model, independent)


def evaluate_columns(
    columns: reading.Columns,
    settings: Settings,
    output: Path | None,
    model: str | Path | None = None,
    independent: bool = False,
) -> EvaluationCertificate:
    if output:
        require_unused(output, "--output")
    risk, named = settings.built_risk(), None if model is None else _model_file(model)
    _require_columns(columns, settings.target, risk)
    with collecting() as warnings:
        sample = columns.sample(risk, bool(settings.target.coverage))
        sample, of_rows = columns.independent(sample, independent)
        rest, risk, scale, set_aside = _fixed_by_a_slice(sample, risk, settings.target)
        risk.require_bounded(rest.labels)
        rest = with_risk(rest, risk, bool(settings.target.coverage))
        assessment = aimed(rest, settings.target, settings.claims, settings.delta, scale)
        _note_reversed_scores(sample, assessment)
        weak = assessment_warnings(assessment, risk_bound(assessment.claims), risk.facts)
        for text in weak if assessment.meets_target else ():  # A missed target is raised below.
            note(text)
    arrays: list[Any] = [sample.labels, sample.answers, sample.scores, sample.groups, sample.widths]
    arrays += [sample.class_scores, sample.subgroups and sample.subgroups.codes]
    digest = hashlib.sha256(b"".join(a.tobytes() for a in arrays if a is not None)).hexdigest()
    assumed = [DECLARED_BY_THE_DATA] * (risk.labels == "class")
    assumed += [DECLARED_SUBGROUPS] * (assessment.grouped and bool(assessment.by))
    assumed += [FROM_MODEL.format(named["name"])] if named else []
    certificate = EvaluationCertificate(
        format=FORMAT,
        classifier="evaluated predictions",
        bound=risk_at_most(assessment.claims),
        delta=float(settings.delta),
        m=_units(sample)[1] - set_aside,
        assumptions=(UNSEEN, *assumed, *of_rows, *outside_code("", "", risk.kind)),
        risk=risk.facts,
        warnings=tuple(dict.fromkeys([*columns.warnings, *warnings, *weak])),
        doubts=(),
        claims=assessment.claims,
        rule=assessment.rule,
        assessment=assessment,
        data={
            "name": columns.name,
            "classes": list(sample.classes),
            "label": columns.label_name,
            "group": columns.group_name if assessment.grouped else None,
            "set_aside": set_aside,
            "sha256": digest,
        },
        versions={"pbprior": version("pbprior")},
        model=named,
    )
    if output:
        write_whole(output / REPORT, render("evaluation.html", certificate=certificate).encode())
        write_whole(output / CERTIFICATE, certificate.to_json().encode())
    if not assessment.meets_target:
        raise PBPriorError(target_message(assessment))
    return certificate


def _model_file(given: str | Path) -> ModelFile:
    require(isinstance(given, str | Path), "model is no path. Save the model, and give its file.")
    return {"name": Path(given).name, "sha256": sha256_of(Path(given).expanduser())}


def _require_columns(columns: reading.Columns, target: Target, risk: Risk) -> None:
    by_class = risk.labels == "class" and bool(target.coverage or risk.kind == "top_k")
    needs_scores = bool(target) and risk.labels == "class"
    ranks_scores = by_class and columns.scores is not None and risk.kind in ("error", "top_k")
    offer = " For intervals around a number, give --risk.kind absolute_error." * bool(
        target.coverage
    )
    require(
        columns.scores is not None or not needs_scores,
        f"A target needs scores. Give --score (scores=).{offer}",
    )
    require(
        columns.predictions is None or target.recall is None,
        "A target recall certifies a new threshold on the scores, and says nothing of the given "
        "predictions. Leave out --prediction, or to certify their recall, --score and the target.",
    )
    require(
        columns.predictions is not None or target.recall is not None or ranks_scores,
        "The predictions are missing. Name their column with --prediction.",
    )
    require(
        columns.scores is None or bool(target) or (by_class and columns.predictions is None),
        "Only a target uses scores. Give both --score (scores=) and --target.… (target=), or "
        "neither.",
    )


def _units(sample: Sample) -> tuple[np.ndarray, int]:
    units = np.arange(len(sample.labels)) if sample.groups is None else sample.groups
    return units, int(units.max()) + 1


def _fixed_by_a_slice(
    sample: Sample, risk: Risk, target: Target
) -> tuple[Sample, Risk, Scale, int]:
    """A missing limit, or a grid for scores, comes from a random slice, which is then left out.

    Returns the other rows, and the number of units in the slice.
    """
    has_grid, (units, count) = bool(target) and needs_grid(sample, target), _units(sample)
    needs_slice = has_grid or math.isnan(risk.limit)
    leading = hashed_order(0, count)[: min(max(2, count // 10), 2000)] if needs_slice else units[:0]
    aside, scale = np.isin(units, leading), Scale()
    if has_grid and sample.scores is not None:
        known = sample.scores[aside & (sample.labels == target.positive_among(sample.classes))]
        known = known if len(known) >= _GRID_SIZE else sample.scores[aside]
        quantiles = np.quantile(known, np.linspace(0, 1, _GRID_SIZE), method="lower").tolist()
        scale = Scale(sorted({LOWEST, *quantiles}))
    elif target.coverage and risk.labels == "number":  # prediction ± width is rounded too.
        least = 1 if sample.widths is None else sample.widths.min()
        scale = Scale(score="miss", margin=float(1e-15 * abs(sample.labels).max() / least))
    rest = sample.of_rows(~aside) if needs_slice else sample
    return rest, risk.fitted(sample.classes, sample.labels[aside]), scale, len(leading)


def _note_reversed_scores(sample: Sample, assessment: Assessment) -> None:
    if sample.scores is None:
        return
    positive = assessment.positive
    high = sample.labels == (sample.answers if positive is None else positive)
    ours, others = np.sort(sample.scores[high]), np.sort(sample.scores[~high])
    # Of all pairs of one of each, fewer are in the right order than in the wrong one.
    if np.searchsorted(others, ours).sum() < np.searchsorted(ours, others).sum():
        what = "right answers" if positive is None else f"the class {sample.classes[positive]}"
        wanted = "the confidence in each answer" if positive is None else "that class's column"
        note(
            f"The scores tend to be lower for {what} than for the rest, so they may be reversed, "
            f"and the rule is of little use. Give {wanted}."
        )
