"""Where a `collate_fn` pads each batch, a prediction must not depend on the padding."""

import copy
import glob

import torch
from torch import nn

from pbprior.data.examples import Examples
from pbprior.networks.checks.probing import close, load, outputs, perturbed, require_no_faults
from pbprior.networks.layout import Layout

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
