"""Models as people write them, made into plain modules that can be copied and run."""

import copy
import inspect
import warnings
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from pbprior.base.devices import PLACED, Placing
from pbprior.base.tensors import example_like
from pbprior.bounds.fields import ERROR_FACTS, RiskFacts
from pbprior.networks import forward
from pbprior.networks.forward import ENDING, KEYS

T = TypeVar("T", bound=nn.Module)
_KEEPING_VALUES = ("Squeeze", "Unsqueeze", "View", "Select", "Reshape", "Clamp", "Clone", "ToCopy")


def prepared(model: nn.Module, inputs: dict[str, Any], risk: RiskFacts = ERROR_FACTS) -> nn.Module:
    """`model` itself if it needs nothing, and otherwise a changed copy. `inputs` is their spec.

    What this cannot mend is left for the checks to name.
    """
    network = model = _inner(model)
    with suppress(Exception):
        if _needs_changes(model):
            network = _unwrapped(copied(model))
            if _is_unbuilt(network):
                network.setup("fit")  # type: ignore[operator]
                network.configure_model()  # type: ignore[operator]
            if _has_other_floats(network):
                network.float()
            if _is_lazy(network):
                modes = {module: module.training for module in network.modules()}
                with torch.no_grad():
                    forward.output(network.eval(), example_like(inputs, rows=2))
                for module, training in modes.items():
                    module.training = training
        ending = partial(_ending, risk=risk)
        for mark, find in ((PLACED, _needs_placing), (KEYS, _keys), (ENDING, ending)):
            if value := find(network, inputs):
                network = copied(network) if network is model else network
                setattr(network, mark, value)
    return network


def copied(module: T) -> T:
    """`deepcopy` refuses a lazy buffer, and a tensor computed from weights, as in `weight_norm`."""
    lazy = filter(nn.parameter.is_lazy, module.buffers())
    made: dict[int, Any] = {id(b): nn.UninitializedBuffer() for b in lazy}
    return copy.deepcopy(module, made | {id(t): t.detach().clone() for t in _computed(module)})


def with_dense_gradients(network: nn.Module) -> nn.Module:
    """In place. Most optimisers cannot take sparse gradients, and the outputs are the same."""
    for module in network.modules():
        if isinstance(module, nn.Embedding | nn.EmbeddingBag):
            module.sparse = False
    return network


def _inner(module: nn.Module) -> nn.Module:
    while True:
        if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
            module = module.module
        elif isinstance(compiled := dict(module.named_children()).get("_orig_mod"), nn.Module):
            module = compiled
        else:
            return module


def _unwrapped(network: nn.Module) -> nn.Module:
    for name, child in list(network.named_children()):
        network.add_module(name, _unwrapped(_inner(child)))
    return network


def _needs_changes(network: nn.Module) -> bool:
    is_wrapped = any(_inner(module) is not module for module in network.modules())
    faults = _is_lazy, _is_unbuilt, _has_other_floats, _computed
    return is_wrapped or any(has(network) for has in faults)


def _is_unbuilt(network: nn.Module) -> bool:
    """Is it a LightningModule that makes its layers in a hook?"""
    return hasattr(network, "configure_model") and not list(network.parameters())


def _is_lazy(network: nn.Module) -> bool:
    return any(map(nn.parameter.is_lazy, (*network.parameters(), *network.buffers())))


def _has_other_floats(network: nn.Module) -> bool:
    return any(p.is_floating_point() and p.dtype != torch.float32 for p in network.parameters())


def _computed(network: Any) -> list[Tensor]:
    held = (value for module in network.modules() for value in vars(module).values())
    return [value for value in held if isinstance(value, Tensor) and not value.is_leaf]


def _needs_placing(network: nn.Module, inputs: dict[str, Any]) -> bool:
    trial, placing = copied(network).cpu().eval(), Placing(torch.device("cpu"))
    with suppress(Exception), torch.no_grad(), placing:  # It may reject made-up inputs.
        forward.output(trial, example_like(inputs, rows=2))
    return placing.was_needed


def _keys(network: nn.Module, inputs: dict[str, Any]) -> dict[str, str] | None:
    """Which key feeds each argument, if `forward` takes only some values of dict inputs."""
    if not (keys := list(inputs.get("dict", ()))):
        return None
    names = list(inspect.signature(network.forward).parameters)
    taken = {key: key for key in keys if key in names and hasattr(network, "training_step")}
    trial, batch = copied(network).cpu().eval(), example_like(inputs, rows=2)
    with suppress(Exception), torch.no_grad():
        forward.output(trial, batch)
        return None
    setattr(trial, KEYS, taken or dict(zip(names[:1], keys, strict=True)))
    with torch.no_grad():
        forward.output(trial, batch)
    return getattr(trial, KEYS)


def _ending(network: nn.Module, inputs: dict[str, Any], risk: RiskFacts) -> str | None:
    if risk["labels"] == "number":
        return "Number"
    trial = copied(network).cpu().eval().requires_grad_()
    with torch.enable_grad(), torch.random.fork_rng([]), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        scores = forward.scores_in(forward.output(trial, example_like(inputs, rows=2)))
    if risk["labels"] == "flags":
        return "Flags" if ends_in(scores, "Sigmoid") else None
    if scores.numel() == 2:
        return "Sigmoid" if ends_in(scores, "Sigmoid") else None
    ending = "Softmax" if risk["kind"] == "error" else "Probabilities"
    return ending if ends_in(scores, "Softmax") else None


def ends_in(scores: Tensor, operation: str) -> bool:
    step: Any = scores.grad_fn
    while step and step.name().startswith(_KEEPING_VALUES):
        step = step.next_functions[0][0]
    return bool(step) and step.name().startswith(operation)
