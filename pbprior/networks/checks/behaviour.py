"""Experiments which show that a prediction is a fixed function of the weights and one input."""

import copy
import glob
import traceback
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from pbprior.base.tensors import Inputs, count, split, tensors
from pbprior.data.examples import Examples
from pbprior.networks import forward
from pbprior.networks.checks.probes import Fault, close, load, outputs, perturbed, require_no_faults
from pbprior.networks.layout import Layout
from pbprior.networks.tracing import registered

Call = tuple[tuple, dict[str, Any]]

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


def faults(network: nn.Module, inputs: Inputs, before: dict[str, Tensor]) -> Iterator[Fault]:
    """`network` is in eval mode, and `before` is its state before it first ran."""
    calls = _record_calls(network, inputs)
    changed = [
        n for n, t in registered(network).items() if n not in before or not close(t, before[n], 0)
    ]
    for name in dict.fromkeys(name.rpartition(".")[0] for name in changed):
        yield name, _LEARNS

    together = forward.logits(network, inputs)
    alone = torch.cat([forward.logits(network, one) for one in split(inputs, 1)])
    is_random = not close(together, forward.logits(network, inputs), 1e-6)
    if is_random and not changed:
        for name in _innermost(network, calls, _is_random) or [""]:
            yield name, _RANDOM
    # In a random network, only a deterministic submodule can be shown to mix examples.
    if is_random or not close(together, alone, 1e-3):
        size = count(inputs)
        mixing = _innermost(network, calls, lambda module, call: _mixes(module, call, size))
        for name in mixing or ([] if is_random else [""]):
            yield name, _MIXES


def failing_submodule(network: nn.Module, error: Exception) -> str:
    names = {id(module): name for name, module in network.named_modules()}
    owners = (id(frame.f_locals.get("self")) for frame, _ in traceback.walk_tb(error.__traceback__))
    return ["", *(names[owner] for owner in owners if owner in names)][-1]


def _record_calls(network: nn.Module, inputs: Inputs) -> dict[nn.Module, Call]:
    calls: dict[nn.Module, Call] = {}

    def record(module: nn.Module, args: tuple, kwargs: dict[str, Any]) -> None:
        calls.setdefault(module, tree_map_only(Tensor, Tensor.clone, (args, kwargs)))

    hooks = [m.register_forward_pre_hook(record, with_kwargs=True) for m in network.modules()]
    forward.logits(network, inputs)
    for hook in hooks:
        hook.remove()
    return calls


def _innermost(
    network: nn.Module, calls: dict[nn.Module, Call], test: Callable[[nn.Module, Call], bool]
) -> list[str]:
    failing = {module for module, call in calls.items() if test(module, call)}
    return [
        name
        for name, module in network.named_modules()
        if module in failing and failing.isdisjoint(list(module.modules())[1:])
    ]


def _rerun(module: nn.Module, call: Call, change: Callable[[Tensor], Tensor]) -> list[Tensor]:
    args, kwargs = tree_map_only(Tensor, change, call)
    return tensors(module(*args, **kwargs))


def _is_random(module: nn.Module, call: Call) -> bool:
    first, second = (_rerun(module, call, Tensor.clone) for _ in range(2))
    return not all(close(a, b, 1e-6) for a, b in zip(first, second, strict=True))


def _mixes(module: nn.Module, call: Call, size: int) -> bool:
    """Does the last example's output change when the others are replaced by copies of it?"""

    def is_batch(tensor: Tensor) -> bool:
        return tensor.shape[:1] == (size,)

    if _is_random(module, call):
        return False
    real = _rerun(module, call, Tensor.clone)
    copies = _rerun(module, call, lambda t: t[[-1] * size] if is_batch(t) else t.clone())
    pairs = zip(real, copies, strict=True)
    return any(is_batch(a) and not close(a[-1], b[-1], 1e-4) for a, b in pairs)


_MATTERS = (
    "a prediction changes with the padding that collate_fn adds, and so with the rest of its "
    "batch. Mask the padding, or pad every example to one fixed length."
)


def require_padding_free(network: nn.Module, examples: Examples) -> None:
    if _padding_matters(copy.deepcopy(network).eval(), examples):
        require_no_faults(network, [("", _MATTERS)])


def require_padding_free_under_noise(
    network: nn.Module, patterns: list[str] | None, examples: Examples
) -> None:
    """The random parameters were chosen on S_k, whose lengths may have hidden the padding."""
    safe = safely_random(network, patterns, examples)
    if not Layout.of(network, patterns).shapes.keys() <= Layout.of(network, safe).shapes.keys():
        require_no_faults(network, [("", _MATTERS)])


def safely_random(
    network: nn.Module, patterns: list[str] | None, examples: Examples
) -> list[str] | None:
    """The patterns without any embedding that hides padding only by its `padding_idx` row.

    Training leaves that row alone, but a posterior's noise would not.
    """
    if examples.lengths is None:
        return patterns
    weights, trial = perturbed(network), copy.deepcopy(network).eval()
    if not _padding_matters(load(trial, weights), examples):
        return patterns
    names, padded = {id(p): name for name, p in network.named_parameters()}, set()
    for table in network.modules():
        if isinstance(table, nn.Embedding) and table.padding_idx is not None:
            padded.add(name := names[id(table.weight)])
            weights[name][table.padding_idx] = table.weight.detach()[table.padding_idx]
    require_padding_free(load(trial, weights), examples)
    return [glob.escape(n) for n in Layout.of(network, patterns).shapes if n not in padded]


def _padding_matters(network: nn.Module, examples: Examples) -> bool:
    if examples.lengths is None:
        return False
    by_length = examples.lengths.argsort(stable=True)
    rows = by_length[torch.linspace(0, len(by_length) - 1, 16, dtype=torch.float64).long()]
    alone = torch.cat([outputs(network, examples.inputs(row)) for row in rows.split(1)])
    return not close(outputs(network, examples.inputs(rows)), alone, 1e-4)
