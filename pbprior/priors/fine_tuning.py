"""Fine-tuning that needs no settings: the last layer is fitted first, and then all layers train.

Every choice is tried on four fifths of S_k, and scored on the last fifth.
"""

import copy
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from pbprior.callbacks.snapshot import copy_weights
from pbprior.data.examples import Examples
from pbprior.networks.checks.probes import probe
from pbprior.networks.features import on_cached_features
from pbprior.networks.layout import Layout
from pbprior.priors.continuation import (
    Continuation,
    chosen_budget,
    held_out_score,
    with_last_fifth_held,
)
from pbprior.settings import AugmentSettings
from pbprior.training.preparation import last_layer
from pbprior.training.recipe import Recipe

_FACTOR, _MOST_RISES = 3, 3
# A fifth of a small S_k scores noisily. Only a larger change overrides the usual rate and length.
_NOISE, _CLEAR_HARM = 0.1, 0.2


def fine_tuned(given: Continuation, prior_set: Examples) -> dict[str, Tensor]:
    """It starts from the initial weights, because w_k has lost their batch-norm statistics."""
    network, recipe, settings = given.network, given.recipe, given.settings
    initial, frozen, budgets = copy_weights(network), _keeping_statistics(network), settings.budgets
    heads = fitted_heads(network, prior_set, recipe, given.trainers.device)
    trial_head, final_head = given.trainers.ranks.first(heads)
    parts = with_last_fifth_held(prior_set)

    def starting(head: dict[str, Tensor], rate: float | None) -> Continuation:
        return replace(
            given,
            name=f"{given.name} rate {rate:.3g}" if rate else given.name,
            network=frozen,
            snapshot=replace(given.snapshot, weights=initial | head, optimizer_state={}, seen=0),
            settings=replace(settings, learning_rate=rate),
        )

    @cache
    def score(rate: float | None, epochs: int) -> float:
        return starting(trial_head, rate).trial(*parts, epochs)

    rate = settings.learning_rate
    if rate is None and recipe.parts.optimizer is None:
        first = recipe.settings.learning_rate
        rate = _chosen_rate(first, score(None, 0), lambda tried: score(tried, budgets[0]))
    epochs = budgets[0]
    if len(budgets) > 1:
        lengths = [0, *budgets]
        epochs = chosen_budget(lengths, lambda n: score(rate if n else None, n), _CLEAR_HARM)
    if epochs == 0:
        return initial | final_head
    return starting(final_head, rate).run(prior_set, epochs)[0]


def _chosen_rate(rate: float, untrained: float, score: Callable[[float], float]) -> float:
    """If the first rate does clear harm, a lower one is tried.

    It rises only for a clear gain, because a short trial favours a rate too high for a longer run.
    """
    if not score(rate) < (1 + _CLEAR_HARM) * untrained:
        return min(rate / _FACTOR, rate, key=score)
    for _ in range(_MOST_RISES):
        if not score(rate * _FACTOR) < (1 - _NOISE) * score(rate):
            break
        rate *= _FACTOR
    return rate


def _keeping_statistics(network: nn.Module) -> nn.Module:
    """A copy whose pretrained batch norms train in eval mode. Their weights still train.

    With the statistics of a new data set, the later layers would get features that they never saw.
    """
    network = copy.deepcopy(network)
    for module in network.modules():
        means = getattr(module, "running_mean", None)
        if (
            isinstance(module, nn.modules.batchnorm._BatchNorm)
            and means is not None
            and means.any()
        ):
            module.register_forward_pre_hook(_in_eval_mode)
    return network


def _in_eval_mode(module: nn.Module, _: object) -> None:
    module.eval()


_CLEAR_LEAD = 0.25
_SPREADS = (1.0, 3.0, 10.0, 30.0)
"""The standard deviations of an output that the L2 penalty may stand for."""


def fitted_heads(
    network: nn.Module, examples: Examples, recipe: Recipe, device: torch.device
) -> list[dict[str, Tensor]]:
    """The last layer's weights by name: fitted to four fifths of `examples`, and to all of them.

    The last fifth chooses the penalty. Both are empty if the given layer is clearly better there,
    or if it is not a plain linear layer whose inputs can be cached.
    """
    layer = last_layer(network, examples)
    names = [name for name, m in network.named_modules(remove_duplicate=False) if m is layer]
    if type(layer) is not nn.Linear or not all(p.requires_grad for p in layer.parameters()):
        return [{}, {}]
    shapes = {name: p.shape for name, p in layer.named_parameters(names[0])}
    head, (features,) = on_cached_features(network, Layout(shapes), [examples], device)
    if head is network or probe(features, 1).dim() != 2:
        return [{}, {}]
    recipe = replace(
        recipe,
        settings=replace(recipe.settings, augment=AugmentSettings()),
        loader_transforms=True,
    )
    recipe, layer = recipe.fresh(head).to(device), head.get_submodule(names[0])
    training, held = with_last_fifth_held(features)

    def fitted(part: Examples, spread: float) -> dict[str, Tensor]:
        _fit(head, layer, part, recipe, spread)
        return {f"{n}.{key}": value for key, value in copy_weights(layer).items() for n in names}

    # A new head scores like a constant answer, which can beat a useful fit by chance.
    best, found = held_out_score(head, held, recipe.risk, device) / (1 - _CLEAR_LEAD), None
    for spread in _SPREADS:
        weights = fitted(training, spread)
        if (score := held_out_score(head, held, recipe.risk, device)) < best:
            best, found = score, (weights, spread)
    return [found[0], fitted(features, found[1])] if found else [{}, {}]


def _fit(head: nn.Module, layer: Any, part: Examples, recipe: Recipe, spread: float) -> None:
    """In place. The features are centred and scaled, so that a penalty suits any network."""
    features, labels = part.batch(torch.arange(len(part))).to(layer.weight.device)
    centre = features.mean(0) * (layer.bias is not None)
    size = (features - centre).square().sum(-1).mean().sqrt().clamp(min=1e-12)
    features, penalty = (features - centre) / size, 1 / (2 * spread**2 * len(part))
    for parameter in layer.parameters():
        nn.init.zeros_(parameter)
    if recipe.risk.labels == "number":  # The labels keep their own units.
        penalty /= float(labels.std()) or 1.0
    optimizer = torch.optim.LBFGS(layer.parameters(), max_iter=50, line_search_fn="strong_wolfe")

    def loss() -> Tensor:
        optimizer.zero_grad()
        total = recipe.loss(head, features.clone(), labels) + penalty * layer.weight.square().sum()
        total.backward()
        return total

    optimizer.step(loss)
    with torch.no_grad():
        layer.weight /= size
        if layer.bias is not None:
            layer.bias -= layer.weight @ centre
