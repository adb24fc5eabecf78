"""Claims that would say more than was proved."""

import numpy as np
import pytest

import pbprior
from pbprior import PBPriorError
from pbprior.__main__ import main

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
LABELS = np.array(["a", "b"] * 200)


def test_no_precision_at_a_prevalence_follows_from_averages_over_groups():
    with pytest.raises(PBPriorError, match="Leave out prevalence"):
        pbprior.evaluate(LABELS, LABELS, group=np.arange(400) // 2, prevalence=0.1)


@pytest.mark.parametrize("gap", ["", "NA", "nan", "null", "#N/A", "?", None])
def test_a_baseline_with_gaps_is_refused(gap):
    old = LABELS.astype(object)
    old[::5] = gap
    with pytest.raises(PBPriorError, match="80 predictions are missing"):
        pbprior.evaluate(LABELS, LABELS, baseline=old)


def test_a_difference_names_the_limit_that_hides_huge_misses():
    labels = np.random.default_rng(0).normal(100, 10, 2000)
    new = labels + 1000 * (np.arange(2000) % 50 == 0)
    risk = {"kind": "absolute_error", "limit": 20}
    found = pbprior.evaluate(labels, new, baseline=labels + 4, risk=risk)
    assert "cut off at 20" in found.details()
    assert any("is 20, and the baseline's only 4" in warning for warning in found.warnings)


@pytest.mark.parametrize(
    ("requirement", "code"),
    [("precision[b] >= 0.5", 2), ("precision >= 0.5", 2), ("precision[b] at 0.5 >= 0.5", 0)],
)
def test_a_precision_at_a_stated_prevalence_has_its_own_name(tmp_path, requirement, code):
    pbprior.evaluate(LABELS, LABELS, prevalence=0.5, output=tmp_path / "e")
    assert main(["verify", str(tmp_path / "e"), "--require", requirement]) == code


@pytest.mark.parametrize(
    ("option", "code"),
    [("--require=recall >= 0.8", 2), ("--require=recall[b] >= 0.8", 0), ("--min_recall=0.8", 0)],
)
def test_one_classs_recall_is_not_that_of_every_class(tmp_path, option, code):
    scores, target = np.random.default_rng(0).random(400), {"positive": "b", "recall": 0.9}
    pbprior.evaluate(LABELS, scores=scores, target=target, output=tmp_path / "e")
    assert main(["verify", str(tmp_path / "e"), option]) == code
