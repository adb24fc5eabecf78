"""Which parameters are random, and where each one lies in a flat vector."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

import torch
from torch import Tensor, nn

from pbprior.base.errors import require


@dataclass(frozen=True)
class Layout:
    shapes: dict[str, torch.Size]

    @classmethod
    def of(cls, network: nn.Module, patterns: Sequence[str] | None = None) -> "Layout":
        """The trainable parameters that match a pattern. A tied one counts once."""
        shapes = {name: p.shape for name, p in network.named_parameters() if p.requires_grad}
        require(len(shapes) > 0, "The network has no trainable parameters. Unfreeze some.")
        if patterns is None:
            return cls(shapes)
        for pattern in patterns:
            require(
                any(fnmatchcase(name, pattern) for name in shapes),
                f"posterior.parameters: {pattern} matches no trainable parameter. "
                f"The network has {', '.join(shapes)}.",
            )
        names = [name for name in shapes if any(fnmatchcase(name, p) for p in patterns)]
        return cls({name: shapes[name] for name in names})

    @property
    def size(self) -> int:
        return sum(self.sizes)

    @property
    def sizes(self) -> list[int]:
        return [shape.numel() for shape in self.shapes.values()]

    def flatten(self, named: Mapping[str, Tensor], leading: tuple[int, ...] = ()) -> Tensor:
        """Joins the random ones among these tensors, keeping any `leading` dimensions."""
        parts = [named[name].detach().reshape(*leading, -1) for name in self.shapes]
        return torch.cat(parts, dim=-1)

    def unflatten(self, vectors: Tensor, prefix: str = "") -> dict[str, Tensor]:
        """Cut the last dimension into named parameters."""
        parts = vectors.split(self.sizes, dim=-1)
        return {
            prefix + name: part.reshape((*vectors.shape[:-1], *shape))
            for (name, shape), part in zip(self.shapes.items(), parts, strict=True)
        }

    def load(self, network: nn.Module, weights: Tensor) -> nn.Module:
        """Copies a vector into the network's random parameters."""
        for name, values in self.unflatten(weights).items():
            network.get_parameter(name).detach().copy_(values)
        return network

    def places(self, network: nn.Module) -> dict[str, str]:
        """Each attribute that holds a random parameter, and that parameter's name here.

        A tied parameter has several. A module with two names is listed once: `functional_call`
        would swap it twice, and leave the drawn weights in it.
        """
        names = {id(network.get_parameter(name)): name for name in self.shapes}
        return {
            place: names[id(parameter)]
            for prefix, module in network.named_modules()
            for place, parameter in module.named_parameters(
                prefix, recurse=False, remove_duplicate=False
            )
            if id(parameter) in names
        }
