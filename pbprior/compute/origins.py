"""Where the values of a tensor came from, for code that builds or initialises a network."""

import re
from enum import IntEnum
from typing import Any
from weakref import WeakKeyDictionary

from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.module_tracker import ModuleTracker

from pbprior.compute.inputs import tensors

_READS_NO_VALUES = re.compile(r"new_\w+|\w+_like|(uniform|normal|random|fill|zero|copy)_")


class Origin(IntEnum):
    TORCH = 0
    """Its formulas and random generators, and single numbers."""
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

    def of(self, tensor: Any) -> Origin:
        if not isinstance(tensor, Tensor):
            return Origin.LISTED
        return self._found.get(_storage(tensor), Origin.OUTSIDE)

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        name, kwargs = func.overloadpacket.__name__, kwargs or {}
        read = (args[1:] if _READS_NO_VALUES.fullmatch(name) else args), kwargs | {"out": None}
        origin = max(map(self.of, tensors(read)), default=Origin.TORCH)
        origin = Origin.OUTSIDE if self._tracker.is_bw else origin
        result = func(*args, **kwargs)
        if name == "lift_fresh":
            origin = Origin.LISTED if result.numel() > 1 else Origin.TORCH
        elif name == "set_" or func.is_view:  # These only point at values.
            return result
        written = args[0] if result is None and args else result  # As in _foreach_add_.
        for tensor in tensors(written):
            storage = _storage(tensor)
            is_part = func._schema.is_mutable and not tensor.is_sparse
            is_part = is_part and tensor.numel() * tensor.element_size() < storage.nbytes()
            self._found[storage] = max(origin, self.of(tensor)) if is_part else origin
        return result


def _storage(tensor: Tensor) -> Any:
    return (tensor._values() if tensor.is_sparse else tensor).untyped_storage()
