"""Where the values of a tensor came from, for code that builds, initialises or runs a network."""

import re
from enum import IntEnum
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.module_tracker import ModuleTracker

from pbprior.compute.constants import is_untouched
from pbprior.compute.inputs import tensors

_READS_NO_VALUES = re.compile(r"new_\w+|\w+_like|(uniform|normal|random|fill|zero|copy)_")


class Origin(IntEnum):
    TORCH = 0
    """Its formulas and random generators, and a few typed numbers."""
    LISTED = 1
    """A list or a NumPy array too."""
    OUTSIDE = 2
    """A file, a gradient, or a tensor that existed before."""


class Origins(TorchDispatchMode):
    """Follows values through every operation. What it did not see being made is from outside."""

    def __init__(self) -> None:
        super().__init__()
        self._tracker = ModuleTracker()
        self._found: WeakKeyDictionary[Any, Origin] = WeakKeyDictionary()
        self.taken: dict[Any, Tensor] = {}
        """By storage, the tensors that were read and that torch did not make here."""

    def of(self, tensor: Any) -> Origin:
        if not isinstance(tensor, Tensor):
            return Origin.LISTED
        storage = storage_of(tensor)
        is_shared = not storage.resizable()  # With NumPy, whose writes cannot be followed.
        return max(self._found.get(storage, Origin.OUTSIDE), Origin(is_shared))

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        name, kwargs = func.overloadpacket.__name__, kwargs or {}
        given = (args[1:] if _READS_NO_VALUES.fullmatch(name) else args), kwargs | {"out": None}
        read = {storage_of(tensor): tensor for tensor in tensors(given)}
        self.taken |= {storage: x for storage, x in read.items() if storage not in self._found}
        origin = max(map(self.of, read.values()), default=Origin.TORCH)
        origin = Origin.OUTSIDE if self._tracker.is_bw else origin
        result = func(*args, **kwargs)
        if name == "lift_fresh":
            origin = Origin.TORCH if result.numel() <= 1 or is_untouched(result) else Origin.LISTED
        elif name == "set_" or func.is_view:  # These only point at values.
            return result
        written = args[0] if result is None and args else result  # As in _foreach_add_.
        for tensor in tensors(written):
            storage = storage_of(tensor)
            is_part = func._schema.is_mutable and tensor.layout == torch.strided
            is_part = is_part and tensor.numel() * tensor.element_size() < storage.nbytes()
            self._found[storage] = max(origin, self.of(tensor)) if is_part else origin
        return result


def storage_of(tensor: Tensor) -> Any:
    if tensor.layout != torch.strided:
        tensor = tensor._values() if tensor.is_sparse else tensor.values()
    return tensor.untyped_storage()
