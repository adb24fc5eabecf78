"""Does a new instance, given the stored tensors, compute what was certified?"""

import copy
import inspect
from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn

from pbprior.base.notes import caveat
from pbprior.checks.copies import unregistered_arrays
from pbprior.checks.holders import attributes, holders
from pbprior.checks.probing import Fault, close, outputs, perturbed_copy
from pbprior.compute import forward
from pbprior.compute.generators import seeded
from pbprior.compute.inputs import Inputs, each, split
from pbprior.compute.uses import Uses
from pbprior.networks.preparing import copied

Build = Callable[[int], nn.Module]
"""Builds a new instance from a seed."""


def faults(original: nn.Module, inputs: Inputs, build: Build | None) -> Iterator[Fault]:
    """Two new instances with the same `state_dict` must agree.

    Without `build`, only modules whose constructors need no arguments can be made again. The
    others get a warning if they hold arrays that are not stored.
    """
    loaded = perturbed_copy(original).cpu()
    old: list[str] = []
    twins = []
    for seed in (1, 2):
        with seeded(seed):
            twin = build(seed) if build else original
            if twin is original:  # `build` may return the same model each time.
                twin = _renewed(copy.deepcopy(original), "", old)
        # A copy, since a constructor may take in a module that the user still holds.
        twins.append(copy.deepcopy(twin).cpu().eval())
        twins[-1].load_state_dict(loaded.state_dict())
    try:
        first, second = (outputs(twin, inputs) for twin in twins)
        agree, like_ours = close(first, second, 1e-5), close(first, outputs(loaded, inputs))
    except Exception as error:  # Its default arguments may not suit these inputs.
        agree, like_ours = True, False
        caveat(
            f"A new instance of the network fails ({error!r}), so pbprior cannot check that the "
            "stored weights define it. Pass a function that builds the model with your arguments."
        )
    if not like_ours:  # The original had other arguments, so the new instances prove nothing.
        old = [name for name, _ in original.named_modules()]
    if not agree:
        problem = (
            "{} differs from one instance to the next and is not in the state_dict, so the stored "
            "weights would not give the certified network. Store it with register_buffer. If "
            "your arguments fix it, pass a function that builds the model."
        )
        yield from ((name, problem.format(what)) for name, what in _differences(*twins))
    elif unstored := [place for name, place in _unstored(loaded, inputs) if name in old]:
        caveat(
            f"The network's state_dict lacks {', '.join(unstored[:5])}. The bound holds only for "
            "an instance that has the same values there. If they are random or fitted, store them "
            "with register_buffer."
        )


def _renewed(module: nn.Module, name: str, old: list[str]) -> nn.Module:
    """Rebuilds each module that needs no arguments, and lists the others' names in `old`."""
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
    old.append(name)
    for key, child in list(module.named_children()):
        module.add_module(key, _renewed(child, f"{name}.{key}".lstrip("."), old))
    return module


def _unstored(network: nn.Module, inputs: Inputs) -> Iterator[tuple[str, str]]:
    """Each array in use outside the `state_dict`: its submodule's name, and its own full name."""
    stored, arrays = network.state_dict(), unregistered_arrays(network)
    buffers = {
        id(buffer): place
        for place, buffer in network.named_buffers()
        # Positions 0, 1, 2, … are neither random nor fitted.
        if place not in stored and buffer.flatten().tolist() != list(range(max(buffer.numel(), 2)))
    }
    with Uses(lambda tensor: id(tensor) in arrays or id(tensor) in buffers) as uses:
        outputs(network, inputs)
    yield from ((p.rpartition(".")[0], p) for key, p in buffers.items() if key in uses.found)
    used = {key for key, x in arrays.items() if key in uses.found or not isinstance(x, Tensor)}
    for name, what in holders(network, used):
        if what.startswith("its attribute"):
            yield name, f"{name}.{what.split()[-1]}".lstrip(".")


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


def note_switches(original: nn.Module, inputs: Inputs) -> None:
    """Warns if a plain call in eval mode, with torch's defaults, is not what is certified."""
    network = perturbed_copy(original).cpu()
    batches = [inputs, *split(inputs, 1)[:3]]

    def same(fused: bool, gradients: bool) -> bool:
        try:
            for batch in batches:
                with torch.set_grad_enabled(gradients):
                    found = forward.logits(network, each(Tensor.clone, batch), fused=fused)
                if not close(outputs(network, batch), found):
                    return False
        except Exception:  # The fused kernels reject some inputs.
            return False
        return True

    attends = any(isinstance(module, nn.MultiheadAttention) for module in network.modules())
    if attends and not same(fused=True, gradients=False):
        caveat(
            "In eval mode, torch's fused attention changes this network's outputs. Call "
            "torch.backends.mha.set_fastpath_enabled(False) before you predict with its class, or "
            "the bound does not hold. pbprior predict and model.pt2 need no such step."
        )
    if not same(fused=False, gradients=True):
        caveat(
            "This network's outputs change when gradients are enabled. Predict inside "
            "torch.no_grad(), or the bound does not hold."
        )
