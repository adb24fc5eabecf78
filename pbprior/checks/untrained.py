"""The likeliest misuse: a network that was already trained on the data that should certify it."""

import copy
import math
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from pbprior.checks.instances import Build
from pbprior.compute import forward
from pbprior.compute.generators import seeded
from pbprior.data.examples import Examples, Subset
from pbprior.errors import PBPriorError

_SAMPLE, _RIVALS, _FEWEST_RIVALS = 1000, 500, 20


class _Performance(NamedTuple):
    """`chance` is the accuracy that the same answers would have if they were shuffled."""

    accuracy: float
    chance: float
    loss: float

    @property
    def lead(self) -> float:
        return self.accuracy - self.chance


def builds_fresh(network: nn.Module, build: Build) -> bool:
    """Does another seed change every parameter that is not a constant, such as a bias of 0?

    A function that loads a checkpoint, or returns the same model each time, fails this.
    """
    others = dict(build(1).named_parameters())
    return not any(
        name in others and torch.equal(mine.cpu(), others[name].cpu()) and mine.unique().numel() > 1
        for name, mine in network.named_parameters()
    )


def require_untrained(network: nn.Module, examples: Examples) -> None:
    """Refuse a network that clearly beats chance, and does better than luck explains.

    On an easy task, random weights often beat chance. So the network is also ranked among freshly
    initialised copies of itself, where an untrained one comes first once in several hundred times.
    """
    network = copy.deepcopy(network).cpu().eval()
    sample = Subset(examples, torch.arange(max(0, len(examples) - _SAMPLE), len(examples)))
    own = _performance(network, sample)
    noise = math.sqrt(own.chance * (1 - own.chance) / len(sample))
    if own.lead <= max(0.1 * (1 - own.chance), 3 * noise) or _is_luck(own, network, sample):
        return
    raise PBPriorError(
        f"Before any training, this network is right on {own.accuracy:.0%} of your examples, where "
        f"chance is {own.chance:.0%}. If it was trained on them, the prior would have seen the "
        "bound set, and the bound would be false. Pass freshly initialised weights, or a function "
        "that builds the model. If it was trained on other data only, declare that with "
        "pretrained=True (--pretrained true)."
    )


def _is_luck(own: _Performance, network: nn.Module, sample: Examples) -> bool:
    leads, best_loss = [], math.inf
    with seeded(0):
        for rivals in range(1, _RIVALS + 1):
            _initialise(network, wide=rivals % 2 == 0)
            rival = _performance(network, sample)
            leads.append(rival.lead)
            best_loss = min(best_loss, rival.loss)
            # It may have been initialised on another scale, so accuracy alone can show luck too.
            if max(leads) >= own.lead and (
                best_loss <= own.loss or sum(lead > own.lead for lead in leads) > 1
            ):
                return True
            if rivals >= _FEWEST_RIVALS and 3 * max(leads) < own.lead and 3 * own.loss < best_loss:
                return False
    return False


@torch.no_grad()
def _performance(network: nn.Module, examples: Examples) -> _Performance:
    logits = torch.cat([forward.logits(network, inputs) for inputs, _ in examples.in_order(250)])
    answers, labels = logits.argmax(1), examples.labels

    def shares(classes: Tensor) -> Tensor:
        return classes.bincount(minlength=logits.size(1)) / len(classes)

    accuracy = (answers == labels).float().mean().item()
    chance = min(1.0, shares(answers).dot(shares(labels)).item())
    return _Performance(accuracy, chance, functional.cross_entropy(logits, labels).item())


@torch.no_grad()
def _initialise(network: nn.Module, wide: bool) -> None:
    """By torch's defaults, or `wide`, with He's variance. The scale decides a lucky one's loss."""
    for module in network.modules():
        for parameter in module.parameters(recurse=False):
            parameter.normal_(0, 1 / math.sqrt(parameter.shape[-1] if parameter.dim() else 1))
        reset = getattr(module, "reset_parameters", None)
        if callable(reset):
            reset()
        if wide and isinstance(module, nn.Linear | nn.Conv1d | nn.Conv2d | nn.Conv3d):
            nn.init.kaiming_normal_(module.weight)
