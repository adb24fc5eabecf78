"""`pbprior evaluate` and `pbprior.evaluate`: any model's predictions on a test set. No torch."""

import hashlib
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from importlib.metadata import version
from numbers import Integral
from pathlib import Path
from typing import Any

import numpy as np

from pbprior.base.errors import PBPriorError, collecting, note, require
from pbprior.base.files import CERTIFICATE, REPORT, require_unused, sha256_of, write_whole
from pbprior.base.seeds import hashed_order
from pbprior.bounds.claims import Assessment, focus_of, risk_bound
from pbprior.bounds.ledger import family_delta
from pbprior.bounds.risks import Risk, RiskSettings
from pbprior.bounds.rules import Target
from pbprior.bounds.sample import Sample, with_risk
from pbprior.bounds.thresholds import LOWEST, Scale, aimed, needs_grid
from pbprior.certificate.issuing import (
    assessment_warnings,
    evaluation_certificate,
    target_message,
)
from pbprior.certificate.records import ModelFile
from pbprior.data.groups import DECLARED_SUBGROUPS, name_of_subgroups
from pbprior.data.labels import DECLARED_BY_THE_DATA
from pbprior.data.names import Spelling
from pbprior.data.readers.predictions import Columns
from pbprior.report import page
from pbprior.report.certificate import EvaluationCertificate
from pbprior.settings import Settings

_GRID_SIZE = 40
_LARGEST_SLICE = 2000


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
    baseline: Any = None,
    family_size: int = 1,
    prevalence: float | None = None,
) -> EvaluationCertificate:
    """Bound the error, or another risk, of any model, from its predictions on a test set.

    Calling it declares that the test set played no part in training or choosing the model.

    Args:
        labels: The true label of each example. For the risk hamming, a row of 0s and 1s.
        predictions: The model's answers. For top_k, a row of k classes. A target about a
            class takes none, and for sets or top_k the `scores` may stand in.
        claims: Any of "error", "recall", "precision", "f1" and "auc". By default the first two.
        delta: The probability that any claim fails.
        scores: For an AUC or a target: the positive class's score, or each answer's confidence.
            For sets or top_k, a column for each class. For intervals, any relative widths.
        group: For each example, its patient, customer or speaker.
        risk: As in `certify`.
        by: For each example, its subgroup. Each subgroup gets its own claims.
        target: {"positive": class, "recall": 0.8}, or the same with "precision" or "false_alarms";
            {"answered_error": 0.02}; or {"coverage": 0.9}. {"positive": class} alone names the
            class of an AUC or a prevalence, which of two classes is otherwise the second.
        output: A new folder for the certificate and the report.
        model: The path of the model's file. The certificate gets its hash, for `verify --model`.
        case_sensitive: Classes, groups or subgroups that differ only in letter case are different.
        verbatim: Their names are exactly as written: NA is no gap, and P-07 is not P7.
        independent: Declares that the examples are independent, although the index of the labels
            looks like an identifier of repeated units.
        baseline: Another model's predictions. The claim "difference" then bounds the mean of this
            model's loss less that one's, so below 0 it proves this model better.
        family_size: The model was picked on this test set, from so many that were fixed without it.
        prevalence: The positive class's share in use, at which its precision is claimed.

    Raises:
        PBPriorError: A ValueError that names the cause and the remedy.
    """
    try:
        aim = Target(**(target or {}))
    except TypeError as error:
        raise PBPriorError(
            "target takes the keys positive and recall, precision or false_alarms; answered_error; "
            "or coverage."
        ) from error
    given = {"delta": delta, "target": aim, "risk": RiskSettings.of(risk), "prevalence": prevalence}
    settings = Settings.of(given if claims is None else given | {"claims": claims})
    require(not isinstance(by, str), "by is a text. Give each example's value, such as a column.")
    columns = Columns(
        name="the test set",
        labels=labels,
        predictions=predictions,
        scores=scores,
        groups=group,
        by=by,
        baseline=baseline,
        by_name=name_of_subgroups(by) or "",
        spelling=Spelling(case_sensitive, verbatim),
    )
    folder = Path(output).expanduser() if output else None
    return evaluate_columns(columns, settings, folder, model, independent, family_size)


def evaluate_columns(
    columns: Columns,
    settings: Settings,
    output: Path | None,
    model: str | Path | None = None,
    independent: bool = False,
    family_size: int = 1,
) -> EvaluationCertificate:
    """The flow of `evaluate`, for columns from Python or from a file."""
    target = settings.target
    covering = bool(target.coverage)
    if output:
        require_unused(output, "--output")
    risk = settings.built_risk()
    model_file = None if model is None else _model_file(model)
    _require_columns(columns, settings, risk)
    require(  # JSON readers take no longer numbers.
        isinstance(family_size, Integral) and 1 <= family_size < 10**4299,
        "family_size is the number of models that were tried. Give a whole number from 1 up, of "
        "fewer than 4,300 digits.",
    )
    family_size = int(family_size)

    with collecting() as warnings:
        # Read the rows, and refuse those that are not independent.
        sample = columns.sample(risk, covering)
        sample, assumed_of_rows = columns.independent(sample, independent)

        # A missing limit, or a grid of thresholds, comes from rows that are then not counted.
        has_grid = bool(target) and needs_grid(sample, target)
        needs_slice = has_grid or math.isnan(risk.limit)
        aside = _random_slice(sample) if needs_slice else np.zeros(len(sample.labels), dtype=bool)
        scale = _grid_of_scores(sample, aside, target) if has_grid else _scale(sample, risk, target)
        risk = risk.fitted(sample.classes, leading=sample.labels[aside])
        settings.require_suited_to_groups(sample.groups is not None)
        if columns.baseline is not None:
            old = columns.baseline_answers(sample, risk)
            losses = risk.scaled_losses(old, sample.labels)
            sample = replace(sample, baseline_losses=losses)
            if risk.kind == "absolute_error":
                _note_hidden_misses(sample, old, risk.limit)
        counted = sample.of_rows(~aside) if needs_slice else sample

        # Choose the rule, if there is a target, and make the claims.
        risk.require_bounded(counted.labels)
        counted = with_risk(counted, risk, covering)
        delta = family_delta(settings.delta, family_size)
        assessment = aimed(counted, target, settings.wanted(sample.classes), delta, scale)
        _note_reversed_scores(sample, assessment)

    set_aside = len(np.unique(_units(sample)[aside]))
    record = evaluation_certificate(
        assessment,
        delta=settings.delta,
        m=_count_of_units(sample) - set_aside,
        risk=risk.facts,
        data={
            "name": columns.name,
            "classes": list(sample.classes),
            "label": columns.label_name,
            "group": columns.group_name if sample.grouped else None,
            "set_aside": set_aside,
            "sha256": _sha256(sample),
        },
        versions={"pbprior": version("pbprior")},
        assumptions=[*_declared_by_the_data(sample, risk), *assumed_of_rows],
        warnings=[*columns.warnings, *warnings],
        model=model_file,
        family_size=family_size,
    )
    if output:  # Also if the target is missed, to show what can be proved.
        write_whole(output / REPORT, page.evaluation_report(record))
        write_whole(output / CERTIFICATE, record.to_json().encode())
    if not assessment.meets_target:
        raise PBPriorError(target_message(assessment))
    for warning in assessment_warnings(assessment, risk_bound(assessment.claims), risk.facts):
        note(warning)
    return EvaluationCertificate(**vars(record))


def _model_file(given: str | Path) -> ModelFile:
    require(isinstance(given, str | Path), "model is no path. Save the model, and give its file.")
    return {"name": Path(given).name, "sha256": sha256_of(Path(given).expanduser())}


def _require_columns(columns: Columns, settings: Settings, risk: Risk) -> None:
    """Refuses predictions or scores that are missing, or that would go unused."""
    target, has_auc = settings.target, "auc" in settings.claims
    has_scores = columns.scores is not None
    has_predictions = columns.predictions is not None
    # Sets and top_k take a score for each class, and their ranking may stand in for predictions.
    scores_each_class = risk.labels == "class" and bool(target.coverage or risk.kind == "top_k")
    scores_predict = has_scores and scores_each_class and risk.kind in ("error", "top_k")

    require(
        has_scores or not has_auc,
        "An AUC needs scores. Give --score (scores=), the positive class's score for each example.",
    )
    require(
        columns.baseline is None or not target,
        "A baseline is compared with the given predictions, and a target makes a new rule. Leave "
        "one of them out.",
    )
    if target and risk.labels == "class" and not has_scores:
        message = "A target needs scores. Give --score (scores=)."
        if target.coverage:
            message += " For intervals around a number, give --risk.kind absolute_error."
        raise PBPriorError(message)
    if target.flags:
        require(
            not has_predictions,
            f"A target {target.rate} certifies a new threshold on the scores, and says nothing of "
            "the given predictions. Leave out --prediction, or to certify those, --score and the "
            "target.",
        )
    else:
        require(
            has_predictions or scores_predict,
            "The predictions are missing. Name their column with --prediction."
            + " The error is claimed beside the AUC, and needs them." * has_auc,
        )
    if has_scores and not (target or has_auc):
        require(
            scores_each_class and not has_predictions,
            "Only a target or an AUC uses scores. Give --target.… (target=) or the claim auc, or "
            "leave out --score (scores=).",
        )


def _units(sample: Sample) -> np.ndarray:
    """Each row's independent unit, numbered from 0: its group, or else the row itself."""
    return np.arange(len(sample.labels)) if sample.groups is None else sample.groups


def _count_of_units(sample: Sample) -> int:
    return int(_units(sample).max()) + 1


def _random_slice(sample: Sample) -> np.ndarray:
    """Which rows belong to a random tenth of the units."""
    count = _count_of_units(sample)
    size = min(max(2, count // 10), _LARGEST_SLICE)
    return np.isin(_units(sample), hashed_order(0, count)[:size])


def _grid_of_scores(sample: Sample, aside: np.ndarray, target: Target) -> Scale:
    """Quantiles of the scores that are set aside. Of the positives' alone, if they are enough."""
    assert sample.scores is not None
    positives = sample.scores[aside & (sample.labels == target.positive_among(sample.classes))]
    scores = sample.scores[aside] if len(positives) < _GRID_SIZE else positives
    grid = {LOWEST, *np.quantile(scores, np.linspace(0, 1, _GRID_SIZE), method="lower").tolist()}
    if (target.precision or target.false_alarms) and len(positives) < _GRID_SIZE:
        grid.update(positives.tolist())  # These thresholds lie high, where a rare class is.
    return Scale(grid=sorted(grid | {-LOWEST} if target.false_alarms else grid))


def _scale(sample: Sample, risk: Risk, target: Target) -> Scale:
    """Given scores are exact, but the ends of an interval, prediction ± width, are rounded."""
    if not (target.coverage and risk.labels == "number"):
        return Scale()
    least_width = 1 if sample.widths is None else sample.widths.min()
    return Scale(score="miss", margin=float(1e-15 * abs(sample.labels).max() / least_width))


def _declared_by_the_data(sample: Sample, risk: Risk) -> list[str]:
    """The assumptions about lists that were read from all the rows."""
    assumptions = []
    if risk.labels == "class":
        assumptions.append(DECLARED_BY_THE_DATA)
    if sample.grouped and sample.subgroups and sample.subgroups.column:
        assumptions.append(DECLARED_SUBGROUPS)
    return assumptions


def _sha256(sample: Sample) -> str:
    arrays = [
        sample.labels,
        sample.answers,
        sample.scores,
        sample.groups,
        sample.widths,
        sample.class_scores,
        sample.baseline_losses,
        sample.subgroups.codes if sample.subgroups else None,
    ]
    return hashlib.sha256(b"".join(a.tobytes() for a in arrays if a is not None)).hexdigest()


def _note_reversed_scores(sample: Sample, assessment: Assessment) -> None:
    if sample.scores is None:
        return
    focus = focus_of(assessment.wanted)
    positive = focus.positive if focus else assessment.positive
    should_be_high = sample.labels == (sample.answers if positive is None else positive)
    high = np.sort(sample.scores[should_be_high])
    low = np.sort(sample.scores[~should_be_high])
    pairs_in_order = np.searchsorted(low, high).sum()
    pairs_reversed = np.searchsorted(high, low).sum()
    if pairs_in_order < pairs_reversed:
        what = "right answers" if positive is None else f"the class {sample.classes[positive]}"
        wanted = "the confidence in each answer" if positive is None else "that class's column"
        useless = "the rule is" if assessment.rule else "the claims are"
        note(
            f"The scores tend to be lower for {what} than for the rest, so they may be reversed, "
            f"and {useless} of little use. Give {wanted}."
        )


def _note_hidden_misses(sample: Sample, baseline: np.ndarray, limit: float) -> None:
    """The limit can hide a few huge misses, which make the better model the worse one."""
    new, old = (abs(answers - sample.labels) for answers in (sample.answers, baseline))
    if new.mean() > old.mean() and new.clip(max=limit).mean() < old.clip(max=limit).mean():
        note(
            f"Without the limit, this model's mean miss on these examples is {new.mean():.4g}, and "
            f"the baseline's only {old.mean():.4g}. A higher risk.limit would count that."
        )
