"""The checks that wait for the priors, since they show the network examples of the bound set."""

import copy
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from pbprior.base.errors import note
from pbprior.base.generators import seeded
from pbprior.base.tensors import Inputs
from pbprior.bounds.risks import Risk
from pbprior.data.examples import Examples
from pbprior.networks.checks import require_sound_priors
from pbprior.networks.checks.probes import outputs
from pbprior.priors.gaussian import Prior
from pbprior.training.preparation import rebuilder
from pbprior.training.run import Run

Augment = Callable[[Inputs, Tensor], tuple[Inputs, Tensor]]
_FEWEST, _MOST, _BATCH = 50, 500, 50


def check_priors(run: Run, priors: Sequence[Prior]) -> None:
    settings, data = run.settings, run.data
    require_sound_priors(
        [prior.network for prior in priors],
        untrained=run.given,
        examples=data.examples,
        classes=data.loaded.classes,
        random_parameters=settings.posterior.parameters,
        checked_examples=len(data.permitted(run.ks)),
        build=rebuilder(run.request, data),
    )
    if run.has_users_code and settings.prior.kind != "zero":
        recipe = run.recipe.fresh(run.network)
        augment = None if recipe.parts.transform is None else recipe.augmented
        seen = data.prior_set(max(run.ks))
        _note_failed_training(priors[-1].network, run.network, seen, augment, data.risk)


def _note_failed_training(
    trained: nn.Module,
    untrained: nn.Module,
    examples: Examples,
    augment: Augment | None,
    risk: Risk,
) -> None:
    """A wrong recipe can run without an error and teach nothing. The bound is then useless."""
    if len(examples) < _FEWEST:
        return
    if all(map(torch.equal, trained.parameters(), untrained.parameters())):
        return note(
            "Training changed no weight. The optimizer may hold other parameters than the "
            "model's, its rate may be 0, or training_step may return no loss."
        )
    network = copy.deepcopy(trained).eval()
    batches = list(examples.in_order(_BATCH, slice(_MOST)))
    labels = torch.cat([batch.labels for batch in batches])
    found = torch.cat([outputs(network, batch.inputs) for batch in batches])
    if risk.labels != "class" or risk.kind == "cost":
        summary = risk.summary(risk.predict(found).cpu().numpy(), labels.numpy())
        if summary["mean"] >= summary["baseline"]:
            note(
                "On the examples that it trained on, the network does not beat a constant answer. "
                "Its loss may not suit the labels. Or else it needs more epochs, or another "
                "learning rate."
            )
        return None
    answers = found.argmax(1)
    right = (answers == labels).double()
    if augment:
        with seeded(0):
            pairs = [augment(*batch) for batch in batches]
        as_trained = torch.cat([outputs(network, inputs).argmax(1) for inputs, _ in pairs])
        if (gain := (as_trained == labels).double().mean() - right.mean()) > 0.1:
            return note(
                f"The network errs on {gain:.0%} fewer examples after the augmentation, which only "
                "training applies. If that normalises or resizes, move those steps into forward."
            )
    # A recipe with class weights gives up accuracy for the mean recall.
    recalls = torch.stack([right[labels == label].mean() for label in labels.unique()])
    constant = labels.bincount().max() / len(labels)
    if right.mean() <= constant and recalls.mean() < 1 / len(recalls) + 0.05:
        cause = "It may take other class numbers, or inputs that only training_step prepares"
        if len(answers.unique()) == 1:
            cause = "It gives one answer. A single output must be a logit, or a plain sigmoid's"
        note(
            f"On the examples that it trained on, the network errs on {1 - right.mean():.0%}, and "
            f"does not beat a constant answer. {cause}. Or else it needs more epochs, or another "
            "learning rate."
        )
