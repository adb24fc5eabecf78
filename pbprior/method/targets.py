"""A target that the held-out examples are too few to prove is refused before training."""

import numpy as np

from pbprior.base.errors import PBPriorError
from pbprior.bounds.sample import Sample
from pbprior.bounds.thresholds import Scale, aimed, log_odds_grid
from pbprior.certificate.issuing import target_message
from pbprior.data.module import SplitDataModule
from pbprior.method.procedure import single_accountant
from pbprior.settings import Settings

_SURE = 100.0


def require_provable(data: SplitDataModule, settings: Settings) -> None:
    """Assesses a classifier that is always right and sure, on the largest bound set."""
    target, k = settings.target, min(settings.ks)
    if not target:
        return
    classes, labels = data.loaded.classes, data.held_out(k).labels.numpy()
    positive, groups = target.positive_among(classes), data.held_out_groups(k)
    if target.coverage:  # The labels play no part.
        classes, labels = ("",), np.zeros(len(labels), int)
    scores = np.where((labels == positive) | (positive is None), _SURE, -_SURE)
    subgroups = data.subgroups and data.subgroups.of_rows(slice(data.prior_size(k), None))
    repeats = None if data.reading.independent else data.repeats[data.prior_size(k) :]
    sample = Sample(classes, labels, labels, scores, groups, subgroups, repeats=repeats)
    scale = Scale(log_odds_grid(positive is None, len(classes)))
    best = aimed(sample, target, ("error",), single_accountant(data, settings).part(), scale)
    if not best.meets_target:
        raise PBPriorError(f"{target_message(best)} That holds for any model, so none was trained.")
