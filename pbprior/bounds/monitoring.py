"""The evidence that a claim has stopped holding, which may be looked at after every row.

For a promised mean loss B and a stake c, a gambler who starts at row t with the sum w_t multiplies
it by 1 − c + c·x/B at each loss x. The w_t add up to 1. So while each loss's conditional mean is at
most B, the chance that all gamblers together ever hold 1/δ is at most δ, by Ville's inequality.
Those who start late lose nothing on a good history, and so they see a late change.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby

import numpy as np

from pbprior.bounds import rates
from pbprior.bounds.claims import Claim
from pbprior.bounds.fields import RiskFacts
from pbprior.bounds.ledger import claim_deltas, population_deltas
from pbprior.bounds.rates import Rate
from pbprior.bounds.rules import Rule
from pbprior.bounds.sample import Sample

_STAKES = 1 / (1 + 2.0 ** -np.arange(-9, 7))[:, None]
# With these three no product overflows. The last two can only lower the evidence.
_BLOCK = 16
_LEAST_BOUND = 1e-12
_MOST_NATS = 230.0
_STRETCH = 512 * _BLOCK  # So many steps fit the processor's cache.


def evidence(losses: np.ndarray, bound: float) -> np.ndarray:
    """After each loss, the mean over the stakes of W_t = (W_(t−1) + w_t)·(1 − c + c·x_t/B)."""
    gains = np.pad(losses / max(bound, _LEAST_BOUND) - 1, (0, -len(losses) % _BLOCK))
    entries = -np.diff(1 / np.log2(np.arange(len(gains) + 1) + 2))
    means, log_wealth = np.empty(len(gains)), np.full((len(_STAKES), 1), -np.inf)
    for start in range(0, len(gains), _STRETCH):
        part = slice(start, start + _STRETCH)
        means[part], log_wealth = _steps(gains[part], entries[part], log_wealth)
    return means[: len(losses)]


def _steps(
    gains: np.ndarray, entries: np.ndarray, log_start: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The mean of W after each step, and the last ln W of each stake.

    The steps are cut into blocks, which run side by side. A first pass finds what each block does
    to W, and so the W with which each begins.
    """
    gains, entries = (values.reshape(-1, _BLOCK).T.copy() for values in (gains, entries))
    factors = _STAKES * gains[:, None]
    factors += 1

    def run(wealth: np.ndarray) -> Iterator[np.ndarray]:
        for entry, factor in zip(entries, factors, strict=True):
            wealth += entry
            wealth *= factor
            yield wealth

    *_, added = run(np.zeros(factors.shape[1:]))
    log_growth = np.log(factors.prod(0)).cumsum(1)
    logs = np.logaddexp.accumulate(np.hstack([log_start, np.log(added) - log_growth]), axis=1)
    logs[:, 1:] += log_growth
    totals = [wealth.sum(0) for wealth in run(np.exp(logs[:, :-1].clip(max=_MOST_NATS)))]
    return np.stack(totals, axis=1).reshape(-1) / len(_STAKES), logs[:, -1:]


@dataclass(frozen=True, eq=False)
class Watch:
    """One claim, and the `losses` that bear on it. Their mean should be at most `bound`.

    Attributes:
        delta: Its part of the chance of a false alarm.
        rows: Where in the log each loss arose, counted from 1. For a group, that is its last row.
    """

    claim: Claim
    delta: float
    bound: float
    rows: np.ndarray
    losses: np.ndarray

    @cached_property
    def evidence(self) -> np.ndarray:
        """After each of the `rows`, as a share of what raises the alarm."""
        return evidence(self.losses, self.bound) * self.delta

    @cached_property
    def row(self) -> int | None:
        """The row that raised the alarm. It stays raised, whatever follows."""
        alarms = self.rows[self.evidence >= 1]
        return int(alarms[0]) if len(alarms) else None


def deltas(claims: Sequence[Claim], delta: float) -> list[float]:
    """Each claim's part, as in a certificate. No log has a say, so every look divides δ alike."""
    sizes = [len(list(alike)) for _, alike in groupby(claims, lambda claim: claim["where"])]
    populations = zip(sizes, population_deltas(delta, len(sizes) - 1), strict=False)
    return [part for size, share in populations for part in claim_deltas(share, size)]


def watch(
    claim: Claim, delta: float, sample: Sample, rule: Rule | None, losses: np.ndarray | None
) -> Watch:
    """`losses` has one for each row of the log, unless the claim is a rate of the answers."""
    rows = np.arange(len(sample.labels))
    if claim["where"] and sample.subgroups:
        (name,) = claim["where"].values()
        rows = np.flatnonzero(sample.subgroups.codes == sample.subgroups.names.index(name))
    met, is_ratio = rows, False
    if losses is None:
        rate = _rate(claim, sample.classes, rule.positive if rule else None)
        is_ratio = rate.conditioned_on_answer
        if rate.condition:
            met = rows[rate.condition(sample.answers[rows], sample.labels[rows])]
        losses = rate.event(sample.answers[met], sample.labels[met])
    else:
        losses = losses[rows]
    bound, groups = mean_bound(claim, sample.risk), sample.groups
    if groups is None:
        return Watch(claim, delta, bound, met + 1, losses.astype(float))

    # With a condition on the answer, the rate is a ratio E[a]/E[b] of means over all of a group's
    # rows. That is at most B exactly if the mean of B + a − B·b is.
    sizes = np.bincount(groups[rows if is_ratio else met])
    counted = np.unique(groups[met])
    counted = counted[counted < groups[-1]]  # The last group may still grow.
    excess = np.bincount(groups[met], losses - bound)[counted] / sizes[counted]
    ends = groups.searchsorted(counted, side="right")
    return Watch(claim, delta, bound, ends, (bound + excess).clip(0, 1))


def mean_bound(claim: Claim, risk: RiskFacts) -> float:
    """The claim as an upper bound on a mean loss in [0, 1]."""
    if claim["rate"] == "difference":
        return (claim["at_most"] / risk["limit"] + 1) / 2
    if claim["rate"] == "f1":  # It is 2J/(1 + J), and the loss is that of 1 − J.
        return 1 - claim["at_least"] / (2 - claim["at_least"])
    if "at_most" in claim:
        return claim["at_most"] / claim.get("limit", 1.0)
    return 1 - claim["at_least"]


def _rate(claim: Claim, classes: Sequence[str], positive: int | None) -> Rate:
    if claim["class"] is not None:
        return rates.OF_A_CLASS[claim["rate"]](classes.index(claim["class"]))
    if claim["rate"] == "error":
        return rates.ERROR if positive is None else rates.misflagged(positive)
    return {"answered": rates.UNANSWERED, "answered_error": rates.ANSWERED_ERROR}[claim["rate"]]
