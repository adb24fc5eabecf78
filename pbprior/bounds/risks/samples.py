"""From any model's predictions to the sample that its claims are counted on."""

from dataclasses import replace
from typing import Any

import numpy as np

from pbprior.bounds.risks.risk import Risk
from pbprior.bounds.sample import Sample


def with_risk(sample: Sample, risk: Risk, covering: bool = False) -> Sample:
    """For `covering`, each row's score becomes its label's. Sets need `class_scores`."""
    if risk.kind == "error" and not covering:
        return sample
    labels, predictions = sample.labels, sample.answers
    changes: dict[str, Any] = {
        "risk": risk.facts,
        "losses": risk.scaled_losses(predictions, labels),
        "summary": risk.summary(predictions, labels, sample.widths),
    }
    if risk.labels == "class" and predictions.ndim == 2:  # The confusion matrix has the first.
        changes["answers"] = predictions[:, 0]
    if covering:
        changes["scores"] = label_scores(sample)
    return replace(sample, **changes)


def label_scores(sample: Sample) -> np.ndarray:
    """A prediction that is not finite covers nothing."""
    if sample.class_scores is not None:
        scores = sample.class_scores[np.arange(len(sample.labels)), sample.labels]
    else:
        scores = -abs(sample.answers - sample.labels)
        scores = scores if sample.widths is None else scores / sample.widths
    return np.where(np.isnan(scores), -np.inf, scores)
