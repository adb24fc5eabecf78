"""Which tensors a network holds and computes with, and where their values came from."""

import gc
import re
from collections.abc import Callable, Collection, Iterator
from enum import IntEnum
from types import FunctionType, ModuleType
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.module_tracker import ModuleTracker

from pbprior.base.tensors import tensors

_CHANNELS, _TYPED, _SHORTEST = 4, 32, 4


def is_constant(array: Any) -> bool:
    """For a buffer: is it a few numbers, such as the channels' means or a filter, or a formula?"""
    values = _without_repeats(array)
    # Higher whole numbers may be a choice among many columns.
    is_list = _is_typed(values) and (values.is_floating_point() or bool((values <= _TYPED).all()))
    return values.numel() <= _CHANNELS or is_list or _is_formula(values) or _is_offsets(values)


def is_untouched(parameter: Tensor) -> bool:
    """Is it typed numbers or a formula? A step of training would have left it neither."""
    return _is_typed(parameter) or (parameter.numel() > 1 and _is_formula(parameter))


def is_selection(array: Any) -> bool:
    """Is it a list of indices, or a mask of 0 and one other value?"""
    values = _without_repeats(array)
    is_list = values.dim() == 1 and not values.is_floating_point()
    return is_list or len(values[values != 0].unique()) <= 1


def _is_typed(values: Tensor) -> bool:
    """Is it a short list of numbers that have at most four digits?"""
    if values.numel() > _TYPED or values.is_complex():
        return False
    rounded = [float(f"{value:.4g}") for value in values.flatten().tolist()]
    return torch.equal(values.flatten(), values.new_tensor(rounded))


def _is_formula(array: Any) -> bool:
    """One value throughout, a mask or bias by distance, or positions and their encodings."""
    values = _without_repeats(array).double().nan_to_num(0, 1e30, -1e30)
    if values.numel() <= 1 or torch.equal(values, torch.arange(len(values)).double()):
        return True
    is_matrix = values.dim() > 1 and min(values.shape[-2:]) >= _SHORTEST - 1
    if is_matrix and torch.equal(values[..., 1:, 1:], values[..., :-1, :-1]):
        return True
    axes = (axis for axis, size in enumerate(values.shape) if size >= _SHORTEST)
    return any(_are_waves(values.movedim(axis, -1)) for axis in axes)


def _is_offsets(values: Tensor) -> bool:
    """Does it number the offsets between pairs of places, as attention over an image does?"""
    is_table = values.dtype == torch.long and values.dim() == 2 and len(set(values.shape)) == 1
    return is_table and len(values.diagonal().unique()) == 1


def _are_waves(lines: Tensor) -> bool:
    """Sinusoids, straight lines and geometric series all have x[i − 1] + x[i + 1] = a·x[i]."""
    middle, sides = lines[..., 1:-1], lines[..., :-2] + lines[..., 2:]
    a = (middle * sides).sum(-1, True) / middle.square().sum(-1, True).clamp(min=1e-300)
    # The rounding error of an angle in float32 grows with its position.
    rounding = 1e-6 * torch.arange(8, 8 + middle.size(-1)) * lines.abs().amax(-1, True)
    return bool(((sides - a * middle).abs() <= rounding).all())


def _without_repeats(array: Any) -> Tensor:
    values = (array if isinstance(array, Tensor) else torch.tensor(array.copy())).detach().cpu()
    values = torch.view_as_real(values) if values.is_complex() else values.to_dense()
    for axis in range(values.dim() if values.numel() else 0):
        if (values == values.narrow(axis, 0, 1)).all():
            values = values.narrow(axis, 0, 1)
    return values.squeeze()


_TAKES_ONLY_SHAPES = re.compile(r"new_\w+|\w+_like|(uniform|normal|random|fill|zero|copy)_")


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
        given = (args[1:] if _TAKES_ONLY_SHAPES.fullmatch(name) else args), kwargs | {"out": None}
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
