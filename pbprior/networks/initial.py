"""New initial values for a network's tensors, which do not depend on their present values."""

import inspect
import math
import re
from collections.abc import Mapping
from contextlib import suppress

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from pbprior.base.generators import seeded
from pbprior.base.seeds import derive
from pbprior.networks.preparing import copied
from pbprior.networks.remembering import init_args
from pbprior.networks.tracing import Origin, Origins, is_untouched, registered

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
