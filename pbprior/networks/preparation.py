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
# Operations that may follow a final Sigmoid or Softmax, by the names of their gradient functions.
_KEEPING_VALUES = ("Squeeze", "Unsqueeze", "View", "Select", "Reshape", "Clamp", "Clone", "ToCopy")


def prepared(model: nn.Module, inputs: dict[str, Any], risk: RiskFacts = ERROR_FACTS) -> nn.Module:
    """`model` itself if it needs nothing, and otherwise a changed copy. `inputs` is their spec.

    The copy is unwrapped, built and in float32, and has the marks that `forward` reads. What this
    cannot mend is left for the checks to name.
    """
    model = _inner(model)
    network = model
    # Each mark is found by running the network with the earlier ones.
    finders = {PLACED: _needs_placing, KEYS: _keys, ENDING: partial(_ending, risk=risk)}
    with suppress(Exception):
        if _needs_changes(model):
            network = _unwrapped(copied(model))
            _finish_building(network, inputs)
        for mark, find in finders.items():
            if value := find(network, inputs):  # type: ignore[operator]
                if network is model:
                    network = copied(model)
                setattr(network, mark, value)
    return network


def copied(module: T) -> T:
    """`deepcopy` refuses a lazy buffer, and a tensor computed from weights, as in `weight_norm`."""
    memo: dict[int, Any] = {id(tensor): tensor.detach().clone() for tensor in _computed(module)}
    for buffer in module.buffers():
        if nn.parameter.is_lazy(buffer):
            memo[id(buffer)] = nn.UninitializedBuffer()
    return copy.deepcopy(module, memo)


def with_dense_gradients(network: nn.Module) -> nn.Module:
    """In place. Most optimisers cannot take sparse gradients, and the outputs are the same."""
    for module in network.modules():
        if isinstance(module, nn.Embedding | nn.EmbeddingBag):
            module.sparse = False
    return network


def _inner(module: nn.Module) -> nn.Module:
    """Without the wrappers of DataParallel and torch.compile."""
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
    return (
        any(_inner(module) is not module for module in network.modules())
        or _is_lazy(network)
        or _is_unbuilt(network)
        or _has_other_floats(network)
        or bool(_computed(network))
    )


def _finish_building(network: Any, inputs: dict[str, Any]) -> None:
    if _is_unbuilt(network):
        network.setup("fit")
        network.configure_model()
    if _has_other_floats(network):
        network.float()
    if _is_lazy(network):
        modes = {module: module.training for module in network.modules()}
        with torch.no_grad():
            forward.output(network.eval(), example_like(inputs, rows=2))
        for module, training in modes.items():
            module.training = training


def _is_unbuilt(network: nn.Module) -> bool:
    """Is it a LightningModule that makes its layers in a hook?"""
    return hasattr(network, "configure_model") and not list(network.parameters())


def _is_lazy(network: nn.Module) -> bool:
    return any(map(nn.parameter.is_lazy, (*network.parameters(), *network.buffers())))


def _has_other_floats(network: nn.Module) -> bool:
    return any(p.is_floating_point() and p.dtype != torch.float32 for p in network.parameters())


def _computed(network: nn.Module) -> list[Tensor]:
    """The plain attributes that were computed from weights, and so carry a graph."""
    held = (value for module in network.modules() for value in vars(module).values())
    return [value for value in held if isinstance(value, Tensor) and not value.is_leaf]


def _needs_placing(network: nn.Module, inputs: dict[str, Any]) -> bool:
    """Does `forward` name a GPU itself, or pack sequences?"""
    trial = copied(network).cpu().eval()
    placing = Placing(torch.device("cpu"))
    with suppress(Exception), torch.no_grad(), placing:  # It may reject made-up inputs.
        forward.output(trial, example_like(inputs, rows=2))
    return placing.was_needed


def _keys(network: nn.Module, inputs: dict[str, Any]) -> dict[str, str] | None:
    """Which key feeds each argument, if `forward` takes only some values of dict inputs."""
    keys = list(inputs.get("dict", ()))
    if not keys:
        return None
    trial = copied(network).cpu().eval()
    batch = example_like(inputs, rows=2)
    with suppress(Exception), torch.no_grad():
        forward.output(trial, batch)
        return None  # It takes the dict as it is.
    names = list(inspect.signature(network.forward).parameters)
    named = {key: key for key in keys if key in names}
    if named and hasattr(network, "training_step"):  # Its own step may need the other keys.
        feeds = named
    else:
        (only_key,) = keys
        feeds = {names[0]: only_key}
    setattr(trial, KEYS, feeds)
    with torch.no_grad():
        forward.output(trial, batch)  # If this raises too, the network gets no mark.
    return feeds


def _ending(network: nn.Module, inputs: dict[str, Any], risk: RiskFacts) -> str | None:
    """How the output is to be read. See `forward.ENDING`."""
    if risk["labels"] == "number":
        return "Number"
    trial = copied(network).cpu().eval().requires_grad_()
    with torch.enable_grad(), torch.random.fork_rng([]), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        scores = forward.scores_in(forward.output(trial, example_like(inputs, rows=2)))
    if risk["labels"] == "flags":
        return "Flags" if ends_in(scores, "Sigmoid") else None
    if scores.numel() == 2:  # One output for each of the two examples.
        return "Sigmoid" if ends_in(scores, "Sigmoid") else None
    if not ends_in(scores, "Softmax"):
        return None
    return "Softmax" if risk["kind"] == "error" else "Probabilities"


def ends_in(scores: Tensor, operation: str) -> bool:
    """Is this the last operation in the autograd graph that changed the values?"""
    step: Any = scores.grad_fn
    while step and step.name().startswith(_KEEPING_VALUES):
        step = step.next_functions[0][0]
    return bool(step) and step.name().startswith(operation)
