"""Which tensors a network computes with, as opposed to those that it registers."""

import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from pbprior.compute.inputs import tensors

METADATA = (torch.dtype, torch.device, torch.Size)
_READS_NO_VALUES = re.compile(
    r"size|dim|numel|stride|data_ptr|__len__|is_(floating_point|contiguous|complex)|"
    r"new_(zeros|ones|empty|full|tensor)|\w+_like|_cudnn_rnn_flatten_weight"
)
_READS_ONLY_ITS_FIRST = ("to", "type_as", "expand_as", "view_as", "reshape_as")


def registered(network: nn.Module) -> dict[str, Tensor]:
    return dict(network.named_parameters()) | dict(network.named_buffers())


class Uses(TorchFunctionMode):
    """Records, by id, each tensor that is `watched` and whose values enter a torch call."""

    def __init__(self, watched: Callable[[Tensor], bool]) -> None:
        super().__init__()
        self.watched = watched
        self.found: dict[int, Tensor] = {}
        self.floats_left_torch = False

    @classmethod
    def of(cls, network: nn.Module) -> "Uses":
        """Watches its parameters and buffers."""
        own = set(map(id, registered(network).values()))
        return cls(lambda tensor: id(tensor) in own)

    @classmethod
    def foreign_to(cls, *networks: nn.Module) -> "Uses":
        """Watches the parameters that none of `networks` registers."""
        own = {id(tensor) for network in networks for tensor in registered(network).values()}
        return cls(lambda tensor: isinstance(tensor, nn.Parameter) and id(tensor) not in own)

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        name = getattr(func, "__name__", "")
        if name in ("numpy", "__array__", "tolist"):
            self.floats_left_torch |= args[0].is_floating_point()
        is_property = name == "__get__" and not isinstance(result, Tensor)
        if not (is_property or isinstance(result, METADATA) or _READS_NO_VALUES.fullmatch(name)):
            read = args[:1] if name in _READS_ONLY_ITS_FIRST else (args, kwargs)
            self.found |= {id(t): t for t in tensors(read) if self.watched(t)}
        return result
