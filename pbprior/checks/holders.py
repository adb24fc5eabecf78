"""Which attribute of a network holds an object."""

import gc
from collections.abc import Collection, Iterator
from types import FunctionType, ModuleType
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from pbprior.compute.uses import registered

_REGISTRIES = ("_modules", "_parameters", "_buffers")
_MOST_OBJECTS = 100_000


def attributes(module: nn.Module) -> dict[str, Any]:
    """Its plain attributes: everything but its submodules, parameters and buffers."""
    return {name: value for name, value in vars(module).items() if name not in _REGISTRIES}


def plain_arrays(network: nn.Module) -> dict[str, Any]:
    """The tensors and arrays in plain attributes. Those in a list or a dict are numbered."""
    known, found = set(map(id, registered(network).values())), {}
    for prefix, module in network.named_modules():
        for attribute, value in attributes(module).items():
            for place, leaf in enumerate(tree_leaves(value)):
                is_numbers = isinstance(leaf, np.ndarray) and leaf.dtype.kind in "biuf"
                if is_numbers or (isinstance(leaf, Tensor) and id(leaf) not in known):
                    name = attribute if leaf is value else f"{attribute}[{place}]"
                    found[f"{prefix}.{name}".lstrip(".")] = leaf
    return found


def holders(network: nn.Module, targets: Collection[int]) -> Iterator[tuple[str, str]]:
    """The submodule and a description of each attribute that leads to one of these ids."""
    own = {id(module) for module in network.modules()}
    for name, module in network.named_modules():
        for attribute, value in attributes(module).items():
            if _leads_to(value, targets, seen=set(own)):
                is_hook = attribute.startswith("_") and attribute.endswith("hooks")
                yield name, "a hook" if is_hook else f"its attribute {attribute}"


def _leads_to(start: Any, targets: Collection[int], seen: set[int]) -> bool:
    waiting = [start]
    while waiting and len(seen) < _MOST_OBJECTS:
        value = waiting.pop()
        if id(value) in targets:
            return True
        if id(value) in seen or isinstance(value, type | ModuleType | Tensor):
            continue
        seen.add(id(value))
        if isinstance(value, FunctionType):  # Follow only the globals that it names.
            named = [value.__globals__.get(name) for name in value.__code__.co_names]
            waiting += [value.__closure__, value.__defaults__, *named]
        else:
            waiting += gc.get_referents(value)
    return False
