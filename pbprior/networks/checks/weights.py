"""Draws a model's weights anew, so that a run starts from nothing that could have been learned.

No experiment can tell whether weights were trained on the bound set. So without `pretrained`, each
tensor is replaced, or is seen to be a constant, or is refused. docs/python.md has the rules.
"""

import inspect
import math
import re
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from pbprior.base.generators import generator, seeded
from pbprior.base.seeds import derive
from pbprior.base.tensors import Inputs, tensors
from pbprior.networks.architectures import init_args, is_our_class
from pbprior.networks.checks.probes import Fault, outputs
from pbprior.networks.preparation import copied
from pbprior.networks.tracing import (
    Origin,
    Origins,
    Uses,
    is_constant,
    is_selection,
    is_untouched,
    plain_arrays,
    registered,
    storage_of,
)

Arrays = dict[str, Any]
"""Tensors and NumPy arrays, by their names in the network."""

_DECLARE = (
    "Or give pretrained=True, which keeps ALL the model's weights and declares that these examples "
    "shaped none of them. If you have trained it on these, build a new one first."
)
_FROZEN = "its {} is frozen, so it may be pretrained. Unfreeze it, or make it a buffer. " + _DECLARE
_UNKNOWN = (
    "{} may have been learned or fitted, and cannot be drawn anew. Compute or draw it with torch, "
    f"in a function that builds the model. {_DECLARE}"
)
_UNSTORED = (
    "{} is not in the state_dict, so the stored weights may not give the certified network. Store "
    "it with register_buffer. If your arguments fix it, pass a function that builds the model."
)
_NOT_HELD = (
    "a prediction takes {}, which may have been learned or fitted. Compute or draw them with "
    f"torch, in the model. {_DECLARE}"
)
# In a set of names, this stands for all the numbers that the network reads and does not hold.
_FOREIGN = "numbers from a global, a list or NumPy"
_MOST_FAULTS = 5
# Two independent draws may share this many distinct values, as signs and masks do.
_SHARED_BY_CHANCE = 4

# As torch, Hugging Face, timm and torchvision name them. The last two make buffers.
_INITIALISERS = (
    "reset_parameters",
    "_reset_parameters",
    "_init_weights",
    "init_weights",
    "init_non_persistent_buffers",
    "define_relative_position_index",
)
_GAINS = re.compile(r"(gain|gamma|scale|temperature|norm\w*\.weight|weight_g)\w*$", re.IGNORECASE)


def drawn_anew(
    network: nn.Module, read: set[str], seed: int, build: Callable[[], nn.Module] | None = None
) -> tuple[dict[str, Tensor], list[Fault]]:
    """New values by name, and the tensors that can be neither drawn anew nor kept.

    `read` is from `read_arrays`. What `build` makes by itself is kept. Without it, `network` is an
    instance of unknown history.
    """
    suspects = _held_arrays(network, read)
    shuffled: dict[str, Tensor] = {}
    if build:
        suspects, shuffled = _not_made_by(build, suspects, seed)
    else:
        suspects |= _collected_arrays(network)

    initial = _initial_values(network, seed) if suspects else {}
    values = {name: new for name, new in initial.items() if name in suspects}
    remaining = {
        name: array
        for name, array in suspects.items()
        if name not in values and _may_hold_a_fit(array, is_read=name in read)
    }
    if not build:
        values |= _constructed_buffers(network, remaining, seed)

    frozen = [
        name
        for name, parameter in network.named_parameters()
        if not parameter.requires_grad and not is_untouched(parameter)
    ]
    unknown = [name for name in remaining if name not in values]
    foreign = [name for name in read if name.endswith(_FOREIGN)]
    faults = _faults(frozen, _FROZEN) + _faults(unknown, _UNKNOWN)
    return values | shuffled, faults or _faults(foreign, _NOT_HELD)


@torch.no_grad()
def assign(network: nn.Module, values: Mapping[str, Tensor]) -> nn.Module:
    """Copies these values into the network in place, so that ties and optimisers still hold."""
    for name, tensor in registered(network).items():
        if name in values:
            tensor.copy_(values[name].to_sparse() if tensor.is_sparse else values[name])
            tensor.grad = None
    return network


def unstored_arrays(network: nn.Module, inputs: Inputs) -> list[Fault]:
    """For an instance: the arrays outside its `state_dict` that a new instance may not have."""
    stored = {id(tensor) for tensor in network.state_dict(keep_vars=True).values()}
    read = read_arrays(network, inputs)
    unstored = {
        name: array
        for name, array in _held_arrays(network, read).items()
        if name in read and id(array) not in stored and not is_constant(array)
    }
    if not unstored:
        return []
    remade = _constructed_buffers(network, unstored, seed=0) | _initial_values(network, seed=0)
    lost = [
        name
        for name, array in unstored.items()
        if name not in remade or not torch.equal(remade[name], array.cpu())
    ]
    return _faults(lost, _UNSTORED)


def _faults(names: Iterable[str], problem: str) -> list[Fault]:
    faults = []
    for name in islice(names, _MOST_FAULTS):
        submodule, _, attribute = name.rpartition(".")
        faults.append((submodule, problem.format(attribute)))
    return faults


# Which arrays may have been learned


def read_arrays(network: nn.Module, inputs: Inputs) -> set[str]:
    """The names of the tensors and arrays that a prediction may read, and perhaps `_FOREIGN`."""
    trial = copied(network).cpu().eval()
    held = registered(trial) | plain_arrays(trial)
    storages = {name: storage_of(x) for name, x in held.items() if isinstance(x, Tensor)}
    try:
        with Origins() as origins, Uses.among([]) as uses:
            outputs(trial, inputs)
    except Exception:  # Another check names a network that does not run.
        return set(held)

    read = {name for name, storage in storages.items() if storage in origins.taken}
    known = {*storages.values(), *map(storage_of, tensors(inputs))}
    others = [x for storage, x in origins.taken.items() if storage not in known]
    others = [x for x in others if not is_constant(x)]
    if others:
        # They may come from any of the NumPy arrays that the network holds.
        read |= held.keys() - storages.keys()
        # Even a selection may be another model's answers, once floats have left torch.
        if uses.floats_left_torch or not all(map(is_selection, others)):
            read.add(_FOREIGN)
    return read


def _held_arrays(network: nn.Module, read: set[str]) -> Arrays:
    """Its parameters and buffers, and the arrays in plain attributes that are read.

    Our own fixed filters are left out, and so are lazy tensors, which have no values yet.
    """
    plain = {name: array for name, array in plain_arrays(network).items() if name in read}
    held = {}
    for name, array in (registered(network) | plain).items():
        owner = network.get_submodule(name.rpartition(".")[0])
        is_our_filter = is_our_class(owner) and not isinstance(array, nn.Parameter)
        if not is_our_filter and not nn.parameter.is_lazy(array):
            held[name] = array
    return held


def _collected_arrays(network: nn.Module) -> Arrays:
    """Batches or weights that a LightningModule may have put in a list during an earlier fit."""
    if not hasattr(network, "training_step"):
        return {}
    collected = {}
    for name, array in plain_arrays(network).items():
        is_in_own_list = name.endswith("]") and "." not in name
        is_lightnings = name.startswith(("_example_input_array", "_hparams"))
        if is_in_own_list and not is_lightnings and array.ndim > 1:
            collected[name] = array
    return collected


def _may_hold_a_fit(array: Any, is_read: bool) -> bool:
    """For an array that no initialiser makes. Frozen parameters are refused separately."""
    if isinstance(array, nn.Parameter) or is_constant(array):
        return False
    return is_read or array.ndim > 1  # A vector that only training reads weights the classes.


def _not_made_by(
    build: Callable[[], nn.Module], arrays: Arrays, seed: int
) -> tuple[Arrays, dict[str, Tensor]]:
    """Sorts out the arrays that `build` does not make with torch.

    It returns those that are loaded, copied or fitted, and new values for those that come through
    NumPy and change with the seed. Such an array may be a draw or a fit, so it is shuffled.
    `build` must use another seed than `arrays` had.
    """
    with seeded(0), Origins() as origins:
        twin = build()
    twins = registered(twin) | plain_arrays(twin)
    loaded, shuffled = {}, {}
    for name, array in arrays.items():
        origin = origins.of(twins[name]) if name in twins else Origin.OUTSIDE
        if origin == Origin.LISTED and _look_independent(array, twins[name]):
            shuffled[name] = _shuffled(_dense(array), generator(seed, "shuffled", name))
        elif origin != Origin.TORCH:
            loaded[name] = array
    return loaded, shuffled


def _look_independent(array: Any, other: Any) -> bool:
    mine, theirs = _dense(array), _dense(other)
    if mine.shape != theirs.shape or torch.equal(mine, theirs) or mine.is_complex():
        return False
    return len(mine[mine == theirs].unique()) <= _SHARED_BY_CHANCE


def _dense(array: Any) -> Tensor:
    return torch.as_tensor(array).detach().cpu().to_dense()


# New values, which do not depend on the present ones


def _initial_values(network: nn.Module, seed: int) -> dict[str, Tensor]:
    """Every trainable parameter, and those buffers that the network's own methods make anew."""
    old = registered(network)
    scratch = copied(network).cpu()
    values = {}
    with seeded(derive(seed, "initial weights")), torch.no_grad():
        with Origins() as origins:
            scratch.apply(_initialise).apply(_restart_spectral_norm)
        for name, new in registered(scratch).items():
            if name not in old or nn.parameter.is_lazy(new):
                continue
            if origins.of(new) == Origin.TORCH and new.shape == old[name].shape:
                values[name] = new.detach()
        for name, parameter in network.named_parameters():
            if not parameter.requires_grad:
                values.pop(name, None)
            elif name not in values and not nn.parameter.is_lazy(parameter):
                values[name] = _default_value(name, parameter.detach().cpu())
    return values


def _initialise(module: nn.Module) -> None:
    """Tries every way to initialise a module whose submodules are done.

    Errors are ignored, since `_initial_values` keeps only what owes nothing to the old values.
    """
    for name in _INITIALISERS:
        with suppress(Exception):
            method = getattr(module, name)
            if any(p.default is p.empty for p in inspect.signature(method).parameters.values()):
                module.apply(method)  # It takes each submodule in turn.
            else:
                method()
    with suppress(Exception):
        if arguments := init_args(module):  # A built-in network, perhaps with a layer replaced.
            shapes = {name: values.shape for name, values in module.named_parameters()}
            new = type(module)(**arguments).named_parameters()
            assign(module, {name: x for name, x in new if x.shape == shapes.get(name)})
    if parametrize.is_parametrized(module):
        with suppress(Exception):
            for name in module.parametrizations:  # type: ignore[union-attr]
                shape = getattr(module, name).shape
                if len(shape) > 1:
                    setattr(module, name, _normal_noise(shape))


def _restart_spectral_norm(module: nn.Module) -> None:
    """Its power iteration's vectors have followed the old weights."""
    for name, buffer in module.named_buffers(recurse=False):
        is_spectral = type(module).__name__ == "_SpectralNorm"
        if name.endswith(("_u", "_v")) and (is_spectral or hasattr(module, f"{name[:-2]}_orig")):
            buffer.copy_(nn.functional.normalize(torch.randn(buffer.shape), dim=0))


def _default_value(name: str, old: Tensor) -> Tensor:
    """For a parameter that no method initialises."""
    if is_untouched(old):
        return old.clone()
    is_gain = old.numel() == 1 or (old.squeeze().dim() == 1 and _GAINS.search(name))
    return torch.ones_like(old) if is_gain else _normal_noise(old.shape)


def _normal_noise(shape: torch.Size) -> Tensor:
    """Scaled by the longer side, since either may be the input's."""
    first = next((size for size in shape if size > 1), 1)
    return torch.randn(shape) / math.sqrt(max(first, shape.numel() // first))


def _constructed_buffers(network: nn.Module, wanted: Arrays, seed: int) -> dict[str, Tensor]:
    """Those of the wanted buffers that a constructor without arguments computes or draws."""
    found: dict[str, Tensor] = {}
    for path, module in network.named_modules():
        prefix = f"{path}." if path else ""
        names = [name for name in wanted if name.startswith(prefix) and name not in found]
        if not names:
            continue
        # It is the user's own code, and may need arguments.
        with suppress(Exception), seeded(derive(seed, "initial buffers", prefix)):
            with Origins() as origins:
                first, second = type(module)(), type(module)()
            for name in names:
                new = first.get_buffer(name.removeprefix(prefix)).cpu()
                other = second.get_buffer(name.removeprefix(prefix)).cpu()
                old = wanted[name].cpu()
                # A fixed value that differs from the old one shows that the original had arguments.
                is_same_or_random = torch.equal(new, old) or not torch.equal(new, other)
                if origins.of(new) == Origin.TORCH and new.shape == old.shape and is_same_or_random:
                    found[name] = new
    return found


def _shuffled(values: Tensor, stream: torch.Generator) -> Tensor:
    """Along each axis. A fit is lost, and independent or orthogonal draws stay as likely."""
    for axis, size in enumerate(values.shape):
        values = values.index_select(axis, torch.randperm(size, generator=stream))
    return values
