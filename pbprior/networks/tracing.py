"""Which tensors a network holds and computes with, and where their values came from."""

import gc
import re
from collections.abc import Callable, Collection, Iterable, Iterator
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

# What a network holds

_REGISTRIES = ("_modules", "_parameters", "_buffers")
_MOST_OBJECTS = 100_000


def registered(network: nn.Module) -> dict[str, Tensor]:
    """Its parameters and buffers."""
    return dict(network.named_parameters()) | dict(network.named_buffers())


def attributes(module: nn.Module) -> dict[str, Any]:
    """Its plain attributes: everything but its submodules, parameters and buffers."""
    return {name: value for name, value in vars(module).items() if name not in _REGISTRIES}


def plain_arrays(network: nn.Module) -> dict[str, Any]:
    """The tensors and arrays in plain attributes. Those in a list or a dict are numbered."""
    known = set(map(id, registered(network).values()))
    found = {}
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


# What it computes with

METADATA = (torch.dtype, torch.device, torch.Size)
_READS_NO_VALUES = re.compile(
    r"size|dim|numel|stride|data_ptr|__len__|is_(floating_point|contiguous|complex)|"
    r"new_(zeros|ones|empty|full|tensor)|\w+_like|_cudnn_rnn_flatten_weight"
)
_READS_ONLY_ITS_FIRST = ("to", "type_as", "expand_as", "view_as", "reshape_as")


class Uses(TorchFunctionMode):
    """Records, by id, each tensor that is `watched` and whose values enter a torch call."""

    def __init__(self, watched: Callable[[Tensor], bool]) -> None:
        super().__init__()
        self.watched = watched
        self.found: dict[int, Tensor] = {}
        self.floats_left_torch = False
        """Whether any floats, watched or not, were turned into a list or a NumPy array."""

    @classmethod
    def among(cls, watched: Iterable[Tensor]) -> "Uses":
        ids = set(map(id, watched))
        return cls(lambda tensor: id(tensor) in ids)

    @classmethod
    def of(cls, network: nn.Module) -> "Uses":
        """Watches its parameters and buffers."""
        return cls.among(registered(network).values())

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


# Where values came from

_IGNORES_FIRST_VALUES = re.compile(r"new_\w+|\w+_like|(uniform|normal|random|fill|zero|copy)_")


class Origin(IntEnum):
    """A result has the highest origin among its inputs."""

    TORCH = 0
    """Made by torch's formulas and random generators, or from a few typed numbers."""
    LISTED = 1
    """Made partly from a list or a NumPy array."""
    OUTSIDE = 2
    """Made partly from a file, a gradient, or a tensor that existed before."""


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
        origin = self._found.get(storage, Origin.OUTSIDE)
        if not storage.resizable():  # It is shared with NumPy, whose writes cannot be followed.
            return max(origin, Origin.LISTED)
        return origin

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        kwargs = kwargs or {}
        name = func.overloadpacket.__name__
        read_args = args[1:] if _IGNORES_FIRST_VALUES.fullmatch(name) else args
        read = {storage_of(x): x for x in tensors((read_args, kwargs | {"out": None}))}
        self.taken |= {storage: x for storage, x in read.items() if storage not in self._found}
        origin = max(map(self.of, read.values()), default=Origin.TORCH)
        if self._tracker.is_bw:  # A gradient means training.
            origin = Origin.OUTSIDE
        result = func(*args, **kwargs)
        if name == "lift_fresh":  # As in torch.tensor([…]).
            origin = Origin.TORCH if result.numel() <= 1 or is_untouched(result) else Origin.LISTED
        elif name == "set_" or func.is_view:  # These only point at values.
            return result
        written = args[0] if result is None and args else result  # As in _foreach_add_.
        for tensor in tensors(written):
            keeps_old_values = func._schema.is_mutable and _is_part_of_storage(tensor)
            highest = max(origin, self.of(tensor)) if keeps_old_values else origin
            self._found[storage_of(tensor)] = highest
        return result


def _is_part_of_storage(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and tensor.nbytes < storage_of(tensor).nbytes()


def storage_of(tensor: Tensor) -> Any:
    if tensor.layout != torch.strided:
        tensor = tensor._values() if tensor.is_sparse else tensor.values()
    return tensor.untyped_storage()


# Which values are too simple to have been learned

_MOST_CHANNELS = 4  # So many numbers may be anything, such as the means of an image's channels.
_MOST_TYPED = 32  # A list of round numbers up to this length may have been typed.
_SHORTEST_WAVE = 4  # Any three numbers lie on some wave.


def is_constant(array: Any) -> bool:
    """For a buffer: is it a few numbers, such as the channels' means or a filter, or a formula?"""
    values = _without_repeats(array)
    if values.numel() <= _MOST_CHANNELS:
        return True
    # Higher whole numbers may be a choice among many columns.
    if _is_typed(values) and (values.is_floating_point() or (values <= _MOST_TYPED).all()):
        return True
    return _is_formula(values) or _is_offsets(values)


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
    if values.numel() > _MOST_TYPED or values.is_complex():
        return False
    rounded = [float(f"{value:.4g}") for value in values.flatten().tolist()]
    return torch.equal(values.flatten(), values.new_tensor(rounded))


def _is_formula(array: Any) -> bool:
    """One value throughout, a mask or bias by distance, or positions and their encodings."""
    values = _without_repeats(array).double().nan_to_num(0, 1e30, -1e30)
    if values.numel() <= 1 or torch.equal(values, torch.arange(len(values)).double()):
        return True
    is_matrix = values.dim() > 1 and min(values.shape[-2:]) >= 3
    if is_matrix and torch.equal(values[..., 1:, 1:], values[..., :-1, :-1]):  # Equal diagonals.
        return True
    axes = (axis for axis, size in enumerate(values.shape) if size >= _SHORTEST_WAVE)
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
    """As a dense, real tensor, without the axes along which it is constant."""
    values = (array if isinstance(array, Tensor) else torch.tensor(array.copy())).detach().cpu()
    values = torch.view_as_real(values) if values.is_complex() else values.to_dense()
    for axis in range(values.dim() if values.numel() else 0):
        if (values == values.narrow(axis, 0, 1)).all():
            values = values.narrow(axis, 0, 1)
    return values.squeeze()
