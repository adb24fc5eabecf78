"""The layers below the first random one run only once for each example."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile

import torch
from torch import Tensor, nn

from pbprior.compute import forward
from pbprior.compute.inputs import Inputs
from pbprior.compute.precision import full_precision
from pbprior.compute.uses import registered
from pbprior.data.examples import Examples, Tensors
from pbprior.gaussian.dense import NotDenseError
from pbprior.gaussian.layout import Layout

MOST_BYTES = 2**30
_LARGE_TRUNK = 1_000_000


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
            return cls._at_head(network, layout, examples, device) or whole
        random = {id(network.get_parameter(name)) for name in layout.shapes}
        first = [not random.isdisjoint(map(id, layer.parameters())) for layer in network]
        upper, lower = copy.deepcopy(network).eval(), nn.Sequential()
        for place in range(first.index(True) if any(first) else 0):
            lower.append(upper[place])
            upper[place] = nn.Identity()
        if not registered(lower) or examples.lengths is not None:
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

    @classmethod
    def _at_head(
        cls, network: nn.Module, layout: Layout, examples: Examples, device: torch.device
    ) -> "Split | None":
        """For a large network of any class, whose output is that of one random submodule."""
        levels = zip(*(name.split(".")[:-1] for name in layout.shapes), strict=False)
        path = [names[0] for names in takewhile(lambda names: len(set(names)) == 1, levels)]
        fixed = sum(parameter.numel() for parameter in network.parameters()) - layout.size
        if not path or fixed < _LARGE_TRUNK:
            return None
        lower, upper = _Trunk(network, ".".join(path)), _Head(network, path)
        inputs = examples.inputs(torch.arange(min(7, len(examples))))
        # With other weights in the head, since the trunk may use them too.
        weights = {
            name: 0.5 * network.get_parameter(name).detach() + 0.01 for name in layout.shapes
        }
        moved = layout.load(copy.deepcopy(network).eval(), layout.flatten(weights))
        try:
            with full_precision(torch.device("cpu")):
                features = lower(inputs)
                same = torch.equal(
                    forward.logits(upper, features, weights), forward.logits(moved, inputs)
                )
        except Exception:  # The head takes something else than one batch of features.
            return None
        fits = features.dim() == 2 and features[0].nbytes * len(examples) <= MOST_BYTES
        return cls(lower.to(device), upper, device) if same and fits else None

    def features(self, examples: Examples) -> Examples:
        """The inputs of `upper`."""
        if self.lower is None:
            return examples
        with full_precision(self.device):
            parts = [self.lower(b.to(self.device).inputs).cpu() for b in examples.in_order(100)]
        return Tensors(torch.cat(parts), examples.labels)


class _Trunk(nn.Module):
    """Runs the whole network, and returns what its head was given."""

    def __init__(self, network: nn.Module, head: str) -> None:
        super().__init__()
        self.network, self.head = copy.deepcopy(network).eval(), head

    def forward(self, inputs: Inputs) -> Tensor:
        calls: list[tuple[Tensor, Tensor]] = []
        hook = self.network.get_submodule(self.head).register_forward_hook(
            lambda _, given, result: calls.append((given[0].clone(), result.clone()))
        )
        try:
            scores = forward.scores_in(forward.output(self.network, inputs))
        finally:
            hook.remove()
        if len(calls) != 1 or not torch.equal(
            calls[0][1].view_as(scores).nan_to_num(), scores.nan_to_num()
        ):
            raise NotDenseError
        return calls[0][0]


class _Head(nn.Module):
    """The head alone, under the names that it has in the network."""

    def __init__(self, network: nn.Module, path: Sequence[str]) -> None:
        super().__init__()
        self.path = ".".join(path)
        parent: nn.Module = self
        for name in path[:-1]:
            parent.add_module(name, nn.Module())
            parent = parent.get_submodule(name)
        parent.add_module(path[-1], copy.deepcopy(network.get_submodule(self.path)).eval())

    def forward(self, features: Tensor) -> Tensor:
        return self.get_submodule(self.path)(features)
