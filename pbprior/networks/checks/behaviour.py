"""Experiments which show that a prediction is a fixed function of the weights and one input."""

import copy
import glob
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from pbprior.base.errors import PBPriorError
from pbprior.base.tensors import Inputs, count, split, tensors
from pbprior.bounds.risks import Risk
from pbprior.data.examples import Examples
from pbprior.networks import forward
from pbprior.networks.checks.probes import Fault, close, load, outputs, perturbed, probe, refuse
from pbprior.networks.layout import Layout
from pbprior.networks.preparation import ends_in
from pbprior.networks.tracing import registered

Call = tuple[tuple, dict[str, Any]]
"""The positional and the keyword arguments that a submodule got."""

_BATCH_SIZE = 7
_PADDED_EXAMPLES = 16

_BATCH_STATISTICS = (
    "it normalises by the batch even in eval mode, so a prediction depends on the rest of its "
    "batch. Set track_running_stats=True, or use LayerNorm."
)
_LEARNS = (
    "it changes its weights or buffers while it predicts, so it would learn from the bound set. "
    "Update them only if self.training. For an Embedding, drop max_norm."
)
_RANDOM = (
    "it gives different outputs for one input in eval mode. Give dropout training=self.training, "
    "add noise only in training, and keep no state."
)
_MIXES = (
    "a prediction depends on the rest of its batch. Take no statistic over dimension 0, and set "
    "batch_first=True in recurrent and attention layers."
)
_PADDING = (
    "a prediction changes with the padding that collate_fn adds, and so with the rest of its "
    "batch. Mask the padding, or pad every example to one fixed length."
)


def structural_faults(network: nn.Module) -> Iterator[Fault]:
    """Faults that `prepared` cannot mend, and that would stop the network from running."""
    for name, module in network.named_modules():
        own = list(module.parameters(recurse=False))
        if isinstance(module, torch.jit.ScriptModule):
            yield name, "TorchScript hides its weights' uses. Pass the module before scripting."
        elif any(nn.parameter.is_lazy(p) for p in own):
            yield name, "its lazy weights have no shape yet. Run one forward pass on zeros first."
        elif any(p.dtype != torch.float32 for p in own):
            yield name, "its weights are not float32. Call .float() on the network."
        elif not all(p.isfinite().all() for p in own):
            yield name, "a weight is NaN or infinite. Initialise it again."
    if not any(p.requires_grad for p in network.parameters()):
        yield "", "it has no trainable parameters. Unfreeze some, or make its layers in __init__."


def faults(
    original: nn.Module, examples: Examples, classes: Sequence[str], will_train: bool
) -> Iterator[Fault]:
    """Runs a copy in eval mode on a few examples, and yields all the faults that this shows."""
    try:
        network = copy.deepcopy(original).cpu().eval()
    except Exception as error:
        yield "", f"it cannot be copied ({error}). Keep files and locks out of the module."
        return
    if not all(isinstance(value, Tensor) for value in network.state_dict().values()):
        yield "", "its state_dict holds more than tensors. Keep such state in buffers."
        return
    inputs = probe(examples, _BATCH_SIZE)
    if will_train:  # A gate that starts at zero would hide a fault until training opens it.
        with torch.no_grad():
            for parameter in network.parameters():
                parameter.add_(torch.randn_like(parameter), alpha=0.01)
    yield from _batch_statistics(network)
    state = {name: tensor.clone() for name, tensor in registered(network).items()}
    try:
        yield from _output_faults(network, inputs, classes, will_train)
        yield from _dependence_faults(network, inputs, state)
    except PBPriorError as error:
        yield "", str(error)
    except Exception as error:  # The user's own code, so anything can be raised.
        given = ", ".join(f"{t.dtype} {tuple(t.shape[1:])}" for t in tensors(inputs))
        problem = (
            f"it fails on a batch of {_BATCH_SIZE} or of one ({error!r}). "
            f"Each example is {given}. Make the network and the inputs fit."
        )
        yield _failing_submodule(network, error), problem


def _batch_statistics(network: nn.Module) -> Iterator[Fault]:
    """Reports each such layer, and mends it in this copy so that the other checks can run."""
    for name, module in network.named_modules():
        if isinstance(module, nn.modules.batchnorm._BatchNorm) and module.running_mean is None:
            yield name, _BATCH_STATISTICS
            module.running_mean = torch.zeros(module.num_features)
            module.running_var = torch.ones(module.num_features)


def _failing_submodule(network: nn.Module, error: Exception) -> str:
    """The innermost submodule in the error's traceback."""
    names = {id(module): name for name, module in network.named_modules()}
    innermost = ""
    for frame, _ in traceback.walk_tb(error.__traceback__):
        innermost = names.get(id(frame.f_locals.get("self")), innermost)
    return innermost


# The outputs


def _output_faults(
    network: nn.Module, inputs: Inputs, classes: Sequence[str], will_train: bool
) -> Iterator[Fault]:
    with torch.enable_grad():
        result = forward.output(network, inputs)
        scores = forward.scores_in(result)
        logits = forward.as_logits(result, count(inputs), network)
    rows, width = logits.shape
    later_outputs = tensors(result[1:]) if isinstance(result, tuple | list) else []
    if width != len(classes) and any(t.shape == (rows, len(classes)) for t in later_outputs):
        yield "", "its first output has another width than the classes. Return the scores first."
    forward.logits(network, split(inputs, 1)[0])  # A batch of one must run too.
    if width < len(classes):
        listed = ", ".join(classes if len(classes) <= 6 else [*classes[:3], "…", classes[-1]])
        problem = (
            f"its output has the shape {tuple(scores.shape)}, and the labels need "
            f"{len(classes)} classes ({listed}). Give the last layer {len(classes)} outputs, "
            "or remove the examples whose label only means unlabelled."
        )
        yield "", problem
    if logits.isnan().any():
        yield "", "its output is NaN on the first examples. Look for a division or a root."
    is_read_as_logit = scores.numel() == rows and not forward.ending_of(network)
    if will_train and not logits.requires_grad:
        yield "", "its output has no gradient. Return the scores, not a detached copy."
    elif is_read_as_logit and ends_in(scores, "Sigmoid"):
        yield "", "its one output is a probability. Remove the final sigmoid, and return the logit."


def unsuited_outputs(network: nn.Module, examples: Examples, risk: Risk) -> Iterator[Fault]:
    """A regression, or several labels, needs an exact number of outputs."""
    if risk.labels == "class":
        return
    if risk.labels == "number":
        needed = 2  # `forward.logits` adds a second column to a single number.
        remedy = "one number, or that and the log of its interval's relative width"
    else:
        needed = len(risk.classes)
        remedy = f"a logit for each of the {needed} labels"
    width = outputs(copy.deepcopy(network).eval(), probe(examples, 2)).size(1)
    if width != needed:
        yield "", f"it has {width} outputs. For this risk, return {remedy}."


# Dependence on earlier calls, on chance and on the batch


@torch.no_grad()
def _dependence_faults(
    network: nn.Module, inputs: Inputs, state: dict[str, Tensor]
) -> Iterator[Fault]:
    """`state` is the network's parameters and buffers before it first ran."""
    calls = _first_calls(network, inputs)
    learners = dict.fromkeys(
        name.rpartition(".")[0]
        for name, tensor in registered(network).items()
        if name not in state or not close(tensor, state[name], tolerance=0)
    )
    for name in learners:
        yield name, _LEARNS

    together = forward.logits(network, inputs)
    alone = torch.cat([forward.logits(network, one) for one in split(inputs, 1)])
    is_random = not close(together, forward.logits(network, inputs), 1e-6)
    if is_random and not learners:
        for name in _innermost(network, calls, _is_random) or [""]:
            yield name, _RANDOM
    if is_random or not close(together, alone, 1e-3):
        mixing = _innermost(network, calls, partial(_mixes, batch_size=count(inputs)))
        # In a random network, only a deterministic submodule can be shown to mix examples.
        if not mixing and not is_random:
            mixing = [""]
        for name in mixing:
            yield name, _MIXES


def _first_calls(network: nn.Module, inputs: Inputs) -> dict[nn.Module, Call]:
    """The arguments of each submodule's first call, so that it can be run again alone."""
    calls: dict[nn.Module, Call] = {}

    def record(module: nn.Module, args: tuple, kwargs: dict[str, Any]) -> None:
        calls.setdefault(module, tree_map_only(Tensor, Tensor.clone, (args, kwargs)))

    with ExitStack() as hooks:
        for module in network.modules():
            hooks.enter_context(module.register_forward_pre_hook(record, with_kwargs=True))
        forward.logits(network, inputs)
    return calls


def _innermost(
    network: nn.Module, calls: dict[nn.Module, Call], is_faulty: Callable[[nn.Module, Call], bool]
) -> list[str]:
    """The names of the faulty submodules that hold no faulty submodule."""
    faulty = {module for module, call in calls.items() if is_faulty(module, call)}
    return [
        name
        for name, module in network.named_modules()
        if faulty.intersection(module.modules()) == {module}
    ]


def _rerun(module: nn.Module, call: Call, change: Callable[[Tensor], Tensor]) -> list[Tensor]:
    args, kwargs = tree_map_only(Tensor, change, call)
    return tensors(module(*args, **kwargs))


def _is_random(module: nn.Module, call: Call) -> bool:
    first = _rerun(module, call, Tensor.clone)
    second = _rerun(module, call, Tensor.clone)
    return not all(close(a, b, 1e-6) for a, b in zip(first, second, strict=True))


def _mixes(module: nn.Module, call: Call, batch_size: int) -> bool:
    """Does the last example's output change when the others are replaced by copies of it?"""

    def is_batch(tensor: Tensor) -> bool:
        return tensor.shape[:1] == (batch_size,)

    def last_repeated(tensor: Tensor) -> Tensor:
        return tensor[[-1] * batch_size] if is_batch(tensor) else tensor.clone()

    if _is_random(module, call):
        return False
    real = _rerun(module, call, Tensor.clone)
    repeated = _rerun(module, call, last_repeated)
    pairs = zip(real, repeated, strict=True)
    return any(is_batch(a) and not close(a[-1], b[-1], 1e-4) for a, b in pairs)


# Dependence on the padding that a `collate_fn` adds


def require_padding_free(network: nn.Module, examples: Examples) -> None:
    if examples.lengths is not None and _padding_matters(copy.deepcopy(network).eval(), examples):
        refuse(network, _PADDING)


def safely_random(
    network: nn.Module, patterns: list[str] | None, examples: Examples
) -> list[str] | None:
    """The patterns without any embedding that hides padding only by its `padding_idx` row.

    Training leaves that row alone, but a posterior's noise would not.
    """
    if examples.lengths is None:
        return patterns
    weights = perturbed(network)
    trial = copy.deepcopy(network).eval()
    if not _padding_matters(load(trial, weights), examples):
        return patterns
    names = {id(parameter): name for name, parameter in network.named_parameters()}
    tables = set()
    for module in network.modules():
        if isinstance(module, nn.Embedding) and module.padding_idx is not None:
            name = names[id(module.weight)]
            weights[name][module.padding_idx] = module.weight.detach()[module.padding_idx]
            tables.add(name)
    require_padding_free(load(trial, weights), examples)
    return [glob.escape(name) for name in Layout.of(network, patterns).shapes if name not in tables]


def require_padding_free_under_noise(
    network: nn.Module, patterns: list[str] | None, examples: Examples
) -> None:
    """The random parameters were chosen on S_k, whose lengths may have hidden the padding."""
    safe = Layout.of(network, safely_random(network, patterns, examples))
    if not Layout.of(network, patterns).shapes.keys() <= safe.shapes.keys():
        refuse(network, _PADDING)


def _padding_matters(network: nn.Module, examples: Examples) -> bool:
    """Do examples of all lengths get other outputs together than alone?"""
    assert examples.lengths is not None
    by_length = examples.lengths.argsort(stable=True)
    spaced = torch.linspace(0, len(by_length) - 1, _PADDED_EXAMPLES, dtype=torch.float64)
    rows = by_length[spaced.long()]
    alone = torch.cat([outputs(network, examples.inputs(row)) for row in rows.split(1)])
    return not close(outputs(network, examples.inputs(rows)), alone, 1e-4)
