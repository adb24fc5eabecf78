"""A linear fit of a network's last layer, on the features that the other layers give it."""

import copy
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from pbprior.callbacks.snapshot import copy_weights
from pbprior.data.examples import Examples
from pbprior.networks.checks.probes import outputs, probe
from pbprior.networks.features import on_cached_features
from pbprior.networks.layout import Layout
from pbprior.settings import AugmentSettings
from pbprior.training.continuation import held_out_score, with_last_fifth_held
from pbprior.training.recipe import Recipe

_CLEAR_LEAD = 0.25
_SPREADS = (1.0, 3.0, 10.0, 30.0)
"""The standard deviations of an output that the L2 penalty may stand for."""


def last_layer(network: nn.Module, examples: Examples) -> nn.Module | None:
    """The last module to run that has trainable weights."""
    trial, ran = copy.deepcopy(network).eval(), []
    for name, module in trial.named_modules():
        if any(p.requires_grad for p in module.parameters(recurse=False)):
            module.register_forward_pre_hook(lambda *_, name=name: ran.append(name))
    outputs(trial, probe(examples, 2))
    return network.get_submodule(ran[-1]) if ran else None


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
