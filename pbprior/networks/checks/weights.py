"""Without `pretrained`, a run starts from no weights that could have been learned."""

import inspect
import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from pbprior.base.generators import generator, seeded
from pbprior.base.seeds import derive
from pbprior.base.tensors import Inputs, tensors
from pbprior.networks.architectures import init_args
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
_FOREIGN = "numbers from a global, a list or NumPy"
_NOT_HELD = (
    "a prediction takes {}, which may have been learned or fitted. Compute or draw them with "
    f"torch, in the model. {_DECLARE}"
)
_MOST_LISTED, _BY_CHANCE = 5, 4


def drawn_anew(
    network: nn.Module, read: set[str], seed: int, build: Callable[[], nn.Module] | None = None
) -> tuple[dict[str, Tensor], list[Fault]]:
    """New values by name, and the tensors that can be neither drawn anew nor kept.

    `read` is from `read_arrays`. What `build` makes by itself is kept. Without it, `network` is an
    instance of unknown history.
    """
    arrays = _arrays(network, read)
    frozen = [
        name
        for name, values in network.named_parameters()
        if not (values.requires_grad or is_untouched(values))
    ]
    mixed: dict[str, Tensor] = {}
    if build:
        arrays, mixed = _taken_in(arrays, build, seed)
    else:
        arrays |= _memories(network)
    values = initial_values(network, seed) if arrays else {}
    values = {name: new for name, new in values.items() if name in arrays}
    left = {
        name: array
        for name, array in arrays.items()
        if not (name in values or isinstance(array, nn.Parameter) or is_constant(array))
        if name in read or array.ndim > 1  # A vector that only training reads weights the classes.
    }
    values |= {} if build else remade(network, left, seed)
    unknown = [name for name in left if name not in values]
    faults = [*_faults(frozen, _FROZEN), *_faults(unknown, _UNKNOWN)]
    foreign = (name for name in read if name.endswith(_FOREIGN))
    return values | mixed, faults or list(_faults(foreign, _NOT_HELD))


def unstored(network: nn.Module, inputs: Inputs) -> Iterator[Fault]:
    """For an instance: the arrays outside its `state_dict` that a new instance may not have."""
    stored = {id(tensor) for tensor in network.state_dict(keep_vars=True).values()}
    read = read_arrays(network, inputs)
    left = {
        name: array
        for name, array in _arrays(network, read).items()
        if name in read and id(array) not in stored and not is_constant(array)
    }
    again = remade(network, left, 0) | initial_values(network, 0) if left else {}
    names = (n for n, x in left.items() if not (n in again and torch.equal(again[n], x.cpu())))
    return _faults(names, _UNSTORED)


def read_arrays(network: nn.Module, inputs: Inputs) -> set[str]:
    """The tensors and arrays that a prediction may read. `_FOREIGN` stands for those not held."""
    trial = copied(network).cpu().eval()
    held = registered(trial) | plain_arrays(trial)
    places = {n: storage_of(x) for n, x in held.items() if isinstance(x, Tensor)}
    try:
        with Origins() as origins, Uses(lambda _: False) as uses:
            outputs(trial, inputs)
    except Exception:  # Another check names a network that does not run.
        return set(held)
    known = {*places.values(), *map(storage_of, tensors(inputs))}
    others = [x for place, x in origins.taken.items() if place not in known and not is_constant(x)]
    # Which of NumPy's arrays the others came from cannot be seen.
    read = {n for n in held if (places[n] in origins.taken if n in places else others)}
    # What comes back after floats have left torch may be another model's answers.
    is_plain = all(is_selection(x) and not uses.floats_left_torch for x in others)
    return read if is_plain else read | {_FOREIGN}


def _arrays(network: nn.Module, read: set[str]) -> dict[str, Any]:
    """Parameters, buffers and those arrays, without our own filters."""
    found = registered(network) | {n: x for n, x in plain_arrays(network).items() if n in read}

    def is_exempt(name: str) -> bool:
        owner = network.get_submodule(name.rpartition(".")[0])
        is_ours = type(owner).__module__.startswith("pbprior.networks.")
        is_filter = is_ours and not isinstance(found[name], nn.Parameter)
        return is_filter or nn.parameter.is_lazy(found[name])

    return {name: array for name, array in found.items() if not is_exempt(name)}


def _memories(network: nn.Module) -> dict[str, Any]:
    """Batches or weights that a LightningModule may have collected in an earlier fit."""
    return {
        name: array
        for name, array in (
            plain_arrays(network) if hasattr(network, "training_step") else {}
        ).items()
        if name.endswith("]") and array.ndim > 1 and "." not in name
        if not name.startswith(("_example_input_array", "_hparams"))
    }


def _taken_in(
    arrays: dict[str, Any], build: Callable[[], nn.Module], seed: int
) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Those that `build` loads, copies or fits, and in a new order those that NumPy may have drawn.

    These change with the seed, so `build` must use another than `arrays` had. But a fit does too.
    """
    with seeded(0), Origins() as origins:
        twin = build()
    others, taken, mixed = registered(twin) | plain_arrays(twin), {}, {}
    for name, array in arrays.items():
        origin = origins.of(others[name]) if name in others else Origin.OUTSIDE
        if origin == Origin.LISTED and _is_random(array, others[name]):
            mixed[name] = shuffled(_dense(array), generator(seed, "shuffled", name))
        elif origin != Origin.TORCH:
            taken[name] = array
    return taken, mixed


def _is_random(array: Any, other: Any) -> bool:
    mine, theirs = _dense(array), _dense(other)
    if mine.shape != theirs.shape or torch.equal(mine, theirs) or mine.is_complex():
        return False
    return len(mine[mine == theirs].unique()) <= _BY_CHANCE


def _dense(array: Any) -> Tensor:
    return torch.as_tensor(array).detach().cpu().to_dense()


def _faults(names: Iterable[str], problem: str) -> Iterator[Fault]:
    for name in list(names)[:_MOST_LISTED]:
        owner, _, own = name.rpartition(".")
        yield owner, problem.format(own)


# As torch, Hugging Face, timm and torchvision name them. One that takes a module gets each in turn.
_INITIALISERS = ("reset_parameters", "_reset_parameters", "_init_weights", "init_weights")
_FOR_BUFFERS = ("init_non_persistent_buffers", "define_relative_position_index")
_GAINS = re.compile(r"(gain|gamma|scale|temperature|norm\w*\.weight|weight_g)\w*$", re.IGNORECASE)


def initial_values(network: nn.Module, seed: int) -> dict[str, Tensor]:
    """Every trainable parameter, and those buffers that the network's own code can make anew."""
    old, scratch = registered(network), copied(network).cpu()
    with seeded(derive(seed, "initial weights")), torch.no_grad():
        with Origins() as origins:
            scratch.apply(_initialise).apply(_restart_spectral_norm)
        values = {
            name: new.detach()
            for name, new in registered(scratch).items()
            if name in old and not nn.parameter.is_lazy(new)
            if origins.of(new) == Origin.TORCH and new.shape == old[name].shape
        }
        for name, parameter in network.named_parameters():
            if not parameter.requires_grad:
                values.pop(name, None)
            elif name not in values and not nn.parameter.is_lazy(parameter):
                values[name] = _bare(name, parameter.detach().cpu())
    return values


def remade(network: nn.Module, wanted: Mapping[str, Tensor], seed: int) -> dict[str, Tensor]:
    """Those of these buffers that a constructor without arguments computes or draws."""
    found: dict[str, Tensor] = {}
    for prefix, module in network.named_modules():
        prefix += "." * bool(prefix)
        names = [name for name in wanted if name.startswith(prefix) and name not in found]
        # It is the user's own code, and may need arguments.
        with suppress(Exception), seeded(derive(seed, "initial buffers", prefix)):
            with Origins() as origins:
                twins = [type(module)() for _ in range(2 * bool(names))]
            for name in names:
                new, other = (twin.get_buffer(name.removeprefix(prefix)).cpu() for twin in twins)
                old = wanted[name].cpu()
                is_alike = torch.equal(new, old) or not torch.equal(new, other)
                if origins.of(new) == Origin.TORCH and new.shape == old.shape and is_alike:
                    found[name] = new
    return found


def shuffled(values: Tensor, stream: torch.Generator) -> Tensor:
    """Along each axis. A fit is lost, and independent or orthogonal draws stay as likely."""
    for axis, size in enumerate(values.shape):
        values = values.index_select(axis, torch.randperm(size, generator=stream))
    return values


@torch.no_grad()
def assign(network: nn.Module, values: Mapping[str, Tensor]) -> nn.Module:
    """In place, so that ties and optimisers still hold."""
    for name, tensor in registered(network).items():
        if name in values:
            tensor.copy_(values[name].to_sparse() if tensor.is_sparse else values[name])
            tensor.grad = None
    return network


def _initialise(module: nn.Module) -> None:
    """Its submodules are done. What fails here, or reads old values, is not used."""
    for name in (*_INITIALISERS, *_FOR_BUFFERS):
        with suppress(Exception):
            method = getattr(module, name)
            takes = inspect.signature(method).parameters.values()
            module.apply(method) if any(p.default is p.empty for p in takes) else method()
    with suppress(Exception):
        if arguments := init_args(module):  # One of ours, perhaps with a layer replaced.
            shapes = {name: values.shape for name, values in module.named_parameters()}
            new = type(module)(**arguments).named_parameters()
            assign(module, {name: x for name, x in new if x.shape == shapes.get(name)})
    with suppress(Exception):
        for name in module.parametrizations if parametrize.is_parametrized(module) else ():  # type: ignore[union-attr]
            if (shape := getattr(module, name).shape)[1:]:
                setattr(module, name, _random(shape))


def _restart_spectral_norm(module: nn.Module) -> None:
    for name, buffer in module.named_buffers(recurse=False):
        is_spectral = type(module).__name__ == "_SpectralNorm"
        if name.endswith(("_u", "_v")) and (is_spectral or hasattr(module, f"{name[:-2]}_orig")):
            buffer.copy_(nn.functional.normalize(torch.randn(buffer.shape), dim=0))


def _bare(name: str, old: Tensor) -> Tensor:
    """For a parameter that no method initialises."""
    if is_untouched(old):
        return old.clone()
    is_gain = old.numel() == 1 or (old.squeeze().dim() == 1 and _GAINS.search(name))
    return torch.ones_like(old) if is_gain else _random(old.shape)


def _random(shape: torch.Size) -> Tensor:
    """Scaled by the longer side, since either may be the input's."""
    first = next((size for size in shape if size > 1), 1)
    return torch.randn(shape) / math.sqrt(max(first, shape.numel() // first))
