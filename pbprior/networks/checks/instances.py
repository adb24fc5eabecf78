"""Does a new instance, given the stored tensors, compute what was certified?"""

import copy
import inspect
from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn

from pbprior.base.generators import seeded
from pbprior.base.tensors import Inputs, each, split
from pbprior.networks import forward
from pbprior.networks.checks.probing import Fault, close, outputs, perturbed_copy
from pbprior.networks.preparing import copied
from pbprior.networks.tracing import attributes

Build = Callable[[int], nn.Module]
"""Builds a new instance from a seed."""


def faults(original: nn.Module, inputs: Inputs, build: Build | None) -> Iterator[Fault]:
    """Two new instances with the same `state_dict` must agree.

    Without `build`, only modules whose constructors need no arguments can be made again.
    """
    loaded = perturbed_copy(original).cpu()
    twins = []
    for seed in (1, 2):
        with seeded(seed):
            twin = build(seed) if build else original
            if twin is original:  # `build` may return the same model each time.
                twin = _renewed(copy.deepcopy(original))
        # A copy, since a constructor may take in a module that the user still holds.
        twins.append(copy.deepcopy(twin).cpu().eval())
        twins[-1].load_state_dict(loaded.state_dict())
    try:
        first, second = (outputs(twin, inputs) for twin in twins)
    except Exception:
        if build:
            raise
        return  # Its default arguments do not suit these inputs, so it had others.
    if not close(first, second, 1e-5):
        problem = (
            "{} differs from one instance to the next and is not in the state_dict, so the stored "
            "weights would not give the certified network. Store it with register_buffer. If "
            "your arguments fix it, pass a function that builds the model."
        )
        yield from ((name, problem.format(what)) for name, what in _differences(*twins))


def _renewed(module: nn.Module) -> nn.Module:
    """Rebuilds each module that needs no arguments."""
    if not type(module).__module__.startswith("torch."):
        try:
            inspect.signature(type(module)).bind()
            new = copied(type(module)())
            vars(new).update({k: v for k, v in vars(module).items() if k.startswith("_pbprior")})
            new.load_state_dict(module.state_dict())
            # Defaults that always give other layers show that the original had arguments.
            if repr(new) == repr(module) or any(
                repr(type(module)()) != repr(new) for _ in range(8)
            ):
                return new
        except Exception:  # It needs arguments, or other ones than the defaults.
            pass
    for key, child in list(module.named_children()):
        module.add_module(key, _renewed(child))
    return module


def _differences(first: nn.Module, second: nn.Module) -> list[tuple[str, str]]:
    def values(module: nn.Module) -> dict[str, str]:
        both = attributes(module) | dict(module.named_buffers(recurse=False))
        texts = {n: repr(v.tolist() if isinstance(v, Tensor) else v) for n, v in both.items()}
        return {name: text for name, text in texts.items() if " at 0x" not in text}

    found = [
        (name, f"its attribute {attribute}")
        for (name, one), other in zip(first.named_modules(), second.modules(), strict=False)
        for attribute, _ in sorted(values(one).items() - values(other).items())
    ]
    return found or [("", "some of its state")]


def switches(original: nn.Module, inputs: Inputs) -> Iterator[Fault]:
    """A plain call in eval mode, under torch's present options, must give what is certified."""
    if torch.backends.mha.get_fastpath_enabled() and needs_unfused(original, inputs):
        problem = (
            "in eval mode, torch's fused attention changes the outputs. Give a TransformerEncoder "
            "enable_nested_tensor=False, and masks as booleans. Or call "
            "torch.backends.mha.set_fastpath_enabled(False), now and wherever you predict."
        )
        layers = nn.TransformerEncoder | nn.TransformerEncoderLayer | nn.MultiheadAttention
        yield next(n for n, m in original.named_modules() if isinstance(m, layers)), problem
    if not _is_same(original, inputs, fused=False, gradients=True):
        yield "", "its outputs change when gradients are enabled. Branch on self.training instead."


def needs_unfused(network: nn.Module, inputs: Inputs) -> bool:
    attends = any(isinstance(module, nn.MultiheadAttention) for module in network.modules())
    return attends and not _is_same(network, inputs, fused=True, gradients=False)


def _is_same(original: nn.Module, inputs: Inputs, fused: bool, gradients: bool) -> bool:
    network = perturbed_copy(original).cpu()
    for batch in (inputs, *split(inputs, 1)[:3]):
        try:
            with torch.set_grad_enabled(gradients):
                found = forward.logits(network, each(Tensor.clone, batch), fused=fused)
        except Exception:  # The fused kernels reject some inputs, and then give no wrong answer.
            continue
        if not close(outputs(network, batch), found):
            return False
    return True
