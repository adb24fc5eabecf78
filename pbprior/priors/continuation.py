"""w_T[k]: the run resumed from w_k on S_k alone.

It has its own budget and stopping rule, because those of the full run depend on all of S.
"""

import copy
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise

import torch
from lightning import Callback
from torch import Tensor, nn
from torch.nn import functional

from pbprior.base.devices import full_precision
from pbprior.base.seeds import derive
from pbprior.base.tensors import tensors
from pbprior.bounds.risks import Risk
from pbprior.callbacks import Snapshot
from pbprior.data import orders
from pbprior.data.examples import Examples, Subset, resident
from pbprior.networks import forward
from pbprior.networks.factory import with_weights
from pbprior.priors.early_stopping import BestAverage
from pbprior.settings import PriorSettings
from pbprior.training.recipe import Recipe
from pbprior.training.run import Run
from pbprior.training.sgd_run import SGDRun, Trained
from pbprior.training.trainers import Trainers
from pbprior.training.validation import Validation

FIFTHS, _CLEAR_GAIN = 5, 0.08
_MOST_HELD = 5000
_WORTH_STOPPING = 6


@dataclass(frozen=True)
class Continuation:
    """Runs from one snapshot. `network` is the untrained one, and `full_run` SGD's order of S."""

    name: str
    network: nn.Module
    snapshot: Snapshot
    recipe: Recipe
    settings: PriorSettings
    trainers: Trainers
    full_run: orders.Order
    batch_size: int
    seed: int
    validation: Validation | None = None

    @classmethod
    def of(cls, run: Run, k: float, snapshot: Snapshot) -> "Continuation":
        """It takes no data from `run`, so that a prior cannot reach the bound set through it."""
        return cls(
            name=f"prior k={k:.15g}",
            network=run.network,
            snapshot=snapshot,
            recipe=run.recipe,
            settings=run.settings.prior,
            trainers=run.trainers,
            full_run=orders.coupled(len(run.data.examples), run.sgd_seed),
            batch_size=run.data.batch_size,
            seed=run.settings.seed,
            validation=run.validation,
        )

    def run(self, prior_set: Examples, epochs: int, runs: int = 1) -> list[dict[str, Tensor]]:
        """The final weights of each run."""
        ends, mirrored = [], self.settings.order == "mirrored"
        for member in range(runs):
            name = self.name if runs == 1 else f"{self.name} run {member + 1}"
            if self._stops_early(prior_set, epochs):
                end = self._train_while_gaining(name, prior_set, epochs, member)
            else:
                end = self._train(name, prior_set, epochs, member, mirrored)
            end.require_error_at_most(
                self.settings.target_error, f"The run for the {name}", "prior"
            )
            ends.append(end.weights)
        return ends

    def choose_epochs(self, prior_set: Examples) -> int:
        """Budgets are tried on four fifths of S_k, and scored on the last fifth."""
        budgets = self.settings.budgets
        if len(budgets) == 1 or len(prior_set) < FIFTHS:
            return budgets[0]
        if self.recipe.own_steps and self.settings.max_epochs:  # As in the user's own Trainer.
            return self.settings.max_epochs
        return chosen_budget(budgets, partial(self.trial, *with_last_fifth_held(prior_set)))

    def trial(self, training: Examples, held: Examples, epochs: int) -> float:
        """The score on `held` after so many epochs on `training`. Lower is better."""
        weights = self.snapshot.weights
        if epochs:
            weights = self._train(f"{self.name} try {epochs}", training, epochs).weights
        return self._score(with_weights(copy.deepcopy(self.network), weights), held)

    def _length(self, examples: Examples, epochs: int, steps: int | None = None) -> int:
        each = sum(tensor.numel() for tensor in tensors(examples.inputs(torch.tensor([0]))))
        steps = steps or math.ceil(len(examples) / self.batch_size)
        return self.settings.length(epochs, each * len(examples), steps)

    def _stops_early(self, prior_set: Examples, epochs: int) -> bool:
        """A short budget is simply used up. A user's own recipe or target error is left alone."""
        return (
            self.settings.early_stopping
            and len(self.settings.budgets) == 1
            and len(prior_set) >= FIFTHS
            and self._length(prior_set, epochs) >= _WORTH_STOPPING
            and self.settings.order == "fresh"
            and self.settings.target_error is None
            and not self.recipe.is_own
        )

    def _train_while_gaining(
        self, name: str, prior_set: Examples, epochs: int, member: int
    ) -> Trained:
        """At a constant rate while a held-out part gains, then one short cycle on all of S_k."""
        training, held = with_last_fifth_held(prior_set, _MOST_HELD)
        stopping = BestAverage(
            self.network,
            partial(self._score, examples=held),
            steps_per_epoch=math.ceil(len(training) / self.batch_size),
        )
        constant = replace(self.settings, schedule="constant", min_steps=0, target_error=None)
        longest = self._length(prior_set, epochs) * 3 // 4
        best = replace(self, settings=constant)._train(
            f"{name} search", training, longest, member, callbacks=[stopping]
        )
        start = replace(self.snapshot, weights=best.weights, optimizer_state={})
        cycle = replace(self, snapshot=start, settings=replace(self.settings, schedule="one-cycle"))
        return cycle._train(name, prior_set, max(1, (best.epochs or 0) // 3), member)

    def _score(self, network: nn.Module, examples: Examples) -> float:
        found = held_out_score(network, examples, self.recipe.risk, self.trainers.device)
        return self.trainers.ranks.first(found)

    def _train(
        self,
        name: str,
        examples: Examples,
        epochs: int,
        member: int = 0,
        mirrored: bool = False,
        callbacks: Sequence[Callback] = (),
    ) -> Trained:
        seed = derive(self.seed, "prior", len(examples), member)
        examples, held = self.validation.split(examples) if self.validation else (examples, None)
        if mirrored:
            order = orders.mirrored(self.full_run, self.snapshot.seen, len(examples), seed)
            skipped = self.snapshot.seen // self.batch_size
        else:
            order, skipped = orders.shuffled(len(examples), seed), None
        recipe = self.recipe.continuing(self.settings)
        if recipe.parts.transform is None:  # A user's transform needs the data on the CPU.
            examples = resident(examples, self.trainers.device)
        loader = orders.Loader(examples, order, self.batch_size)
        sgd = SGDRun(
            self.network,
            recipe,
            loader,
            start=self.snapshot,
            skipped_batches=skipped,
            validation=held,
            callbacks=callbacks,
        )
        epochs = self._length(examples, epochs, loader.steps)
        return sgd.train(
            self.trainers, name, seed, max_epochs=epochs, min_epochs=None, min_steps=None
        )


def with_last_fifth_held(examples: Examples, most: float = math.inf) -> tuple[Examples, Examples]:
    positions = torch.arange(len(examples))
    cut = int(max(len(examples) * 4 // FIFTHS, len(examples) - most))
    return Subset(examples, positions[:cut]), Subset(examples, positions[cut:])


def chosen_budget(budgets: list[int], score: Callable[[int], float], noise: float = 0.0) -> int:
    """Tries them in rising order, until the score gets worse by more than the share `noise`.

    The longest needs no trial after a clear gain.
    """
    best = score(budgets[0])
    for shorter, longer in pairwise(budgets):
        found = score(longer)
        if not found < (1 + noise) * best:
            return shorter
        if longer == budgets[-2] and found < (1 - _CLEAR_GAIN) * best:
            break
        best = found
    return budgets[-1]


def held_out_score(
    network: nn.Module, examples: Examples, risk: Risk, device: torch.device
) -> float:
    """For classes it is Brier's score, which is bounded and varies less than the error."""
    network.to(device).eval()
    total = 0.0
    with full_precision(device):
        for batch in examples.in_order():
            inputs, labels = batch.to(device)
            outputs = forward.logits(network, inputs)
            if risk.labels == "class":
                gaps = outputs.softmax(1) - functional.one_hot(labels, outputs.size(1))
                total += gaps.square().sum().item()
            else:
                total += risk.training_loss(outputs, labels).item() * len(labels)
    return total
