"""Which tensors a network computes with, as opposed to those that it registers."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from pbprior.compute.inputs import tensors

METADATA = (torch.dtype, torch.device, torch.Size)


def registered(network: nn.Module) -> dict[str, Tensor]:
    return dict(network.named_parameters()) | dict(network.named_buffers())


class Uses(TorchFunctionMode):
    """Records, by id, each tensor that is `watched` and whose values enter a torch call."""

    def __init__(self, watched: Callable[[Tensor], bool]) -> None:
        super().__init__()
        self.watched = watched
        self.found: dict[int, Tensor] = {}

    @classmethod
    def of(cls, network: nn.Module) -> "Uses":
        """Watches its parameters and buffers."""
        own = set(map(id, registered(network).values()))
        return cls(lambda tensor: id(tensor) in own)

    @classmethod
    def foreign_to(cls, *networks: nn.Module) -> "Uses":
        """Watches the parameters that none of them registers."""
        own = {id(tensor) for network in networks for tensor in registered(network).values()}
        return cls(lambda tensor: isinstance(tensor, nn.Parameter) and id(tensor) not in own)

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if not isinstance(result, METADATA):
            self.found |= {id(t): t for t in tensors((args, kwargs)) if self.watched(t)}
        return result
