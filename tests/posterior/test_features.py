"""The cache of frozen features must give the whole network's outputs, or not be used."""

import copy

import pytest
import torch
from torch import nn

from pbprior.data.examples import Tensors
from pbprior.networks import OrientedCNN, features, forward
from pbprior.networks.layout import Layout
from pbprior.networks.tracing import Uses
from pbprior.posterior.gibbs import GibbsClassifier
from tests.support import CPU

CACHED = {
    "plain": lambda n, x: n.head(n.trunk(x)),
    "log-softmax": lambda n, x: n.head(n.trunk(x).relu()).log_softmax(1),
    "two random layers": lambda n, x: n.last(n.head(n.trunk(x)).relu()),
    "in place": lambda n, x: n.head(n.trunk(x.mul_(2)).mul_(2)).mul_(2),
    "trunk before and after": lambda n, x: n.trunk(n.head(n.trunk(x))),
    "head twice": lambda n, x: n.head(n.head(n.trunk(x))),
    "weight of the trunk": lambda n, x: n.head(n.trunk(x.to(n.trunk.weight.dtype))),
}
UNCACHED = {
    "nothing frozen first": lambda n, x: n.trunk(n.head(x)),
    "skip": lambda n, x: n.trunk(x) + n.head(x),
    "skip behind a zero weight": lambda n, x: n.head(n.trunk(x)) + n.gate * x,
    "skip in one example": lambda n, x: n.head(n.trunk(x)) + (x > 50),
    "random weight in the trunk": lambda n, x: n.head(n.trunk(x @ n.head.weight)),
    "rows along another axis": lambda n, x: n.head(n.trunk(x).expand(100, -1, -1))[0],
}


class Wired(nn.Module):
    def __init__(self, wiring):
        super().__init__()
        self.wiring, self.gate = wiring, nn.Parameter(torch.zeros(4))
        self.trunk, self.head, self.last = (nn.Linear(4, 4) for _ in range(3))
        self.trunk.requires_grad_(False)

    def forward(self, x):
        return self.wiring(self, x)


def cached(network, inputs):
    layout, examples = Layout.of(network), Tensors(inputs, torch.zeros(len(inputs)))
    head, (found,) = features.on_cached_features(network, layout, [examples], CPU)
    assert (head is network) == (found is examples)
    return GibbsClassifier(head, layout, found, CPU), found, head is not network


def assert_gives_the_outputs_of_loaded_weights(network, inputs, is_cached):
    gibbs, found, was_cached = cached(network, inputs)
    weights, rows = torch.randn(gibbs.layout.size), torch.randperm(len(inputs))
    expected = forward.logits(gibbs.layout.load(copy.deepcopy(network), weights), inputs[rows])
    assert was_cached == is_cached
    found = gibbs.logits_at(weights, found.inputs(rows))
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", CACHED | UNCACHED)
def test_features_are_cached_only_where_that_changes_no_output(name):
    inputs = torch.randn(200, 4)
    inputs[170, 0] = 99
    network = Wired((CACHED | UNCACHED)[name])
    assert_gives_the_outputs_of_loaded_weights(network, inputs, name in CACHED)


def test_fixed_filters_are_cached_with_the_networks_own_hook():
    network = OrientedCNN((1, 14, 14), 3)
    network.register_forward_pre_hook(lambda _, args: args[0].flip(3) ** 2)
    assert_gives_the_outputs_of_loaded_weights(network, torch.rand(9, 1, 14, 14), True)


def test_the_trunk_does_not_run_again():
    network = Wired(CACHED["log-softmax"])
    network.last.requires_grad_(False)
    network.gate.requires_grad_(False)
    gibbs, found, _ = cached(network, torch.randn(20, 4))
    with Uses.of(gibbs.network.trunk) as uses:
        gibbs.logits_at(torch.randn(gibbs.layout.size), found.values)
    assert not uses.found
    assert gibbs.is_dense


def test_features_that_do_not_fit_in_memory_are_not_kept(monkeypatch):
    monkeypatch.setattr(features, "_MOST_BYTES", 20 * 16 - 1)
    assert not cached(Wired(CACHED["plain"]), torch.randn(20, 4))[2]
