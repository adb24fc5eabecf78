"""The Monte Carlo of one k: a pilot that plans it, and the draws whose losses are counted."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from pbprior.base.devices import full_precision
from pbprior.base.errors import require
from pbprior.base.progress import tracking
from pbprior.base.ranks import SOLO, Ranks
from pbprior.base.seeds import derive
from pbprior.bounds.monte_carlo import Counts, Plan, plan_from
from pbprior.bounds.tally import Tally
from pbprior.data.examples import Batch, Examples, Subset
from pbprior.data.orders import OnePass
from pbprior.metrics import Totals
from pbprior.networks import forward
from pbprior.networks.tracing import Uses
from pbprior.posterior.gibbs import GibbsClassifier
from pbprior.priors.gaussian import DiagonalGaussian
from pbprior.settings import MonteCarloSettings


def tally_losses(
    gibbs: GibbsClassifier, weights: Tensor, examples: Examples, ranks: Ranks = SOLO
) -> Tally:
    """The losses of the one network that has these weights."""
    weights, risk = weights.to(gibbs.device), gibbs.risk
    totals = Totals(risk.levels + 1, ranks.size > 1)
    with full_precision(gibbs.device):
        for batch in examples.in_order(gibbs.batch_size, ranks.share(len(examples))):
            inputs, labels = batch.to(gibbs.device)
            losses = risk.counted(gibbs.logits_at(weights, inputs), labels)
            totals.update(losses.cpu().bincount(minlength=risk.levels + 1))
    return Tally.of_levels(totals.to(gibbs.device).compute().cpu().numpy())


def require_as_loaded(
    network: nn.Module,
    originals: Examples,
    gibbs: GibbsClassifier,
    weights: Tensor,
    examples: Examples,
    ranks: Ranks,
) -> None:
    """`network`, loaded with `weights`, must agree with `gibbs`, which only swaps them in.

    `examples` may be cached features of `originals`. Unlike the checks before training, this sees
    every branch that they take.
    """
    weights = weights.to(gibbs.device)
    tallies = torch.zeros(2, dtype=torch.long, device=gibbs.device)
    differing, foreign = tallies
    with full_precision(gibbs.device):
        network.to(gibbs.device)
        batches = (e.in_order(part=ranks.share(len(e))) for e in (originals, examples))
        for original, batch in zip(*batches, strict=True):
            inputs = original.to(gibbs.device).inputs
            swapped = gibbs.logits_at(weights, batch.to(gibbs.device).inputs).nan_to_num(0, 0, 0)
            with Uses.foreign_to(network) as uses:
                loaded = forward.logits(network, inputs)
            gaps = (loaded.nan_to_num(0, 0, 0) - swapped).abs().amax(1)
            differing += (gaps > 1e-3 * swapped.abs().max()).sum()
            foreign += len(uses.found)
    ranks.total(tallies)
    require(
        int(foreign) == 0 and int(differing) <= near_ties(len(examples)),
        "On some inputs, this network computes with other weights than those that it registers, so "
        "the stored weights are not what was counted. Look in its rarer branches for a lambda, a "
        "hook or a plain list that holds a layer or a weight. Use methods and nn.ModuleList.",
    )


def near_ties(n: int) -> int:
    """Another device or kernel rounds differently, which can change this many of n predictions."""
    return n // 5000


def margins(
    gibbs: GibbsClassifier, weights: Tensor, examples: Examples, ranks: Ranks = SOLO
) -> Tensor:
    """For each example, how far the top score of this one network lies above the next."""
    weights, found = weights.to(gibbs.device), [torch.zeros(0, device=gibbs.device)]
    with full_precision(gibbs.device):
        for batch in examples.in_order(gibbs.batch_size, ranks.share(len(examples))):
            top = gibbs.logits_at(weights, batch.to(gibbs.device).inputs).topk(2).values
            found.append(top[:, 0] - top[:, 1])
    return torch.cat(ranks.gather(torch.cat(found).cpu()))


def in_whole_blocks(gibbs: GibbsClassifier, examples: Examples, ranks: Ranks = SOLO) -> OnePass:
    """This rank's batches. Only the last block of the whole pass can be short."""
    batch_size = gibbs.block_size * math.ceil(gibbs.batch_size / gibbs.block_size)
    return OnePass(examples, batch_size, ranks.share(len(examples), gibbs.block_size))


class GibbsCounter:
    """Gives each batch `passes` fresh draws, and compares their losses with the mean network's."""

    def __init__(
        self,
        gibbs: GibbsClassifier,
        posterior: DiagonalGaussian,
        passes: int,
        seed: int,
        ranks: Ranks = SOLO,
    ) -> None:
        # Added and not hashed: the CPU's generator keeps 32 bits of a seed, and no two may collide.
        generator = torch.Generator(gibbs.device).manual_seed(seed + ranks.rank)
        self.gibbs, self.passes, self._run = gibbs, passes, gibbs.passes_under(posterior, generator)
        self._totals = Totals(4, ranks.size > 1).to(gibbs.device)

    def update(self, batch: Batch) -> None:
        inputs, labels = batch.to(self.gibbs.device)
        if len(labels) == 0:
            return
        counts, counted = (
            torch.zeros(4, dtype=torch.long, device=self.gibbs.device),
            self.gibbs.risk.counted,
        )
        seen, mean_errors, turned_wrong, turned_right = counts
        with full_precision(self.gibbs.device):
            logits = self._run(inputs)
            at_mean = counted(next(logits), labels)
            seen += len(labels)
            mean_errors += at_mean.sum()
            for _ in range(self.passes):
                change = counted(next(logits), labels) - at_mean
                turned_wrong += change.clamp(min=0).sum()
                turned_right -= change.clamp(max=0).sum()
        self._totals.update(counts)

    def compute(self) -> Counts:
        n, wrong, worse, better = self._totals.compute().tolist()
        return Counts(
            n, self.passes, self.gibbs.block_size, wrong, worse, better, self.gibbs.risk.levels
        )


_PILOT_TRIALS, _NEAR_TIES, _TEST_TRIALS = 5000, 1000, 10_000
_RIVALS_EXAMPLES = 10_000


@dataclass(frozen=True)
class MonteCarlo:
    """The pilot, the count and the test error each get their own seed. `title` names a bar."""

    gibbs: GibbsClassifier
    settings: MonteCarloSettings
    seed: int
    ranks: Ranks = SOLO
    title: str | None = None

    def plan(
        self, rivals: Sequence[DiagonalGaussian], examples: Examples, delta: float
    ) -> list[Plan]:
        """A plan for each posterior. All get the same examples and noise, for a fair comparison."""
        n, settings = len(examples), self.settings
        if len(rivals) > 1 or n <= _PILOT_TRIALS:
            examples = _part(examples, torch.arange(min(n, _RIVALS_EXAMPLES)))
            passes = self._rough_passes(_PILOT_TRIALS, examples)
            pilots = self.count("pilot", rivals, examples, passes)
        elif self.gibbs.is_dense or self.gibbs.risk.kind != "error":
            pilots = self.count("pilot", rivals, _part(examples, torch.arange(_PILOT_TRIALS)), 1)
        else:
            pilots = [self._pilot_near_ties(rivals[0], examples)]
        return [
            plan_from(p, n, delta, settings.slack_at(p.risk), settings.most_passes(n))
            for p in pilots
        ]

    def batches(self, examples: Examples) -> OnePass:
        return in_whole_blocks(self.gibbs, examples, self.ranks)

    def counter(
        self, posterior: DiagonalGaussian, passes: int, purpose: str = "Monte Carlo"
    ) -> GibbsCounter:
        return GibbsCounter(self.gibbs, posterior, passes, derive(self.seed, purpose), self.ranks)

    def test_error(self, posterior: DiagonalGaussian, examples: Examples) -> float:
        passes = self._rough_passes(_TEST_TRIALS, examples)
        return self.count("test error", [posterior], examples, passes)[0].risk

    def _pilot_near_ties(self, posterior: DiagonalGaussian, examples: Examples) -> Counts:
        """Small noise flips only low-margin examples, so the pilot tries all of those, and only a
        sample of the others."""
        n = len(examples)
        order = margins(self.gibbs, posterior.mean, examples, self.ranks).argsort(stable=True)
        near, far = order[:_NEAR_TIES], order[_NEAR_TIES :: n // _NEAR_TIES]
        (tied,), (rest,) = (
            self.count(purpose, [posterior], _part(examples, rows), 1)
            for purpose, rows in (("pilot ties", near), ("pilot", far))
        )

        def scaled(of: Callable[[Counts], int]) -> int:
            return of(tied) + of(rest) * (n - tied.n) // rest.n

        wrong = scaled(lambda counts: counts.mean_errors)
        turned = scaled(lambda c: c.turned_wrong), scaled(lambda c: c.turned_right)
        return Counts(n, 1, tied.block_size, wrong, *turned)

    def _rough_passes(self, trials: int, examples: Examples) -> int:
        return math.ceil(min(trials, self.settings.max_trials / 10) / len(examples))

    def count(
        self, purpose: str, posteriors: Sequence[DiagonalGaussian], examples: Examples, passes: int
    ) -> list[Counts]:
        batches, found = self.batches(examples), []
        total = len(posteriors) * len(batches)
        with tracking(f"{purpose} {self.title}", total, shown=bool(self.title)) as advance:
            for posterior in posteriors:
                counter = self.counter(posterior, passes, purpose)
                for batch in batches:
                    counter.update(batch)
                    advance(1)
                found.append(counter.compute())
        return found


def _part(examples: Examples, rows: torch.Tensor) -> Examples:
    return Subset(examples, rows.to(examples.labels.device))
