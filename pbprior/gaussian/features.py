"""The layers of an `nn.Sequential` below its first random one run only once for each example."""

import copy
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from pbprior.compute import forward
from pbprior.compute.precision import full_precision
from pbprior.compute.uses import registered
from pbprior.data.examples import Examples, Tensors
from pbprior.gaussian.layout import Layout

MOST_BYTES = 2**30


@dataclass(frozen=True)
class Split:
    """The network is `upper` after `lower`. `upper` keeps the names of its parameters."""

    lower: nn.Module | None
    upper: nn.Module
    device: torch.device

    @classmethod
    def of(
        cls, network: nn.Module, layout: Layout, examples: Examples, device: torch.device
    ) -> "Split":
        """With no `lower`, unless that saves work, fits in memory and changes no output."""
        whole = cls(None, network, device)
        if not isinstance(network, nn.Sequential) or type(network).forward != nn.Sequential.forward:
            return whole
        random = {id(network.get_parameter(name)) for name in layout.shapes}
        first = [not random.isdisjoint(map(id, layer.parameters())) for layer in network]
        upper, lower = copy.deepcopy(network).eval(), nn.Sequential()
        for place in range(first.index(True) if any(first) else 0):
            lower.append(upper[place])
            upper[place] = nn.Identity()
        if not registered(lower):
            return whole
        rows = torch.arange(min(7, len(examples)))
        try:
            with full_precision(torch.device("cpu")):
                features = lower(examples.inputs(rows))
                expected = forward.logits(network, examples.inputs(rows))
                same = len(features) == len(rows) and torch.equal(
                    forward.logits(upper, features), expected
                )
        except Exception:  # The layers pass something else than a batch of tensors.
            return whole
        fits = isinstance(features, Tensor) and features[0].nbytes * len(examples) <= MOST_BYTES
        return cls(lower.to(device), upper, device) if same and fits else whole

    def features(self, examples: Examples) -> Examples:
        """The inputs of `upper`."""
        if self.lower is None:
            return examples
        with full_precision(self.device):
            parts = [self.lower(b.to(self.device).inputs).cpu() for b in examples.in_order(100)]
        return Tensors(torch.cat(parts), examples.labels)
